"""Measures the checkpoints of runs after they were saved, and keeps the results with each run."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, SupportsFloat

import numpy as np
import pandas as pd
import tqdm.auto

from emergent_icl.analysis import digests
from emergent_icl.analysis.run import Run
from emergent_icl.analysis.sharing import Shared
from emergent_icl.errors import UserError, log, naming_users_code, require
from emergent_icl.runs import directory, measurements, saved
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files

Function = Callable[[Run], Mapping[str, SupportsFloat]]
Steps = Literal["all", "latest"] | int | Iterable[int]
Values = dict[str, float]
Results = dict[int, Values]  # By step.

_DEEPEST = 8  # How many folders deep runs are looked for.
_ROUNDING = 1e-4  # Of the largest value that a name has had in the run.
_MOST_FAILURES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What to compute at each checkpoint of one run.

    Attributes:
      function: Computes it.
      definition: JSON that tells it from other measurements.
      slack: For a result's name, how far it may move on other hardware, beyond rounding.
      chances: The level of chance of each evaluator that it scores.
    """

    function: Function
    definition: object
    slack: Callable[[str], float] = lambda name: 0.0
    chances: Mapping[str, float | None] = dataclasses.field(default_factory=dict)


def measure(
    path: files.PathLike, function: Function, *, steps: Steps = "all", replace: bool = False
) -> pd.DataFrame:
    """Calls a function on every checkpoint of some runs, and keeps the results with each run.

    `table`, `plot`, the report and a sweep's checks then have them like any other metric. Calling
    this again measures only the steps that are new.

    Args:
      path: A run, a sweep or a folder of runs, local or `gs://`. They may still be training.
      function: Takes a loaded `Run`, and returns numbers by name. It must give the same numbers
        each time, so fix the seed of anything random.
      steps: `all`, `latest`, a step or a list of steps. Step 0 is the initial weights, which `all`
        leaves out.
      replace: If stored results of the same names were computed otherwise, replace them. By default
        that is an error.

    Returns:
      A row for each run and step, with the columns `run`, `step` and the function's names.

    Raises:
      UserError: Some runs could not be measured. The results of all the others are kept.

    Example:
      def induction(run):
          return {"induction": run.head_scores()["induction"].max()}

      emergent_icl.measure("runs/grid", induction)
      emergent_icl.plot("runs/grid", "induction")
    """
    require(callable(function), f"measure needs a function of a loaded run, not {function!r:.80}.")
    measurement = Measurement(function, {"function": digests.of(function)})
    return over_runs(path, lambda run: [measurement], steps, save=True, replace=replace)


def over_runs(
    path: files.PathLike,
    plan: Callable[[Run], Sequence[Measurement]],
    steps: Steps,
    save: bool,
    replace: bool,
) -> pd.DataFrame:
    """As `measure`, for the measurements that `plan` returns for each run."""
    steps = _checked_steps(steps)
    folders = _find(path)
    shared = Shared(is_measurement=True)
    rows: list[dict[str, object]] = []
    failures: dict[RunDir, Exception] = {}
    for number, folder in enumerate(folders, start=1):
        label = f"Run {number} of {len(folders)}"
        try:
            if _has_yet_to_save(folder) and any(map(RunDir.saved_steps, folders)):
                log(f"{label} has no checkpoint yet: {folder.path}")
                continue
            log(f"{label}: {folder.path}")
            with naming_users_code():
                results = _RunMeasurer(folder, shared, steps, save, replace).results(plan)
        except Exception as error:  # It is raised once the other runs are done.
            failures[folder] = error
            if len(folders) > 1:
                log(f"{label} failed: {error}")
        else:
            rows += [{"run": str(folder.path), "step": s, **results[s]} for s in sorted(results)]
    if failures:
        raise UserError(_summary(failures, len(folders))) from next(iter(failures.values()))
    return pd.DataFrame(rows)


class _RunMeasurer:
    """Measures one run."""

    def __init__(
        self, folder: RunDir, shared: Shared, steps: Steps, save: bool, replace: bool
    ) -> None:
        self._folder = folder
        self._save = save
        self._replace = replace
        # The record is read before any weights, so that a writer notices a later restart.
        source = saved.open(folder.path)
        self._record = source.record
        self._saved_steps = folder.saved_steps()
        if isinstance(steps, str):
            require(self._saved_steps, f"{folder.path} has no checkpoint to measure.")
            self._steps = self._saved_steps if steps == "all" else self._saved_steps[-1:]
        else:
            self._steps = sorted(set(np.atleast_1d(steps).tolist()))  # type: ignore[arg-type]
            for step in set(self._steps) - {0, *self._saved_steps}:
                source.at(step)  # Raises an error that lists the steps.
        self._run = Run(source, self._steps[-1], shared)

    def results(self, plan: Callable[[Run], Sequence[Measurement]]) -> Results:
        """Returns the results at the chosen steps, whether stored or new."""
        merged: Results = {}
        for measurement in plan(self._run):
            found = self._stored(measurement) if self._save else self._unstored(measurement)
            for step in found.keys() & set(self._steps):
                merged.setdefault(step, {}).update(found[step])
        return merged

    def _unstored(self, measurement: Measurement) -> Results:
        return dict(self._compute(measurement, self._steps))

    def _stored(self, measurement: Measurement) -> Results:
        """Checks the stored results against the present code, and then adds what is missing."""
        writer = measurements.Writer(
            self._folder.path, measurement.definition, self._replace, self._record
        )
        add = functools.partial(self._add, writer, measurement)
        loadable = {0, *self._saved_steps}
        first = max(writer.steps & loadable, default=self._steps[-1])
        found = {first: self._at(measurement, first)}
        names = list(found[first])

        # Repeat each name's last stored step. A result that has another definition is taken over
        # only if all its steps repeat.
        redefined = writer.redefined(names)
        to_repeat = {step for name in redefined for step in writer.stored[name]}
        for name in writer.stored.keys() & names:
            to_repeat.add(max(writer.stored[name].keys() & loadable, default=first))
        problem = self._difference(writer, measurement, first, found[first])
        if not problem and to_repeat - loadable:
            problem = f"it came from other code, and step {min(to_repeat - loadable)} is gone"
        if not problem:
            for step, values in self._compute(measurement, to_repeat - {first}):
                found[step] = values
                if problem := self._difference(writer, measurement, step, values):
                    break
        require(
            self._replace or not problem,
            f"{self._folder.path} already has a result of this name that cannot be repeated: "
            f"{problem}. Give the new one another name, or replace the earlier one with "
            "replace=True or --replace. If the function draws random numbers, fix their seed.",
        )

        if problem or redefined:
            add(first, found.pop(first), replacing=True)
        for step, values in found.items():
            if not writer.has(step, values):
                add(step, values)
        missing = [step for step in self._steps if not writer.has(step, names)]
        for step, values in self._compute(measurement, missing):
            found[step] = values
            add(step, values)
        return writer.results([*names, *(name for values in found.values() for name in values)])

    def _compute(
        self, measurement: Measurement, steps: Iterable[int]
    ) -> Iterable[tuple[int, Values]]:
        """Yields results, the latest step first, since a check of that one covers the earlier."""
        ordered = sorted(steps, reverse=True)
        for step in tqdm.auto.tqdm(ordered, unit="checkpoint", leave=False, disable=None):
            try:
                yield step, self._at(measurement, step)
            except UserError:
                if step in (0, *self._folder.saved_steps()):
                    raise
                log(f"Step {step} is left out, since training has just deleted its checkpoint.")

    def _at(self, measurement: Measurement, step: int) -> Values:
        return measurements.numbers(measurement.function(self._run.at(step)))

    def _add(
        self,
        writer: measurements.Writer,
        measurement: Measurement,
        step: int,
        values: Values,
        replacing: bool = False,
    ) -> None:
        try:
            writer.add(step, values, replacing, measurement.chances)
        except OSError as error:
            raise UserError(
                f"Results cannot be written to {self._folder.path}: {error}. If it is read-only, "
                "measure a copy."
            ) from error

    @staticmethod
    def _difference(
        writer: measurements.Writer, measurement: Measurement, step: int, values: Values
    ) -> str:
        """Describes the first of a step's values that differs from the stored one, if any does."""
        for name, value in values.items():
            curve = writer.stored.get(name, {})
            if step in curve:
                scale = max((abs(one) for one in curve.values() if np.isfinite(one)), default=0)
                allowed = _ROUNDING * scale + measurement.slack(name)
                if not np.isclose(value, curve[step], rtol=0, atol=allowed, equal_nan=True):
                    return f"{name} at step {step} was {curve[step]:.6g}, and is now {value:.6g}"
        return ""


def _checked_steps(steps: Steps) -> Steps:
    if isinstance(steps, str) and steps in ("all", "latest"):
        return steps
    listed = list(steps) if isinstance(steps, Iterable) else [steps]
    require(
        listed and all(isinstance(step, int | np.integer) for step in listed),
        f"steps must be 'all', 'latest', a step or a list of steps, not {steps!r:.80}.",
    )
    return [int(step) for step in listed]


def _find(path: files.PathLike) -> list[RunDir]:
    is_file = files.is_pretrained(path)
    if not is_file:
        root = files.as_path(path)
        is_file = root.exists() and not root.is_dir()
    require(not is_file, f"{path} is one file. It has no other steps, and cannot keep results.")
    found = list(directory.find(root, _DEEPEST))
    if not found:
        raise UserError(
            f"{root} is neither a run nor a sweep, nor holds any: {directory.contents(root)}."
        )
    return found


def _has_yet_to_save(folder: RunDir) -> bool:
    """Whether a run has just started, or diverged before its first checkpoint."""
    return not folder.saved_steps() and folder.state(folder.config().steps) != "finished"


def _summary(failures: Mapping[RunDir, Exception], count: int) -> str:
    texts = {
        folder: str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        for folder, error in failures.items()
    }
    if count == 1:
        return next(iter(texts.values()))
    others = " The others are done." if len(failures) < count else ""
    lines = [f"{len(failures)} of {count} runs could not be measured.{others}"]
    lines += [f"{folder.path}: {text}" for folder, text in texts.items()][:_MOST_FAILURES_SHOWN]
    return "\n".join(lines)
