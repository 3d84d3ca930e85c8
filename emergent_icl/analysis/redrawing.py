"""Finds the strokes in a user's pictures, and draws them again in the training data's look."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from emergent_icl.data import drawings, pictures

_SIDES = (105, 640)  # Strokes are found in a copy whose longer side is within these.
_CANVAS = 105  # They are drawn at least this large, then resized as the training data was.
_SPECK = 0.015  # Of the largest mark's area. Smaller marks are dirt.
_SAME_PEN = 1.45  # The widest pen over the narrowest, in pictures that were made alike.
_SAME_SIZE = 2.5
_KEEP = 1.0


class Strokes(NamedTuple):
    """One drawing. Lengths are in pixels of the copy in which it was found."""

    mask: np.ndarray  # Cut to the strokes.
    centre: np.ndarray
    size: float
    pen: float
    side: int  # The whole picture's longer side.


def redraw(images: Sequence[Image.Image], look: drawings.Look, side: int) -> np.ndarray:
    """Returns [N, side, side, C] bytes. A picture without strokes becomes blank paper."""
    traced = {i: found for i, image in enumerate(images) if (found := trace(image)) is not None}
    ink = np.zeros((len(images), side, side, 1))
    canvas = side * math.ceil(_CANVAS / side)
    for (index, strokes), size in zip(traced.items(), _sizes(list(traced.values()), look)):
        drawn = Image.fromarray(_draw(strokes, size, look, canvas))
        ink[index] = pictures.resize(drawn.convert("L"), side) / 255
    return np.rint(255 * (ink * look["ink"] + (1 - ink) * look["paper"])).astype(np.uint8)


def trace(image: Image.Image) -> Strokes | None:
    """Separates the strokes from the paper, whatever their colours and the light."""
    side = int(np.clip(max(image.size), *_SIDES))
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    ink = _ink(np.atleast_3d(np.asarray(image, np.float32)))
    strongest = (
        np.quantile(ink, 1 - 0.25 * side / ink.size, method="lower") if ink.size > side else 0
    )
    grain = np.median(np.abs(ink))
    if strongest <= max(8 * grain, 0.02):
        return None
    marks, _ = ndimage.label(ink > 0.45 * strongest, np.ones((3, 3)))
    areas = np.bincount(marks.ravel())
    areas[0] = 0
    mask = (areas > _SPECK * areas.max())[marks]
    mask = mask[ndimage.find_objects(mask.astype(np.uint8))[0]]
    return Strokes(mask, *drawings.box(mask), drawings.pen(mask), side)


def _ink(pixels: np.ndarray) -> np.ndarray:
    """Returns how far each of [H, W, C] pixels stands out from the paper around it."""
    window = (max(pixels.shape) // 3,) * 2 + (1,)
    pixels = ndimage.gaussian_filter(pixels, (0.6, 0.6, 0))
    detail = pixels - ndimage.uniform_filter(pixels, window)
    if np.sum(detail * detail * detail) > 0:  # Ink is the rarer shade, and here the lighter.
        pixels = 255 - pixels
    paper = ndimage.grey_closing(pixels, window)
    ink = (paper - pixels).max(-1) / (paper.max(-1) + 16)  # A shadow dims paper and ink alike.
    return ink - np.median(ink)


def _sizes(traced: list[Strokes], look: drawings.Look) -> np.ndarray:
    """Chooses each drawing's size. Size tells characters apart, but only if drawn alike."""
    least, _, usual, _, most = look["size"]
    sizes = np.array([strokes.size / strokes.side for strokes in traced])
    pens = np.array([strokes.pen / strokes.side for strokes in traced])
    if not traced or pens.max() > _SAME_PEN * pens.min() or sizes.max() > _SAME_SIZE * sizes.min():
        return np.full(len(traced), usual)
    return np.clip(usual * (sizes / sizes.mean()) ** _KEEP, least, most)


def _draw(strokes: Strokes, size: float, look: drawings.Look, canvas: int) -> np.ndarray:
    """Returns a [canvas, canvas] mask of the strokes, in the usual place with the usual pen."""
    row, column, pen = (canvas * look[name][2] for name in ("row", "column", "pen"))
    # A size includes one width of the pen, which is about to change.
    scale = max(size * canvas - pen, 1) / max(strokes.size - strokes.pen, strokes.pen)
    margin = math.ceil(pen / scale) + 1
    mask = np.pad(strokes.mask, margin)
    inside, outside = ndimage.distance_transform_edt(mask), ndimage.distance_transform_edt(~mask)
    depth = scale * np.where(mask, inside - 0.5, 0.5 - outside)
    offset = strokes.centre + margin - 0.5 - (np.array([row, column]) - 0.5) / scale
    depth = ndimage.affine_transform(
        depth, np.full(2, 1 / scale), offset, (canvas, canvas), order=1, cval=-canvas
    )
    # Each stroke keeps what is within half a pen of its middle, so a thin one is never lost.
    half = scale * strokes.pen / 2
    middle = (ndimage.maximum_filter(depth, math.ceil(2 * half) + 2) + 0.5).clip(0, half)
    return depth > middle - pen / 2
