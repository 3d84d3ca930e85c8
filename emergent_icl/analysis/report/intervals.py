"""Confidence intervals for the difference between two sides of a check, from a few seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

ERROR_RATE = 0.05  # How often each end of an interval may be wrong, which makes it a 90% interval.


class Sample(NamedTuple):
    """A point's value for each seed, or one fixed number."""

    values: Sequence[float]
    fixed: bool = False
    censored: bool = False  # Some values are only lower bounds: times that a run never reached.


def between_best(
    first: Sequence[Sample], second: Sequence[Sample], best_is_highest: bool = True
) -> tuple[float, float]:
    """Returns an interval for the best of some points less the best of some others.

    The point that scored best may only have been lucky, so every pair of points is compared. The
    highest of `first` exceeds the highest of `second` if one of `first` exceeds all of `second`.
    Each of `first` is another try at that, so they share the error rate (Bonferroni's correction).

    Args:
      first: The points of one side.
      second: The points of the other side.
      best_is_highest: False if the best point is the lowest, as for a loss or a time.

    Returns:
      The two ends. An end is infinite if the seeds cannot bound the difference on that side.

    Example:
      >>> low, high = between_best([Sample([0.8, 0.9, 0.85])], [Sample([0.5, 0.52, 0.48])])
      >>> round(low, 2), round(high, 2)
      (0.27, 0.43)
    """
    low = _lower_bound_of_best(first, second, best_is_highest)
    high = -_lower_bound_of_best(second, first, best_is_highest)
    return low, high


def seeds_needed(points: int = 1) -> int:
    """Returns the fewest seeds that can show the best of some points to beat a fixed number.

    >>> seeds_needed(), seeds_needed(points=5)
    (5, 7)
    """
    return math.ceil(math.log2(points / ERROR_RATE))


def _lower_bound_of_best(
    first: Sequence[Sample], second: Sequence[Sample], best_is_highest: bool
) -> float:
    if best_is_highest:
        rate = ERROR_RATE / len(first)
        return max(min(_lower_bound(a, b, rate) for b in second) for a in first)
    rate = ERROR_RATE / len(second)
    return max(min(_lower_bound(a, b, rate) for a in first) for b in second)


def _lower_bound(first: Sample, second: Sample, error_rate: float) -> float:
    """Returns a lower bound for one point less another, which is too high at most at this rate."""
    measured = [np.array(sample.values) for sample in (first, second) if not sample.fixed]
    if second.censored or any(len(v) < 2 or not np.isfinite(v).all() for v in measured):
        return -math.inf
    difference = float(np.mean(first.values) - np.mean(second.values))
    bound = difference - _welch_margin(measured, error_rate)
    if first.fixed or second.fixed:
        # Seeds often either learn or do not. A few that all happen to learn have almost no
        # variance, so a t-test alone is sure of them. The sign test assumes no distribution.
        differences = np.subtract(first.values, second.values)
        bound = min(bound, _sign_test_bound(differences, error_rate))
    return bound


def _welch_margin(samples: Sequence[np.ndarray], error_rate: float) -> float:
    """Returns the distance from a mean, or a difference of means, to its one-sided bound."""
    counts = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / counts
    if not variances.any():
        return 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(special.stdtrit(degrees_of_freedom, 1 - error_rate) * math.sqrt(variances.sum()))


def _sign_test_bound(values: np.ndarray, error_rate: float) -> float:
    """Returns a lower bound for the median: the highest value that is unlikely to be above it."""
    # The value of rank k, from 0, is above the median if at most k values fall below the median.
    chance_of_being_above = special.bdtr(np.arange(len(values)), len(values), 0.5)
    safe = np.sort(values)[chance_of_being_above <= error_rate]
    return float(safe[-1]) if len(safe) else -math.inf
