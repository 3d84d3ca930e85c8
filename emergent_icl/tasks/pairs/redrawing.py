"""Finds the strokes in a user's picture, and draws them again in the training data's look."""

import math
from typing import Literal

import numpy as np
from PIL import Image
from scipy import ndimage

from emergent_icl.data import drawings
from emergent_icl.data.readers import pictures

_SIDES = (105, 640)  # The picture is resized to a longer side within these, to find its strokes.
_CANVAS = 105  # Strokes are drawn at least this large, then resized as the training data was.
_FAINTEST = 0.02  # A mark is ink only if it is darker than the paper by this share.
_SHADOW = 0.25  # A darkening towards the picture's edge is a shadow, up to this share.
_SPECK = 0.015  # A mark with less than this share of the largest mark's area is dirt.


def redraw(image: Image.Image, look: drawings.Look, side: int) -> np.ndarray:
    """Returns [side, side, C] bytes. A picture without strokes becomes blank paper."""
    strokes = _strokes(image)
    ink = np.zeros((side, side, 1))
    if strokes.any():
        drawn = _draw(strokes, look, side * math.ceil(_CANVAS / side))
        ink = pictures.resize(Image.fromarray(drawn).convert("L"), side) / 255
    return np.rint(255 * (ink * look["ink"] + (1 - ink) * look["paper"])).astype(np.uint8)


def _strokes(image: Image.Image) -> np.ndarray:
    """Returns a mask of the strokes, whatever the colours of ink and paper, and the lighting."""
    side = int(np.clip(max(image.size), *_SIDES))
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    ink = _ink(np.atleast_3d(np.asarray(image, np.float32)))
    # Assume that at least a quarter of the pixels are paper, and that the strokes cover at least
    # as many pixels as an eighth of a side.
    cleanest, paper, strongest = np.quantile(ink, [0.05, 0.25, 1 - side / 8 / ink.size])
    grain = paper - cleanest
    contrast = strongest - paper
    if contrast <= max(8 * grain, _FAINTEST):
        return np.zeros(ink.shape, bool)
    marks, _ = ndimage.label(ink > paper + 0.45 * contrast, np.ones((3, 3)))
    areas = np.bincount(marks.ravel())
    areas[0] = 0
    return (areas > _SPECK * areas.max())[marks]


def _ink(pixels: np.ndarray) -> np.ndarray:
    """Returns how far each of [H, W, C] pixels stands out from the paper around it."""
    reach = max(pixels.shape) // 6  # Strokes are assumed to be less than twice this wide.
    pixels = ndimage.gaussian_filter(pixels, (0.6, 0.6, 0))
    if _ink_is_light(pixels - ndimage.uniform_filter(pixels, 2 * reach + 1, axes=(0, 1))):
        pixels = 255 - pixels
    # What darkens towards the picture's edge is a shadow, unless it is dark enough for a stroke.
    mirrored = _darkness(pixels, reach, "symmetric")
    continued = _darkness(pixels, reach, "edge")
    return np.where(mirrored > continued + _SHADOW, mirrored, continued)


def _darkness(pixels: np.ndarray, reach: int, padding: Literal["symmetric", "edge"]) -> np.ndarray:
    """Returns by what share each pixel is darker than the paper.

    The paper is estimated by erasing every narrow dark mark, with a morphological closing.
    """
    window = (2 * reach + 1, 2 * reach + 1, 1)
    padded = np.pad(pixels, [(reach, reach), (reach, reach), (0, 0)], padding)
    paper = ndimage.grey_closing(padded, window)[reach:-reach, reach:-reach]
    return (paper - pixels).max(-1) / (paper.max(-1) + 16)  # The 16 damps noise near black.


def _ink_is_light(detail: np.ndarray) -> bool:
    """Ink is the rarer shade. If the two are about as common, paper is the one at the rim."""
    edges = np.concatenate([detail[0], detail[-1], detail[:, 0], detail[:, -1]])
    corners = detail[[0, 0, -1, -1], [0, -1, 0, -1]]
    squares = detail * detail
    return bool(np.mean(squares * detail) > (edges.mean() + corners.mean()) * squares.mean())


def _draw(strokes: np.ndarray, look: drawings.Look, canvas: int) -> np.ndarray:
    """Returns a [canvas, canvas] mask of the strokes, placed, sized and inked as is typical."""
    row, column, size, pen = (canvas * look[name][1] for name in ("row", "column", "size", "pen"))
    strokes = strokes[ndimage.find_objects(strokes.astype(np.uint8))[0]]
    centre, own_size = drawings.box(strokes)
    own_pen = drawings.pen(strokes)
    # A size includes one width of the pen, which is about to change.
    scale = (size - pen) / max(own_size - own_pen, own_pen)
    margin = math.ceil(pen / scale) + 1
    mask = np.pad(strokes, margin)
    # `depth` is each pixel's distance from the edge of a stroke: positive inside, negative outside.
    inside = ndimage.distance_transform_edt(mask)
    outside = ndimage.distance_transform_edt(~mask)
    depth = scale * np.where(mask, inside - 0.5, 0.5 - outside)
    offset = centre + margin - 0.5 - (np.array([row, column]) - 0.5) / scale
    depth = ndimage.affine_transform(
        depth, np.full(2, 1 / scale), offset, (canvas, canvas), order=1, cval=-canvas
    )
    # Draw each stroke `pen` wide around its centre line. That line is found from the stroke's own
    # depth, so that a thin stroke is not lost.
    half = scale * own_pen / 2
    middle = (ndimage.maximum_filter(depth, math.ceil(max(2 * half, pen)) + 2) + 0.5).clip(0, half)
    return depth > middle - pen / 2
