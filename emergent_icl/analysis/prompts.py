"""Turns a user's own pictures and label names into a sequence that a trained model can read."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from emergent_icl import files
from emergent_icl.analysis.samples import Samples
from emergent_icl.data import pictures
from emergent_icl.errors import require
from emergent_icl.models.network import Network


def build(
    network: Network,
    training_labels: int,
    context: Sequence[Any],
    context_labels: Sequence[Hashable],
    query: Any,
) -> Samples:
    """Numbers the names 0, 1, ... as they first appear, and repeats examples to fill a context."""
    given = [name.tolist() if hasattr(name, "tolist") else name for name in context_labels]
    names, length = list(dict.fromkeys(given)), network.config.data.context_length
    require(
        len(context) == len(given),
        f"There are {len(context)} context images and {len(given)} labels; give one label each.",
    )
    require(
        2 <= len(names) <= training_labels,
        f"The context needs 2 to {training_labels} different labels, not {len(names)}.",
    )
    require(
        len(given) <= length,
        f"The model was trained on contexts of {length}; give at most that many, not {len(given)}.",
    )
    items = [_item(network, item) for item in (*context, query)]
    order = list(range(len(given)))
    while len(order) < length:  # The model favours a frequent label, so the rarest is repeated.
        shown = [given[index] for index in order]
        order.append(min(order, key=lambda i: (shown.count(given[i]), order.count(i))))
    order.append(len(given))
    labels = np.array([[*map(names.index, given), -1]], np.int32)[:, order]
    return Samples(np.stack(items)[None, order], labels, labels, "your sequence", names)


def _item(network: Network, item: Any) -> np.ndarray:
    shape = network.item_shape
    if network.num_symbols:
        require(
            isinstance(item, int | np.integer) and 0 <= item < network.num_symbols,
            f"This model reads symbols from 0 to {network.num_symbols - 1}, not {item!r}.",
        )
        return np.array(item, np.int32)
    if len(shape) == 1:
        require(
            np.shape(item) == shape and np.isfinite(item).all(),
            f"This model reads vectors of {shape[0]} finite numbers, not shape {np.shape(item)}.",
        )
        return np.asarray(item, np.float32)
    if isinstance(item, str | os.PathLike):
        path = files.as_path(item)
        require(path.exists() and not path.is_dir(), f"There is no image file {item}.")
        image = pictures.decode(path.read_bytes(), str(item))
    elif isinstance(item, Image.Image):
        image = pictures.normalize(item)
    else:
        image = pictures.from_array(np.asarray(item))
    image = image.convert("L" if shape[-1] == 1 else "RGB")
    return pictures.resize(image, shape[0]).astype(np.float32) / 255
