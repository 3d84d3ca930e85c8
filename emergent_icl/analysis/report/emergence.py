"""When a metric emerges: the first evaluation at which it is halfway learned."""

import math
from typing import NamedTuple

import numpy as np

from emergent_icl.analysis.report.results import Result

# Noise has a best value too. A gain counts only if it is this many times the mean setback.
_LEAST_GAIN_OVER_NOISE = 10


class Emergence(NamedTuple):
    """The emergence of one metric in one run."""

    rule: str  # What "halfway" means here, or why there is no step.
    level: float = math.nan  # The value that is halfway.
    step: float = math.nan  # The first evaluation at or beyond that value.


def of(run: Result, key: str) -> Emergence:
    """Dates the emergence of a metric.

    An accuracy is measured from its level of chance, and any other metric from its value before
    training. The first evaluation cannot stand in for that value: most of the learning may have
    happened by then, and the date would be that of a small later gain.

    Args:
      run: The run.
      key: One of its metrics.

    Returns:
      The step and the rule that gave it, or the reason why there is no step.
    """
    chance = run.chance(key)
    if not math.isnan(chance):
        return _first_beyond(run, key, (1 + chance) / 2, "halfway from chance to 1")
    if run.state != "finished":
        return Emergence("the run has not finished")
    start = run.untrained(key)
    if math.isnan(start):
        return Emergence("not measured at step 0")
    gains = run.direction(key) * (run.curves[key].values - start)
    setbacks = -np.diff(gains, prepend=0).clip(max=0)
    if not gains.max() > _LEAST_GAIN_OVER_NOISE * setbacks.mean():
        return Emergence("no clear gain")
    level = start + run.direction(key) * gains.max() / 2
    return _first_beyond(run, key, level, "halfway from first to best")


def _first_beyond(run: Result, key: str, level: float, rule: str) -> Emergence:
    steps, values = run.curves[key]
    beyond = steps[run.direction(key) * (values - level) >= 0]
    if not len(beyond):
        return Emergence(f"not {rule}", level)
    return Emergence(rule, level, int(beyond[0]))
