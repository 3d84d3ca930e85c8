"""Turns indices into the items that a model sees, on the device."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.data.dataset import Dataset

_NOISE, _RANDOM_ITEM, DROPOUT, _SHOT, HAIKU = range(5)  # The uses of a sequence's key.


class Showing(NamedTuple):
    """One appearance of an item."""

    of_class: jax.Array
    exemplar: jax.Array
    place: jax.Array | np.ndarray  # Where in its sequence.
    key: jax.Array  # The key of its sequence.


def store(dataset: Dataset) -> dict[str, np.ndarray]:
    """Returns the arrays that stay on the device. The tables are indexed by class."""
    table = dataset.sampler.classes
    data = dataset.sampler.data
    arrays = {
        "items": dataset.bank.items,
        "start": table.start.astype(np.int32),
        "transform": table.transform.astype(np.int32),
        "rare": np.isin(np.arange(len(table.start)), table.pools["rare"].members),
        "noise": np.array([data.noise, math.hypot(data.noise, dataset.bank.spread)], np.float32),
    }
    if data.standardize or data.random_rare:
        arrays["mean"], arrays["std"] = dataset.statistics()
    return arrays


def is_random(dataset: Dataset) -> bool:
    data = dataset.sampler.data
    return bool(data.noise or data.random_rare or dataset.bank.spread)


def present(dataset: Dataset, store: dict[str, jax.Array], showing: Showing) -> jax.Array:
    """Returns pixels in [0, 1] plus noise, a vector plus noise, or a symbol."""
    data = dataset.sampler.data
    spread = dataset.bank.spread
    store = jax.tree.map(jnp.asarray, store)
    numbered = dataset.sampler.numbers_shots  # The exemplar is then no index into the bank.
    item = store["items"][store["start"][showing.of_class] + (0 if numbered else showing.exemplar)]
    is_image = item.dtype == jnp.uint8
    if data.augment:
        item = _transformed(item, store["transform"][showing.of_class])
    if is_image:
        item = item.astype(jnp.float32) / 255
    if data.random_rare:  # The same throughout a sequence, and never seen again.
        item_key = subkey(showing.key, _RANDOM_ITEM, showing.of_class)
        if is_image:
            fresh = jax.random.uniform(item_key, item.shape)
        else:
            fresh = store["mean"] + store["std"] * jax.random.normal(item_key, item.shape)
        item = jnp.where(store["rare"][showing.of_class], fresh, item)
    if not data.noise and not spread:
        return item
    noise, noise_and_spread = store["noise"]
    fresh = jax.random.normal(subkey(showing.key, _NOISE, showing.place), item.shape)
    if not numbered:
        return item + noise_and_spread * fresh
    shot = jax.random.normal(subkey(showing.key, _SHOT, showing.exemplar), item.shape)
    is_shot = showing.exemplar > 0
    return item + jnp.where(is_shot, spread * shot + noise * fresh, noise_and_spread * fresh)


def key(seed: jax.typing.ArrayLike) -> jax.Array:
    """Returns a seed's key, which does not depend on JAX's default generator."""
    return jax.random.key(seed, impl="threefry2x32")


def subkey(key_data: jax.typing.ArrayLike, *path: jax.typing.ArrayLike) -> jax.Array:
    """Derives a key for one use from the key of a sequence."""
    derived = jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")
    for number in path:
        derived = jax.random.fold_in(derived, number)
    return derived


def _transformed(image: jax.Array, transform: jax.Array) -> jax.Array:
    """Rotates and mirrors as `dataset.transformed` does, by at most a transpose and two flips."""
    turns = transform % 4
    mirrored = transform >= 4
    image = jnp.where(turns % 2 == 1, image.swapaxes(0, 1), image)
    image = jnp.where((turns == 1) | (turns == 2), image[::-1], image)
    return jnp.where((turns >= 2) != mirrored, image[:, ::-1], image)
