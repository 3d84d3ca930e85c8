"""Reads .npy and .npz files: items with their labels, or items grouped by class."""

import hashlib
import zipfile
import zlib

import numpy as np

from emergent_icl.data.bank import Bank
from emergent_icl.data.readers import copies, pictures, pixel_range
from emergent_icl.errors import UserError, require, tell
from emergent_icl.storage import files
from emergent_icl.storage.memory import require_memory

Arrays = dict[str, np.ndarray]

_BY_AXIS = "axis"
_LABELS = ("y", "label", "labels", "target", "targets")
_KERAS = {"x_train": "y_train", "x_test": "y_test"}
_MOST_CHANNELS = 4
_LEAST_SIDE = 8  # Of what could be taken for a picture.
_PICKLED = "Pickled objects are never loaded: save numbers, or strings with .astype(str)."


def read(path: files.Path, label: str, size: int) -> Bank:
    values, classes = _labelled(_load(path), label, path)
    if values.ndim == 2:
        vectors = Bank.of(values[:, None]).items
        order, sizes, names = _arrange(vectors, classes)
        unchanged = np.array_equal(order, np.arange(len(vectors)))
        return Bank(vectors if unchanged else vectors[order], sizes, names)
    values = _channels_last(values)
    axes = tuple(range(1, values.ndim))
    numbers = [f"picture {index}" for index in range(len(values))]
    scale = pixel_range.of(values.min(axes), values.max(axes), numbers)
    if scale not in (pixel_range.BYTES, (0, 1)):
        tell(pixel_range.note(scale))
    order, sizes, names = _arrange(values, classes)
    images = (pictures.from_array(values[index], scale) for index in order)
    return Bank(pictures.stack(images, len(order), size), sizes, names)


def _labelled(arrays: Arrays, label: str, path: files.Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns a flat array of items, and the class of each."""
    listed = ", ".join(f"{name} ({a.dtype} {list(a.shape)})" for name, a in arrays.items())
    holds = f"data.path={path} holds {listed or 'no array'}."
    if any(array.dtype == object for array in arrays.values()):
        holds += f" {_PICKLED}"
    parts, columns = [], []
    for items, labels in _pairs(arrays, label, holds):
        require(
            items in arrays and _could_be_items(arrays[items]),
            f"{holds} {items!r} is no array of vectors or pictures.",
        )
        values = arrays[items]
        if labels == _BY_AXIS:
            _require_grouped(values, holds, certain=bool(label))
            columns.append(np.repeat(np.arange(len(values)), values.shape[1]))
            parts.append(values.reshape(-1, *values.shape[2:]))
            continue
        require(
            labels in arrays and arrays[labels].shape[:1] == values.shape[:1],
            f"{holds} {labels!r} is no array with a label for each item of {items}. data.label "
            f"chooses another, or {_BY_AXIS} for the first axis.",
        )
        columns.append(_classes(arrays[labels], labels))
        parts.append(values)
        tell(f"Reading {items} labelled by {labels}.")
    require(
        len({(x.shape[1:], x.dtype.kind, y.dtype.kind) for x, y in zip(parts, columns)}) == 1,
        f"{holds} Its splits differ in the shape or type of their items or labels.",
    )
    classes = np.concatenate(columns)
    require(
        label or len(arrays) == 1 or len(np.unique(classes)) < len(classes),
        f"{holds} No two labels are equal. If they name the classes along the first axis, set "
        f"data.label={_BY_AXIS}. For one item per class, set it to the labels' name.",
    )
    return parts[0] if len(parts) == 1 else np.concatenate(parts), classes


def _pairs(arrays: Arrays, label: str, holds: str) -> list[tuple[str, str]]:
    """The names of each array of items and of its labels."""
    if ":" in label:
        return [pair.partition(":")[::2] for pair in label.split("+")]
    if not label and arrays.keys() == {*_KERAS, *_KERAS.values()}:
        return [(name, _KERAS[name]) for name in arrays if name in _KERAS]
    usual = [name for name in arrays if name.lower() in _LABELS]
    items = [name for name in arrays if name not in (label, *usual) and arrays[name].ndim > 1]
    require(
        len(items) == 1,
        f"{holds} It needs one array of items, or data.label=ITEMS:LABELS with two of those "
        "names. Splits are joined by +, as in data.label=trainX:trainY+testX:testY.",
    )
    labels = [label] if label else usual or [name for name in arrays if name not in items]
    require(len(labels) < 2, f"{holds} Set data.label to one of: {', '.join(labels)}.")
    return [(items[0], labels[0] if labels else _BY_AXIS)]


def _could_be_items(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.size > 0 and array.dtype.kind in "biuf"


def _classes(labels: np.ndarray, name: str) -> np.ndarray:
    """One integer or string for each row of an array of labels."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind in "biuf" and np.isfinite(labels).all():
        if labels.ndim == 2 and ((labels != 0).sum(1) == 1).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(1)
        elif labels.dtype.kind != "f" or (labels == np.rint(labels)).all():
            labels = labels.astype(np.int64)
    require(
        labels.ndim == 1 and labels.dtype.kind in "iU",
        f"{name} does not give each item one class. Labels must be whole numbers, strings or "
        f"one-hot rows. data.label chooses another array, or {_BY_AXIS} for the first axis.",
    )
    missing = "" if labels.dtype.kind == "U" else -1
    require(
        missing not in labels or (missing == -1 and (labels.min() < -1 or 0 not in labels)),
        f"{name} holds {missing!r}, which marks items without a label. Remove those items, or "
        "give that class another label.",
    )
    return labels


def _require_grouped(values: np.ndarray, holds: str, certain: bool) -> None:
    save = "labels are needed: save both with numpy.savez(path, x=items, y=labels)"
    require(
        values.ndim >= 3,
        f"{holds} For a flat list of items, {save}. Or group them as [classes, exemplars, "
        "features] or [classes, exemplars, height, width(, channels)].",
    )
    require(
        certain or not _could_be_picture(values.shape[1:]),
        f"{holds} That could be a flat list of images. If it is {len(values):,} images, {save}. If "
        f"it is {len(values):,} classes of {values.shape[1]} exemplars, set data.label={_BY_AXIS}.",
    )


def _could_be_picture(shape: tuple[int, ...]) -> bool:
    if len(shape) == 2:
        return shape[0] == shape[1] or min(shape) >= _LEAST_SIDE
    return len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[2] <= _MOST_CHANNELS)


def _channels_last(values: np.ndarray) -> np.ndarray:
    if values.ndim == 3 or (values.ndim == 4 and values.shape[3] <= _MOST_CHANNELS):
        return values
    require(
        values.ndim == 4 and values.shape[1] <= _MOST_CHANNELS,
        f"The items in data.path are {list(values.shape[1:])}: neither vectors nor pictures with "
        f"at most {_MOST_CHANNELS} channels, first or last.",
    )
    return np.moveaxis(values, 1, -1)


def _arrange(items: np.ndarray, classes: np.ndarray) -> tuple[list[int], np.ndarray, list[str]]:
    """The items to keep, class after class, and the classes' sizes and names."""
    hashes = [hashlib.sha256(item.tobytes()).digest() for item in items]
    members, notes = copies.distinct(list(map(str, classes.tolist())), hashes)
    for note in notes:
        tell(note)
    names = list(map(str, np.unique(classes).tolist()))
    order = [index for name in names for index in members[name]]
    return order, np.array([len(members[name]) for name in names]), names


def _load(path: files.Path) -> Arrays:
    require(not path.is_dir(), f"data.path={path} is a folder; give an .npy or .npz file.")
    remedy = "Set data.path to an array with fewer or smaller items."
    require_memory([path.stat().length], 1, remedy)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"array": loaded}
            require_memory([sum(member.file_size for member in loaded.zip.infolist())], 1, remedy)
            return {name: _member(loaded, name) for name in loaded}
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UserError(f"data.path={path} is not a whole .npy or .npz file. {_PICKLED}") from None


def _member(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return np.array(None)  # In place of pickled objects, which need not stop a load.
