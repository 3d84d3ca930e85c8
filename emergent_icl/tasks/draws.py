"""The training stream and the evaluators' fixed sets, as pure functions of the seed."""

import dataclasses
import math
import zlib

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.errors import LeftOutError, UnsolvableError, log, require
from emergent_icl.settings import reading
from emergent_icl.storage.memory import require_memory
from emergent_icl.tasks.batch import Batch, random_keys
from emergent_icl.tasks.shown import Shown
from emergent_icl.tasks.task import Task

# Steps whose batches share one generator. Changing it changes the data of every seed.
BLOCK_STEPS = 128
_MOST_SEQUENCES = 1_000_000
# These keep the two streams of one seed apart.
_TRAINING = 0
_EVALUATION = 1
_PROBE_SEED = 2**32  # Larger than any run's seed.
_BYTES_PER_VALUE = 8  # `require_memory` doubles this, which covers a float64 draw and its copies.
_SIZE_SETTINGS = ("data.length", "data.context_length", "data.dimensions")


@dataclasses.dataclass(frozen=True)
class Exam:
    """An evaluator's fixed sequences, with the task's references among their arrays."""

    name: str
    batch: Batch

    @classmethod
    def of(cls, task: Task, name: str, batch: Batch) -> "Exam":
        return cls(name, batch.replace(**task.references(name, batch)))


def seed_of(config: ConfigDict, key: str) -> int:
    """Returns the value of `init_seed`, `train_seed` or `eval_seed`, which may follow `seed`."""
    return config.seed if config[key] < 0 else config[key]


def training_block(task: Task, index: int) -> Batch:
    """Returns the batches of steps `index * BLOCK_STEPS` onwards, as [BLOCK_STEPS, B, ...]."""
    size = task.config.batch_size
    rng = np.random.default_rng([seed_of(task.config, "train_seed"), _TRAINING, index])
    batch = _draw(task, rng, "train", BLOCK_STEPS * size)
    return jax.tree.map(lambda array: array.reshape(BLOCK_STEPS, size, *array.shape[1:]), batch)


def probe(task: Task, name: str, count: int) -> Batch:
    """Draws sequences that are the same for every seed."""
    return _draw(task, np.random.default_rng(_PROBE_SEED), name, count)


def exam(task: Task, name: str, count: int) -> Exam:
    """Draws one evaluator."""
    return Exam.of(task, name, _evaluator(task, name, count))


def exams(task: Task, count: int, under_way: bool = False) -> list[Exam]:
    """Draws a run's evaluators, without those that do not apply to it.

    One that no model could solve is an error, unless the run is already `under_way`.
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
    require_room(task, count, f"the number of sequences ({count:,})")
    if name != "train":
        return _evaluator(task, name, max(count, task.config.eval_sequences)).rows(slice(count))
    indices = range(math.ceil(count / (BLOCK_STEPS * task.config.batch_size)))
    blocks = [training_block(task, index) for index in indices]

    def first_rows(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays).reshape(-1, *arrays[0].shape[2:])[:count]

    return jax.tree.map(first_rows, *blocks)


def shown(task: Task, name: str, count: int) -> Shown:
    """Returns those first sequences as a person sees them."""
    sequences: object = task.show(first(task, name, count))
    about = {"title": f"{name} sequences", "evaluator": "" if name == "train" else name}
    return dataclasses.replace(sequences, **about)  # type: ignore[type-var,return-value]


def require_room(task: Task, count: int, setting: str) -> None:
    """Refuses to draw more sequences than fit in memory. `setting` is what sets their `count`."""
    values = sum(array.size for array in jax.tree.leaves(probe(task, "train", 1)))
    read = reading.conditions(task.reads)
    sizes = [f"{key}={task.config[key]}" for key in _SIZE_SETTINGS if key in read]
    remedy = f"Lower {', or '.join([*sizes, setting])}."
    require_memory((count, values), _BYTES_PER_VALUE, remedy, f"Drawing {count:,} sequences")


def _evaluator(task: Task, name: str, count: int) -> Batch:
    require(name != "train", "train is no evaluator.")
    _require_count(count)
    is_own = count == task.config.eval_sequences
    setting = f"eval_sequences={count}" if is_own else f"the number of sequences ({count:,})"
    require_room(task, count, setting)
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
