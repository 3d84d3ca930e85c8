"""Reads what a work directory has measured so far, and reduces each curve to a few numbers."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import pandas as pd
from ml_collections import ConfigDict

from emergent_icl import files
from emergent_icl.errors import UserError
from emergent_icl.runs import directory, migrations
from emergent_icl.runs.checkpoints import Row
from emergent_icl.runs.directory import RunDir
from emergent_icl.training import manifests
from emergent_icl.training.sweeps import Plan, Point, Sweep


@dataclasses.dataclass(frozen=True)
class Result:
    """One run. Its `state` is new, started, diverged or finished."""

    point: Point
    folder: str
    config: ConfigDict
    state: str
    rows: Sequence[Row]
    record: directory.Record = dataclasses.field(default_factory=dict)

    @property
    def copied_queries(self) -> float:
        return self.rows[-1].get("icl/copied_queries", 0.0) if self.rows else 0.0

    @property
    def evaluators(self) -> list[str]:
        keys = self.rows[0] if self.rows else ()
        return [key.removesuffix("/accuracy") for key in keys if key.endswith("/accuracy")]

    def curve(self, evaluator: str) -> pd.Series:
        """Returns accuracy by step; it is empty if the run has none for this evaluator."""
        key = f"{evaluator}/accuracy"
        return pd.Series({row["step"]: row[key] for row in self.rows if key in row}, dtype=float)

    def chance(self, evaluator: str) -> float:
        """What a guess that ignores the query scores."""
        level = self._chances.get(evaluator)
        return math.nan if level is None else level

    @functools.cached_property
    def _chances(self) -> dict[str, float | None]:
        return migrations.chances(self.config, self.record)

    def window_mean(self, evaluator: str) -> float:
        """The mean over the last fifth of training, which only a finished run has."""
        curve = self.curve(evaluator)
        late = curve[5 * curve.index > 4 * self.config.steps]
        return float(late.mean()) if self.state == "finished" else math.nan

    def summary(self, evaluator: str) -> dict[str, float]:
        """Emergence is the first evaluation at least halfway from chance to perfect."""
        curve, chance = self.curve(evaluator), self.chance(evaluator)
        return {
            "chance": chance,
            "last_step": curve.index[-1],
            "final": curve.iloc[-1] if self.state == "finished" else math.nan,
            "window_mean": self.window_mean(evaluator),
            "peak": curve.max(),
            "peak_step": curve.idxmax(),
            "emergence_step": curve.index[curve >= (1 + chance) / 2].min(),
        }


@dataclasses.dataclass(frozen=True)
class Study:
    """A sweep and its results."""

    name: str
    sweep: Sweep
    results: Sequence[Result]

    def at(self, point: Point) -> list[Result]:
        return [result for result in self.results if result.point is point]


def collect(workdir: files.PathLike) -> list[Study]:
    """Reads every sweep in a directory. A single run counts as a sweep of one point."""
    root = files.as_path(workdir)
    if (run := RunDir(root)).exists():
        result = _result(root, Point("run", {}), ".", run.config())
        sweep = Sweep([result.point], title=root.name, show=result.evaluators)
        return [Study("run", sweep, [result])]
    plans = manifests.read_all(root)
    if not plans:
        raise UserError(f"{root} is neither a run nor a sweep: {directory.contents(root)}.")
    return [_study(root, plan) for plan in plans]


def table(studies: Sequence[Study]) -> pd.DataFrame:
    """Returns a row for each run and evaluator, and one without numbers for a run that has none."""
    records = [
        {**_identity(study, result), "state": result.state, "evaluator": name, **numbers}
        for study in studies
        for result in study.results
        for name, numbers in [(n, result.summary(n)) for n in result.evaluators] or [("", {})]
    ]
    numbers = ["chance", "last_step", "final", "window_mean", "peak", "peak_step", "emergence_step"]
    frame = pd.DataFrame(records)
    frame = frame.reindex(columns=[*(c for c in frame if c not in numbers), *numbers])
    return frame.astype({column: "Int64" for column in numbers if column.endswith("_step")})


def curves(studies: Sequence[Study]) -> pd.DataFrame:
    """Returns every measurement, one to a row."""
    return pd.DataFrame(
        {**_identity(study, result), "step": row["step"], "metric": key, "value": value}
        for study in studies
        for result in study.results
        for row in result.rows
        for key, value in row.items()
        if key != "step"
    )


def _identity(study: Study, result: Result) -> dict[str, object]:
    point, seed = result.point.label, result.config.seed
    return {"sweep": study.name, "point": point, "seed": seed, "folder": result.folder}


def _study(root: files.Path, plan: Plan) -> Study:
    found = [_result(root, m.point, m.folder, m.config) for m in plan.members]
    return Study(plan.name, plan.sweep, found)


def _result(root: files.Path, point: Point, folder: str, config: ConfigDict) -> Result:
    run = RunDir(root / folder)
    if not run.exists():
        return Result(point, folder, config, "new", [])
    record, holder = run.record(), f"The sweep's {run.path} holds a run"
    directory.require_same_config(run.config(), config, holder, record, run.reached())
    # Another sweep that shares this run may have trained it for longer.
    rows = [row for row in migrations.rows(record, run.metrics()) if row["step"] <= config.steps]
    return Result(
        point, folder, config, directory.state_of(record, rows, config.steps), rows, record
    )
