"""Opens a saved run: predict, evaluate, and look inside."""

import copy
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import haiku as hk
import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from emergent_icl import config as settings
from emergent_icl import files, validation
from emergent_icl.analysis import mechanism, plots, prompts, samples
from emergent_icl.analysis.samples import Samples
from emergent_icl.data import drawings, sampling
from emergent_icl.data.dataset import Dataset, Statistics
from emergent_icl.data.presentation import Presenter, Store
from emergent_icl.data.sequences import Batch
from emergent_icl.errors import require, tell
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Network, Weights
from emergent_icl.training import checkpoints
from emergent_icl.training.evaluation import Evaluation, Patches
from emergent_icl.training.rundir import RunDir

Head = tuple[int, int]  # (layer, head), each from 0.
# The data settings that can change without changing what the model's labels mean.
TEST_SETTINGS = ("shots", "ways", "exemplars", "noise", "context_length", "grouped")
_SEQUENCES_PER_CALL = 64


def load(workdir: files.PathLike, step: int | None = None) -> "Run":
    """Opens a local or gs:// run at a saved step, by default the latest."""
    return Run(RunDir.at(workdir).require_run(), step)


class Run:
    """A run at one checkpoint. Only the methods that draw sequences need its data.

    Attributes:
      config: The run's settings.
      step: The checkpoint's step.
      steps: All the saved steps.
      metrics: The run's evaluations, one row each, also those after `step`.
    """

    def __init__(self, directory: RunDir, step: int | None) -> None:
        self._directory, self._data = directory, directory.record()["data"]
        self.config: ConfigDict = directory.config()
        self.steps = directory.saved_steps()
        require(self.steps, f"{directory.path} is a run, but it has no checkpoint yet.")
        self._rows = directory.metrics()
        self.metrics = pd.DataFrame(self._rows)
        sizes = [self._data[key] for key in ("num_labels", "num_symbols")]
        self._network = network = Network(self.config, tuple(self._data["item_shape"]), *sizes)
        validation.validate_model(self.config)
        blank = Statistics(np.zeros(network.item_shape), np.ones(()))
        self._template = {"weights": jax.eval_shape(network.init, jax.random.key(0), blank)}
        self._forward = jax.jit(functools.partial(_forward, network), static_argnums=3)
        self._datasets: dict[str, Dataset] = {}
        self._restore(step)

    def __repr__(self) -> str:
        return f"<Run {self._directory.path} at step {self.step}>"

    @property
    def params(self) -> hk.Params:
        """The parameters as NumPy arrays, by module and name."""
        return self._weights.params

    def at(self, step: int) -> "Run":
        """Returns the same run at another saved step, sharing its data and compiled code."""
        other = copy.copy(self)
        other._restore(step)
        return other

    def predict(
        self, context_images: Sequence[Any], context_labels: Sequence[Hashable], query: Any
    ) -> dict[Any, float]:
        """Returns the probability of each of the context's label names, given that it is one."""
        prompt = self.prompt(context_images, context_labels, query)
        return prompts.probabilities(self.logits(prompt), prompt.names)

    def prompt(
        self, context_images: Sequence[Any], context_labels: Sequence[Hashable], query: Any
    ) -> Samples:
        """Returns the sequences that `predict` shows the model."""
        data, saved = self.config.data, self._data
        if "look" not in saved:
            saved["look"] = drawings.known_look(data.source, data.image_size)
        sizes = saved["num_symbols"], data.context_length, saved["training_labels"]
        given = context_images, context_labels, query
        return prompts.build(saved["item_shape"], *sizes, saved["look"], *given)

    def sample(
        self, sequences: str = "icl", count: int = 4, path: Any = "", **data: Any
    ) -> Samples:
        """Returns the first sequences of `train` or of an evaluator. Arguments as in `evaluate`."""
        dataset = self._dataset(path, data)
        batch = samples.indices(self.config, dataset, sequences, count)
        return samples.present(dataset, self._weights.statistics, batch, sequences)

    def evaluate(
        self,
        evaluators: str | Iterable[str] | None = None,
        *,
        sequences: int | None = None,
        ablate: Iterable[Head] = (),
        path: Any = "",
        **data: Any,
    ) -> dict[str, float]:
        """Scores the checkpoint. Without arguments it repeats the run's own evaluation.

        Args:
          evaluators: One name or several.
          sequences: How many for each evaluator.
          ablate: Heads whose output is replaced, at each token, by its mean over the sequences.
          path: Where the run's data is now. Later calls remember it.
          **data: New values for any of TEST_SETTINGS.
        """
        dataset, seed = self._dataset(path, data), self.config.seed
        count = self.config.eval_sequences if sequences is None else sequences
        whole = isinstance(count, int | np.integer)
        require(whole and count >= 1, f"sequences={count!r} must be an integer, 1 or more.")
        if evaluators is None:
            sets = sampling.evaluation_sets(dataset.task, seed, self.config.evaluators, count)
        else:
            names = [evaluators] if isinstance(evaluators, str) else evaluators
            sets = {
                name: sampling.evaluation_set(dataset.task, seed, name, count) for name in names
            }
        metrics: dict[str, float] = {"step": self.step}
        for row in (row for row in self._rows if row["step"] == self.step):
            metrics["train/loss"] = row["train/loss"]

        def score(chosen: dict[str, Batch], patches: Patches | None = None) -> dict[str, float]:
            evaluation = Evaluation(self._network, Presenter.of(dataset), dataset.task, chosen)
            return evaluation(self._weights, Store.of(dataset), patches)

        heads = list(ablate)
        if not heads:
            return metrics | score(sets)
        for name, batch in sets.items():
            metrics |= score({name: batch}, self._ablation(dataset, batch, heads))
        return metrics

    def logits(self, *sequences: Any) -> np.ndarray:
        """Returns the query's logits, [sequence, label]. Arguments as in `activations`."""
        return self._collect(sequences, "logits")["logits"]

    def activations(self, *sequences: Any) -> dict[str, np.ndarray]:
        """Returns the activations that docs/analysis.md lists, each with the sequence first.

        It takes either `Samples`, or the three arguments of `predict`, which make its `prompt`.
        """
        return self._collect(sequences, "")

    def attention(self, *sequences: Any) -> np.ndarray:
        """Returns [sequence, layer, head, from token, to token]. Arguments as in `activations`."""
        self._require_heads()
        found = self._collect(sequences, "/attention")
        return np.stack([found[f"layer{i}/attention"] for i in range(len(found))], axis=1)

    def plot_attention(self, *sequences: Any, row: int = 0, token: int = -1) -> plots.Figure:
        """Shows where a token of sequence `row` looks, by default the query."""
        shown = self._samples(sequences)
        return mechanism.plot_attention(shown, self.attention(shown), row, token)

    def head_scores(self, sequences: Samples | None = None) -> pd.DataFrame:
        """Returns each head's previous-token and induction score, by default on `icl`."""
        self._require_heads()
        require(not self.config.model.joined_tokens, "These scores need labels as separate tokens.")
        sequences = sequences or self.sample("icl", 256)
        return mechanism.head_scores(self.attention(sequences), sequences.classes)

    def head_score_history(self, sequences: Samples | None = None) -> pd.DataFrame:
        """Returns `head_scores` at every saved step."""
        sequences = sequences or self.sample("icl", 256)
        tables = [self.at(step).head_scores(sequences).assign(step=step) for step in self.steps]
        return pd.concat(tables, ignore_index=True)

    def plot_head_scores(self, sequences: Samples | None = None) -> plots.Figure:
        history = self.head_score_history(sequences)
        return mechanism.plot_scores(history, self.metrics, self.config.data.ways)

    def plot_curves(self) -> plots.Figure:
        require(self._rows, f"{self._directory.path} has no evaluation yet.")
        return plots.curves({"": self._rows}, self.config.data.ways)

    def _restore(self, step: int | None) -> None:
        folder = self._directory.checkpoints
        require(
            step is None or step in self.steps,
            f"{self._directory.path} has no checkpoint at step {step!r}. It has: "
            f"{', '.join(map(str, self.steps))}.",
        )
        saved = (
            checkpoints.load_latest(folder) if step is None else checkpoints.load(folder, int(step))
        )
        assert saved is not None
        self.step: int = saved.step
        self._weights: Weights = saved.fill(self._template)["weights"]

    def _dataset(self, path: Any, changes: dict[str, Any]) -> Dataset:
        path = str(files.as_path(path)) if path else self._data["path"]
        original = settings.changed(self.config, {"data.path": path})
        if path not in self._datasets:
            validation.validate_data(original.data)
            dataset = Dataset.load(original.data)
            self._directory.require_same_data(dataset.fingerprint(), original.data)
            self._datasets[path] = dataset
        self._data["path"] = path
        if not changes:
            return self._datasets[path]
        for key in changes:
            require(key in TEST_SETTINGS, f"Cannot change {key}; choose from {TEST_SETTINGS}.")
        data = original.data
        require(
            "exemplars" not in changes
            or not (data.separate_exemplars or self._network.num_symbols),
            "Other exemplars would renumber this run's classes or symbols.",
        )
        length = changes.get("context_length", data.context_length)
        require(
            length == data.context_length or self.config.model.positions != "learned",
            f"The model's learned positions fit only context_length={data.context_length}.",
        )
        config = settings.changed(original, {f"data.{key}": new for key, new in changes.items()})
        validation.validate_ranges(config)
        if "shots" not in changes and 0 < length // config.data.ways < data.shots:
            config.data.shots = length // config.data.ways
            tell(f"Using shots={config.data.shots}, the most that fit in the context.")
        return Dataset.load(config.data)

    def _samples(self, arguments: tuple[Any, ...]) -> Samples:
        if len(arguments) == 3:
            return self.prompt(*arguments)
        require(
            len(arguments) == 1 and isinstance(arguments[0], Samples),
            "Give the result of run.sample(...), or context_images, context_labels and query.",
        )
        return arguments[0]

    def _collect(self, arguments: tuple[Any, ...], suffix: str) -> dict[str, np.ndarray]:
        shown = self._samples(arguments)
        labels = shown.labels[:, :-1]
        require(
            labels.min() >= 0 and labels.max() < self._network.num_labels,
            f"Context labels must be from 0 to {self._network.num_labels - 1}.",
        )
        parts = [
            self._forward(self._weights, shown.items[rows], labels[rows], suffix)
            for start in range(0, len(labels), _SEQUENCES_PER_CALL)
            for rows in [slice(start, start + _SEQUENCES_PER_CALL)]
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def _ablation(self, dataset: Dataset, batch: Batch, heads: list[Head]) -> Patches:
        self._require_heads()
        model = self.config.model
        chosen = np.zeros((model.layers, model.heads, 1, 1), bool)
        for head in heads:
            require(
                np.shape(head) == (2,)
                and np.asarray(head).dtype.kind in "iu"
                and 0 <= head[0] < model.layers
                and 0 <= head[1] < model.heads,
                f"ablate takes (layer, head) pairs up to ({model.layers - 1}, {model.heads - 1}), "
                f"not {head!r}.",
            )
            chosen[tuple(head)] = True
        first = jax.tree.map(lambda array: array[:256], batch)
        shown = samples.present(dataset, self._weights.statistics, first, "")
        outputs = self._collect((shown,), "/heads")
        names = [f"layer{layer}/heads" for layer in range(model.layers)]
        return {name: (where, outputs[name].mean(0)) for name, where in zip(names, chosen)}

    def _require_heads(self) -> None:
        core = self.config.model.core
        require(core == "transformer", f"This run's core is {core}, which has no attention heads.")


def _forward(
    network: Network, weights: Weights, items: jax.Array, labels: jax.Array, suffix: str
) -> dict[str, jax.Array]:
    """Returns the activations whose names end in `suffix`."""
    found = {}

    def keep(name: str, x: jax.Array) -> jax.Array:
        found[name] = x
        return x

    embedded, _ = network.encode(weights, items.reshape(-1, *items.shape[2:]), Mode())
    embedded = keep("items", embedded.reshape(*items.shape[:2], -1))
    mode = Mode(hook=None if suffix == "logits" else keep)
    keep("logits", network.logits(weights, embedded, labels, mode))
    return {name: x.astype("float32") for name, x in found.items() if name.endswith(suffix)}
