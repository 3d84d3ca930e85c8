"""Scores many checkpoints on evaluators, for `evaluate --step=all` and `evaluate --save`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from emergent_icl import settings
from emergent_icl.analysis import digests, measuring
from emergent_icl.analysis.measuring import Measurement, Steps, Values
from emergent_icl.analysis.run import Run
from emergent_icl.data import kinds
from emergent_icl.errors import require
from emergent_icl.storage import files


def score(
    path: files.PathLike,
    evaluators: Sequence[str] | None,
    steps: Steps,
    *,
    sequences: int | None = None,
    data: Mapping[str, object] | None = None,
    data_path: str = "",
    save: bool = False,
    replace: bool = False,
) -> pd.DataFrame:
    """Scores the checkpoints of a run, a sweep or a folder.

    A result's name holds any test settings that were given, as in `icl[ways=4]/accuracy`. If it is
    saved, and training has the same evaluator, the name also holds the number of sequences.

    Args:
      path: The runs.
      evaluators: Their names, or None for each run's own.
      steps: As for `measure`.
      sequences: How many for each evaluator. By default each run's `eval_sequences`.
      data: Test settings, as for `Run.evaluate`.
      data_path: Where the runs' data is now.
      save: Keep the results with each run.
      replace: As for `measure`.

    Returns:
      A row for each run and step.

    Example:
      score("runs/grid", ["flip"], "all", save=True)
    """
    test_settings: dict[str, Any] = dict(sorted((data or {}).items()))

    def measurement(run: Run, evaluator: str, chance: float | None) -> Measurement:
        count = run.config.eval_sequences if sequences is None else sequences
        named = dict(test_settings)
        is_trainings = save and not named and evaluator in run.config.evaluators
        if sequences is not None or is_trainings:
            named["sequences"] = count
        label = evaluator + "".join(f"[{key}={value}]" for key, value in named.items())

        def function(run: Run) -> Values:
            metrics = run.evaluate(evaluator, sequences=sequences, path=data_path, **test_settings)
            return {
                label + key.removeprefix(evaluator): value
                for key, value in metrics.items()
                if key.startswith(f"{evaluator}/")
            }

        def slack(name: str) -> float:
            """Rounding can turn one answer, which moves an accuracy by one sequence's share."""
            return 1.5 / count if name.endswith(("accuracy", "from_context")) else 0

        definition = {"evaluator": label, "sequences": count, "code": _digest(run, evaluator)}
        return Measurement(function, definition, slack, {label: chance})

    def plan(run: Run) -> list[Measurement]:
        chances = run.chances(evaluators, sequences=sequences, path=data_path, **test_settings)
        require(chances, f"{run} has no evaluator of its own. Name one in --evaluators.")
        return [measurement(run, evaluator, chance) for evaluator, chance in chances.items()]

    return measuring.over_runs(path, plan, steps, save, replace)


def _digest(run: Run, evaluator: str) -> str:
    """Digests what a user may have written of an evaluator: its task, its kind and its metrics."""
    task = settings.components(run.config, "task")
    kind = kinds.KINDS.get(evaluator) or kinds.KINDS.get(evaluator.rpartition("_")[0])
    return digests.of(task, kind, settings.components(run.config, "metrics"))
