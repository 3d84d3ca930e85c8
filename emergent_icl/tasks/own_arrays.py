"""Checks the arrays that a user gives to a loaded run.

JAX would broadcast a wrong shape, and clip an index that is out of range, without a word. Under
`jit`, `vmap` or `grad` an array has no values yet, so only its shape and type are checked.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from emergent_icl.errors import UserError, require
from emergent_icl.tasks.batch import Batch

_KINDS = {"b": "booleans", "i": "integers", "u": "integers", "f": "floats"}


def is_traced(array: object) -> bool:
    """Whether JAX is tracing an array, which then has no values."""
    return isinstance(array, jax.core.Tracer)


def as_array(name: str, given: object) -> np.ndarray:
    """Converts anything to an array of real numbers. A traced array is returned as it is."""
    try:
        array = given if is_traced(given) else np.asarray(given)
    except ValueError:
        raise UserError(f"The rows of `{name}` must all have one shape.") from None
    array = cast(np.ndarray, array)
    require(kind(array), f"`{name}` must be an array of real numbers, not of {array.dtype}.")
    return array


def kind(array: np.ndarray) -> str:
    """Returns `booleans`, `integers` or `floats`, or nothing for any other type."""
    return "floats" if array.dtype == "bfloat16" else _KINDS.get(array.dtype.kind, "")


def checked(batch: object, needed: Sequence[str] = ()) -> Batch:
    """Returns a batch as arrays, each of which has a row for every sequence.

    Args:
      batch: A user's batch.
      needed: The arrays that it must have, beside `keys`.
    """
    if not isinstance(batch, Batch):
        raise UserError("The sequences need a Batch. Change one with `samples.batch.replace(...)`.")
    arrays = {}
    for name, value in vars(batch).items():
        if isinstance(value, list):
            value = as_array(name, value)
        arrays[name] = jax.tree.map(functools.partial(as_array, name), value)
    for name in (*needed, "keys"):
        require(arrays.get(name) is not None, f"The batch needs an array `{name}`.")
    rows = {
        name: leaf.shape[0] if leaf.shape else 0
        for name, value in arrays.items()
        for leaf in jax.tree.leaves(value)
    }
    counts = ", ".join(f"{name} has {count}" for name, count in rows.items())
    require(
        len(set(rows.values())) == 1 and all(rows.values()),
        f"Every array of a batch needs a row for each sequence, but {counts}. To take some of the "
        "sequences, use `batch.rows(slice(...))`.",
    )
    return Batch(**arrays)


def require_shape(name: str, array: np.ndarray, shape: Sequence[int], axes: str) -> None:
    """Raises UserError unless an array has a shape, whose `axes` the message names."""
    require(
        array.shape == tuple(shape),
        f"`{name}` must have shape [{axes}], here {list(shape)}, not {list(array.shape)}.",
    )


def require_indices(name: str, array: np.ndarray, count: int) -> None:
    """Raises UserError unless an array holds integers from 0 to `count - 1`."""
    wanted = f"`{name}` must be integers from 0 to {count - 1}"
    require(kind(array) == "integers", f"{wanted}, not {array.dtype}.")
    if not is_traced(array):
        low = array.min()
        high = array.max()
        require(low >= 0 and high < count, f"{wanted}, not from {low} to {high}.")


def require_finite(name: str, array: np.ndarray) -> None:
    """Raises UserError if an array holds NaN or an infinity."""
    require(is_traced(array) or np.isfinite(array).all(), f"`{name}` must be finite numbers.")


def require_like(example: Mapping[str, Mapping[str, Any] | None], batch: Batch) -> None:
    """Compares the number of axes and the types of a batch with those that a run trained on.

    Args:
      example: The `shape` and `dtype` of each array of a training batch, from the run's record.
      batch: The result of `checked`. An evaluator's may have other arrays and other lengths.
    """
    for name, trained in example.items():
        array = getattr(batch, name, None)
        if trained is None or not hasattr(array, "shape"):
            continue
        array = cast(np.ndarray, array)
        require(
            array.ndim == len(trained["shape"]) and array.size,
            f"`{name}` has shape {list(array.shape)}, and in training each sequence's had shape "
            f"{list(trained['shape'][1:])}.",
        )
        expected = kind(np.empty(0, trained["dtype"]))
        require(
            kind(array) == expected or (expected, kind(array)) == ("floats", "integers"),
            f"`{name}` must be {expected}, as in training, not {array.dtype}.",
        )


def has_known_integers(batch: Batch) -> bool:
    """Whether a batch has arrays that a task may use as indices, and no traced array."""
    leaves = jax.tree.leaves(batch.replace(keys=None))
    return any(kind(leaf) == "integers" for leaf in leaves) and not any(map(is_traced, leaves))
