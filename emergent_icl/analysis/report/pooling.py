"""Decides which runs are independent seeds of one experiment."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from emergent_icl import settings
from emergent_icl.analysis.report import results, words
from emergent_icl.analysis.report.results import Result, Values
from emergent_icl.errors import log
from emergent_icl.runs import identity
from emergent_icl.tasks.measures import TRAINING_LOSS
from emergent_icl.training.sweeps import Point

_STATES = ("finished", "diverged", "started", "new")  # From the most informative to the least.
_SEEDS = ("init_seed", "train_seed", "eval_seed")


@dataclasses.dataclass(frozen=True)
class SeedPool:
    """The runs of one point, which differ only in their seed.

    Attributes:
      variant: Names the data or code of these runs, if other runs with the same settings had other
        data or code.
    """

    point: Point
    runs: Sequence[Result]
    variant: str = ""

    @property
    def label(self) -> str:
        return words.noted(self.point.label, self.variant)

    @property
    def values(self) -> Values:
        """The settings of the first run."""
        return self.runs[0].values

    @property
    def diverged(self) -> str:
        """A note on how many of the runs diverged, if any did."""
        count = sum(run.state == "diverged" for run in self.runs)
        return f"{count} of {len(self.runs)} diverged" if count else ""

    def having(self, key: str) -> list[Result]:
        """Returns the runs that have measured a metric."""
        return [run for run in self.runs if key in run.curves]

    def scores(self, key: str) -> list[float]:
        """Returns each finished run's mean over the last fifth of training."""
        means = (run.window_mean(key) for run in self.having(key))
        return [mean for mean in means if not math.isnan(mean)]

    def mean(self, key: str) -> float:
        """Returns the mean of `scores`, or NaN if there are none."""
        return float(np.mean(self.scores(key) or math.nan))

    def copies(self, key: str) -> float:
        """Returns the mean share of the evaluator's queries that are copies."""
        return float(np.mean([run.copies(key) for run in self.having(key)] or 0))


def of_point(point: Point, runs: Sequence[Result]) -> list[SeedPool]:
    """Pools the runs of one point.

    Args:
      point: The point.
      runs: The runs that have its settings.

    Returns:
      One pool, unless the runs had different data, first weights or code. A run that repeats
      another is left out.
    """
    groups: list[list[Result]] = []
    for run in _without_repeats(runs):
        for group in groups:
            if all(_may_pool(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    if len(groups) == 1:
        return [SeedPool(point, groups[0])]
    firsts = [next(run for run in group if run.record) for group in groups]
    pools = []
    for number, (group, first) in enumerate(zip(groups, firsts), start=1):
        causes = {identity.difference(first.record, other.record) for other in firsts}
        numbered = [f"{cause} {number}" for cause in sorted(causes - {"", "data"})]
        pools.append(SeedPool(point, group, ", ".join([first.data, *numbered])))
    return pools


def labelled_by_data(pools: Sequence[SeedPool], varied: Sequence[str]) -> list[SeedPool]:
    """Adds its data to a pool's label, if another pool had other data for the same settings.

    That happens when a data file is changed between the runs of two points.

    Args:
      pools: All the pools of a study.
      varied: The settings that the study varies.

    Returns:
      The same pools.
    """
    started = [run for pool in pools for run in pool.runs if run.record]
    keys = [
        key
        for key in results.differing(started)
        if (key in varied or affects_results(key)) and _may_change_items(key)
    ]

    def data_settings(run: Result) -> tuple[object, ...]:
        return tuple(run.values.get(key) for key in keys)

    fingerprints = collections.defaultdict(set)
    for run in started:
        fingerprints[data_settings(run)].add(run.fingerprint)
    labelled = []
    for pool in pools:
        unexplained = (run for run in pool.runs if len(fingerprints[data_settings(run)]) > 1)
        data = next((run.data for run in unexplained if run.record), "")
        labelled.append(dataclasses.replace(pool, variant=pool.variant or data))
    return labelled


def affects_results(key: str) -> bool:
    """False for a setting that may change when a run resumes, such as `checkpoint_every`."""
    return key not in settings.SETTINGS or settings.SETTINGS[key].may_change != "on resuming"


def _without_repeats(runs: Sequence[Result]) -> list[Result]:
    """Keeps, of runs that repeat each other, the one that got furthest. Sorts them by seed."""
    kept: list[Result] = []
    for run in sorted(runs, key=lambda run: (_STATES.index(run.state), -len(run.rows))):
        original = next((other for other in kept if _is_same_training(run, other)), None)
        if original is None:
            kept.append(run)
        else:
            log(f"{run.folder} repeats {original.folder} step for step, so they count as one run.")
    return sorted(kept, key=lambda run: run.values["seed"])


def _is_same_training(first: Result, second: Result) -> bool:
    """Whether two runs of one point start from the same weights and see the same batches."""
    if _seed(first, "train_seed") != _seed(second, "train_seed") or not _may_pool(first, second):
        return False
    if any(affects_results(key) for key in results.differing([first, second]) if key not in _SEEDS):
        return False
    if _seed(first, "init_seed") == _seed(second, "init_seed"):
        return True
    # `init_seed` has no effect on a warm start that takes every weight, but for interventions.
    values = first.values
    if values["init_from"] and not values["init_modules"] and not values["interventions"]:
        return True
    return _have_equal_losses(first, second)


def _have_equal_losses(first: Result, second: Result) -> bool:
    """Whether the training losses are exactly equal, for as long as both runs have trained."""
    if TRAINING_LOSS not in first.curves or TRAINING_LOSS not in second.curves:
        return False
    losses = zip(first.curves[TRAINING_LOSS].values, second.curves[TRAINING_LOSS].values)
    return all(one == other for one, other in losses)


def _seed(run: Result, key: str) -> int:
    """Returns `init_seed` or `train_seed`, either of which follows `seed` unless it is set."""
    return run.values["seed"] if run.values[key] < 0 else run.values[key]


def _may_pool(first: Result, second: Result) -> bool:
    """Whether two runs of one point had the same data, first weights and code."""
    if not first.record or not second.record:
        return True
    if not identity.difference(first.record, second.record):
        return True
    # A setting that is tied to the seed, such as `data.split_seed`, makes runs differ by design.
    return any(affects_results(key) for key in results.differing([first, second]))


def _may_change_items(key: str) -> bool:
    """Whether a setting can change the data's fingerprint."""
    known = settings.SETTINGS.get(key)
    if known is None or not known.built_in or key in ("task", "data.exemplars"):
        return True
    # Stages never change the items, so neither does any other setting that a stage may change.
    return key.startswith("data.") and known.may_change != "in stages"
