"""What every task provides. Training, evaluation and analysis know a task by this alone.

A batch is any tree of arrays with a row for each sequence, and a field `keys`: [N, 2] uint32.
Shapes: N sequences, R predictions in each, V labels.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data.dataset import Statistics
from emergent_icl.data.shelf import Shelf
from emergent_icl.models.network import Inputs, Network

Facts = Mapping[str, Any]  # What a run records of its data: `fingerprint`, `path` and sizes.


class Targets(NamedTuple):
    labels: Any  # [N, R]. With R = 1 the model computes only its last prediction.
    weights: Any  # [N, R]: each prediction's part in the loss; 0 masks it.


class Score(NamedTuple):
    """A measure of each sequence, as a sum over `count` predictions. Both are [N]."""

    total: Any
    count: Any = 1

    def mean(self) -> float:
        count = np.broadcast_to(self.count, np.shape(self.total)).sum(dtype=np.float64)
        return float(np.sum(self.total, dtype=np.float64) / count)


@dataclasses.dataclass(frozen=True)
class Exam:
    """An evaluator's fixed sequences.

    Attributes:
      answers: What `Task.measure` needs beside the batch, also with a row for each sequence.
      chance: The accuracy of a guess that ignores the query, if that is known.
      constants: Scores that do not depend on the model, reported beside those that do.
      rule: Whatever else decides how its answers are scored.
      inputs: What the model is shown, if a user has made it and not `Task.inputs`.
    """

    name: str
    batch: Any
    answers: Any
    chance: float | None = None
    constants: Mapping[str, Score] = dataclasses.field(default_factory=dict)
    inputs: Inputs | None = None
    rule: str = ""


class Task(Protocol):
    """A problem with its data loaded.

    Attributes:
      store: Arrays that stay on the device.
      signature: All that the methods which run on the device take from the data or its settings.
        Runs with equal signatures and equal other settings share one compiled program.
    """

    config: ConfigDict
    network: Network
    store: Any
    signature: Hashable

    @property
    def fingerprint(self) -> str:
        """Identifies the data, and with it what the labels mean."""

    def facts(self) -> Facts: ...

    def statistics(self) -> Statistics: ...

    def describe(self) -> str: ...

    def sample(self, rng: np.random.Generator, count: int) -> Any:
        """Draws a batch of training sequences."""

    def exam(self, rng: np.random.Generator, name: str, count: int) -> Exam: ...

    def answers(self, name: str, batch: Any) -> Any:
        """Returns `Exam.answers` for an evaluator's sequences, or without a name for a user's."""

    def require_taught(self, name: str, stages: Sequence["Task"]) -> None:
        """Raises LeftOutError if an evaluator asks for what no stage of training teaches."""

    def require_heir(self, config: ConfigDict, facts: Facts, same_labels: bool) -> None:
        """Refuses weights that another run trained on held-out data, or with other labels."""

    def columns(self, batch: Any) -> Mapping[str, np.ndarray]:
        """Describes each sequence for `Run.score`. One column is `rank`."""

    def distinct_items(self, batch: Any) -> tuple[Any, np.ndarray] | None:
        """Returns each item once, for `present`, and where the batch shows them; or None."""

    def scores(self, exam: Exam, measured: Mapping[str, Score]) -> Mapping[str, Score]:
        """Picks what an evaluator reports from the results of `measure`."""

    # These run on the device.

    def present(self, store: Any, statistics: Statistics, showings: Any) -> jax.Array: ...

    def inputs(self, store: Any, statistics: Statistics, batch: Any) -> Inputs: ...

    def targets(self, batch: Any, training: bool) -> Targets: ...

    def measure(self, logits: jax.Array, batch: Any, answers: Any) -> Mapping[str, Score]:
        """Scores logits [N, R, V]. One of the results is `loss`."""


@dataclasses.dataclass(frozen=True)
class TaskType:
    """An entry of `TASKS`.

    Attributes:
      load: Reads the data.
      network: Builds the model of a saved run, without its data.
      check: Refuses settings that cannot work, without the data.
      reads: Its settings, of those that not every task has.
    """

    load: Callable[[ConfigDict, Shelf], Task]
    network: Callable[[ConfigDict, Facts], Network]
    check: Callable[[ConfigDict], None]
    reads: Collection[str]
