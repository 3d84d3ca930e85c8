"""The training stream and the evaluators' fixed sets, as pure functions of the seed."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from emergent_icl.data.bank import require_memory
from emergent_icl.errors import LeftOutError, UnsolvableError, require, tell
from emergent_icl.settings import declare
from emergent_icl.tasks.task import Exam, Task

# Steps whose batches share one generator. Changing it changes the data of every seed.
BLOCK_STEPS = 128
MOST_SEQUENCES = 1_000_000
_TRAINING, _EVALUATION = 0, 1  # Keep the two streams of one seed apart.
_BYTES_PER_TOKEN = 64  # While sampling.

declare(
    "seed",
    0,
    "Initial weights, training batches, noise and the evaluators' sequences",
    minimum=0,
    maximum=2**31 - 1,
    may_change="never",
)
declare(
    "batch_size",
    32,
    "Over all the devices of a run, whose count must divide it",
    minimum=1,
    maximum=65_536,
    may_change="never",
)
declare(
    "evaluators",
    ("icl", "icl_trained", "icl_any_labels", "iwl", "iwl_common", "iwl_rare", "flip", "ciwl"),
    "What is scored, such as `--config.evaluators=icl,iwl_top10`",
    may_change="never",
)
declare(
    "eval_sequences",
    1_000,
    "For each evaluator; the same ones at every step and in every stage",
    minimum=1,
    maximum=MOST_SEQUENCES,
    may_change="never",
)


def training_block(task: Task, index: int) -> Any:
    """Returns the batches of steps `index * BLOCK_STEPS` onwards, as [BLOCK_STEPS, B, ...]."""
    size, rng = task.config.batch_size, np.random.default_rng([task.config.seed, _TRAINING, index])
    _require_room(task, BLOCK_STEPS * size, f"batch_size={size}")
    batch = task.sample(rng, BLOCK_STEPS * size)
    return jax.tree.map(lambda array: array.reshape(BLOCK_STEPS, size, *array.shape[1:]), batch)


def exam(task: Task, name: str, count: int) -> Exam:
    _require_count(task, count)
    rng = np.random.default_rng([task.config.seed, _EVALUATION, zlib.crc32(str(name).encode())])
    return task.exam(rng, name, count)


def exams(stages: Sequence[Task], count: int, under_way: bool = False) -> list[Exam]:
    """Draws a run's evaluators, without those that have nothing to ask of it.

    One that cannot be solved refuses the run, unless that is already `under_way`.
    """
    task, drawn = stages[0], []
    skipped = (LeftOutError, UnsolvableError) if under_way else (LeftOutError,)
    for name in dict.fromkeys(task.config.evaluators):
        try:
            task.require_taught(name, stages)
            drawn.append(exam(task, name, count))
        except skipped as error:
            tell(f"{error} It is left out.")
    return drawn


def first(task: Task, name: str, count: int) -> Any:
    """Returns the first sequences that a run trains on, or that an evaluator scores."""
    _require_count(task, count)
    if name != "train":
        batch = exam(task, name, max(count, task.config.eval_sequences)).batch
        return jax.tree.map(lambda array: array[:count], batch)
    indices = range(-(-count // (BLOCK_STEPS * task.config.batch_size)))
    blocks = [training_block(task, index) for index in indices]
    return jax.tree.map(lambda *a: np.concatenate(a).reshape(-1, *a[0].shape[2:])[:count], *blocks)


def _require_count(task: Task, count: int) -> None:
    require(
        isinstance(count, int | np.integer) and 1 <= count <= MOST_SEQUENCES,
        f"The number of sequences must be an integer from 1 to {MOST_SEQUENCES:,}, not {count!r}.",
    )
    _require_room(task, count, f"the number of sequences, {count:,},")


def _require_room(task: Task, count: int, setting: str) -> None:
    length = task.network.example.labels.shape[1] + 1
    require_memory((count, length), _BYTES_PER_TOKEN, f"Lower {setting} or their length.")
