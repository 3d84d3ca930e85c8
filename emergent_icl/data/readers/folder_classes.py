"""Says which class each folder of pictures belongs to, as `data.label` chooses."""

import collections
import posixpath
import re
import unicodedata
from collections.abc import Hashable, Iterable

from emergent_icl.errors import UserError, require

Parts = tuple[str, ...]  # A path, cut at its slashes.

_SPLIT_NAMES = (
    *("train", "training", "test", "testing", "val", "valid", "validation"),
    *("dev", "eval", "evaluation", "holdout"),
)
_CHOICES = (
    "Say what a class is: data.label=path for each folder of pictures, data.label=name for all "
    "folders of one name (train/owl with test/owl), data.label=top for each folder in data.path "
    "with all below it, or a regular expression that captures the class, such as "
    "data.label='([a-z]+)_(?:train|test)$'."
)


def classes(folders: Iterable[str], label: str) -> dict[str, str]:
    """Groups folders into classes.

    Args:
      folders: The paths of the folders that hold pictures. Each starts with the root's name.
      label: The setting `data.label`.

    Returns:
      For each folder, the first folder of its class.

    >>> classes(["birds/test/owl", "birds/train/owl"], "([a-z]+)$")
    {'birds/test/owl': 'birds/test/owl', 'birds/train/owl': 'birds/test/owl'}
    """
    tree = sorted({tuple(folder.split("/")) for folder in folders})
    paths = ["/".join(parts) for parts in tree]
    keys: Iterable[Hashable]  # Folders of one class get equal keys.
    if not label:
        _require_side_by_side(tree)
        _require_no_splits(tree)
        keys = paths
    elif label == "path":
        keys = paths
    elif label == "top":
        # Skip any folders that only wrap the data, as the top folder of a zip often does.
        wrappers = posixpath.commonpath(paths).count("/") + 1
        keys = [parts[: wrappers + 1] for parts in tree]
    elif label == "name":
        _require_split_then_class(tree)
        _require_no_splits(tree)
        keys = [_normalized(parts[-1]) for parts in tree]
    else:
        keys = [_captured(label, path) for path in paths]
    first_of_class: dict[Hashable, str] = {}
    return {path: first_of_class.setdefault(key, path) for path, key in zip(paths, keys)}


def _require_side_by_side(tree: list[Parts]) -> None:
    for parts in tree:
        require(
            parts[:-1] == tree[0][:-1],
            f"{'/'.join(tree[0])} and {'/'.join(parts)} are not in the same folder, so they may "
            f"not be two classes. {_CHOICES}",
        )


def _require_split_then_class(tree: list[Parts]) -> None:
    """Refuses uneven depths, and trees like owl/images, hen/images, whose last name is no class."""
    names = [_normalized(parts[-1]) for parts in tree]
    uses = collections.Counter(names)
    children = collections.Counter(parts[:-1] for parts in tree)
    with_siblings = {name for name, parts in zip(names, tree) if children[parts[:-1]] > 1}
    for name, parts in zip(names, tree):
        require(
            len(parts) == len(tree[0]) and (uses[name] == 1 or name in with_siblings),
            f"data.label=name needs folders of the form split/class, which {'/'.join(parts)} "
            f"does not have beside {'/'.join(tree[0])}. {_CHOICES}",
        )


def _require_no_splits(tree: list[Parts]) -> None:
    """Refuses two names that differ only by a split's name, such as owl_train and owl_test.

    As two classes, they would let one subject be both trained on and held out.
    """
    first_with_subject: dict[Parts, Parts] = {}
    for parts in tree:
        words = _words(parts[-1])
        subject = tuple(word for word in words if word not in _SPLIT_NAMES)
        first = first_with_subject.setdefault(subject, parts)
        require(
            sorted(_words(first[-1])) == sorted(words),
            f"{'/'.join(first)} and {'/'.join(parts)} differ only by the name of a split, so they "
            f"may not be two classes. {_CHOICES}",
        )


def _captured(pattern: str, path: str) -> Parts:
    try:
        found = re.search(pattern, path)
    except re.error as error:
        raise UserError(f"data.label={pattern!r} is no regular expression: {error}.") from None
    if not found or not found.lastindex:
        raise UserError(f"data.label={pattern!r} captures nothing in {path}. {_CHOICES}")
    return tuple(_normalized(group) for group in found.groups() if group is not None)


def _words(name: str) -> list[str]:
    """Cuts a name into words and numbers, in lower case. A name that has none stays whole.

    >>> _words("snowyOwl_Train2.zip"), _words("+")
    (['snowy', 'owl', 'train', '2'], ['+'])
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", _normalized(spaced).casefold()) or [name]


def _normalized(name: str) -> str:
    """Removes differences of case, of separators between words, and of being zipped.

    >>> _normalized("Snowy_Owl.zip"), _normalized("A")
    ('snowy owl', 'A')
    """
    name = re.sub(r"(?i)\.zip$", "", unicodedata.normalize("NFC", name)).strip()
    if len(name) == 1:
        return name  # In a data set of letters, A and a are different classes.
    return re.sub(r"(?<=[^\W_])[ _-]+(?=[^\W_])", " ", name.casefold())
