"""One run's settings and curves, as a report reads them."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import log
from emergent_icl.runs import directory, measurements, migrations
from emergent_icl.runs.checkpoints import Row
from emergent_icl.runs.directory import Record, RunDir
from emergent_icl.tasks import measures
from emergent_icl.training.timetable import Timetable

Values = Mapping[str, Any]  # Settings by dotted key.
Steps = TypeVar("Steps", float, np.ndarray)


class Curve(NamedTuple):
    """The steps at which a metric was measured, in order, and its values there."""

    steps: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Result:
    """One run.

    Attributes:
      folder: Where it is, as the report names it.
      values: Its settings.
      rows: Its metrics. A row may lack any key but `step`.
      record: Its run.json, which is empty until the run starts.
      definitions: For each metric that was measured after training, how it was defined, as JSON.
    """

    folder: str
    values: Values
    rows: Sequence[Row] = ()
    record: Record = dataclasses.field(default_factory=dict)
    definitions: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def state(self) -> str:
        """One of `new`, `started`, `diverged` and `finished`."""
        if not self.record:
            return "new"
        return directory.state_of(self.record, self.rows, self.values["steps"])

    @property
    def fingerprint(self) -> str:
        return self.record.get("data", {}).get("fingerprint", "")

    @property
    def data(self) -> str:
        """Names its data: the path or source, and after `#` the start of the fingerprint."""
        facts = self.record.get("data", {})
        place = facts.get("path") or facts.get("source") or ""
        return f"{place} #{self.fingerprint[:8]}".strip() if self.fingerprint else place

    @functools.cached_property
    def metrics(self) -> dict[str, measures.Metric]:
        """What each key of its rows is."""
        keys = (key for row in self.rows for key in row)
        return measures.describe(keys, self.record.get("measures"))

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """The curve of each metric that has a value."""
        steps = np.array([row["step"] for row in self.rows])
        curves = {}
        for key in self.metrics:
            values = np.array([row.get(key) for row in self.rows], float)
            measured = ~np.isnan(values)
            if measured.any():
                curves[key] = Curve(steps[measured], values[measured])
        return curves

    def time(self, steps: Steps, unit: str) -> Steps:
        """Converts steps to the unit `steps` or `sequences`."""
        return steps if unit == "steps" else steps * self.values["batch_size"]

    def chance(self, key: str) -> float:
        """Returns an accuracy's level of chance, or NaN if the metric has none."""
        metric = self.metrics[key]
        level = self.record["chances"].get(metric.evaluator)
        return level if metric.measure.is_accuracy and level is not None else math.nan

    def copies(self, key: str) -> float:
        """Returns the share of the evaluator's queries that repeat an item of their context."""
        curve = self.curves.get(self.metrics[key].copies_key)
        return float(curve.values.max()) if curve else 0.0

    def untrained(self, key: str) -> float:
        """Returns a metric's value for the run's first weights, or NaN if that was not measured."""
        steps, values = self.curves[key]
        if steps[0] == 0:
            return float(values[0])
        return self.record.get("untrained", {}).get(key, math.nan)

    def direction(self, key: str) -> float:
        """Returns 1 if higher is better and -1 if lower is, or else the sign of the change."""
        better = self.metrics[key].measure.better
        if better:
            return 1 if better == "higher" else -1
        values = self.curves[key].values
        start = values[0] if math.isnan(self.untrained(key)) else self.untrained(key)
        return np.sign(values[-1] - start)

    def final(self, key: str) -> float:
        """Returns the value at the last step of a finished run, and otherwise NaN."""
        steps, values = self.curves[key]
        ended = self.state == "finished" and steps[-1] == self.values["steps"]
        return float(values[-1]) if ended else math.nan

    def window_mean(self, key: str) -> float:
        """Returns the mean over the last fifth of a finished run, and otherwise NaN.

        A run is evaluated and saved at its last step, so one that was extended has extra rows at
        its former ends. Those are left out, which gives it the mean of an unbroken run.
        """
        if self.state != "finished":
            return math.nan
        in_window = self._late_checkpoints if key in self.definitions else self._late_evaluations
        steps, values = self.curves[key]
        late = values[np.isin(steps, list(in_window))]
        return float(late.mean()) if len(late) else math.nan

    @functools.cached_property
    def _late_evaluations(self) -> set[int]:
        return set(filter(self._timetable.evaluates, self._late_steps))

    @functools.cached_property
    def _late_checkpoints(self) -> set[int]:
        return set(filter(self._timetable.saves, self._late_steps))

    @property
    def _late_steps(self) -> list[int]:
        """The steps of its rows in the last fifth of training."""
        steps = (int(row["step"]) for row in self.rows)
        return [step for step in steps if 5 * step > 4 * self.values["steps"]]

    @functools.cached_property
    def _timetable(self) -> Timetable:
        top_level = {key: value for key, value in self.values.items() if "." not in key}
        return Timetable(ConfigDict(top_level))


def read(run: RunDir, folder: str) -> Result:
    """Reads a run's text files, and none of its checkpoints. The report calls it `folder`."""
    record, saved = run.opened()
    saved = migrations.values(record, saved)
    seed = saved.pop("seed")
    values = {**_completed(json.dumps(saved)), "seed": seed}
    definitions = {
        key: json.dumps(definition, sort_keys=True)
        for key, definition in measurements.definitions(run.path, record).items()
    }
    if definitions:
        chances = measurements.chances(run.path, record) | record["chances"]
        record = {**record, "chances": chances}
    return Result(folder, values, run.metrics(), record, definitions)


def with_definitions_apart(runs: Sequence[Result]) -> list[Result]:
    """Numbers a metric that the runs have measured in different ways: `norm #1`, `norm #2`.

    Then no column, curve or check mixes two definitions.
    """
    distinct: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for run in runs for key in run.definitions):
        # A run that measured it during training has no definition, which counts as one more.
        found = dict.fromkeys(run.definitions.get(key, "") for run in runs if key in run.metrics)
        if len(found) > 1:
            distinct[key] = list(found)
            log(f"The runs define {key} in {len(found)} ways, kept apart as '{key} #1' and so on.")
    return [_numbered(run, distinct) for run in runs] if distinct else list(runs)


def differing(runs: Sequence[Result]) -> list[str]:
    """Returns the settings in which runs differ, other than the seed."""
    keys = dict.fromkeys(key for run in runs for key in run.values if key != "seed")
    return [key for key in keys if len({run.values.get(key) for run in runs}) > 1]


def _numbered(run: Result, distinct: Mapping[str, Sequence[str]]) -> Result:
    """Adds to each key of `distinct` the place of the run's definition among those listed."""
    names = {key: key for key in ("step", *run.metrics)}
    for key in distinct.keys() & run.metrics.keys():
        names[key] = f"{key} #{1 + distinct[key].index(run.definitions.get(key, ''))}"
    rows = [{names[key]: value for key, value in row.items()} for row in run.rows]
    definitions = {names.get(key, key): text for key, text in run.definitions.items()}
    return dataclasses.replace(run, rows=rows, definitions=definitions)


@functools.lru_cache(maxsize=16)
def _completed(config: str) -> Values:
    """Fills in a saved config's defaults. That is slow, so a point's seeds share the result."""
    return settings.flatten(settings.restored(json.loads(config)))
