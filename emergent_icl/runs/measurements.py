"""Results that are measured on a run's checkpoints afterwards, kept in its folder `measured`.

Each `Writer` appends to a file of its own, so it needs no lock against training or other writers.
A line of the file has a step's values, their definition, and the start that trained that step.
Nothing is deleted. Readers pass over a value if its step has been trained again since, or if a
later line has replaced its name or given it another definition.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, SupportsFloat, TypedDict, cast

import numpy as np

from emergent_icl import settings
from emergent_icl.errors import UserError, log, require
from emergent_icl.runs import rows, starts
from emergent_icl.runs.rows import Row
from emergent_icl.storage import files

Curves = dict[str, dict[int, float]]  # By name, and then by step.

FOLDER = "measured"
_FILE_NAME = re.compile(r"[0-9]+-[0-9a-f]+\.jsonl")  # A serial number, and a random part.
_TABLE_COLUMNS = ("run", "point", "state")


class _Entry(TypedDict):
    """One line of a file."""

    step: int
    trained_by: str
    definition: object
    values: dict[str, float]
    replaces: NotRequired[bool]  # It hides all the earlier values of its names.
    chances: NotRequired[dict[str, float | None]]  # By evaluator.


class Writer:
    """Adds results of one definition to a run, which may be training meanwhile.

    Make the writer before loading the weights that it will describe. Then a result cannot be
    attached to other weights, even if the run is rewound in between.

    Example:
      writer = Writer(path, {"function": "weight_norm", "digest": "4be1"})
      for step in steps:
          if step not in writer.steps:
              writer.add(step, {"norm": weight_norm(emergent_icl.load(path, step))})

    Attributes:
      steps: The steps that already have results under this definition.
      stored: The run's results under any definition, by name and then by step.
    """

    def __init__(
        self,
        run: files.Path,
        definition: object,
        replace: bool = False,
        record: Mapping[str, Any] | None = None,
    ) -> None:
        """Reads what the run holds, and writes nothing yet.

        Args:
          run: The run directory.
          definition: JSON that says how the results are computed, such as the test settings or a
            digest of a function.
          replace: Whether a name may be taken over from another definition. That hides the
            name's earlier results at every step.
          record: The run's run.json, if that was read before the weights and this was not.
        """
        require((run / "run.json").exists(), f"{run} is not a run directory.")
        self._run = run
        self._definition = json.loads(json.dumps(definition))
        self._replace = replace
        self._record = record or files.read_json(run / "run.json")
        self._training_names = {"step", "train/loss"}
        for row in rows.read(run / "metrics.jsonl")[0]:
            self._training_names.update(row)

        paths = _paths(run)
        entries = _entries(paths, self._record)
        self._definitions = _definitions(entries)
        self.stored = _curves(entries)
        self.steps = {
            step for name in self.stored if self._owns(name) for step in self.stored[name]
        }
        serial = _serial(paths[-1]) + 1 if paths else 1
        self._path = run / FOLDER / f"{serial:04d}-{os.urandom(6).hex()}.jsonl"

    def has(self, step: int, names: Iterable[str]) -> bool:
        """Returns whether a step has all these results, under this definition."""
        return all(self._owns(name) and step in self.stored[name] for name in names)

    def redefined(self, names: Iterable[str]) -> list[str]:
        """Returns those of the names that are stored under another definition."""
        return [name for name in names if name in self.stored and not self._owns(name)]

    def results(self, names: Iterable[str]) -> dict[int, dict[str, float]]:
        """Returns the stored values of some names, by step."""
        return _by_step({name: self.stored[name] for name in names})

    def add(
        self,
        step: int,
        values: Mapping[str, SupportsFloat],
        replacing: bool = False,
        chances: Mapping[str, float | None] | None = None,
    ) -> None:
        """Stores a step's results, all of them or none.

        Args:
          step: The step of the weights that were measured.
          values: Numbers by name.
          replacing: Hide these names' earlier results at every step, whatever their definition.
          chances: The level of chance of each evaluator among the names.

        Raises:
          UserError: A value is not a number, a name is taken, or the step was trained again after
            this writer was made.
          OSError: The run cannot be written to.
        """
        floats = numbers(values)
        for name in floats:
            self._require_free(name, replacing)
        trained_by = starts.trained_by(self._record, step)
        require(
            trained_by == starts.trained_by(files.read_json(self._run / "run.json"), step),
            f"{self._run} was restarted before step {step} while it was being measured. Measure "
            "it again.",
        )
        entry = _Entry(
            step=int(step), trained_by=trained_by, definition=self._definition, values=floats
        )
        if replacing:
            entry["replaces"] = True
        if chances:
            entry["chances"] = dict(chances)
        files.append(self._path, rows.to_line(entry))
        _apply(entry, self.stored, self._definitions)
        self.steps.add(int(step))

    def _owns(self, name: str) -> bool:
        return name in self._definitions and _same(self._definitions[name], self._definition)

    def _require_free(self, name: str, replacing: bool) -> None:
        require(
            name not in self._training_names,
            f"Training records {name!r} in {self._run}. Give the new result another name.",
        )
        require(
            name not in _TABLE_COLUMNS and name not in settings.SETTINGS,
            f"{name!r} is one of `table`'s own columns. Give the new result another name.",
        )
        require(
            not any(key.startswith(f"{name}/") for key in (*self._training_names, *self.stored)),
            f"{name!r} already stands for that evaluator's metrics. Give the result another name.",
        )
        earlier = self._definitions.get(name, self._definition)
        require(
            self._replace or replacing or _same(earlier, self._definition),
            f"{self._run} has {name!r} under another definition: {json.dumps(earlier)} there, "
            f"{json.dumps(self._definition)} here. Give the new result another name, or replace "
            "the earlier one.",
        )


def read(run: files.Path, record: Mapping[str, Any]) -> list[Row]:
    """Returns a run's measured results: a row for each step that has any, by rising step.

    Args:
      run: The run directory.
      record: The content of its run.json.
    """
    by_step = _by_step(_curves(_entries(_paths(run), record)))
    return [{"step": step, **by_step[step]} for step in sorted(by_step)]


def definitions(run: files.Path, record: Mapping[str, Any]) -> dict[str, object]:
    """Returns the definition of each name that `read` gives. Arguments are as in `read`.

    Runs may be pooled on a name only if they agree on its definition.
    """
    return _definitions(_entries(_paths(run), record))


def chances(run: files.Path, record: Mapping[str, Any]) -> dict[str, float | None]:
    """Returns the level of chance of each evaluator that was added. Arguments are as in `read`."""
    entries = _entries(_paths(run), record)
    return {name: level for entry in entries for name, level in entry.get("chances", {}).items()}


def merge(training: list[Row], measured: list[Row]) -> list[Row]:
    """Joins rows by step. If training has come to use a measured name, the name is training's.

    >>> merge([{"step": 2, "a": 1.0}], [{"step": 0, "a": 5.0, "b": 3.0}, {"step": 2, "b": 4.0}])
    [{'step': 0, 'b': 3.0}, {'step': 2, 'a': 1.0, 'b': 4.0}]
    """
    training_names = {name for row in training for name in row}
    by_step = {row["step"]: dict(row) for row in training}
    for row in measured:
        step = row["step"]
        for name, value in row.items():
            if name != "step" and name not in training_names:
                by_step.setdefault(step, {"step": step})[name] = value
    return [by_step[step] for step in sorted(by_step)]


def _paths(run: files.Path) -> list[files.Path]:
    """Returns the writers' files, oldest first."""
    paths = [path for path in files.children(run / FOLDER) if _FILE_NAME.fullmatch(path.name)]
    return sorted(paths, key=_serial)


def _serial(path: files.Path) -> int:
    return int(path.name.partition("-")[0])


def _entries(paths: list[files.Path], record: Mapping[str, Any]) -> list[_Entry]:
    """Returns the entries that describe the run's present weights, oldest first."""
    entries = []
    for path in paths:
        lines, undamaged = rows.read(path)
        complete = [cast(_Entry, line) for line in lines if line.keys() >= _Entry.__required_keys__]
        if not undamaged or len(complete) < len(lines):
            log(f"{path} has damaged lines, which are passed over.")
        for entry in complete:
            if entry["trained_by"] == starts.trained_by(record, entry["step"]):
                entries.append(entry)
    return entries


def _definitions(entries: list[_Entry]) -> dict[str, object]:
    """Returns the latest definition of each name."""
    return {name: entry["definition"] for entry in entries for name in entry["values"]}


def _curves(entries: list[_Entry]) -> Curves:
    """Returns the values that no later entry hides."""
    curves: Curves = {}
    definitions: dict[str, object] = {}
    for entry in entries:
        _apply(entry, curves, definitions)
    return curves


def _apply(entry: _Entry, curves: Curves, definitions: dict[str, object]) -> None:
    """Adds an entry to the curves and the definitions that the entries before it gave."""
    for name, value in entry["values"].items():
        continues = name in curves and _same(definitions[name], entry["definition"])
        if entry.get("replaces") or not continues:
            curves[name] = {}
        curves[name][entry["step"]] = value
        definitions[name] = entry["definition"]


def _by_step(curves: Curves) -> dict[int, dict[str, float]]:
    by_step: dict[int, dict[str, float]] = {}
    for name, curve in curves.items():
        for step, value in curve.items():
            by_step.setdefault(step, {})[name] = value
    return by_step


def _same(first: object, second: object) -> bool:
    """Compares definitions as JSON, in which NaN equals NaN, and true is not 1."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def numbers(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    """Returns a function's result as floats. Raises UserError unless it is numbers by name."""
    require(
        isinstance(values, Mapping) and values,
        f"Results must be numbers by name, such as {{'norm': 1.5}}, not {values!r:.80}.",
    )
    floats = {}
    for name, value in values.items():
        require(isinstance(name, str) and name, f"A result's name must be text, not {name!r}.")
        is_scalar = hasattr(value, "__float__") and np.asarray(value).ndim == 0
        if not is_scalar or not np.can_cast(np.asarray(value).dtype, np.float64, "same_kind"):
            raise UserError(f"The result {name!r} must be one real number, not {value!r:.80}.")
        floats[name] = float(value)
    return floats
