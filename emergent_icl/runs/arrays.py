"""Trees of arrays as runs store them: flat, by the path of each leaf."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from emergent_icl.errors import require
from emergent_icl.models.network import Weights
from emergent_icl.runs.npz import Arrays

T = TypeVar("T")
_Leaf = np.ndarray | jax.Array | jax.ShapeDtypeStruct


def flat(tree: object) -> Arrays:
    """Returns a tree's leaves as NumPy arrays, by path. A random key becomes its integers.

    >>> flat({"head": {"bias": np.zeros(2)}})
    {'head/bias': array([0., 0.])}
    """
    plain = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)
    leaves = jax.tree.leaves_with_path(jax.device_get(plain))
    return {_name(path): np.asarray(leaf) for path, leaf in leaves}


def fill(template: T, arrays: Mapping[str, np.ndarray], holder: str) -> T:
    """Returns `template` with the stored array in place of each leaf. It undoes `flat`.

    Args:
      template: A tree of arrays, or of their shapes and dtypes.
      arrays: The stored arrays, by path. Those that the template lacks are ignored.
      holder: What the arrays came from, for the error if one is missing or has another shape.
    """

    def stored(path: jax.tree_util.KeyPath, leaf: _Leaf) -> np.ndarray | jax.Array:
        array = arrays.get(_name(path))
        if array is not None and _is_key(leaf):  # An optimiser's state may hold a random key.
            return jax.random.wrap_key_data(jax.numpy.asarray(array))
        require(
            array is not None and array.shape == leaf.shape,
            f"{holder} does not fit the run's model: it has no {_name(path)} of shape "
            f"{list(leaf.shape)}.",
        )
        return np.asarray(array)

    return jax.tree.map_with_path(stored, template)


def zeros(shapes: T) -> T:
    """Returns a tree of NumPy zeros with the given shapes and dtypes."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def weights(arrays: Mapping[str, np.ndarray]) -> Weights:
    """Returns the arrays under `weights/` as Haiku's nested mappings, without a model's code."""
    parts: dict[str, Any] = {"params": {}, "norms": {}}
    for path, array in arrays.items():
        if path.startswith("weights/"):
            _, part, *module, name = path.split("/")
            parts[part].setdefault("/".join(module), {})[name] = array
    return Weights(parts["params"], parts["norms"])


def _is_key(leaf: _Leaf) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
