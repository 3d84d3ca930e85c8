"""Turns a user's own pictures and label names into sequences that a trained model can read."""

import math
import os
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from emergent_icl.data import drawings
from emergent_icl.data.readers import pictures
from emergent_icl.errors import UserError, log, require
from emergent_icl.storage import files
from emergent_icl.tasks import own_arrays
from emergent_icl.tasks.own_arrays import is_traced
from emergent_icl.tasks.pairs import redrawing
from emergent_icl.tasks.pairs.samples import Samples
from emergent_icl.tasks.task import Facts

# A picture or the path of one, a vector, or the number of a symbol.
Item = Image.Image | files.PathLike | ArrayLike
_BRIGHTEST = 100  # Noise takes a pixel beyond 1, but only a scale of 0 to 255 takes it this far.


def build(
    facts: Facts,
    context_length: int,
    context: Sequence[Item],
    context_labels: Sequence[Hashable],
    query: Item,
) -> Samples:
    """Turns a user's examples and query into sequences.

    Args:
      facts: What the run recorded of its data.
      context_length: How many examples the model was trained to see.
      context: The examples.
      context_labels: A name for each example's class.
      query: The item to classify.

    Returns:
      Sequences that together show every example, and favour no name. The names are numbered 0, 1,
      ... as they first appear. Those numbers are the classes, and the first sequence's labels.
    """
    given = [name.tolist() if hasattr(name, "tolist") else name for name in context_labels]
    names = list(dict.fromkeys(given))
    training_labels = facts["training_labels"]
    require(
        len(context) == len(given),
        f"There are {len(context)} context images and {len(given)} labels; give one label each.",
    )
    require(
        2 <= len(names) <= training_labels,
        f"The context needs 2 to {training_labels} different labels, not {len(names)}.",
    )
    require(
        len(given) <= context_length,
        f"The model was trained on contexts of {context_length}; give at most that many, "
        f"not {len(given)}.",
    )
    items = _items(
        [*context, query], tuple(facts["item_shape"]), facts["num_symbols"], facts["look"]
    )
    classes = [names.index(name) for name in given]
    rows = np.array([[*row, len(given)] for row in _contexts(classes, context_length)])
    shown = np.array([*classes, -1], np.int32)[rows]
    labels = np.repeat(shown[:1], len(rows), axis=0)
    return Samples(items[rows], labels, shown, "your sequences", names)


def require_fit(facts: Facts, samples: Samples) -> None:
    """Raises UserError unless the model can read these items and labels."""
    shape = list(facts["item_shape"])
    symbols = facts["num_symbols"]
    labels = facts["num_labels"]
    items = samples.items
    require(
        list(samples.items.shape[2:]) == shape,
        f"This model reads items of shape {shape}, not {list(samples.items.shape[2:])}.",
    )
    if symbols:
        wanted = f"This model reads symbols from 0 to {symbols - 1}"
        require(own_arrays.kind(items) == "integers", f"{wanted}, not {items.dtype}.")
        require(is_traced(items) or (items.min() >= 0 and items.max() < symbols), f"{wanted}.")
    own_arrays.require_finite("items", items)
    if len(shape) == 3 and not is_traced(items):
        require(
            items.max() <= _BRIGHTEST,
            f"Pictures are bytes, or floats with white at 1, and these floats reach {items.max()}.",
        )
    if not is_traced(samples.labels):
        require(
            samples.labels[:, :-1].min() >= 0
            and -1 <= samples.labels.min() <= samples.labels.max() < labels,
            f"This model's labels are from 0 to {labels - 1}. A query's may be -1, for unknown.",
        )


def _contexts(classes: list[int], length: int) -> list[list[int]]:
    """Returns rows of `length` indices of examples, which together treat all classes alike.

    A model favours a class with more places or more different examples, and it favours some
    labels and places. So a row takes as many examples of each class as the rarest has, and
    repeats them. The next row takes the next examples, and gives each class the label and the
    places of the class before it.
    """
    ways = max(classes) + 1
    examples = [[i for i, own in enumerate(classes) if own == way] for way in range(ways)]
    fewest = min(map(len, examples))
    most = max(map(len, examples))
    # Each place of a row shows the example of some rank in some class. The first places keep the
    # user's order, and the rest repeat the examples class by class.
    repeats = [(way, rank) for rank in range(fewest) for way in range(ways)]
    in_order = sorted(repeats, key=lambda place: examples[place[0]][place[1]])
    places = (in_order + repeats * length)[:length]
    turns = ways * math.ceil(most / fewest / ways)
    rows = []
    for turn in range(turns):
        moved = [np.roll(own, -turn * fewest) for own in examples]
        rows.append([int(moved[(way + turn) % ways][rank]) for way, rank in places])
    return rows


def _items(
    given: list[Item], shape: tuple[int, ...], num_symbols: int, look: drawings.Look | None
) -> np.ndarray:
    """Converts a user's items to the form of the training data."""
    if num_symbols:
        return np.array([_symbol(item, num_symbols) for item in given], np.int32)
    if len(shape) == 1:
        return np.stack([_vector(item, shape) for item in given])
    images = [_image(item) for item in given]
    converted = [image.convert("L" if shape[-1] == 1 else "RGB") for image in images]
    if look is None or drawings.have_look(converted, look, shape[0]):
        pixels = [pictures.resize(image, shape[0]) for image in converted]
    else:  # Redraw all the pictures if any needs it, since the model compares them with each other.
        pixels = [redrawing.redraw(image, look, shape[0]) for image in images]
        _mention_blanks(pixels)
    return np.array(pixels, np.float32) / 255


def _mention_blanks(pixels: list[np.ndarray]) -> None:
    for index, picture in enumerate(pixels):
        if (picture == picture[0, 0]).all():
            which = "the query" if index == len(pixels) - 1 else f"context image {index}"
            log(f"Found no strokes in {which}, so the model sees blank paper.")


def _symbol(item: Item, count: int) -> int:
    if isinstance(item, int | np.integer) and 0 <= item < count:
        return int(item)
    raise UserError(f"This model reads symbols from 0 to {count - 1}, not {item!r}.")


def _vector(item: Item, shape: tuple[int, ...]) -> np.ndarray:
    vector = own_arrays.as_array("context_images", item)
    require(
        vector.shape == shape and np.isfinite(vector).all(),
        f"This model reads vectors of {shape[0]} finite numbers, not shape {vector.shape}.",
    )
    return vector.astype(np.float32)


def _image(item: Item) -> Image.Image:
    if isinstance(item, str | os.PathLike):
        path = files.as_path(item)
        require(path.exists() and not path.is_dir(), f"There is no image file {item}.")
        return pictures.decode(path.read_bytes(), str(item))
    if isinstance(item, Image.Image):
        return pictures.normalize(item)
    return pictures.from_array(np.asarray(item))
