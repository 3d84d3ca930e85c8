"""The kinds of sequence. Any kind, drawn from any pool, can train a model or evaluate one."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from emergent_icl.data.classes import POOLS, Pool
from emergent_icl.data.sequences import Sampler, Sequences
from emergent_icl.errors import UserError, require

Generator = np.random.Generator


def bursty(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """Shows the query's class 3 times, another 3 times, and single classes in the other places.

    `data.burst_pattern` sets those counts. Every kind of sequence takes these four arguments.

    Args:
      rng: The only source of randomness.
      task: Has the data settings, and chooses exemplars and labels for given classes.
      pool: The classes to draw from.
      count: How many sequences to draw.

    Returns:
      The class, exemplar and label at each place. The query is last.

    Example:
      sequences = kinds.bursty(rng, task, pool, count)
      sequences.labels[:, 0] = 0  # A kind of your own may change them.
    """
    pattern = task.data.burst_pattern
    require(
        pattern and set(map(type, pattern)) == {int} and sum(pattern) <= task.data.context_length,
        f"data.burst_pattern={pattern} must be positive counts that add up to at most "
        f"data.context_length={task.data.context_length}.",
    )
    pattern += (1,) * (task.data.context_length - sum(pattern))
    # Which of the drawn classes each position shows. The query, which is last, shows the first.
    slots = np.append(np.repeat(np.arange(len(pattern)), pattern), 0)
    sequences = task.complete(rng, pool.draw(rng, count, len(pattern))[:, slots])
    if task.data.exact_repeats:
        classes, exemplars, _ = sequences
        np.copyto(exemplars, exemplars[:, -1:].copy(), where=classes == classes[:, -1:])
    rounds = np.concatenate([np.arange(repeats) for repeats in pattern])
    return task.shuffle(rng, sequences, rounds)


def non_bursty(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """Every class is drawn independently."""
    return task.complete(rng, pool.draw(rng, count, task.length))


def icl(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """Few-shot: classes of different characters, under the labels that `data.icl_labels` names."""
    if task.data.icl_labels == "random":
        return icl_any_labels(rng, task, pool, count)
    ways = task.data.ways
    classes = pool.distinct(rng, count, ways, by=[task.classes.character])
    return few_shot(rng, task, classes, rng.random((count, ways)).argsort())


def icl_any_labels(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """Few-shot, with labels drawn afresh from all the training labels."""
    ways = task.data.ways
    classes = pool.distinct(rng, count, ways, by=[task.classes.character])
    return few_shot(rng, task, classes, task.random_labels(rng, count, ways))


def icl_published(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """The authors' test: labels 0 and 1, on classes that are drawn independently and may agree."""
    ways = task.data.ways
    return few_shot(rng, task, pool.draw(rng, count, ways), rng.random((count, ways)).argsort())


def flip(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """Few-shot, with the classes' own labels exchanged: the context contradicts the weights."""
    by = [task.classes.character, task.classes.label]
    classes = pool.distinct(rng, count, task.data.ways, by)
    return few_shot(rng, task, classes, np.roll(task.own_labels(rng, classes), 1, axis=1))


def iwl(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """All classes differ, so only the weights can know the query's label."""
    return task.complete(rng, pool.distinct(rng, count, task.length))


def ciwl(rng: Generator, task: Sampler, pool: Pool, count: int) -> Sequences:
    """As `iwl`, but one unrelated context image carries the query's label."""
    sequences = iwl(rng, task, pool, count)
    place = rng.integers(task.data.context_length, size=count)
    sequences.labels[np.arange(count), place] = sequences.labels[:, -1]
    return sequences


def few_shot(rng: Generator, task: Sampler, classes: np.ndarray, labels: np.ndarray) -> Sequences:
    """Shows labelled classes `data.shots` times each, then asks for one of them.

    Shots repeat until the context is full, so that the query stands where it did in training.

    Args:
      rng: The source of randomness.
      task: The sampler that the kind was given.
      classes: The classes of each sequence, [N, ways].
      labels: The label of each of those, [N, ways].

    Returns:
      N sequences, with their contexts shuffled.

    Example:
      few_shot(rng, task, pool.distinct(rng, count, 2), task.random_labels(rng, count, 2))
    """
    count, ways = classes.shape
    length = task.data.context_length
    shown = task.data.shots * ways
    require(
        shown <= length,
        f"data.shots={task.data.shots} times data.ways={ways} does not fit in "
        f"data.context_length={length}. Lower them, or raise it to {shown}.",
    )
    way = np.tile(np.arange(shown + 1) % ways, (count, 1))  # Which class each shot shows.
    way[:, -1] = rng.integers(ways, size=count)  # The query.
    shots = task.complete(
        rng, np.take_along_axis(classes, way, 1), np.take_along_axis(labels, way, 1)
    )
    if task.numbers_shots:
        shots.exemplars[:, :-1] = np.arange(1, shown + 1)
    repeated = np.append(np.arange(length) % shown, shown)
    filled = Sequences(*(array[:, repeated] for array in shots))
    return task.shuffle(rng, filled, rounds=np.arange(length) // ways)


@dataclasses.dataclass(frozen=True)
class Kind:
    """A sampler, and how its sequences are scored.

    Attributes:
      sample: Draws sequences.
      pool: Where an evaluator's classes come from, unless its name ends in another pool.
      closed: The prediction is the best of the context's labels, not of all labels.
      any_own_label: Any label that the query's class owns is right.
      needs_memory: The answer involves trained labels, so holdout classes make no sense.
      own_labels: The query's answer is its class's own label, so training on it teaches those.
      may_use_any_kind: Its sampler may call other kinds, and so read their settings.

    >>> Kind(non_bursty, pool="rare", any_own_label=True).closed
    False
    """

    sample: Callable[[Generator, Sampler, Pool, int], Sequences]
    pool: str = "trained"
    closed: bool = False
    any_own_label: bool = False
    needs_memory: bool = False
    own_labels: bool = True
    may_use_any_kind: bool = True


_Basic = functools.partial(Kind, may_use_any_kind=False)
KINDS: dict[str, Kind] = {
    "bursty": _Basic(bursty, "zipf"),
    "non_bursty": _Basic(non_bursty, "zipf", any_own_label=True, needs_memory=True),
    "icl": _Basic(icl, "holdout", closed=True, own_labels=False),
    "icl_any_labels": _Basic(icl_any_labels, "holdout", closed=True, own_labels=False),
    "icl_published": _Basic(icl_published, "holdout", closed=True, own_labels=False),
    "iwl": _Basic(iwl, any_own_label=True, needs_memory=True),
    "flip": _Basic(flip, closed=True, needs_memory=True, own_labels=False),
    "ciwl": _Basic(ciwl, needs_memory=True),
}


def evaluator(name: str) -> tuple[Kind, str]:
    """Returns the kind and pool of an evaluator, whose name is KIND or KIND_POOL."""
    if name in KINDS:
        return KINDS[name], KINDS[name].pool
    kind, _, pool = str(name).rpartition("_")
    if kind not in KINDS or pool not in POOLS:
        raise UserError(
            f"There is no evaluator {name!r}. Choose from {', '.join(KINDS)}, alone or followed "
            f"by one of _{', _'.join(POOLS)}. A kind from your own file needs --plugin=FILE."
        )
    require(
        pool != "holdout" or not KINDS[kind].needs_memory,
        f"Evaluator {name} asks for labels that are never trained. Use {kind} or another pool.",
    )
    return KINDS[kind], pool
