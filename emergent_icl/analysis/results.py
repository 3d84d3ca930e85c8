"""Reads what a work directory has measured so far, and reduces each curve to a few numbers."""

import dataclasses
import math
from collections.abc import Sequence

import pandas as pd
from ml_collections import ConfigDict

from emergent_icl import config as settings
from emergent_icl import files
from emergent_icl.data import kinds
from emergent_icl.errors import UserError
from emergent_icl.training import rundir
from emergent_icl.training.rundir import Row, RunDir
from emergent_icl.training.sweeps import Check, Point, Sweep


@dataclasses.dataclass(frozen=True)
class Result:
    """One run. Its `state` is new, started, diverged or finished."""

    point: Point
    folder: str
    config: ConfigDict
    state: str
    rows: Sequence[Row]
    num_labels: int = 0
    copied_queries: float = 0.0

    @property
    def evaluators(self) -> list[str]:
        keys = self.rows[0] if self.rows else ()
        return [key.removesuffix("/accuracy") for key in keys if key.endswith("/accuracy")]

    def curve(self, evaluator: str) -> pd.Series:
        """Returns accuracy by step; it is empty if the run has none for this evaluator."""
        key = f"{evaluator}/accuracy"
        return pd.Series({row["step"]: row[key] for row in self.rows if key in row}, dtype=float)

    def chance(self, evaluator: str) -> float:
        """What a uniform guess scores, among the labels that the evaluator allows."""
        if f"{evaluator}/open_accuracy" in self.rows[0]:
            return 1 / self.config.data.ways
        lenient = tuple(name for name, kind in kinds.KINDS.items() if kind.any_own_label)
        right = self.config.data.labels_per_class if evaluator.startswith(lenient) else 1
        return right / self.num_labels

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
    manifests = sorted((root / "sweeps").glob("*.json"), key=lambda path: path.name)
    if not manifests:
        raise UserError(f"{root} is neither a run nor a sweep: {rundir.contents(root)}.")
    return [_study(root, path) for path in manifests]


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


def _study(root: files.Path, path: files.Path) -> Study:
    fields = files.read_json(path)
    points, results = [], []
    for entry in fields.pop("points"):
        points.append(Point(entry["label"], {}, entry["group"]))
        for run in entry["runs"]:
            config = settings.complete({**entry["config"], "seed": run["seed"]})
            results.append(_result(root, points[-1], run["folder"], config))
    fields["checks"] = [Check(**check) for check in fields["checks"]]
    return Study(path.stem, Sweep(points, **fields), results)


def _result(root: files.Path, point: Point, folder: str, config: ConfigDict) -> Result:
    directory = RunDir(root / folder)
    if not directory.exists():
        return Result(point, folder, config, "new", [])
    holder = f"The sweep's {directory.path} holds a run"
    rundir.require_same_config(directory.config(), config, holder)
    record = directory.record()
    # Another sweep that shares this run may have trained it for longer.
    rows = [row for row in directory.metrics() if row["step"] <= config.steps]
    state = "finished" if rows and rows[-1]["step"] == config.steps else "started"
    if record.get("diverged_by_step", math.inf) <= config.steps:
        state = "diverged"
    data = record["data"]
    return Result(point, folder, config, state, rows, data["num_labels"], data["copied_queries"])
