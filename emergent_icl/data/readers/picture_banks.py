"""Builds a bank from picture files, wherever they come from."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tqdm
from PIL import Image

from emergent_icl.data.bank import Bank
from emergent_icl.data.readers import copies, lookalikes, pictures, pixel_range
from emergent_icl.errors import log
from emergent_icl.storage import cache

_VERSION = 2  # Part of the cache key: raise it when the same files would give another bank.

Ranges = dict[str, pixel_range.Range]  # The values of black and white, by depth of pixel.
# Tried first, since they are nearly always right. The keys are Pillow's modes, but "8" stands for
# every mode of bytes.
_USUAL_RANGES: Ranges = {
    "8": pixel_range.BYTES,
    "I;16": (0, 65535),
    "I": (0, 65535),
    "F": (0, 1),
}

PictureFile = tuple[str, str, bytes]  # A picture's class, its own name and its file's content.


@dataclasses.dataclass(frozen=True)
class PictureFiles:
    """Picture files with their classes.

    Attributes:
      count: How many there are.
      stream: Yields them, in the same order at every call.
      get: Returns the one at an index, where that is cheap. Without it only exact copies are found.
      notes: What the user is told at every load.
    """

    count: int
    stream: Callable[[], Iterable[PictureFile]]
    get: Callable[[int], PictureFile] | None = None
    notes: tuple[str, ...] = ()


def bank_of(find_files: Callable[[], PictureFiles], digest: str, size: int) -> Bank:
    """Decodes picture files into a bank, or reads that bank from the cache.

    Args:
      find_files: Returns the files. It is not called if the bank is cached.
      digest: A hash of the files and their classes.
      size: The side to which pictures are resized.

    Returns:
      The pictures, without copies.
    """
    key = f"{digest}-{size}-v{_VERSION}-pillow{Image.__version__}"
    arrays = cache.arrays(key, lambda: _decode_all(find_files(), size))
    for note in arrays["notes"]:
        log(str(note))
    return Bank(arrays["items"], arrays["sizes"], arrays["names"].tolist())


class _DecodingPass:
    """Yields each file's picture, and meanwhile records its class, its hash and its range."""

    def __init__(self, files: PictureFiles, ranges: Ranges) -> None:
        self._files = files
        self._ranges = ranges
        self.classes: list[str] = []
        self.hashes: list[bytes] = []
        self.lookalikes = lookalikes.Finder(self._decode_again)
        # By depth of pixel: each picture's lowest value, highest value and name.
        self._extremes: dict[str, list[tuple[float, float, str]]] = {}
        self._bytes_reach_white = False

    def __iter__(self) -> Iterator[Image.Image]:
        seen = set()
        stream = tqdm.tqdm(
            self._files.stream(), "Reading images", self._files.count, leave=False, disable=None
        )
        for index, (character, name, content) in enumerate(stream):
            stored = pictures.load(content, name)
            picture = self._normalize(stored)
            self._record_extremes(stored, picture, name)
            digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()
            if self._files.get and digest not in seen:
                seen.add(digest)
                self.lookalikes.add(index, stored, picture)
            self.classes.append(character)
            self.hashes.append(digest)
            yield picture

    def measured_ranges(self) -> Ranges:
        """Returns the ranges that fit the pictures, once all have been yielded."""
        ranges = dict(_USUAL_RANGES)
        one_depth = len(self._extremes) == 1
        for depth, extremes in self._extremes.items():
            lows, highs, names = zip(*extremes)
            if one_depth or depth != "8":
                ranges[depth] = pixel_range.of(
                    np.array(lows), np.array(highs), names, stretch=one_depth
                )
            # Widening a byte to 16 bits multiplies it by 257. Then white is 65,535, however dark
            # these pictures are.
            if not one_depth and depth == "I;16" and all(high % 257 == 0 for high in highs):
                ranges[depth] = _USUAL_RANGES[depth]
        return ranges

    def _decode_again(self, index: int) -> Image.Image:
        assert self._files.get
        _, name, content = self._files.get(index)
        return self._normalize(pictures.load(content, name))

    def _normalize(self, stored: Image.Image) -> Image.Image:
        return pictures.on_white(stored, self._ranges[_depth(stored)])

    def _record_extremes(self, stored: Image.Image, picture: Image.Image, name: str) -> None:
        depth = _depth(stored)
        if depth == "8" and self._bytes_reach_white:  # One bright picture settles their range.
            return
        values = np.asarray(picture if depth == "8" else stored)
        self._extremes.setdefault(depth, []).append((values.min(), values.max(), name))
        if depth == "8":
            self._bytes_reach_white = values.max() >= 255 / pixel_range.DIM_FACTOR


def _depth(image: Image.Image) -> str:
    """Returns a key of `_USUAL_RANGES`. Pillow's I;16L and I;16B both count as I;16."""
    return image.mode[:4] if pictures.is_deep(image) else "8"


def _decode_all(files: PictureFiles, size: int) -> cache.Arrays:
    """Returns a bank's arrays, with exemplars and characters in order of their pixels' hashes.

    So neither file names, nor the order of reading, nor `size` decides which characters are held
    out or which exemplar comes first.
    """
    decoding = _DecodingPass(files, _USUAL_RANGES)
    items = pictures.stack(decoding, files.count, size)
    ranges = decoding.measured_ranges()
    if ranges != _USUAL_RANGES:
        del items  # Frees their memory for the second pass.
        decoding = _DecodingPass(files, ranges)
        items = pictures.stack(decoding, files.count, size)
    members, notes = _members_by_class(decoding)
    for depth, measured in ranges.items():
        if measured != _USUAL_RANGES[depth]:
            notes.append(pixel_range.note(measured))
    names = sorted(members, key=lambda name: [decoding.hashes[index] for index in members[name]])
    order = np.array([index for name in names for index in members[name]])
    for row in range(size):  # Reordering one row of pixels at a time needs no second bank.
        items[: len(order), row] = items[order, row]
    return {
        "items": items[: len(order)],
        "sizes": np.array([len(members[name]) for name in names]),
        "names": np.array(names),
        "notes": np.array([*files.notes, *notes], str),
    }


def _members_by_class(decoding: _DecodingPass) -> tuple[dict[str, list[int]], list[str]]:
    """Returns the indices of each class's pictures in order of hash, and notes on their copies."""
    hashes = decoding.hashes
    originals = decoding.lookalikes.originals()
    original_hash = {hashes[copy]: hashes[original] for copy, original in originals.items()}
    # `copies.distinct` keeps the first of equal items, so originals go before their lookalikes.
    order = sorted(
        range(len(hashes)), key=lambda index: (hashes[index] in original_hash, hashes[index])
    )
    kept, notes = copies.distinct(
        [decoding.classes[index] for index in order],
        [original_hash.get(hashes[index], hashes[index]) for index in order],
    )
    members = {
        name: sorted((order[place] for place in places), key=hashes.__getitem__)
        for name, places in kept.items()
    }
    return members, notes
