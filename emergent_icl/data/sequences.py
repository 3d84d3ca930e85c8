"""Sequences as indices, and the steps that every kind of sequence is built from.

Shapes: N sequences, T images in each (the context, then the query).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data.classes import Classes, Pool


class Sequences(NamedTuple):
    """What a kind of sequence returns: three integer arrays [N, T].

    Attributes:
      classes: The class of each image.
      exemplars: Which of that class's exemplars is shown.
      labels: The label of each image. The last is the target, which the model never sees.

    Example:
      reversed_in_time = Sequences(*(array[:, ::-1] for array in sequences))
    """

    classes: np.ndarray
    exemplars: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The `task` that a kind is given, with the steps that most kinds share.

    Attributes:
      classes: The classes, their labels and their pools.
      data: `config.data`.
      always_new_items: Whether each class is one mean plus noise, as in the `gaussian` source.

    Example:
      def all_different(rng, task, pool, count):
          return task.complete(rng, pool.distinct(rng, count, task.length))
    """

    classes: Classes
    data: ConfigDict
    always_new_items: bool = False

    @property
    def length(self) -> int:
        """T, the number of images in a sequence."""
        return self.data.context_length + 1

    @property
    def numbers_shots(self) -> bool:
        """Whether few-shot sequences use `exemplars` to number their shots from 1.

        Shots of one number get the same noise. Without that, a Gaussian shot that is repeated to
        fill the context would be a new item each time.
        """
        repeats = self.data.shots * self.data.ways < self.data.context_length
        return self.always_new_items and repeats and not self.data.fresh_shots

    def complete(
        self, rng: np.random.Generator, classes: np.ndarray, labels: np.ndarray | None = None
    ) -> Sequences:
        """Makes sequences from their classes, by drawing exemplars and labels.

        Args:
          rng: The source of randomness.
          classes: [N, T].
          labels: [N, T]. By default each class shows its own label.

        Returns:
          The sequences, in the order given.

        Example:
          task.complete(rng, pool.draw(rng, count, task.length))
        """
        if labels is None:
            labels = self.own_labels(rng, classes)
        return Sequences(classes, self.exemplars(rng, classes), labels)

    def own_labels(self, rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
        """Draws one of the labels that each class owns, and keeps it throughout the sequence.

        Args:
          rng: The source of randomness.
          classes: Class numbers, with a row for each sequence.

        Returns:
          Labels of the same shape.
        """
        first = self.classes.label[classes]
        if self.data.labels_per_class == 1:
            return first
        choice = per_class(rng.integers(self.data.labels_per_class, size=classes.shape), classes)
        is_training = first < self.classes.training_labels  # A holdout class owns only one label.
        return first + choice * is_training

    def random_labels(self, rng: np.random.Generator, count: int, each: int) -> np.ndarray:
        """Draws training labels uniformly.

        Args:
          rng: The source of randomness.
          count: The number of rows.
          each: The number of labels in a row, which all differ.

        Returns:
          Labels [count, each].

        Example:
          two_for_each_sequence = task.random_labels(rng, count, 2)
        """
        return Pool("label", np.arange(self.classes.training_labels)).distinct(rng, count, each)

    def exemplars(self, rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
        """Draws exemplars. Within a sequence, a class repeats none until it has shown them all.

        Args:
          rng: The source of randomness.
          classes: Class numbers, with a row for each sequence.

        Returns:
          Exemplar numbers of the same shape.
        """
        # Sort each row, so that a class's occurrences are neighbours.
        order, occurrence = _sort_by_class(classes)
        sizes = self.classes.size[np.take_along_axis(classes, order, 1)]
        num_used = occurrence % sizes
        num_unused = _unsort(sizes - num_used, order)
        # Draw an index among the unused exemplars. The transposes fix the order in which random
        # numbers are consumed, on which saved runs depend.
        chosen = np.take_along_axis(rng.integers(num_unused.T).T, order, 1)
        # Make it an index among all the exemplars, by stepping over the used ones.
        for count in range(1, num_used.max(initial=0) + 1):
            rows, places = np.nonzero(num_used == count)
            earlier_places = places - np.arange(1, count + 1)[:, None]
            choice = chosen[rows, places]
            for used in np.sort(chosen[rows, earlier_places], axis=0):
                choice += choice >= used
            chosen[rows, places] = choice
        return _unsort(chosen, order)

    def shuffle(
        self, rng: np.random.Generator, sequences: Sequences, rounds: np.ndarray
    ) -> Sequences:
        """Shuffles the image-label pairs of each context. The query stays last.

        Args:
          rng: The source of randomness.
          sequences: N sequences.
          rounds: A whole number for each position of the context. With `data.grouped`, the pairs
            are put in order of these, and shuffled only among equal ones.

        Returns:
          The shuffled sequences.

        Example:
          task.shuffle(rng, sequences, rounds=np.zeros(task.data.context_length))
        """
        count = len(sequences.classes)
        context_order = np.argsort(rng.random((count, len(rounds))) + self.data.grouped * rounds)
        order = np.column_stack([context_order, np.full(count, len(rounds))])
        return Sequences(*(np.take_along_axis(array, order, 1) for array in sequences))


def per_class(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Gives every occurrence of a class the value of its first occurrence in that row.

    >>> per_class(np.array([[10, 20, 30, 40]]), classes=np.array([[7, 3, 7, 3]])).tolist()
    [[10, 20, 10, 20]]
    """
    order, occurrence = _sort_by_class(classes)
    first_places = np.take_along_axis(order, np.arange(classes.shape[1]) - occurrence, 1)
    return np.take_along_axis(values, _unsort(first_places, order), 1)


def _sort_by_class(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order that sorts each row, and which occurrence of its class each then is.

    >>> order, occurrence = _sort_by_class(np.array([[7, 3, 7, 7]]))
    >>> order.tolist(), occurrence.tolist()
    ([[1, 0, 2, 3]], [[0, 0, 1, 2]])
    """
    order = np.argsort(classes, axis=1, kind="stable")
    places = np.arange(classes.shape[1])
    is_first = np.diff(np.take_along_axis(classes, order, 1), prepend=-1) != 0
    return order, places - np.maximum.accumulate(places * is_first, axis=1)


def _unsort(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Undoes `np.take_along_axis(values, order, 1)`."""
    restored = np.empty_like(values)
    np.put_along_axis(restored, order, values, 1)
    return restored
