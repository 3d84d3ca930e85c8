"""Removes copies, which would put a query in its own context, or a holdout item in training."""

import collections
from collections.abc import Hashable, Sequence

from emergent_icl.errors import UserError

_MOST_SHARED = 1 / 4  # A class that shares more of its items with others is refused.
# If no more than this share of the items repeat another of their class, they all stay. So few
# change no score, and published data stays whole: Omniglot has one among its 32,460 drawings.
_HARMLESS_REPEATS = 1 / 10_000

# For each class, the index at which each of its different items first occurs.
_FirstIndices = dict[str, dict[Hashable, int]]


def distinct(
    classes: Sequence[str], contents: Sequence[Hashable]
) -> tuple[dict[str, list[int]], list[str]]:
    """Keeps the first of a class's equal items, and drops any item that is in several classes.

    Args:
      classes: The class of each item.
      contents: A value for each item, such as a hash, that is equal only for copies.

    Returns:
      The indices that each class keeps, in order, and notes for the user on what was left out.

    >>> distinct("aaabb", "xxyyz")[0]
    {'a': [0], 'b': [4]}
    """
    first_indices: _FirstIndices = {}
    for index, (name, content) in enumerate(zip(classes, contents)):
        first_indices.setdefault(name, {}).setdefault(content, index)
    num_classes_with = collections.Counter(
        content for items in first_indices.values() for content in items
    )
    kept = {}
    for name, items in first_indices.items():
        kept[name] = [index for content, index in items.items() if num_classes_with[content] == 1]
        num_shared = len(items) - len(kept[name])
        if not kept[name] or num_shared > max(1, _MOST_SHARED * len(items)):
            raise _overlap_error(name, first_indices)

    notes = []
    repeats = len(classes) - sum(map(len, first_indices.values()))
    if repeats <= _HARMLESS_REPEATS * len(classes):
        kept = {name: [] for name in first_indices}
        for index, (name, content) in enumerate(zip(classes, contents)):
            if num_classes_with[content] == 1:
                kept[name].append(index)
    else:
        notes.append(f"Left out {repeats:,} item(s) that copy another of their class.")
    shared = sum(count > 1 for count in num_classes_with.values())
    if shared:
        example = next(name for name in kept if len(kept[name]) < len(first_indices[name]))
        notes.append(f"Left out {shared:,} item(s) found in several classes, such as {example}.")
    return kept, notes


def _overlap_error(name: str, first_indices: _FirstIndices) -> UserError:
    """Names the class that shares the most items with the class `name`."""
    items = first_indices[name]
    in_common = {
        other: len(items.keys() & other_items.keys())
        for other, other_items in first_indices.items()
        if other != name
    }
    twin = max(in_common, key=in_common.__getitem__)
    return UserError(
        f"Classes {name} and {twin} hold the same pictures or vectors ({in_common[twin]:,} of the "
        f"{len(items):,} in {name}), so one could be trained on and the other held out. Remove "
        "one, or merge them."
    )
