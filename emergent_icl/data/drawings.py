"""The look of a set of drawings: its paper, its ink, and where and how large they are drawn.

Lengths are shares of the picture's side, and shades run from 0 (black) to 1 (white).
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from emergent_icl.data import glyphs
from emergent_icl.data.readers import pictures

# The colours "paper" and "ink", and the _QUANTILES of each of the _MEASURES.
Look = dict[str, list[float]]

# The paper's shade, the ink's contrast, the drawing's centre and size, and its strokes' width.
_MEASURES = ("shade", "contrast", "row", "column", "size", "pen")
_QUANTILES = (0.05, 0.5, 0.95)
_SAMPLE_SIZE = 1024
_FINE_SIDE = 105  # A picture of this many pixels is large enough to show its strokes' width.
_FAINTEST_INK = 0.15  # As a share of a picture's strongest ink. Anything fainter is paper.
_STRAY_INK = 0.01  # The share of the ink that may lie beyond each side of a drawing's box.
_OUTLIER_FACTOR = 2  # A picture may be this many times as far from the median as the quantiles.
# Widens each range, to allow for rounding in data that does not vary.
_SLACK = {"shade": 0.002, "contrast": 0.05, "row": 0.01, "column": 0.01, "size": 0.01, "pen": 0}

# As `look` measures it at 15 pixels. Larger pictures give much the same, with narrower ranges.
_OMNIGLOT: Look = {
    "paper": [1.0],
    "ink": [0.0],
    "shade": [1.0, 1.0, 1.0],
    "contrast": [0.757, 0.878, 1.0],
    "row": [0.394, 0.479, 0.566],
    "column": [0.396, 0.488, 0.569],
    "size": [0.447, 0.64, 0.83],
    "pen": [0.038, 0.045, 0.057],
}


def look(items: np.ndarray) -> Look | None:
    """Describes a bank's items, or returns None unless they are strokes of one ink on paper."""
    if items.ndim != 4:
        return None
    count = min(len(items), _SAMPLE_SIZE)
    sample = items[np.random.default_rng(0).choice(len(items), count, replace=False)]
    pixels = sample.reshape(count, -1, items.shape[-1]).astype(np.float32) / 255
    # Most of a drawing is paper. `direction` will point from the paper's colour to the ink's.
    papers = np.median(pixels, axis=1, keepdims=True)
    marks = pixels - papers
    strongest = marks[np.arange(count), np.abs(marks).sum(-1).argmax(1)]
    direction = np.median(strongest, axis=0)
    if not direction.any():
        return None
    direction /= np.linalg.norm(direction)
    along_direction = (marks @ direction).clip(0)
    if np.square(along_direction).sum() < 0.95 * np.square(marks).sum():
        return None  # The marks are both lighter and darker than the paper, or of several colours.
    paper = np.median(papers[:, 0], axis=0)
    # In a small picture a stroke seldom covers a whole pixel, so few show the ink's full colour.
    ink = (paper + direction * np.quantile(strongest @ direction, 0.99)).clip(0, 1)
    colours = {"paper": _rounded(paper), "ink": _rounded(ink)}
    inks = [_ink(picture, colours) for picture in sample]
    if not _are_strokes([ink for ink in inks if ink.any()]):
        return None
    table = np.array([_measure(picture, colours) for picture in sample])
    quantiles = np.nanquantile(table, _QUANTILES, axis=0).T
    return colours | {name: _rounded(row) for name, row in zip(_MEASURES, quantiles)}


def known_look(source: str, image_size: int) -> Look | None:
    """Returns a built-in source's look without reading it, for a run that has none recorded."""
    if source == "glyphs":
        return look(glyphs.generate(0, _SAMPLE_SIZE, 1, image_size)[:, 0])
    return _OMNIGLOT if source == "omniglot" else None


def have_look(images: Sequence[Image.Image], look: Look, side: int) -> bool:
    """Whether pictures in the data's colour mode need only be resized to look like the data."""
    if not _are_typical([pictures.resize(image, side) for image in images], look):
        return False
    # At the model's size, strokes thinner than a pixel all look alike. So if the pictures are much
    # larger, also require that their strokes are about as wide as each other's.
    fine = min(_FINE_SIDE, *(min(image.size) for image in images))
    if fine < 3 * side:
        return True
    pens = np.array([pen(_ink(pictures.resize(image, fine), look)) for image in images])
    low, _, high = look["pen"]
    deviation = np.abs(np.log(pens / np.median(pens))).max()
    return bool(deviation <= np.log(high / low) / 2)


def box(ink: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the centre (row, column) and the longer side of a drawing, in pixels."""
    edges = []
    for profile in (ink.sum(1), ink.sum(0)):
        share = np.cumsum([0, *profile]) / profile.sum()
        edges.append(np.interp([_STRAY_INK, 1 - _STRAY_INK], share, np.arange(len(share))))
    return np.mean(edges, axis=1), float(np.ptp(edges, axis=1).max())


def pen(ink: np.ndarray) -> float:
    """Returns the strokes' width in pixels: twice their area over their outline.

    The ink is squared so that this holds also where a stroke is thinner than a pixel, and grey.
    """
    padded = np.pad(ink.astype(np.float32), 1)
    outline = np.hypot(np.diff(padded, axis=0)[:, :-1], np.diff(padded, axis=1)[:-1]).sum()
    return float(2 * np.square(padded).sum() / outline)


def _ink(picture: np.ndarray, colours: Look) -> np.ndarray:
    """Returns [H, W]: 0 on the picture's own paper, and 1 at the data's full contrast."""
    direction = np.subtract(colours["ink"], colours["paper"])
    ink = picture / 255 @ direction / (direction @ direction)
    ink -= np.median(ink)
    return np.where(ink > _FAINTEST_INK * ink.max(), ink, 0)


def _measure(picture: np.ndarray, colours: Look) -> list[float]:
    """Returns the _MEASURES. Those that a blank picture lacks are NaN."""
    ink = _ink(picture, colours)
    shade = np.median(picture.mean(-1)) / 255
    if not ink.any():
        return [shade, 0, np.nan, np.nan, np.nan, np.nan]
    centre, size = box(ink)
    return [shade, ink.max(), *np.array([*centre, size, pen(ink)]) / len(ink)]


def _are_typical(items: list[np.ndarray], look: Look) -> bool:
    """Whether each picture could be from the data, and their mean is usual for it."""
    table = np.array([_measure(picture, look) for picture in items])
    for name, values in zip(_MEASURES, table.T):
        low, usual, high = look[name] + _SLACK[name] * np.array([-1, 0, 1])
        least = usual - _OUTLIER_FACTOR * (usual - low)
        most = usual + _OUTLIER_FACTOR * (high - usual)
        if not (least <= values.min() and values.max() <= most and low <= values.mean() <= high):
            return False
    return True


def _are_strokes(inks: list[np.ndarray]) -> bool:
    """Whether these are line drawings, and not solid objects on a plain background, or noise."""
    if not inks:
        return False
    covered = np.median([np.mean(ink > 0) for ink in inks])
    thickness = np.median([pen(ink > 0) / box(ink)[1] for ink in inks])
    return bool(covered < 0.3 and thickness < 0.3)


def _rounded(values: np.ndarray) -> list[float]:
    return [round(float(value), 3) for value in values]
