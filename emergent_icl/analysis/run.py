"""Opens a saved run: its steps, its evaluations and its figures."""

import copy
from collections.abc import Iterable
from typing import Any

import haiku as hk
import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from emergent_icl import plots
from emergent_icl.analysis import mechanism, ranks
from emergent_icl.analysis.heads import Head
from emergent_icl.analysis.rebuilding import Rebuilder
from emergent_icl.analysis.snapshot import TYPICAL, Snapshot
from emergent_icl.errors import log, require
from emergent_icl.models.network import Weights
from emergent_icl.runs import arrays, curves, directory, exports, saved
from emergent_icl.runs.saved import Saved
from emergent_icl.storage import files
from emergent_icl.tasks import draws
from emergent_icl.tasks.draws import Exam
from emergent_icl.tasks.hooks import Hooks, listed
from emergent_icl.tasks.shown import Shown
from emergent_icl.training import scoring
from emergent_icl.training.checks import resuming


def load(workdir: files.PathLike, step: int | None = None) -> "Run":
    """Opens a local or gs:// run, or an exported file, at a saved step: by default the latest."""
    return Run(saved.open(workdir), step)


def pretrained(name: str = "paper") -> "Run":
    """Opens weights that ship with the package."""
    return load(files.PRETRAINED + name)


class Run(Snapshot):
    """A run at one step. Only the methods that draw sequences need its data.

    Attributes:
      config: The run's settings.
      step: The step of these weights.
      steps: All the saved steps. The initial weights are step 0.
      metrics: The run's evaluations, one row each, also those after `step`.
      sources: The text of the user's files as the run began with them, by file name.
      origin: Where its first weights came from, if from another run.
    """

    def __init__(self, source: Saved, step: int | None) -> None:
        self._saved, self._rebuilder = source, Rebuilder(source)
        self.config: ConfigDict = source.config
        self.metrics = pd.DataFrame(source.metrics)
        self.sources = source.sources
        self.origin: dict[str, Any] | None = source.record.get("origin")
        self._restore(step)
        self.steps = source.steps()

    def __repr__(self) -> str:
        return f"<Run {self._saved.path} at step {self.step}>"

    def at(self, step: int) -> "Run":
        """Returns the same run at another saved step, sharing its data and compiled code."""
        other = copy.copy(self)
        other._restore(step)
        return other

    def with_params(self, params: hk.Params) -> "Run":
        """Returns the run with other parameters, and the same statistics of batch norm."""
        self._require_like_ours(params)
        other = copy.copy(self)
        own = jax.tree.map(lambda array: np.array(array, np.float32), params)
        other._weights = Weights(own, self._weights.norms)
        other._as_trained, other.steps = False, [self.step]
        return other

    def export(self, path: files.PathLike, sources: bool = False) -> None:
        """Writes these weights, the config and the metrics as one file, which `load` opens."""
        target = files.as_path(path)
        require(target.suffix == ".npz", f"{path} must end in .npz.")
        directory.require_not_initial(target)
        if target.exists():
            exports.read(target)  # Only an earlier export may be replaced.
        flat, source = arrays.flat({"weights": self._weights}), self._saved
        export = exports.Export(
            self.step,
            flat,
            self.config,
            source.record,
            self._own_metrics,
            self.sources if sources else {},
        )
        exports.write(target, export)

    def evaluate(
        self,
        evaluators: str | Iterable[str] | None = None,
        *,
        sequences: int | None = None,
        ablate: Iterable[Head] = (),
        hooks: Hooks | None = None,
        path: Any = "",
        **data: Any,
    ) -> dict[str, float]:
        """Scores these weights. Without arguments it repeats the run's own evaluation.

        Args:
          evaluators: One name or several.
          sequences: How many for each evaluator.
          ablate: Heads whose output is replaced, at each token, by its mean over the sequences.
          hooks: By activation name, a function that returns its replacement.
          path: Where the run's data is now. Later calls remember it.
          **data: New values for any of TEST_SETTINGS, or of your own `data` settings.
        """
        changes, heads = self._rebuilder.changes(path, data), list(ablate)
        exams = self._exams(changes, evaluators, sequences)
        scores: scoring.Scores = {}
        if heads:
            for exam in exams:
                typical = self._rebuilder.task(changes).show(exam.batch.rows(slice(TYPICAL)))
                both = listed(hooks, self.ablation(heads, typical, hooks))
                scores |= self._scores(changes, [exam], both)
        metrics: dict[str, float] = {"step": self.step}
        for row in self._own_metrics:
            if row["step"] == self.step and "train/loss" in row:
                metrics["train/loss"] = row["train/loss"]
        found = scoring.summarize(scores or self._scores(changes, exams, hooks))
        if not (heads or hooks or data) and sequences in (None, self.config.eval_sequences):
            self._compare_with_record(found)
        return metrics | found

    def score(
        self,
        what: str | Shown = "",
        *,
        sequences: int | None = None,
        hooks: Hooks | None = None,
        path: Any = "",
        **data: Any,
    ) -> pd.DataFrame:
        """Returns a row for each sequence of an evaluator, or of `Samples`."""
        changes = self._rebuilder.changes(path, data)
        task = self._rebuilder.task(changes)
        if isinstance(what, str):
            (exam,) = self._exams(changes, what or task.usual[-1], sequences)
        else:
            require(not data and sequences is None, "Given sequences are scored as they are.")
            shown = self._shown((what,))
            shown.require_targets()
            exam = Exam.of(task, shown.evaluator, shown.batch)
        (measures,) = self._scores(changes, [exam], hooks).values()
        return ranks.table(exam.batch, measures)

    def head_score_history(self, sequences: Shown | None = None) -> pd.DataFrame:
        """Returns `head_scores` at every saved step."""
        sequences = self._typical(sequences)
        runs = [self if step == self.step else self.at(step) for step in self.steps]
        tables = [run.head_scores(sequences).assign(step=run.step) for run in runs]
        return pd.concat(tables, ignore_index=True)

    def plot_head_scores(self, sequences: Shown | None = None) -> plots.Figure:
        """Plots the scores over the saved steps, or as heat maps if there is only one."""
        history = self.head_score_history(sequences)
        if len(self.steps) == 1:
            return mechanism.heat_map(history)
        return mechanism.plot_scores(
            history, self.metrics, self._saved.record["chances"], self._saved.record.get("measures")
        )

    def plot_ranks(self, what: str | Shown = "", **options: Any) -> plots.Figure:
        """Plots accuracy against the rank of the query's class. Arguments as in `score`."""
        what = what or self._rebuilder.task({}).usual[-1]
        title = what if isinstance(what, str) else what.title
        return ranks.plot(self.score(what, **options), title)

    def plot_curves(self) -> plots.Figure:
        source = self._saved
        require(source.metrics, f"{source.path} has no evaluation yet.")
        return curves.draw(
            source.metrics,
            source.record["chances"],
            self.config.stages,
            source.record.get("measures"),
        )

    def _compare_with_record(self, found: dict[str, float]) -> None:
        """Says which of the run's own figures at this step the present code does not repeat."""
        for row in self._own_metrics:
            if row["step"] == self.step:
                platform = jax.default_backend()
                keys = resuming.unrepeated(row, found, self._saved.record, self.config, platform)
                if keys:
                    listed = ", ".join(f"{k} was {row[k]:.4g} and is {found[k]:.4g}" for k in keys)
                    log(f"This no longer repeats the run's own evaluation: {listed}.")

    def _restore(self, step: int | None) -> None:
        self.step, found = self._saved.at(step)
        self._weights, self._as_trained = arrays.weights(found), True

    @property
    def _own_metrics(self) -> list[dict[str, float]]:
        """The recorded evaluations, which say nothing of other parameters."""
        return self._saved.metrics if self._as_trained else []

    def _exams(self, changes: dict[str, Any], names: Any, count: int | None) -> list[Exam]:
        task = self._rebuilder.task(changes)
        count = self.config.eval_sequences if count is None else count
        if names is None:
            return draws.exams(task, count, under_way=True)
        chosen = [names] if isinstance(names, str) else names
        return [draws.exam(task, name, count) for name in chosen]

    def _scores(
        self, changes: dict[str, Any], exams: list[Exam], hooks: Hooks | None
    ) -> scoring.Scores:
        scorer = self._rebuilder.probe(self._weights, self.step, changes).scorer
        if hooks:
            scores = scorer.with_hooks(self._weights, self.step, exams, hooks)
        else:
            scores = scorer.start(self._weights, self.step, exams)()
        for name, measures in scores.items():
            if "copied_queries" in measures:
                share = measures["copied_queries"].mean()
                log(f"In {share:.0%} of the {name} sequences, the context shows the query itself.")
        return scores
