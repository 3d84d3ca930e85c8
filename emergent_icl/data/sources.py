"""Sources: functions from the `data` settings to a bank."""

import hashlib
import math
import zipfile
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import files
from emergent_icl.data import folders, glyphs, pictures, tfds
from emergent_icl.data.bank import Bank, require_memory
from emergent_icl.data.classes import TRANSFORMS
from emergent_icl.errors import UserError, require

_GLYPH_EXEMPLARS = 20
_OMNIGLOT_PARTS = ("images_background", "images_evaluation")


def omniglot(data: ConfigDict) -> Bank:
    if data.path:
        root = _existing(data)
        bank = folders.read([_part(root, part) for part in _OMNIGLOT_PARTS], data.image_size)
    else:
        advice = ", or data.path to a folder with images_background.zip and images_evaluation.zip"
        bank = tfds.read("omniglot", "train+test", "", data.image_size, advice)
    require(
        len(bank.sizes) == 1623 and (bank.sizes == 20).all(),
        f"Omniglot has 1,623 characters of 20 drawings, but this copy has {len(bank.sizes):,} "
        f"with {len(bank.items):,} in all. To train on it anyway, set data.source=folder.",
    )
    return bank


def folder(data: ConfigDict) -> Bank:
    return folders.read([_existing(data)], data.image_size)


def tfds_by_name(data: ConfigDict) -> Bank:
    require(data.name, "data.source=tfds needs data.name, for example cifar100.")
    return tfds.read(data.name, data.split, data.path, data.image_size)


def array(data: ConfigDict) -> Bank:
    values = _read_array(_existing(data))
    require(
        values.ndim in (3, 4, 5) and values.size and values.dtype.kind in "biuf",
        f"data.path={data.path} holds {values.dtype} {list(values.shape)}. It needs numbers, as "
        "[classes, exemplars, features] or [classes, exemplars, height, width(, channels)].",
    )
    grey = values.ndim == 3 and values.dtype == np.uint8 and values.shape[1] == values.shape[2]
    require(
        not grey and not (values.ndim == 4 and values.shape[3] <= 4),
        f"data.path={data.path} holds {list(values.shape)}, which looks like a flat list of "
        "images. Group them as [classes, exemplars, height, width(, channels)].",
    )
    contents = {hashlib.sha256(row.tobytes()).digest() for row in values}
    require(
        len(contents) == len(values),
        f"data.path={data.path} repeats a class, so one copy could be trained on and the other "
        "held out. Remove the repeats.",
    )
    if values.ndim == 3:
        return Bank.of(values)
    classes, exemplars = values.shape[:2]
    images = (pictures.from_array(image) for row in pictures.as_bytes(values) for image in row)
    items = pictures.stack(images, classes * exemplars, data.image_size)
    return Bank(items, np.full(classes, exemplars))


def stroke_glyphs(data: ConfigDict) -> Bank:
    exemplars = data.exemplars or _GLYPH_EXEMPLARS
    count = characters_needed(data, exemplars)
    items = glyphs.generate(data.split_seed, count, exemplars, data.image_size)
    return Bank.of(items, generated=True)


def gaussian(data: ConfigDict) -> Bank:
    """Reddy's (2023) items: (mean + epsilon * noise) / sqrt(1 + epsilon^2), both from N(0, 1/D)."""
    shape = (characters_needed(data), 1, data.dimensions)
    require_memory(shape, 4, "Lower data.num_classes or data.dimensions.")
    scale = 1 / math.sqrt(data.dimensions * (1 + data.epsilon**2))
    means = np.random.default_rng(data.split_seed).standard_normal(shape, np.float32)
    return Bank.of(scale * means, spread=scale * data.epsilon, generated=True)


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


def characters_needed(data: ConfigDict, exemplars: int = 1) -> int:
    """How many characters a generated source must make to fill both sides of the split."""
    transforms = TRANSFORMS if data.augment else 1
    each = transforms * (exemplars if data.separate_exemplars else 1)
    return math.ceil(data.holdout_classes / transforms) + math.ceil(data.num_classes / each)


def _existing(data: ConfigDict) -> files.Path:
    require(data.path, f"data.source={data.source} needs data.path.")
    path = files.as_path(data.path)
    require(path.exists(), f"data.path={data.path} does not exist.")
    return path


def _part(root: files.Path, name: str) -> files.Path:
    for path in (root / f"{name}.zip", root / name):
        if path.exists():
            return path
    raise UserError(
        f"data.path={root} has no {name}.zip or {name}/. Give the folder that holds "
        f"{' and '.join(_OMNIGLOT_PARTS)}, zipped or not."
    )


def _read_array(path: files.Path) -> np.ndarray:
    require(not path.is_dir(), f"data.path={path} is a folder; give an .npy or .npz file.")
    remedy = "Set data.path to an array with fewer or smaller items."
    require_memory([path.stat().length], 1, remedy)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            require(
                len(loaded) == 1,
                f"data.path={path} must hold one array, but holds: {', '.join(loaded)}.",
            )
            require_memory([loaded.zip.infolist()[0].file_size], 1, remedy)
            return loaded[loaded.files[0]]
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"data.path={path} is not a whole .npy or .npz file of numbers. Pickled objects are "
            "never loaded: save one numeric array with numpy.save."
        ) from None
