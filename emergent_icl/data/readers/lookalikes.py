"""Finds pictures that are another one resized or compressed again, such as thumbnails.

Comparing all pairs would be too slow. So each picture is shrunk to an 8 by 8 sketch, and only those
with similar sketches are compared. A pair counts if shrinking the better picture reproduces the
other, pixel by pixel.
"""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

_SKETCH_SIDE = 8
_SKETCH_TOLERANCE = 0.35  # The largest distance between the unit vectors of similar sketches.
_NEIGHBOURS = 8  # How many similar sketches are looked up for each picture.
_COMPARED = 2  # How many of those are then compared at full size.
# How far a copy may be from its original, by how it was made. Each is a root mean square
# difference, as a share of the picture's own standard deviation.
_RESIZED_TOLERANCE = 0.06
_COMPRESSED_TOLERANCE = 0.12
_SAVED_AGAIN_TOLERANCE = 0.03
_PATCH_TOLERANCE = 20  # How far the mean colour of any 8 by 8 pixels may be off, out of 255.
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000", "GIF")


class Quality(NamedTuple):
    """How a picture was saved. A better quality compares as greater."""

    area: int
    lossless: bool
    fineness: int  # Minus the sum of `tables`, whose values grow with compression.
    size: tuple[int, int]
    tables: tuple[tuple[int, ...], ...]  # A JPEG's quantisation tables.


class Finder:
    """Collects pictures with `add`, and then finds the copies among them with `originals`."""

    def __init__(self, get_picture: Callable[[int], Image.Image]) -> None:
        """`get_picture` decodes the picture at an index again, so that none is held in memory."""
        self._get_picture = get_picture
        self._qualities: dict[int, Quality] = {}
        self._sketches: dict[int, bytes] = {}
        self._distinct_qualities: dict[Quality, Quality] = {}

    def add(self, index: int, stored: Image.Image, picture: Image.Image) -> None:
        """Records a picture, both as its file stores it and normalised. Add no exact copies."""
        tables = tuple(map(tuple, getattr(stored, "quantization", {}).values()))
        quality = Quality(
            area=picture.width * picture.height,
            lossless=stored.format not in _LOSSY_FORMATS,
            fineness=-sum(map(sum, tables)),
            size=picture.size,
            tables=tables,
        )
        # Pictures of equal quality share one object, to save memory.
        self._qualities[index] = self._distinct_qualities.setdefault(quality, quality)
        # While all pictures are lossless and of one size, none can be a lookalike.
        if len(self._distinct_qualities) > 1 or not quality.lossless:
            self._sketches[index] = _sketch(picture)

    def originals(self) -> dict[int, int]:
        """Maps the index of each copy to that of the best picture that it repeats."""
        qualities = self._qualities
        sketches = self._sketches
        if not sketches:
            return {}
        for index in qualities.keys() - sketches.keys():
            sketches[index] = _sketch(self._get_picture(index))
        best_first = sorted(
            qualities, key=lambda index: (qualities[index], sketches[index]), reverse=True
        )
        candidates = _candidate_pairs(
            [qualities[index] for index in best_first], [sketches[index] for index in best_first]
        )
        originals: dict[int, int] = {}
        for rank, better_rank in candidates:
            index = best_first[rank]
            better = best_first[better_rank]
            if index not in originals and self._is_copy(index, better):
                originals[index] = originals.get(better, better)
        return originals

    def _is_copy(self, index: int, better: int) -> bool:
        copy = self._get_picture(index)
        quality = self._qualities[index]
        grey = _grey(copy)
        patches = _patches(copy)
        limit = _tolerance(quality, self._qualities[better]) * grey.std()
        return any(
            np.sqrt(np.mean(np.square(_grey(version) - grey))) <= limit
            and np.abs(_patches(version) - patches).max() <= _PATCH_TOLERANCE
            for version in _versions(self._get_picture(better), quality)
        )


def _sketch(picture: Image.Image) -> bytes:
    small = picture.resize((_SKETCH_SIDE, _SKETCH_SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    return small.convert("L").tobytes()


def _tolerance(copy: Quality, original: Quality) -> float:
    """Returns how far a copy of this quality can be from its original, or 0 if it cannot be one."""
    width, height = copy.size
    full_width, full_height = original.size
    to_scale = abs(width * full_height - height * full_width) <= max(original.size)
    if not to_scale and width != height:  # A copy keeps its proportions, or is made square.
        return 0
    if min(copy.size) < _SKETCH_SIDE:  # Too little is left to tell a copy from a similar picture.
        return 0
    if copy == original:
        return 0 if copy.lossless else _SAVED_AGAIN_TOLERANCE
    return _RESIZED_TOLERANCE if copy.lossless and original.lossless else _COMPRESSED_TOLERANCE


def _candidate_pairs(qualities: list[Quality], sketches: list[bytes]) -> Iterator[tuple[int, int]]:
    """Given pictures with the best first, pairs each index with earlier ones of similar sketch."""
    from scipy import spatial

    fine = _unit(np.frombuffer(b"".join(sketches), np.uint8).reshape(len(sketches), -1))
    coarse = _unit(fine.reshape(-1, _SKETCH_SIDE // 2, 2, _SKETCH_SIDE // 2, 2).sum((2, 4)))
    # An exact search in 16 dimensions takes quadratic time, so larger data gets a rougher one.
    slack = min(4, len(sketches) / 10_000)
    _, neighbours = spatial.KDTree(coarse).query(
        coarse, _NEIGHBOURS, eps=slack, distance_upper_bound=_SKETCH_TOLERANCE
    )
    is_better = neighbours < np.arange(len(sketches))[:, None]
    for rank in np.flatnonzero(is_better.any(1)):
        near = []
        for other in neighbours[rank, is_better[rank]]:
            distance = np.linalg.norm(fine[rank] - fine[other])
            tolerance = _tolerance(qualities[rank], qualities[other])
            if tolerance > _SAVED_AGAIN_TOLERANCE:  # Resizing or compressing moves a sketch more.
                tolerance = _SKETCH_TOLERANCE
            if distance < tolerance:
                near.append((distance, other))
        for _, other in sorted(near)[:_COMPARED]:
            yield int(rank), int(other)


def _unit(sketches: np.ndarray) -> np.ndarray:
    """Flattens each sketch to a vector of mean 0 and length 1."""
    rows = sketches.reshape(len(sketches), -1).astype(np.float32)
    rows -= rows.mean(1, keepdims=True)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)


def _versions(original: Image.Image, quality: Quality) -> Iterator[Image.Image]:
    """Yields `original` as each way of resizing and compressing to `quality` would leave it."""
    for method in Image.Resampling:
        shrunk = original.resize(quality.size, method)
        yield shrunk
        if quality.tables:
            buffer = io.BytesIO()
            shrunk.save(buffer, "JPEG", qtables=quality.tables)
            yield Image.open(buffer)
        if original.size == quality.size:
            return


def _grey(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L"), np.float32)


def _patches(image: Image.Image) -> np.ndarray:
    """Returns the mean colour of every 8 by 8 pixels."""
    size = (max(1, image.width // 8), max(1, image.height // 8))
    return np.asarray(image.resize(size, Image.Resampling.BOX).convert("RGB"), np.float32)
