"""Reads .npy and .npz files: items with their labels, or items grouped by class."""

import hashlib
import zipfile
import zlib

import numpy as np

from emergent_icl.data.bank import Bank
from emergent_icl.data.readers import copies, pictures, pixel_range
from emergent_icl.errors import UserError, log, require
from emergent_icl.storage import files
from emergent_icl.storage.memory import require_memory

Arrays = dict[str, np.ndarray]

_BY_AXIS = "axis"  # The `data.label` which says that an array's first axis lists the classes.
_USUAL_LABEL_NAMES = ("y", "label", "labels", "target", "targets")
_KERAS_NAMES = {"x_train": "y_train", "x_test": "y_test"}
_MOST_CHANNELS = 4
_LEAST_SIDE = 8  # A rectangle with a shorter side is not taken for a picture.
_PICKLED = "Pickled objects are never loaded: save numbers, or strings with .astype(str)."


def read(path: files.Path, label: str, size: int) -> Bank:
    """Reads vectors or pictures from a file of arrays.

    Args:
      path: An .npy or .npz file.
      label: The setting `data.label`, which says which arrays to use.
      size: The side to which pictures are resized.

    Returns:
      The items, in order of their labels and without copies.
    """
    values, classes = _items_and_classes(_load(path), label, path)
    if values.ndim == 2:
        vectors = Bank.of(values[:, None]).items
        order, sizes, names = _group_by_class(vectors, classes)
        in_order = np.array_equal(order, np.arange(len(vectors)))  # Then no copy is needed.
        return Bank(vectors if in_order else vectors[order], sizes, names)
    values = _channels_last(values)
    axes = tuple(range(1, values.ndim))
    picture_names = [f"picture {index}" for index in range(len(values))]
    scale = pixel_range.of(values.min(axes), values.max(axes), picture_names)
    if scale not in (pixel_range.BYTES, (0, 1)):
        log(pixel_range.note(scale))
    order, sizes, names = _group_by_class(values, classes)
    images = (pictures.from_array(values[index], scale) for index in order)
    return Bank(pictures.stack(images, len(order), size), sizes, names)


def _items_and_classes(
    arrays: Arrays, label: str, path: files.Path
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a flat array of items, and the class of each. A file's splits are joined."""
    contents = _describe(arrays, path)
    split_items = []
    split_classes = []
    for items_name, labels_name in _array_names(arrays, label, contents):
        require(
            items_name in arrays and _could_be_items(arrays[items_name]),
            f"{contents} {items_name!r} is no array of vectors or pictures.",
        )
        values = arrays[items_name]
        if labels_name == _BY_AXIS:
            _require_grouped(values, contents, user_said_so=bool(label))
            split_classes.append(np.repeat(np.arange(len(values)), values.shape[1]))
            split_items.append(values.reshape(-1, *values.shape[2:]))
            continue
        require(
            labels_name in arrays and arrays[labels_name].shape[:1] == values.shape[:1],
            f"{contents} {labels_name!r} is no array with a label for each item of {items_name}. "
            f"data.label chooses another, or {_BY_AXIS} for the first axis.",
        )
        split_classes.append(_classes(arrays[labels_name], labels_name))
        split_items.append(values)
        log(f"Reading {items_name} labelled by {labels_name}.")
    layouts = {
        (items.shape[1:], items.dtype.kind, labels.dtype.kind)
        for items, labels in zip(split_items, split_classes)
    }
    require(
        len(layouts) == 1,
        f"{contents} Its splits differ in the shape or type of their items or labels.",
    )
    classes = np.concatenate(split_classes)
    require(
        label or len(arrays) == 1 or len(np.unique(classes)) < len(classes),
        f"{contents} No two labels are equal. If they name the classes along the first axis, set "
        f"data.label={_BY_AXIS}. For one item per class, set it to the labels' name.",
    )
    if len(split_items) == 1:  # Concatenating would copy it.
        return split_items[0], classes
    return np.concatenate(split_items), classes


def _describe(arrays: Arrays, path: files.Path) -> str:
    """Says what the file holds. Error messages start with this."""
    listed = [f"{name} ({array.dtype} {list(array.shape)})" for name, array in arrays.items()]
    contents = f"data.path={path} holds {', '.join(listed) or 'no array'}."
    if any(array.dtype == object for array in arrays.values()):
        return f"{contents} {_PICKLED}"
    return contents


def _array_names(arrays: Arrays, label: str, contents: str) -> list[tuple[str, str]]:
    """Returns, for each split, the name of its array of items and that of its labels."""
    if ":" in label:
        pairs = [pair.partition(":") for pair in label.split("+")]
        return [(items_name, labels_name) for items_name, _, labels_name in pairs]
    if not label and arrays.keys() == {*_KERAS_NAMES, *_KERAS_NAMES.values()}:
        return [(name, _KERAS_NAMES[name]) for name in arrays if name in _KERAS_NAMES]
    usual = [name for name in arrays if name.lower() in _USUAL_LABEL_NAMES]
    items = [name for name in arrays if name not in (label, *usual) and arrays[name].ndim > 1]
    require(
        len(items) == 1,
        f"{contents} It needs one array of items, or data.label=ITEMS:LABELS with two of those "
        "names. Splits are joined by +, as in data.label=trainX:trainY+testX:testY.",
    )
    if label:
        return [(items[0], label)]
    labels = usual or [name for name in arrays if name not in items]
    require(len(labels) < 2, f"{contents} Set data.label to one of: {', '.join(labels)}.")
    return [(items[0], labels[0] if labels else _BY_AXIS)]


def _could_be_items(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.size > 0 and array.dtype.kind in "biuf"


def _classes(labels: np.ndarray, name: str) -> np.ndarray:
    """Returns one integer or string for each row of an array of labels."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind in "biuf" and np.isfinite(labels).all():
        if _is_one_hot(labels):
            labels = labels.argmax(1)
        elif labels.dtype.kind != "f" or (labels == np.rint(labels)).all():
            labels = labels.astype(np.int64)
    require(
        labels.ndim == 1 and labels.dtype.kind in "iU",
        f"{name} does not give each item one class. Labels must be whole numbers, strings or "
        f"one-hot rows. data.label chooses another array, or {_BY_AXIS} for the first axis.",
    )
    missing = "" if labels.dtype.kind == "U" else -1
    # Among labels such as -1 and 1, or -2, -1 and 0, the label -1 is a class like the others.
    is_ordinary = missing == -1 and (labels.min() < -1 or 0 not in labels)
    require(
        missing not in labels or is_ordinary,
        f"{name} holds {missing!r}, which marks items without a label. Remove those items, or "
        "give that class another label.",
    )
    return labels


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2:
        return False
    return bool(((labels != 0).sum(1) == 1).all() and (labels.sum(1) == 1).all())


def _require_grouped(values: np.ndarray, contents: str, user_said_so: bool) -> None:
    """Refuses an array without labels, unless it is clearly [classes, exemplars, ...]."""
    save = "labels are needed: save both with numpy.savez(path, x=items, y=labels)"
    require(
        values.ndim >= 3,
        f"{contents} For a flat list of items, {save}. Or group them as [classes, exemplars, "
        "features] or [classes, exemplars, height, width(, channels)].",
    )
    require(
        user_said_so or not _could_be_picture(values.shape[1:]),
        f"{contents} That could be a flat list of images. If it is {len(values):,} images, {save}. "
        f"If it is {len(values):,} classes of {values.shape[1]} exemplars, set "
        f"data.label={_BY_AXIS}.",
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


def _group_by_class(
    items: np.ndarray, classes: np.ndarray
) -> tuple[list[int], np.ndarray, list[str]]:
    """Returns the indices to keep, class after class, and the classes' sizes and names."""
    hashes = [hashlib.sha256(item.tobytes()).digest() for item in items]
    members, notes = copies.distinct(list(map(str, classes.tolist())), hashes)
    for note in notes:
        log(note)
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
        return np.array(None)  # Stands for pickled objects, which are an error only if used.
