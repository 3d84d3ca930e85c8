"""When two runs are the same run: for resuming, for pooling as seeds, and for loading.

A run is its settings, its data, and what its code computes. For the last, its record holds a
`behaviour`: sketches of the code's results on fixed inputs, which `training/checks` makes. This
module compares two of those.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.runs import sketches
from emergent_icl.runs.sketches import Sketch

Record = Mapping[str, Any]
Sketches = Mapping[str, Sketch]  # By the name of an array.
# A part's sketches, each with the step from which it holds. The first is of step 0.
History = Sequence[tuple[int, Sketches]]


class Part(NamedTuple):
    """One thing that a run's code computes.

    Attributes:
      tolerance: The relative difference beyond which it counts as changed.
      combine: Turns the differences of its arrays into one.
    """

    tolerance: float = 1e-4
    combine: Callable[[Iterable[float]], float] = max


FORWARD_PASS = "forward pass"
RATE = "learning rate"
# In the order in which a refusal looks for its cause. Rounding can put a ReLU's input on the other
# side of 0, which makes a gradient jump. So a gradient has changed only if it has on both batches.
PARTS = {
    "training sequences": Part(),
    "stored data": Part(),
    FORWARD_PASS: Part(),
    "loss": Part(2e-5),
    "running statistics": Part(),
    "gradient": Part(2e-3, min),
    "encoder's gradient": Part(3e-2, min),
    "first weights": Part(),
    "optimiser": Part(),
    "interventions": Part(),
}
_RATE_TOLERANCE = 1e-4
_MEASURE = Part()


class Change(NamedTuple):
    """A part that differs, the step from which it does, and its relative difference."""

    part: str
    step: int
    size: float

    def __str__(self) -> str:
        when = f" at step {self.step:,}" if self.step else ""
        by = f", by {100 * self.size:.2g}%" if self.size < 1 else ""
        return f"its {self.part} changed{when}{by}"


def difference(first: Record, second: Record) -> str:
    """Says what parts two runs of equal settings: `data`, `first weights`, `code` or `measures`.

    It is empty if they are seeds of one point. Runs of formats 1 to 3 recorded no behaviour.
    """
    if first["data"]["fingerprint"] != second["data"]["fingerprint"]:
        return "data"
    if first.get("origin", {}).get("digest") != second.get("origin", {}).get("digest"):
        return "first weights"
    if "behaviour" not in first or "behaviour" not in second:
        return ""
    if first_change(first["behaviour"], second["behaviour"]):
        return "code"
    return "measures" if redefined(first["behaviour"], second["behaviour"]) else ""


def require_same_data(record: Record, facts: Record, config: ConfigDict, run: object) -> None:
    """Raises UserError unless a task's `facts` are those of the data that a run trained on."""
    recorded = record["data"]["fingerprint"]
    present = facts["fingerprint"]
    require(
        recorded == present,
        f"The data of {facts['source']}, data.path={config.data.path!r} is not what {run} was "
        f"trained on: its fingerprint is {present[:12]}, not {recorded[:12]}. Point to the "
        "original data, or train in another --workdir.",
    )


def first_change(first: Record, second: Record, steps_done: float = math.inf) -> Change | None:
    """Returns the first part in which two behaviours differ, within the steps that are done."""
    for change in changes(first, second, steps_done):
        tolerance = _RATE_TOLERANCE if change.part == RATE else PARTS[change.part].tolerance
        if change.size > tolerance:
            return change
    return None


def changes(first: Record, second: Record, steps_done: float = math.inf) -> list[Change]:
    """Returns every difference between two behaviours, however small."""
    end = max(1, min(steps_done, first["steps"], second["steps"]))
    found = []
    for name, part in PARTS.items():
        histories = (first["parts"][name], second["parts"][name])
        for step in sorted({step for history in histories for step, _ in history if step < end}):
            size = distance(at_step(histories[0], step), at_step(histories[1], step), part)
            found.append(Change(name, step, size))
    for step in sorted(map(int, first["rates"].keys() & second["rates"].keys())):
        if step < end:
            rates = (first["rates"][str(step)], second["rates"][str(step)])
            # The end of a decay is a small difference of large numbers, so measure by the peak.
            peak = max(abs(rate) for rate in (*rates, *first["rates"].values()))
            found.append(Change(RATE, step, abs(rates[0] - rates[1]) / (peak or 1)))
    return found


def redefined(first: Record, second: Record) -> list[str]:
    """Returns the metrics that two behaviours both have, and define differently."""
    return [
        key
        for key, definition in first["measures"].items()
        if distance(definition, second["measures"].get(key, {}), _MEASURE) > _MEASURE.tolerance
    ]


def at_step(history: History, step: int) -> Sketches:
    """Returns the sketches that hold at a step."""
    return history[bisect.bisect_right([start for start, _ in history], step) - 1][1]


def distance(first: Sketches, second: Sketches, part: Part) -> float:
    """Compares the arrays that both have, so that adding or dropping one is no change itself."""
    shared = first.keys() & second.keys()
    return part.combine([sketches.distance(first[name], second[name]) for name in shared] or [0])
