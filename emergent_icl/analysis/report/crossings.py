"""When a curve first crosses a level."""

import dataclasses
import math

import numpy as np

from emergent_icl.analysis.report import emergence
from emergent_icl.analysis.report.results import Result
from emergent_icl.analysis.report.studies import Study
from emergent_icl.training.sweeps import Check


@dataclasses.dataclass(frozen=True)
class Crossing:
    """A level that a metric's curves may cross.

    Attributes:
      falling: Whether the curves cross it from above.
      unit: What times count: `steps` or `sequences`.
      seen: Whether any run has crossed it. If none has, they may all have started beyond it.
    """

    key: str
    level: float
    falling: bool
    unit: str
    seen: bool = True

    @classmethod
    def of(cls, study: Study, check: Check) -> "Crossing | None":
        """Returns the crossing that a check times, or None if the check is on final values."""
        level = check.reaches
        if level is None:
            return None
        key = study.key(check.evaluator)
        curves = [run.curves[key].values for run in study.runs if key in run.curves]
        crossing = [curve for curve in curves if curve.min() <= level <= curve.max()]
        # The direction is away from the side on which most of the crossing curves start.
        falling = sum(np.sign(curve[0] - level) for curve in crossing or curves) > 0
        return cls(key, level, bool(falling), study.sweep.time, seen=bool(crossing))

    def bounds(self, run: Result) -> tuple[float, float]:
        """Returns the earliest and the latest time at which a run can have crossed.

        They are equal if it crossed between two evaluations. For a run that has not crossed, they
        are its last evaluation and infinity. For a run that was beyond the level at its first
        evaluation, they are 0 and infinity, since it may have started there.
        """
        steps, values = run.curves[self.key]
        times = run.time(steps, self.unit)
        beyond = values <= self.level if self.falling else values >= self.level
        if beyond[0]:
            return 0.0, math.inf
        if not beyond.any():
            return float(times[-1]), math.inf
        after = beyond.argmax()
        before = after - 1
        share = (self.level - values[before]) / (values[after] - values[before])
        time = float(times[before] + share * (times[after] - times[before]))
        return time, time

    def time(self, run: Result) -> float:
        """Returns the time at which a run crossed, or NaN if that is not known."""
        earliest, latest = self.bounds(run)
        return earliest if earliest == latest else math.nan

    def __str__(self) -> str:
        verb = "falls" if self.falling else "rises"
        return f"{self.unit} until {self.key} {verb} to {self.level:g}"


def checked(study: Study) -> list[Crossing]:
    """Returns the distinct crossings that a study's checks time."""
    found = (Crossing.of(study, check) for check in study.sweep.checks)
    return list(dict.fromkeys(filter(None, found)))


def transitions(study: Study, key: str) -> dict[str, float]:
    """Returns the time of each run's transition, by its folder, where that time is known.

    A transition is at the level that a check names for the metric, or else at that of emergence.
    """
    named = next((crossing for crossing in checked(study) if crossing.key == key), None)
    times = {}
    for run in study.runs:
        if key in run.curves:
            level = emergence.of(run, key).level
            halfway = Crossing(key, level, run.direction(key) < 0, study.sweep.time)
            times[run.folder] = (named or halfway).time(run)
    return {folder: time for folder, time in times.items() if not math.isnan(time)}


def text(earliest: float, latest: float) -> str:
    """Writes the result of `Crossing.bounds`.

    >>> [text(1200, 1200), text(5000, math.inf), text(0, math.inf)]
    ['1,200', 'not by 5,000', 'unknown']
    """
    if earliest == latest:
        return f"{earliest:,.0f}"
    return f"not by {earliest:,.0f}" if earliest else "unknown"
