"""The training stream and the evaluators' fixed sets, as pure functions of the seed."""

import zlib
from collections.abc import Iterable

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data import kinds
from emergent_icl.data.classes import SmallPoolError
from emergent_icl.data.sequences import Batch, Sequences, Task, per_class
from emergent_icl.errors import UserError, require, tell

# Steps whose batches share one generator. Changing it changes the data of every seed.
BLOCK_STEPS = 128
_TRAINING, _EVALUATION = 0, 1  # Keep the two streams of one seed apart.


def mixture(data: ConfigDict) -> list[tuple[str, str, float]]:
    """Returns (kind, pool, share) for training. `p_bursty` divides what `data.mix` leaves."""
    rest = max(0.0, 1 - sum(share for _, _, share in data.mix))
    parts = [
        ("bursty", data.bursty_pool, rest * data.p_bursty),
        ("non_bursty", data.non_bursty_pool, rest * (1 - data.p_bursty)),
        *data.mix,
    ]
    return [part for part in parts if part[2] > 0]


def training_sequences(rng: np.random.Generator, task: Task, count: int) -> Sequences:
    parts = mixture(task.data)
    choice = rng.choice(len(parts), size=count, p=[share for _, _, share in parts])
    arrays = np.empty((3, count, task.length), np.int32)
    for index, (kind, pool, _) in enumerate(parts):
        rows = np.flatnonzero(choice == index)
        try:
            arrays[:, rows] = _sample(rng, task, kind, kinds.KINDS[kind], pool, len(rows))
        except SmallPoolError as error:
            raise UserError(
                f"Cannot train on {kind} sequences: {error}. Change data.num_classes, "
                "data.common_classes or the pool."
            ) from None
    classes, exemplars, labels = arrays
    require(
        np.isin(classes, task.classes.training, kind="table").all(),
        "A kind in data.mix drew a class that is not a training class. Draw from its pool.",
    )
    if task.data.p_relabel:
        rows = np.flatnonzero(rng.random(count) < task.data.p_relabel)
        labels[rows] = per_class(task.random_labels(rng, len(rows), task.length), classes[rows])
    return Sequences(classes, exemplars, labels)


def training_block(task: Task, seed: int, batch_size: int, index: int) -> Batch:
    """Returns the batches of steps `index * BLOCK_STEPS` onwards, as [BLOCK_STEPS, B, ...]."""
    rng = np.random.default_rng([seed, _TRAINING, index])
    batch = Batch.of(rng, training_sequences(rng, task, BLOCK_STEPS * batch_size))
    return Batch(*(array.reshape(BLOCK_STEPS, batch_size, -1) for array in batch))


def first_training_sequences(task: Task, seed: int, batch_size: int, count: int) -> Batch:
    indices = range(-(-count // (BLOCK_STEPS * batch_size)))
    blocks = [training_block(task, seed, batch_size, index) for index in indices]
    return Batch(*(np.concatenate(a).reshape(-1, a[0].shape[-1])[:count] for a in zip(*blocks)))


def evaluation_set(task: Task, seed: int, name: str, count: int) -> Batch:
    kind, pool = kinds.evaluator(name)
    rng = np.random.default_rng([seed, _EVALUATION, zlib.crc32(name.encode())])
    try:
        return Batch.of(rng, _sample(rng, task, name, kind, pool, count))
    except SmallPoolError as error:
        if pool != "holdout":
            raise SmallPoolError(f"Evaluator {name} cannot run: {error}.") from None
        raise UserError(
            f"Evaluator {name} cannot run: {error} (transforms of one character count once). "
            f"Raise data.holdout_classes={task.data.holdout_classes} or lower data.ways."
        ) from None


def evaluation_sets(task: Task, seed: int, names: Iterable[str], count: int) -> dict[str, Batch]:
    """Draws each evaluator's sequences, leaving out those whose training pool is too small."""
    sets = {}
    for name in names:
        try:
            sets[name] = evaluation_set(task, seed, name, count)
        except SmallPoolError as error:
            tell(f"{error} It is left out.")
    return sets


def _sample(
    rng: np.random.Generator, task: Task, name: str, kind: kinds.Kind, pool: str, count: int
) -> Sequences:
    """Checks what a kind drew: on the device, an index out of range would pass silently."""
    sequences = Sequences(*kind.sample(rng, task, task.classes.pools[pool], count))
    require(
        all(a.shape == (count, task.length) and a.dtype.kind in "iu" for a in sequences),
        f"{name} must give integer arrays of shape [count, task.length].",
    )
    require(
        all(array.min(initial=0) >= 0 for array in sequences)
        and sequences.classes.max(initial=0) < len(task.classes.size)
        and (sequences.exemplars < task.classes.size[sequences.classes]).all(),
        f"{name} gave a negative label, or a class or an exemplar that does not exist.",
    )
    require(
        sequences.labels.max(initial=0) < task.classes.num_labels,
        f"{name} gave a label beyond the output layer's {task.classes.num_labels}.",
    )
    return sequences
