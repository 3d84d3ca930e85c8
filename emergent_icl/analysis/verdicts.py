"""Decides from a sweep's runs whether its claim is reproduced."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from emergent_icl.analysis.results import Study
from emergent_icl.training.sweeps import Check

MARGIN = 0.05
RULE = (
    "Each run is scored by its mean accuracy over the last fifth of training. A check compares two "
    "points by the difference of their means over seeds, with Welch's 90% interval (95% on each "
    f"side). It holds if the interval is above 0 and the difference is at least {MARGIN}; it fails "
    f"if the interval is below {MARGIN}. Against a fixed accuracy the margin is 0. Otherwise, or "
    "with runs unfinished, or with under two seeds on a side, it is open. Diverged runs are left "
    "out, and a group is represented by its best point. A claim is reproduced if every check "
    "holds, not reproduced if any fails, and otherwise inconclusive."
)


@dataclasses.dataclass(frozen=True)
class Side:
    """The window means of a point's seeds, or one fixed accuracy."""

    name: str
    values: Sequence[float]
    fixed: bool = False
    complete: bool = True

    @property
    def mean(self) -> float:
        return float(np.mean(self.values)) if self.values else math.nan

    def __str__(self) -> str:
        seeds = ", ".join(f"{value:.3f}" for value in self.values) or "no result"
        return self.name if self.fixed else f"{self.name} ({seeds})"


@dataclasses.dataclass(frozen=True)
class Comparison:
    evaluator: str
    higher: Side
    lower: Side
    interval: tuple[float, float]
    outcome: str  # holds, fails or open.

    @property
    def difference(self) -> float:
        return self.higher.mean - self.lower.mean


def compare(evaluator: str, higher: Side, lower: Side) -> Comparison:
    measured = [side for side in (higher, lower) if not side.fixed]
    if not all(side.complete and len(side.values) > 1 for side in measured):
        return Comparison(evaluator, higher, lower, (math.nan, math.nan), "open")
    counts = np.array([len(side.values) for side in measured])
    variances = np.array([np.var(side.values, ddof=1) for side in measured]) / counts
    reach = 0.0
    if variances.any():
        freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
        reach = float(stats.t.ppf(0.95, freedom) * math.sqrt(variances.sum()))
    difference, margin = higher.mean - lower.mean, MARGIN * (len(measured) == 2)
    low, high = difference - reach, difference + reach
    outcome = "holds" if low > 0 and difference >= margin else "fails" if high < margin else "open"
    return Comparison(evaluator, higher, lower, (low, high), outcome)


def comparisons(study: Study) -> list[Comparison]:
    return [
        compare(
            check.evaluator, _side(study, check, check.higher), _side(study, check, check.lower)
        )
        for check in study.sweep.checks
    ]


def verdict(compared: Sequence[Comparison]) -> str:
    outcomes = {comparison.outcome for comparison in compared}
    if "fails" in outcomes:
        return "not reproduced"
    return "reproduced" if outcomes == {"holds"} else "inconclusive"


def _side(study: Study, check: Check, name: str | float) -> Side:
    if not isinstance(name, str):
        return Side(f"{name:g}", [name], fixed=True)
    points = [point for point in study.sweep.points if name in (point.label, point.group)]
    states = {result.state for point in points for result in study.at(point)}
    sides = []
    for point in points:
        means = (result.window_mean(check.evaluator) for result in study.at(point))
        values = [mean for mean in means if not math.isnan(mean)]
        sides.append(Side(point.label, values, complete=states <= {"finished", "diverged"}))
    return max(sides, key=lambda side: side.mean if side.values else -1)
