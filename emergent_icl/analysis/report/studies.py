"""Gathers the runs in a directory into studies: one for each sweep, or one for separate runs."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Sequence

from emergent_icl import plots, settings
from emergent_icl.analysis.report import pooling, results, words
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.results import Result, Values
from emergent_icl.errors import require, suggestion
from emergent_icl.runs import directory, saved
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files
from emergent_icl.tasks import measures
from emergent_icl.training.sweeping import manifests
from emergent_icl.training.sweeps import Plan, Point, Sweep

UNLISTED = "runs.unlisted"  # The study of runs that lie beside sweeps and belong to none.
_DEEPEST = 8  # How many folders deep runs are looked for.
_MOST_SHOWN = 4  # The most metrics that are drawn unasked.


@dataclasses.dataclass(frozen=True)
class Study:
    """A sweep and its results.

    Attributes:
      varied: The settings in which its points may differ.
      requested: Metrics to show, in place of those that the sweep chooses.
    """

    name: str
    sweep: Sweep
    pools: Sequence[SeedPool]
    varied: Sequence[str]
    requested: Sequence[str] = ()

    @functools.cached_property
    def runs(self) -> list[Result]:
        return [run for pool in self.pools for run in pool.runs]

    @functools.cached_property
    def seeds(self) -> int:
        """The number of runs of the point that has the most."""
        return max(len(pool.runs) for pool in self.pools)

    @property
    def states(self) -> str:
        """Says how many runs are in each state."""
        counts = collections.Counter(run.state for run in self.runs)
        return ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))

    @functools.cached_property
    def metrics(self) -> dict[str, measures.Metric]:
        """Each metric that some run has measured."""
        return {key: run.metrics[key] for run in self.runs for key in run.curves}

    @functools.cached_property
    def main_results(self) -> list[str]:
        """The keys of the metrics that are neither details nor references."""
        return [key for key, metric in self.metrics.items() if metric.is_result]

    @functools.cached_property
    def shown(self) -> list[str]:
        """The keys of the metrics to draw."""
        requested = self._measured(self.requested)
        if requested:
            return requested
        shown = self._measured([*self.sweep.show, *(c.evaluator for c in self.sweep.checks)])
        if not shown or tuple(self.sweep.show) == Sweep.show:
            # The sweep has not chosen. Add a few, but not all of the paper's further evaluators.
            leading = self._leading()
            others = [key for key in leading if self.metrics[key].evaluator not in plots.TITLES]
            unasked = [key for key in others if key not in shown]
            shown += unasked[: max(0, _MOST_SHOWN - len(shown))]
            shown = shown or leading[:_MOST_SHOWN]
        return shown or self._measured([measures.TRAINING_LOSS])

    @property
    def departed(self) -> str:
        """Says why the sweep's claim is not judged, if its runs are not at the claim's settings."""
        if not self.sweep.departures:
            return ""
        recipe = self.sweep.recipe or "its config"
        return f"Departs from {recipe} in {', '.join(self.sweep.departures)}"

    def key(self, given: str) -> str:
        """Returns the key of a metric that a user has named, such as `icl/accuracy` for `icl`."""
        return measures.full_key(given, self.metrics)

    def published(self, pool: SeedPool, key: str) -> float:
        """Returns the published value of a point's metric, or NaN if there is none."""
        published = self.sweep.published
        values = published.get(pool.point.label) or published.get(pool.point.group, {})
        return {self.key(name): value for name, value in values.items()}.get(key, math.nan)

    def _measured(self, names: Iterable[str]) -> list[str]:
        keys = dict.fromkeys(map(self.key, names))
        return [key for key in keys if key in self.metrics]

    def _leading(self) -> list[str]:
        """Returns each evaluator's first main result, and then those of the `metrics` setting."""
        firsts: dict[str, str] = {}
        for key in self.main_results:
            firsts.setdefault(self.metrics[key].evaluator or key, key)
        own = {name for run in self.runs for name in run.values["metrics"]}
        of_own = [key for key in self.main_results if self.metrics[key].name in own]
        return list(dict.fromkeys([*firsts.values(), *of_own]))


def collect(workdir: files.PathLike) -> list[Study]:
    """Returns a study for each sweep in a directory. Without sweeps, its runs are one study."""
    root = files.as_path(workdir)
    plans = manifests.read_all(root)
    if not plans:
        runs = [results.read(run, os.path.relpath(run.path, root)) for run in _find(root)]
        study = of_runs(runs, "run" if RunDir(root).exists() else "runs")
        return [dataclasses.replace(study, sweep=dataclasses.replace(study.sweep, title=root.name))]
    studies = [_of_plan(root, plan) for plan in plans]
    listed = {str(root / member.folder) for plan in plans for member in plan.members}
    unlisted = [run for run in directory.find(root, _DEEPEST) if str(run.path) not in listed]
    if unlisted:
        runs = [results.read(run, os.path.relpath(run.path, root)) for run in unlisted]
        studies.append(of_runs(runs, UNLISTED))
    return studies


def read_runs(paths: Iterable[files.PathLike]) -> list[Result]:
    """Reads runs, sweeps, folders and exported files. A run that is named twice is read once."""
    runs = {}
    for path in paths:
        if is_file(path):
            file = saved.open(path)
            values = settings.flatten(file.config)
            runs[_real_path(file.path)] = Result(str(path), values, file.metrics, file.record)
        else:
            for run in _find(files.as_path(path)):
                runs[_real_path(run.path)] = results.read(run, str(run.path))
    return list(runs.values())


def is_file(path: files.PathLike) -> bool:
    """Whether a path names one file of weights, and not a directory."""
    if files.is_pretrained(path):
        return True
    return files.as_path(path).exists() and not files.as_path(path).is_dir()


def of_runs(runs: Sequence[Result], name: str) -> Study:
    """Makes a study of any runs. Those that have the same settings are one point."""
    differing = results.differing(runs)
    varied = [key for key in differing if key == "steps" or pooling.affects_results(key)]
    by_settings = collections.defaultdict(list)
    for run in results.with_definitions_apart(runs):
        by_settings[tuple(map(run.values.get, varied))].append(run)
    pools = []
    for values, seeds in by_settings.items():
        changes = dict(zip(varied, values))
        label = ", ".join(f"{key}={words.value(value)}" for key, value in changes.items())
        pools += pooling.of_point(Point(label or name, changes), seeds)
    sweep = Sweep([pool.point for pool in pools], axis=", ".join(varied))
    return Study(name, sweep, pooling.labelled_by_data(pools, varied), varied)


def require_measured(studies: Sequence[Study], name: str) -> None:
    """Raises UserError unless some run has measured the metric that a user has named."""
    known = dict.fromkeys(metric.short for study in studies for metric in study.metrics.values())
    require(
        any(study.key(name) in study.metrics for study in studies),
        f"No run has measured {name!r}.{suggestion(str(name), known)} "
        f"The runs have: {', '.join(known) or 'no metrics yet'}.",
    )


def _find(root: files.Path) -> list[RunDir]:
    found = {_real_path(run.path): run for run in directory.find(root, _DEEPEST)}
    require(
        found, f"{root} is neither a run nor a sweep, nor holds any: {directory.contents(root)}."
    )
    return list(found.values())


def _real_path(path: files.Path) -> str:
    return str(path) if files.is_remote(path) else os.path.realpath(path)


def _of_plan(root: files.Path, plan: Plan) -> Study:
    runs = []
    point_settings = {}
    for member in plan.members:
        label = member.point.label
        if label not in point_settings:
            point_settings[label] = settings.flatten(member.point_config)
        planned = {**point_settings[label], "seed": member.seed, **member.seed_values}
        runs.append(_read_planned(root, member.folder, planned))
    by_label = collections.defaultdict(list)
    for member, run in zip(plan.members, results.with_definitions_apart(runs)):
        by_label[member.point.label].append(run)
    pools = []
    for point in plan.sweep.points:
        if point.label in by_label:
            pools += pooling.of_point(point, by_label[point.label])
    sweep = plan.sweep
    if sweep.departures:  # The published values are for other settings.
        sweep = dataclasses.replace(sweep, published={})
    varied = manifests.varied(plan)
    return Study(plan.name, sweep, pooling.labelled_by_data(pools, varied), varied)


def _read_planned(root: files.Path, folder: str, planned: Values) -> Result:
    """Reads a sweep's run, and raises UserError if it does not have the `planned` settings."""
    run = RunDir(root / folder)
    if not run.exists():
        return Result(folder, planned)
    found = results.read(run, folder)
    # Another sweep that shares this run may have trained it for longer.
    rows = [row for row in found.rows if row["step"] <= planned["steps"]]
    if found.values != planned:
        directory.require_same_config(
            settings.restored(found.values),
            settings.restored(planned),
            f"The sweep's {run.path} holds a run",
            found.record,
            rows[-1]["step"] if rows else 0,
        )
    values = {**planned, **found.values, "steps": planned["steps"], "stages": planned["stages"]}
    return dataclasses.replace(found, values=values, rows=rows)
