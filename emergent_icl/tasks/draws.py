"""The training stream and the evaluators' fixed sets, as pure functions of the seed."""

import dataclasses
import math
import zlib

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.errors import LeftOutError, UnsolvableError, log, require
from emergent_icl.storage.memory import require_memory
from emergent_icl.tasks.batch import Batch, random_keys
from emergent_icl.tasks.shown import Shown
from emergent_icl.tasks.task import Task

# Steps whose batches share one generator. Changing it changes the data of every seed.
BLOCK_STEPS = 128
_MOST_SEQUENCES = 1_000_000
_TRAINING, _EVALUATION = 0, 1  # Keep the two streams of one seed apart.
_NO_RUNS_SEED = 2**32
_BYTES_PER_VALUE = 24  # While sampling.


@dataclasses.dataclass(frozen=True)
class Exam:
    """An evaluator's sequences, with the task's references among their arrays."""

    name: str
    batch: Batch

    @classmethod
    def of(cls, task: Task, name: str, batch: Batch) -> "Exam":
        return cls(name, batch.replace(**task.references(name, batch)))


def seed_of(config: ConfigDict, key: str) -> int:
    return config.seed if config[key] < 0 else config[key]


def training_block(task: Task, index: int) -> Batch:
    """Returns the batches of steps `index * BLOCK_STEPS` onwards, as [BLOCK_STEPS, B, ...]."""
    size = task.config.batch_size
    rng = np.random.default_rng([seed_of(task.config, "train_seed"), _TRAINING, index])
    batch = _draw(task, rng, "train", BLOCK_STEPS * size)
    return jax.tree.map(lambda array: array.reshape(BLOCK_STEPS, size, *array.shape[1:]), batch)


def probe(task: Task, name: str, count: int) -> Batch:
    """Draws sequences that are the same for every seed."""
    return _draw(task, np.random.default_rng(_NO_RUNS_SEED), name, count)


def exam(task: Task, name: str, count: int) -> Exam:
    return Exam.of(task, name, _evaluator(task, name, count))


def exams(task: Task, count: int, under_way: bool = False) -> list[Exam]:
    """Draws a run's evaluators, without those that have nothing to ask of it.

    One that cannot be solved refuses the run, unless that is already `under_way`.
    """
    skipped = (LeftOutError, UnsolvableError) if under_way else (LeftOutError,)
    drawn = []
    for name in dict.fromkeys(task.config.evaluators):
        try:
            drawn.append(exam(task, name, count))
        except skipped as error:
            log(f"{error} It is left out.")
    return drawn


def first(task: Task, name: str, count: int) -> Batch:
    """Returns the first sequences that a run trains on, or that an evaluator scores."""
    _require_count(count)
    require_room(task, count, f"the number of sequences, {count:,},")
    if name != "train":
        return _evaluator(task, name, max(count, task.config.eval_sequences)).rows(slice(count))
    indices = range(math.ceil(count / (BLOCK_STEPS * task.config.batch_size)))
    blocks = [training_block(task, index) for index in indices]
    return jax.tree.map(lambda *a: np.concatenate(a).reshape(-1, *a[0].shape[2:])[:count], *blocks)


def shown(task: Task, name: str, count: int) -> Shown:
    sequences: object = task.show(first(task, name, count))
    about = {"title": f"{name} sequences", "evaluator": "" if name == "train" else name}
    return dataclasses.replace(sequences, **about)  # type: ignore[type-var,return-value]


def require_room(task: Task, count: int, setting: str) -> None:
    values = sum(array.size for array in jax.tree.leaves(probe(task, "train", 1)))
    require_memory((count, values), _BYTES_PER_VALUE, f"Lower {setting} or their length.")


def _evaluator(task: Task, name: str, count: int) -> Batch:
    require(name != "train", "train is no evaluator.")
    _require_count(count)
    require_room(task, count, f"the number of sequences, {count:,},")
    entropy = [seed_of(task.config, "eval_seed"), _EVALUATION, zlib.crc32(str(name).encode())]
    return _draw(task, np.random.default_rng(entropy), name, count)


def _require_count(count: int) -> None:
    require(
        isinstance(count, int | np.integer) and 1 <= count <= _MOST_SEQUENCES,
        f"The number of sequences must be an integer from 1 to {_MOST_SEQUENCES:,}, not {count!r}.",
    )


def _draw(task: Task, rng: np.random.Generator, name: str, count: int) -> Batch:
    if name != "train":
        task.require_evaluator(name)
    batch = task.sample(rng, name, count)
    require(
        isinstance(batch, Batch)
        and all(np.shape(array)[:1] == (count,) for array in jax.tree.leaves(batch)),
        f"The sample of task={task.config.task} must return a Batch of arrays with `count` rows.",
    )
    taken = ", ".join(sorted(vars(batch).keys() & {"keys", "rows", "replace"}))
    require(not taken, f"Every Batch has its own {taken}. Give your array another name.")
    batch = jax.tree.map(lambda a: np.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)), batch)
    return batch.replace(keys=random_keys(rng, count))
