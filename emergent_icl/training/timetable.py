"""When a run evaluates, saves and ends, and how many steps one compiled call may take."""

import dataclasses
import functools
import math

from ml_collections import ConfigDict

from emergent_icl.tasks.draws import BLOCK_STEPS

# A signal is only noticed between compiled calls, so this is the longest that it waits. Shorter
# calls are slower on a CPU, where each call allocates its working memory again.
_SECONDS_PER_CALL = 3.0
_DECADES = 10  # No run has more than 10**10 steps.


@functools.cache
def logarithmic(per_decade: int) -> frozenset[int]:
    """Returns steps that are evenly spaced on a logarithmic scale.

    >>> sorted(logarithmic(3))[:7]
    [1, 2, 5, 10, 22, 46, 100]
    """
    return frozenset(round(10 ** (index / per_decade)) for index in range(_DECADES * per_decade))


@dataclasses.dataclass(frozen=True)
class Timetable:
    """Says what a run does at each step. A step here is the number of updates that are done."""

    config: ConfigDict

    def is_regular_evaluation(self, step: int) -> bool:
        """Whether a run would evaluate at this step even if it were not the last."""
        config = self.config
        if not step:
            return config.eval_initial
        return step % config.eval_every == 0 or step in logarithmic(config.eval_per_decade)

    def evaluates(self, step: int) -> bool:
        """Whether the run evaluates at this step."""
        return self.is_regular_evaluation(step) or step == self.config.steps

    def saves(self, step: int) -> bool:
        """Whether the run saves a checkpoint at this step."""
        config = self.config
        is_periodic = step % config.checkpoint_every == 0
        is_logarithmic = step in logarithmic(config.checkpoint_per_decade)
        return step > 0 and (is_periodic or is_logarithmic or step == config.steps)

    def next_stop(self, step: int, microseconds_per_step: int) -> int:
        """Returns the step at which the call that starts from `step` must end."""
        config = self.config
        periods = (BLOCK_STEPS, config.eval_every, config.checkpoint_every)
        multiples = [(step // period + 1) * period for period in periods]
        events = logarithmic(config.eval_per_decade) | logarithmic(config.checkpoint_per_decade)
        events |= {start for start, _, _ in config.stages}
        later_events = [event for event in events if event > step]
        time_limit = step + math.ceil(1e6 * _SECONDS_PER_CALL / microseconds_per_step)
        return min(config.steps, time_limit, *multiples, *later_events)
