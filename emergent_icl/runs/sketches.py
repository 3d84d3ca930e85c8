"""Sketches: a few numbers that stand for an array, so that two arrays can be compared later.

Integers are compared exactly, by a checksum. Floats are projected onto a few fixed random
directions, which keeps the distance between two arrays to within a small factor.
"""

import functools
import math
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

Sketch = str | list[float]  # A checksum, or the norm and then the projections.

_PROJECTIONS = 6
_ROW = 1024  # An array is projected as a matrix with rows of this length.
_NOT_FINITE = 1e6  # Stands for NaN and infinity, so that they equal themselves.


def of_array(array: ArrayLike) -> Sketch:
    """Sketches an array.

    >>> distance(of_array([1.0, 2.0]), of_array([1.0, 2.0 + 1e-9])) < 1e-6
    True
    >>> distance(of_array([1, 2]), of_array([1, 3]))
    inf
    """
    array = np.asarray(array)
    if array.dtype.kind in "biu":
        # Bytes stay bytes, since images are many. Other integers are alike whatever their type.
        exact = np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.int64)
        return f"{zlib.crc32(exact.data, zlib.crc32(repr(array.shape).encode())):08x}"
    sums = np.zeros(1 + _PROJECTIONS)
    flat = array.ravel()
    left, right = _directions()
    for index, start in enumerate(range(0, len(flat), _ROW * _ROW)):
        part = flat[start : start + _ROW * _ROW].astype(np.float64)
        part = np.nan_to_num(part, nan=_NOT_FINITE, posinf=_NOT_FINITE, neginf=-_NOT_FINITE)
        matrix = np.pad(part, (0, -len(part) % _ROW)).reshape(-1, _ROW)
        sums[0] += part @ part
        sums[1:] += (np.roll(left, index, 0)[: len(matrix)] * (matrix @ right)).sum(0)
    sums[0] = math.sqrt(sums[0])
    return [float(f"{value:.8g}") for value in sums]


def of_arrays(arrays: Iterable[ArrayLike]) -> Sketch:
    """Sketches some float arrays as one, in which a change to a small one counts as much as any.

    An array below a thousandth of the largest counts for less, since it may be only rounding: the
    gradient of a key's bias is.
    """
    flat = [np.nan_to_num(np.ravel(array), posinf=0, neginf=0).astype(float) for array in arrays]
    norms = np.array([np.linalg.norm(array) for array in flat])
    largest = norms.max(initial=0)
    if not largest:
        return of_array(0.0)
    floored = norms + 1e-3 * largest
    directions = [array / norm for array, norm in zip(flat, floored)]
    return of_array(largest * np.concatenate([*directions, np.log(floored / largest) / 4]))


def distance(first: Sketch, second: Sketch) -> float:
    """Returns about how far apart two arrays are, as a share of the larger one's norm."""
    if first == second:
        return 0.0
    if isinstance(first, str) or isinstance(second, str):
        return math.inf
    apart = math.dist(first[1:], second[1:]) / math.sqrt(_PROJECTIONS)
    return max(apart, abs(first[0] - second[0])) / max(first[0], second[0])


@functools.cache
def _directions() -> np.ndarray:
    # NumPy promises never to change the streams of RandomState, unlike those of Generator.
    return np.random.RandomState(0).standard_normal((2, _ROW, _PROJECTIONS))
