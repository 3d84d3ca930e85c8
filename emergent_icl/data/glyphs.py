"""Generated handwriting: a character is three curved strokes, and an exemplar a shaky copy."""

import numpy as np
from PIL import Image, ImageDraw

from emergent_icl.data.readers import pictures
from emergent_icl.storage.memory import require_memory

_CANVAS = 105  # Omniglot's size, so that `data.image_size` means the same for both.
_STROKES = 3
_PEN = 5  # Pixels.
_SHAKE = 0.03  # How far each control point of a stroke moves, as a share of the canvas.

# Turns the 4 control points of a cubic Bezier curve into 12 points along it.
_T = np.linspace(0, 1, 12)[:, None]
_BEZIER = np.hstack([(1 - _T) ** 3, 3 * (1 - _T) ** 2 * _T, 3 * (1 - _T) * _T**2, _T**3])


def draw(seed: int, character: int, exemplars: int) -> list[Image.Image]:
    """Draws a character's first exemplars; asking for more leaves the earlier ones as they are."""
    rng = np.random.default_rng([seed, character])
    strokes = rng.uniform(0.05, 0.95, (_STROKES, 4, 2))
    copies = strokes + rng.normal(0, _SHAKE, (exemplars, *strokes.shape))
    images = []
    for curves in _BEZIER @ copies * _CANVAS:
        image = Image.new("L", (_CANVAS, _CANVAS), "white")
        pen = ImageDraw.Draw(image)
        for points in curves:
            pen.line(points.ravel().tolist(), fill="black", width=_PEN)
        images.append(image)
    return images


def generate(seed: int, characters: int, exemplars: int, size: int) -> np.ndarray:
    """Draws many characters, as uint8 images [characters, exemplars, size, size, 1]."""
    remedy = "Lower data.image_size, data.num_classes or data.exemplars."
    require_memory((characters, exemplars, size, size), 1, remedy)
    images = (image for number in range(characters) for image in draw(seed, number, exemplars))
    items = pictures.stack(images, characters * exemplars, size)
    return items.reshape(characters, exemplars, size, size, 1)
