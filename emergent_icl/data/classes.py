"""Classes: the split into training and holdout, ranks, labels, and the pools to draw from.

A class is a character under one transform, numbered `8 * character + transform` when augmented and
`character` otherwise. With `separate_exemplars`, each drawing is numbered in place of a character.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data import authors
from emergent_icl.data.bank import Bank
from emergent_icl.errors import LeftOutError, UserError, require
from emergent_icl.settings.catalog.data import TRAINING_POOLS

TRANSFORMS = 8
POOLS = (*TRAINING_POOLS, "holdout")
_MOST_REDRAWS = 100_000


@dataclasses.dataclass(frozen=True)
class Pool:
    """A set of classes to draw from, such as the holdout classes.

    Attributes:
      name: One of `POOLS`.
      members: The class numbers.
      cumulative: The running sum of their probabilities, or None if they are equally likely.

    Example:
      holdout = task.classes.pools["holdout"]
      classes = holdout.distinct(rng, count, 2)
    """

    name: str
    members: np.ndarray
    cumulative: np.ndarray | None = None

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Draws classes independently, so two draws may coincide.

        Args:
          rng: The source of randomness.
          *shape: The shape of the result.

        Returns:
          Class numbers.

        >>> Pool("rare", np.array([7, 8, 9])).draw(np.random.default_rng(0), 2, 4).shape
        (2, 4)
        """
        self._require_classes(1, len(self.members))
        if self.cumulative is None:
            return self.members[rng.integers(len(self.members), size=shape)]
        return self.members[np.searchsorted(self.cumulative[:-1], rng.random(shape), side="right")]

    def distinct(
        self, rng: np.random.Generator, count: int, each: int, by: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """Draws rows of classes that all differ.

        Args:
          rng: The source of randomness.
          count: The number of rows.
          each: The number of classes in a row.
          by: Tables indexed by class, such as `Classes.character`. A row's classes also get
            different values in each of these.

        Returns:
          Class numbers [count, each].

        >>> rows = Pool("rare", np.array([7, 8, 9])).distinct(np.random.default_rng(0), 2, 3)
        >>> np.sort(rows).tolist()
        [[7, 8, 9], [7, 8, 9]]
        """
        sizes = [len(np.unique(table[self.members])) for table in by]
        self._require_classes(each, min([len(self.members), *sizes]))
        drawn = self.draw(rng, count, each)
        for column in range(1, each):
            # Redraw this column in the rows where it repeats an earlier one, until none does.
            rows = np.arange(count)
            for _ in range(_MOST_REDRAWS):
                so_far = drawn[rows, : column + 1]
                compared = [table[so_far] for table in by] or [so_far]
                repeats = [(values[:, :-1] == values[:, -1:]).any(1) for values in compared]
                rows = rows[np.any(repeats, axis=0)]
                if not len(rows):
                    break
                drawn[rows, column] = self.draw(rng, len(rows))
            else:
                raise UserError(
                    f"The {self.name} pool is too skewed to give {each} different classes. "
                    "Lower data.zipf_exponent, or use the trained pool."
                )
        return drawn

    def _require_classes(self, needed: int, available: int) -> None:
        if available < needed:
            raise LeftOutError(
                f"it needs {needed} different classes and the {self.name} pool offers {available}"
            )


@dataclasses.dataclass(frozen=True)
class Classes:
    """What each class is, and which are for training. The first five are indexed by class number.

    Attributes:
      character: The character that a class shows.
      transform: Its rotation and mirroring, from 0 to 7.
      start: The index in the bank of its first exemplar.
      size: How many exemplars it has.
      label: The first of the consecutive labels that it owns, or -1 if the class is not used.
      training: The numbers of the training classes, the most common first.
      holdout: The numbers of the holdout classes.
      pools: The pools by name.
      training_labels: How many labels the training classes own.
      num_labels: The size of the output layer.
    """

    character: np.ndarray
    transform: np.ndarray
    start: np.ndarray
    size: np.ndarray
    label: np.ndarray
    training: np.ndarray
    holdout: np.ndarray
    pools: dict[str, Pool]
    training_labels: int
    num_labels: int

    def ranks(self, classes: np.ndarray) -> np.ndarray:
        """Returns each class's rank from 1, or NaN if it is not a training class."""
        table = np.full(len(self.label) + 1, np.nan)  # The last is for numbers out of range.
        table[self.training] = np.arange(1, len(self.training) + 1)
        return table[np.where((classes >= 0) & (classes < len(self.label)), classes, -1)]


def zipf(count: int, exponent: float) -> np.ndarray:
    """Returns p(rank), proportional to rank ** -exponent, for ranks 1 to `count`.

    >>> round(float(zipf(12_800, 3)[:3].sum()), 2)
    0.97
    """
    weights = np.arange(1, count + 1, dtype=np.float64) ** -exponent
    return weights / weights.sum()


def log_zipf(count: int, exponent: float) -> np.ndarray:
    """Returns the logarithm of `zipf`, up to a constant."""
    return -exponent * np.log(np.arange(1, count + 1))


def check(data: ConfigDict) -> None:
    """Raises UserError if the settings of the split and the labels contradict each other."""
    require(
        data.protocol != "authors" or (data.source == "omniglot" and not data.separate_exemplars),
        "data.protocol=authors splits Omniglot's characters. It needs data.source=omniglot, and "
        "no data.separate_exemplars.",
    )
    require(
        not data.num_labels or (2 <= data.num_labels <= data.num_classes),
        f"data.num_labels={data.num_labels} must be between 2 and data.num_classes="
        f"{data.num_classes}, or 0 to give each class its own.",
    )
    require(
        not data.num_labels or data.labels_per_class == 1,
        "data.num_labels shares labels and data.labels_per_class multiplies them. Use one.",
    )


def _ranked(bank: Bank, data: ConfigDict, character: np.ndarray) -> np.ndarray:
    """Orders the classes: first those to hold out, and then from the most common to the rarest."""
    if data.protocol == "authors":
        place = np.argsort(authors.order(bank.names, data.augment))
        return np.argsort(place[character], kind="stable")[::-1]
    place = np.arange(len(bank.sizes))
    if not bank.generated:
        place = np.random.default_rng(data.split_seed).permutation(place)
    return np.argsort(place[character], kind="stable")


def split(bank: Bank, data: ConfigDict) -> Classes:
    """Turns a bank's characters into classes, splits those, and gives them ranks and labels.

    Args:
      bank: The items.
      data: `config.data`.

    Returns:
      The classes. No character is on both sides of the split.
    """
    require(
        data.exemplars <= bank.sizes.max(),
        f"data.exemplars={data.exemplars}, but data.source={data.source} has at most "
        f"{bank.sizes.max()} per class. Lower it, or use 0 for all.",
    )
    character = np.arange(len(bank.sizes))
    start = bank.starts
    size = np.minimum(bank.sizes, data.exemplars or bank.sizes)
    if data.separate_exemplars:  # Each exemplar becomes a class of its own.
        character = np.repeat(character, size)
        exemplar = np.arange(len(character)) - (np.cumsum(size) - size)[character]
        start = start[character] + exemplar
        size = np.ones_like(character)
    transforms = TRANSFORMS if data.augment else 1
    character = np.repeat(character, transforms)
    start = np.repeat(start, transforms)
    size = np.repeat(size, transforms)

    training, holdout = _training_and_holdout(bank, data, character, start)

    owned_labels = data.num_classes * data.labels_per_class
    label = np.full(len(character), -1)
    # The rarest training class owns label 0.
    label[training[::-1]] = np.arange(0, owned_labels, data.labels_per_class)
    label[holdout] = owned_labels + np.arange(len(holdout))
    if data.num_labels:
        label = np.where(label < 0, label, label % data.num_labels)

    cumulative = np.cumsum(zipf(len(training), data.zipf_exponent)) if data.zipf_exponent else None
    pools = [
        Pool("zipf", training, cumulative),
        Pool("trained", training),
        Pool("common", training[: data.common_classes]),
        Pool("rare", training[data.common_classes :]),
        Pool("top10", training[:10]),
        Pool("holdout", holdout),
    ]
    return Classes(
        character=character,
        transform=np.arange(len(character)) % transforms,
        start=start,
        size=size,
        label=label,
        training=training,
        holdout=holdout,
        pools={pool.name: pool for pool in pools},
        training_labels=data.num_labels or owned_labels,
        num_labels=data.num_labels or owned_labels + len(holdout),
    )


def _training_and_holdout(
    bank: Bank, data: ConfigDict, character: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of the training classes, the most common first, and of the holdout."""
    ranked = _ranked(bank, data, character)
    # With `separate_exemplars`, the exemplars of one or two characters would fill the holdout set.
    # So it takes only each character's first.
    has_first_exemplar = start == bank.starts[character]
    holdout = ranked[has_first_exemplar[ranked]][: data.holdout_classes]
    remaining = ranked[~np.isin(character[ranked], character[holdout])]
    hint = "" if data.augment or bank.form != "images" else " data.augment=true gives 8x as many."
    augmented = " when augmented" if data.augment else ""
    require(
        data.num_classes <= len(remaining),
        f"data.num_classes={data.num_classes} is too many: data.source={data.source} has "
        f"{len(ranked):,} classes{augmented}, which leaves at most {len(remaining):,} beside "
        f"data.holdout_classes={data.holdout_classes}.{hint}",
    )
    if data.protocol == "authors":  # With fewer classes than there are, they kept the rarest.
        return remaining[-data.num_classes :], holdout[::-1]
    return remaining[: data.num_classes], holdout
