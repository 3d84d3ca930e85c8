"""Sequences as indices, and the steps that every kind of sequence is built from.

Shapes: N sequences, T images in each (the context, then the query).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data.classes import Classes, Pool


class Sequences(NamedTuple):
    classes: np.ndarray  # [N, T]
    exemplars: np.ndarray  # [N, T]
    labels: np.ndarray  # [N, T]. The last is the target, which the model never sees.


class Batch(NamedTuple):
    """Sequences with their own randomness, so that noise cannot depend on who computes it."""

    classes: np.ndarray
    exemplars: np.ndarray
    labels: np.ndarray
    keys: np.ndarray  # [N, 2] uint32: the data of one JAX random key per sequence.

    @classmethod
    def of(cls, rng: np.random.Generator, sequences: Sequences) -> "Batch":
        classes, exemplars, labels = (array.astype(np.int32) for array in sequences)
        keys = rng.integers(2**32, size=(len(classes), 2), dtype=np.uint32)
        return cls(classes, exemplars, labels, keys)


@dataclasses.dataclass(frozen=True)
class Task:
    """What a sampler knows: the classes and the `data` settings."""

    classes: Classes
    data: ConfigDict

    @property
    def length(self) -> int:
        return self.data.context_length + 1

    def complete(
        self, rng: np.random.Generator, classes: np.ndarray, labels: np.ndarray | None = None
    ) -> Sequences:
        """Gives [N, T] classes their exemplars and, unless `labels` is given, their own labels."""
        labels = self.own_labels(rng, classes) if labels is None else labels
        return Sequences(classes, self.exemplars(rng, classes), labels)

    def own_labels(self, rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
        """Draws one of each class's labels, and keeps it throughout the sequence."""
        first = self.classes.label[classes]
        if self.data.labels_per_class == 1:
            return first
        choice = per_class(rng.integers(self.data.labels_per_class, size=classes.shape), classes)
        return first + choice * (first < self.classes.training_labels)  # Holdout classes own one.

    def random_labels(self, rng: np.random.Generator, count: int, each: int) -> np.ndarray:
        """Draws [count, each] training labels, different within a row."""
        return Pool("label", np.arange(self.classes.training_labels)).distinct(rng, count, each)

    def exemplars(self, rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
        """Draws without replacement within a class, starting over when it runs out."""
        classes = np.ascontiguousarray(classes.T)  # [T, N]
        sizes = self.classes.size[classes]
        chosen, rounds = np.zeros_like(sizes), np.zeros_like(sizes)
        for t, size in enumerate(sizes):
            same = classes[:t] == classes[t]
            rounds[t], used = np.divmod(same.sum(0), size)
            chosen[t] = rng.integers(size - used)
            taken = np.where(same & (rounds[:t] == rounds[t]), chosen[:t], size)
            for exemplar in np.sort(taken, axis=0)[: used.max(initial=0)]:
                chosen[t] += chosen[t] >= exemplar  # Step over the exemplars already shown.
        return chosen.T

    def shuffle(
        self, rng: np.random.Generator, sequences: Sequences, rounds: np.ndarray
    ) -> Sequences:
        """Shuffles each context. With `data.grouped`, pairs move only within their round."""
        count = len(sequences.classes)
        order = np.argsort(rng.random((count, len(rounds))) + self.data.grouped * rounds)
        order = np.column_stack([order, np.full(count, len(rounds))])
        return Sequences(*(np.take_along_axis(array, order, 1) for array in sequences))


def per_class(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Gives every showing of a class the value at its first showing in that sequence."""
    first = (classes[:, :, None] == classes[:, None, :]).argmax(-1)
    return np.take_along_axis(values, first, 1)
