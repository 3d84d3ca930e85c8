"""Divides a sweep's runs into stacks, which each train in one program."""

import collections
import math
from collections.abc import Mapping, Sequence

from emergent_icl.training.sweeping.preflight import Needs
from emergent_icl.training.sweeps import PlannedRun

_MOST_RUNS = 64  # Unless the user asks for more. A host cannot feed many more than this.
_SHARE_OF_MEMORY = 0.5  # The estimate of a run's memory is rough.


def size_within(needs: Needs, device_bytes: float) -> int:
    """Returns how many such runs an accelerator of that memory should train at once.

    >>> size_within(Needs(10**9, 10**9, 0, ""), 16e9), size_within(Needs(0, 10**6, 0, ""), 16e9)
    (7, 64)
    """
    room = _SHARE_OF_MEMORY * device_bytes - needs.data_bytes
    return int(max(1, min(_MOST_RUNS, room / needs.training_bytes)))


def divide(
    runs: Sequence[PlannedRun], needs: Mapping[str, Needs], sizes: Mapping[str, int], workers: int
) -> list[list[PlannedRun]]:
    """Groups runs that have the same shapes.

    The training loop then compares their traced steps, and splits a group that cannot share one.

    Args:
      runs: In the order in which they should begin.
      needs: By a point's folder.
      sizes: The most runs in a stack, by a point's folder.
      workers: How many stacks can train at once. Stacks are kept small enough to give each one.
    """
    alike = collections.defaultdict(list)
    for run in runs:
        alike[needs[run.point_folder].shapes].append(run)
    stacks = []
    for group in alike.values():
        most = min(math.ceil(len(runs) / workers), *(sizes[run.point_folder] for run in group))
        size = math.ceil(len(group) / math.ceil(len(group) / most))
        stacks += [group[start : start + size] for start in range(0, len(group), size)]
    order = {run.folder: index for index, run in enumerate(runs)}
    return sorted(stacks, key=lambda stack: order[stack[0].folder])
