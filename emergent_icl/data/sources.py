"""Sources: functions from the `data` settings to a bank."""

import math
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data import glyphs
from emergent_icl.data.bank import Bank
from emergent_icl.data.classes import TRANSFORMS
from emergent_icl.data.readers import arrays, folders, tfds
from emergent_icl.errors import UserError, require
from emergent_icl.storage import files
from emergent_icl.storage.memory import require_memory

_GLYPH_EXEMPLARS = 20
_OMNIGLOT_PARTS = ("images_background", "images_evaluation")


@settings.reads("data.path", "data.image_size")
def omniglot(data: ConfigDict) -> Bank:
    """Omniglot's 1,623 characters, from the archives in `data.path` or else from TFDS."""
    if data.path:
        root = _existing_path(data)
        parts = [_omniglot_part(root, name) for name in _OMNIGLOT_PARTS]
        bank = folders.read(parts, label="path", size=data.image_size)
    else:
        advice = ", or data.path to a folder with images_background.zip and images_evaluation.zip"
        request = tfds.Request(
            "omniglot", "train+test", "label", data_dir="", offline_advice=advice, tell_label=False
        )
        bank = tfds.read(request, data.image_size)
    require(
        len(bank.sizes) == 1623 and (bank.sizes == 20).all(),
        f"Omniglot has 1,623 characters of 20 drawings, but this copy has {len(bank.sizes):,} "
        f"with {len(bank.items):,} in all. To train on it anyway, set data.source=folder.",
    )
    return bank


@settings.reads("data.path", "data.label", "data.image_size")
def folder(data: ConfigDict) -> Bank:
    """The pictures in `data.path`, with a folder for each class."""
    return folders.read([_existing_path(data)], data.label, data.image_size)


@settings.reads("data.path", "data.name", "data.split", "data.label", "data.image_size")
def tfds_by_name(data: ConfigDict) -> Bank:
    """The TFDS data set `data.name`."""
    require(data.name, "data.source=tfds needs data.name, for example cifar100.")
    return tfds.read(tfds.Request(data.name, data.split, data.label, data.path), data.image_size)


@settings.reads("data.path", "data.label", "data.image_size")
def array(data: ConfigDict) -> Bank:
    """The vectors or pictures in the .npy or .npz file `data.path`."""
    return arrays.read(_existing_path(data), data.label, data.image_size)


@settings.reads("data.image_size")
def stroke_glyphs(data: ConfigDict) -> Bank:
    """Generated handwriting, with as many characters as the split needs."""
    exemplars = data.exemplars or _GLYPH_EXEMPLARS
    count = characters_needed(data, exemplars)
    items = glyphs.generate(data.split_seed, count, exemplars, data.image_size)
    return Bank.of(items, generated=True)


@settings.reads("data.dimensions", "data.epsilon")
def gaussian(data: ConfigDict) -> Bank:
    """Reddy's (2023) items: (mean + epsilon * noise) / sqrt(1 + epsilon^2), both from N(0, 1/D)."""
    require(
        data.exemplars <= 1,
        f"data.exemplars={data.exemplars}: every Gaussian item is new. Use 0, and data.epsilon.",
    )
    shape = (characters_needed(data), 1, data.dimensions)
    require_memory(shape, 4, "Lower data.num_classes or data.dimensions.")
    scale = 1 / math.sqrt(data.dimensions * (1 + data.epsilon**2))
    means = np.random.default_rng(data.split_seed).standard_normal(shape, np.float32)
    return Bank.of(scale * means, spread=scale * data.epsilon, generated=True)


@settings.reads()
def symbols(data: ConfigDict) -> Bank:
    """Integer tokens. A class's exemplars are synonyms: unrelated tokens of its own."""
    exemplars = data.exemplars or 1
    shape = (characters_needed(data, exemplars), exemplars)
    require_memory(shape, 8, "Lower data.num_classes or data.exemplars.")
    return Bank.of(np.arange(math.prod(shape)).reshape(shape), generated=True)


SOURCES: dict[str, Callable[[ConfigDict], Bank]] = {
    "omniglot": omniglot,
    "glyphs": stroke_glyphs,
    "folder": folder,
    "array": array,
    "tfds": tfds_by_name,
    "gaussian": gaussian,
    "symbols": symbols,
}

settings.offer("data.source", SOURCES)


def characters_needed(data: ConfigDict, exemplars: int = 1) -> int:
    """Counts the characters that a generated source must make to fill both sides of the split.

    Args:
      data: `config.data`.
      exemplars: How many exemplars the source makes of each character.

    Returns:
      The number of holdout and training characters together.

    >>> split = {"num_classes": 80, "holdout_classes": 16, "separate_exemplars": False}
    >>> characters_needed(ConfigDict({**split, "augment": True}))
    12
    """
    transforms = TRANSFORMS if data.augment else 1
    classes_per_character = transforms * (exemplars if data.separate_exemplars else 1)
    training = math.ceil(data.num_classes / classes_per_character)
    holdout = math.ceil(data.holdout_classes / transforms)
    return training + holdout


def _existing_path(data: ConfigDict) -> files.Path:
    require(data.path, f"data.source={data.source} needs data.path.")
    path = files.as_path(data.path)
    require(path.exists(), f"data.path={data.path} does not exist.")
    return path


def _omniglot_part(root: files.Path, name: str) -> files.Path:
    for path in (root / f"{name}.zip", root / name):
        if path.exists():
            return path
    raise UserError(
        f"data.path={root} has no {name}.zip or {name}/. Give the folder that holds "
        f"{' and '.join(_OMNIGLOT_PARTS)}, zipped or not."
    )
