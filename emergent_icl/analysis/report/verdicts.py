"""Decides from a sweep's runs whether its claim is reproduced."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from emergent_icl.analysis.report import crossings, intervals, words
from emergent_icl.analysis.report.crossings import Crossing
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.studies import Study
from emergent_icl.tasks import measures

MARGIN = 0.05  # The least difference between two points that counts, unless a check sets another.


@dataclasses.dataclass(frozen=True)
class Side:
    """A point's value for each seed, or one fixed number.

    Attributes:
      fixed: Whether it is a fixed number.
      complete: Whether all its runs have ended and have a value. If not, its check stays open.
      latest: For times to learn, the latest that each can be. `values` are then the earliest.
      copies: The share of the queries that are copies.
      diverged: A note on the seeds that diverged.
    """

    name: str
    values: Sequence[float]
    fixed: bool = False
    complete: bool = True
    latest: Sequence[float] | None = None
    copies: float = 0.0
    diverged: str = ""

    @property
    def censored(self) -> int:
        """The number of runs whose time to learn is not known exactly."""
        return sum(map(math.isinf, self.latest or ()))

    @property
    def mean(self) -> float:
        """The mean over seeds, which is geometric for times. It is NaN if any time is unknown."""
        if not self.values or (self.latest and not all(self.values)):
            return math.nan
        if self.latest:
            return float(np.exp(np.log(self.values).mean()))
        return float(np.mean(self.values))

    @property
    def seeds(self) -> str:
        """Each seed's value, as text."""
        if self.latest:
            each = "; ".join(map(crossings.text, self.values, self.latest))
        else:
            each = ", ".join(map(words.score, self.values))
        return "; ".join(filter(None, [each, self.diverged])) or "no result"

    def __str__(self) -> str:
        if self.fixed:
            return self.name
        return words.noted(self.name, self.seeds, measures.copies_note(self.copies))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One check, applied to the runs.

    Attributes:
      evaluator: The metric, as the check names it.
      higher_points: The points of the side that should be higher. A group has several.
      lower_points: The points of the side that should be lower.
      margin: The least difference that counts.
      crossing: For a check on times to learn. The difference and its interval are then ratios.
      best_is_highest: Whether a group's best point is its highest or its lowest.
    """

    evaluator: str
    higher_points: Sequence[Side]
    lower_points: Sequence[Side]
    margin: float
    crossing: Crossing | None = None
    best_is_highest: bool = True

    @property
    def higher(self) -> Side:
        return self._best(self.higher_points)

    @property
    def lower(self) -> Side:
        return self._best(self.lower_points)

    @property
    def difference(self) -> float:
        if self.crossing:
            return self.higher.mean / self.lower.mean
        return self.higher.mean - self.lower.mean

    @property
    def amount(self) -> str:
        """The difference as text. With censored runs, a ratio is only a bound."""
        if not self.crossing:
            return words.score(self.difference)
        if math.isnan(self.difference) or (self.higher.censored and self.lower.censored):
            return "-"
        ratio = f"{self.difference:.2f} times"
        if self.higher.censored:
            return f"at least {ratio}"
        return f"at most {ratio}" if self.lower.censored else ratio

    @functools.cached_property
    def interval(self) -> tuple[float, float]:
        """The 90% interval of the difference. It is NaN if the runs give none."""
        if not all(side.complete for side in (*self.higher_points, *self.lower_points)):
            return math.nan, math.nan
        low, high = intervals.between_best(
            [self._sample(side) for side in self.higher_points],
            [self._sample(side) for side in self.lower_points],
            self.best_is_highest,
        )
        if math.isinf(low) and math.isinf(high):
            return math.nan, math.nan
        if self.crossing:
            return float(np.exp(low)), float(np.exp(high))
        return low, high

    @property
    def outcome(self) -> str:
        """One of `holds`, `fails` and `open`."""
        low, high = self.interval
        no_difference = 1 if self.crossing else 0
        is_certain = low > no_difference + min(self.margin, 0)
        if is_certain and self.difference >= no_difference + self.margin:
            return "holds"
        return "fails" if high < no_difference + self.margin else "open"

    @property
    def remark(self) -> str:
        """Says how many seeds an open check against a fixed number needs, if it has too few."""
        if self.outcome != "open" or not (self.higher.fixed or self.lower.fixed):
            return ""
        tries = self.higher_points if self.best_is_highest else self.lower_points
        needed = intervals.seeds_needed(len(tries))
        measured = self.lower if self.higher.fixed else self.higher
        if len(measured.values) >= needed:
            return ""
        return f"needs {needed} seeds against a fixed number"

    def _best(self, sides: Sequence[Side]) -> Side:
        """Returns the best point, or one whose mean is unknown and which so may be the best."""
        sign = 1 if self.best_is_highest else -1
        return max(sides, key=lambda side: math.inf if math.isnan(side.mean) else sign * side.mean)

    def _sample(self, side: Side) -> intervals.Sample:
        values = side.values
        if self.crossing:  # Times are compared as logarithms. A time of 0 is unknown.
            values = [math.log(time) if time else math.nan for time in values]
        return intervals.Sample(values, side.fixed, bool(side.censored))


def comparisons(study: Study) -> list[Comparison]:
    """Applies each of a study's checks to its runs."""
    found = []
    for check in study.sweep.checks:
        key = study.key(check.evaluator)
        crossing = Crossing.of(study, check)
        higher = _points(study, key, check.higher, crossing)
        lower = _points(study, key, check.lower, crossing)
        margin = check.margin
        if margin is None:
            margin = 0.0 if higher[0].fixed or lower[0].fixed else MARGIN
        falls = sum(run.direction(key) for run in study.runs if key in run.curves) < 0
        best_is_highest = not crossing and not falls
        found.append(Comparison(check.evaluator, higher, lower, margin, crossing, best_is_highest))
    return found


def verdict(study: Study) -> str:
    """Returns `reproduced`, `not reproduced`, `inconclusive`, `not judged` or `no claim`."""
    outcomes = {comparison.outcome for comparison in comparisons(study)}
    if not outcomes:
        return "no claim"
    if study.sweep.departures:
        return "not judged"
    if "fails" in outcomes:
        return "not reproduced"
    return "reproduced" if outcomes == {"holds"} else "inconclusive"


def _points(study: Study, key: str, name: str | float, crossing: Crossing | None) -> list[Side]:
    """Returns what one side of a check names: a fixed number, a point, or a group's points."""
    if not isinstance(name, str):
        return [Side(f"{name:g}", [name], fixed=True)]
    pools = [pool for pool in study.pools if name in (pool.point.label, pool.point.group)]
    if any(pool.variant for pool in pools):
        return [Side(f"{name}, on data or code that differs", [], complete=False)]
    sides = [_of_pool(pool, key, crossing) for pool in pools]
    # A point that diverged drops out of its group. Any other incomplete one may yet be the best.
    decided = all(side.complete or side.diverged for side in sides)
    decided &= all(run.state in ("finished", "diverged") for pool in pools for run in pool.runs)
    decided &= crossing is None or crossing.seen
    candidates = [dataclasses.replace(side, complete=decided) for side in sides if side.complete]
    if candidates:
        return candidates
    if len(sides) == 1:
        return sides
    diverged = "; ".join(f"{pool.label}: {pool.diverged}" for pool in pools if pool.diverged)
    return [Side(name, [], complete=False, diverged=diverged)]


def _of_pool(pool: SeedPool, key: str, crossing: Crossing | None) -> Side:
    values = pool.scores(key)
    latest = None
    if crossing:
        bounds = [crossing.bounds(run) for run in pool.having(key) if run.state == "finished"]
        values = [earliest for earliest, _ in bounds]
        latest = [last for _, last in bounds]
    return Side(
        pool.label,
        values,
        # The seeds that survive are no fair sample, so every seed must have a value.
        complete=len(values) == len(pool.runs),
        latest=latest,
        copies=pool.copies(key),
        diverged=pool.diverged,
    )
