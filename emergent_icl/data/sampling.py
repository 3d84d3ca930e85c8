"""Draws the training mixture and the evaluators' sequences, and checks what kinds give."""

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data import kinds
from emergent_icl.data.sequences import Sampler, Sequences, per_class
from emergent_icl.errors import LeftOutError, UserError, choose, require
from emergent_icl.settings.catalog.data import TRAINING_POOLS


def check(data: ConfigDict) -> None:
    """Raises UserError if `data.mix` is malformed, or there are too few labels to draw from."""
    for part in data.mix:
        require(
            isinstance(part, tuple) and len(part) == 3 and isinstance(part[2], int | float),
            f"data.mix={data.mix} must hold (kind, pool, share) triples, such as "
            "(('icl', 'trained', 0.1),).",
        )
        choose(kinds.KINDS, part[0], "data.mix's kind")
        choose(dict.fromkeys(TRAINING_POOLS), part[1], "data.mix's pool")
    shares = [share for _, _, share in data.mix]
    require(
        all(share >= 0 for share in shares) and sum(shares) <= 1 + 1e-9,
        f"The shares in data.mix={data.mix} must be 0 or more and add up to at most 1.",
    )
    labels = data.num_labels or data.num_classes * data.labels_per_class
    require(
        not data.p_relabel or labels > data.context_length,
        f"data.p_relabel needs {data.context_length + 1} labels to deal out; there are {labels}.",
    )
    require(data.ways <= labels, f"data.ways={data.ways} is more than the {labels} labels.")


def uses(config: ConfigDict, *names: str) -> bool:
    """Whether a run draws one of these kinds, or one of a user's, which may build on it."""
    drawn = [kinds.KINDS[name] for name, _, _ in mixture(config.data)]
    drawn += [kinds.evaluator(name)[0] for name in config.evaluators]
    wanted = [kinds.KINDS.get(name) for name in names]
    return any(kind in wanted or kind.may_use_any_kind for kind in drawn)


def rest(data: ConfigDict) -> float:
    """Returns the share of training sequences that `data.mix` leaves to the two usual kinds."""
    return max(0.0, 1 - sum(share for _, _, share in data.mix))


def mixture(data: ConfigDict) -> list[tuple[str, str, float]]:
    """Returns (kind, pool, share) for training. `p_bursty` divides what `data.mix` leaves."""
    parts = [
        ("bursty", data.bursty_pool, rest(data) * data.p_bursty),
        ("non_bursty", data.non_bursty_pool, rest(data) * (1 - data.p_bursty)),
        *data.mix,
    ]
    return [part for part in parts if part[2] > 0]


def training_sequences(rng: np.random.Generator, task: Sampler, count: int) -> Sequences:
    """Draws `count` sequences, each of a kind that is chosen by its share of the mixture."""
    parts = mixture(task.data)
    choice = rng.choice(len(parts), size=count, p=[share for _, _, share in parts])
    arrays = np.empty((3, count, task.length), np.int32)
    for index, (kind, pool, _) in enumerate(parts):
        rows = np.flatnonzero(choice == index)
        try:
            arrays[:, rows] = _sample(rng, task, kind, kinds.KINDS[kind], pool, len(rows))
        except LeftOutError as error:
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


def taught(task: Sampler) -> np.ndarray:
    """Returns the classes whose own labels training can teach."""
    data = task.data
    pools = task.classes.pools
    relabelling = {name for name, kind in kinds.KINDS.items() if not kind.own_labels}
    members = [
        pools[pool].members
        for kind, pool, _ in mixture(data)
        if data.p_relabel < 1 and kind not in relabelling
    ]
    classes = np.concatenate([np.zeros(0, int), *members])
    return np.setdiff1d(classes, pools["rare"].members) if data.random_rare else classes


def evaluation_sequences(
    rng: np.random.Generator, task: Sampler, name: str, count: int
) -> Sequences:
    """Draws `count` sequences for the evaluator `name`."""
    kind, pool = kinds.evaluator(name)
    try:
        return _sample(rng, task, name, kind, pool, count)
    except LeftOutError as error:
        if pool != "holdout":
            raise LeftOutError(f"Evaluator {name} cannot run: {error}.") from None
        raise UserError(
            f"Evaluator {name} cannot run: {error} (transforms of one character count once). "
            f"Raise data.holdout_classes={task.data.holdout_classes} or lower data.ways."
        ) from None


def _sample(
    rng: np.random.Generator, task: Sampler, name: str, kind: kinds.Kind, pool: str, count: int
) -> Sequences:
    """Draws from a kind and checks the indices, since JAX ignores those that are out of range."""
    sequences = Sequences(*kind.sample(rng, task, task.classes.pools[pool], count))
    require(
        all(
            array.shape == (count, task.length) and array.dtype.kind in "iu" for array in sequences
        ),
        f"{name} must give integer arrays of shape [count, task.length].",
    )
    require(
        all(array.min(initial=0) >= 0 for array in sequences)
        and sequences.classes.max(initial=0) < len(task.classes.size)
        and (
            task.numbers_shots or (sequences.exemplars < task.classes.size[sequences.classes]).all()
        ),
        f"{name} gave a negative label, or a class or an exemplar that does not exist.",
    )
    require(
        sequences.labels.max(initial=0) < task.classes.num_labels,
        f"{name} gave a label beyond the output layer's {task.classes.num_labels}.",
    )
    return sequences
