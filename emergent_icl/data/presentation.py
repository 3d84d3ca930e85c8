"""Turns indices into the items that a model sees, on the device."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.data.dataset import Dataset, Statistics
from emergent_icl.data.sequences import Batch
from emergent_icl.settings import declare

declare(
    "data.noise",
    0.0,
    "Standard deviation of Gaussian noise on pixels in [0, 1], after resizing and before "
    "standardising; fresh at every showing, in evaluation too",
    minimum=0,
    maximum=1_000,
)
declare("data.random_rare", False, "Rare classes become random items, new in each sequence")

_NOISE, _RANDOM_ITEM, DROPOUT = range(3)  # The uses of a sequence's key.


class Store(NamedTuple):
    """The arrays that stay on the device. All but `items` and `noise` are indexed by class."""

    items: np.ndarray
    start: np.ndarray
    transform: np.ndarray
    rare: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset) -> "Store":
        table = dataset.task.classes
        rare = np.isin(np.arange(len(table.start)), table.pools["rare"].members)
        start, transform = table.start.astype(np.int32), table.transform.astype(np.int32)
        noise = np.array(math.hypot(dataset.task.data.noise, dataset.bank.spread), np.float32)
        return cls(dataset.bank.items, start, transform, rare, noise)


class Showings(NamedTuple):
    """A flat list of M appearances of an item."""

    classes: np.ndarray  # [M]
    exemplars: np.ndarray  # [M]
    places: np.ndarray  # [M]: where in its sequence.
    keys: np.ndarray  # [M, 2]: the key of its sequence.

    @classmethod
    def of(cls, batch: Batch) -> "Showings":
        count, length = batch.classes.shape
        places = np.tile(np.arange(length, dtype=np.int32), count)
        return cls(
            batch.classes.ravel(), batch.exemplars.ravel(), places, batch.keys.repeat(length, 0)
        )


@dataclasses.dataclass(frozen=True)
class Presenter:
    augment: bool
    noisy: bool
    random_rare: bool

    @classmethod
    def of(cls, dataset: Dataset) -> "Presenter":
        data = dataset.task.data
        return cls(data.augment, bool(data.noise or dataset.bank.spread), data.random_rare)

    @property
    def is_random(self) -> bool:
        return self.noisy or self.random_rare

    def __call__(self, store: Store, statistics: Statistics, showings: Showings) -> jax.Array:
        """Returns [M, ...] items: pixels in [0, 1] plus noise, vectors plus noise, or symbols."""
        return jax.vmap(lambda one: self._present(store, statistics, one))(showings)

    def _present(self, store: Store, statistics: Statistics, showing: Showings) -> jax.Array:
        start, transform, rare = (jnp.asarray(table)[showing.classes] for table in store[1:4])
        item = jnp.asarray(store.items)[start + showing.exemplars]
        is_image = item.dtype == jnp.uint8
        if self.augment:
            item = _transformed(item, transform)
        if is_image:
            item = item.astype(jnp.float32) / 255
        if self.random_rare:  # The same throughout a sequence, and never seen again.
            key = subkey(showing.keys, _RANDOM_ITEM, showing.classes)
            if is_image:
                fresh = jax.random.uniform(key, item.shape)
            else:
                fresh = statistics.mean + statistics.std * jax.random.normal(key, item.shape)
            item = jnp.where(rare, fresh, item)
        if self.noisy:
            key = subkey(showing.keys, _NOISE, showing.places)
            item += store.noise * jax.random.normal(key, item.shape)
        return item


def subkey(key_data: jax.typing.ArrayLike, *path: jax.typing.ArrayLike) -> jax.Array:
    key = jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")
    for step in path:
        key = jax.random.fold_in(key, step)
    return key


def _transformed(image: jax.Array, transform: jax.Array) -> jax.Array:
    """`dataset.transformed` for a traced transform: each is a transpose and two flips, or fewer."""
    turns, mirrored = transform % 4, transform >= 4
    image = jnp.where(turns % 2 == 1, image.swapaxes(0, 1), image)
    image = jnp.where((turns == 1) | (turns == 2), image[::-1], image)
    return jnp.where((turns >= 2) != mirrored, image[:, ::-1], image)
