"""Whether weights that were trained on one data set and split may start a run on another."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data.dataset import Dataset
from emergent_icl.data.memo import Memo
from emergent_icl.errors import UserError, require
from emergent_icl.storage import files

# The `data` settings that decide which characters are trained on, and under which labels.
_SPLIT_SETTINGS = (
    *("source", "name", "split", "label", "split_seed", "num_classes", "holdout_classes"),
    *("augment", "separate_exemplars", "protocol"),
)


def check(
    ours: Dataset, data: ConfigDict, facts: Mapping[str, Any], same_labels: bool, memo: Memo
) -> None:
    """Raises UserError if an earlier run trained on our holdout set, or meant other labels.

    Args:
      ours: The data of the run that is starting.
      data: `config.data` of the earlier run, whose weights it would take.
      facts: What the earlier run recorded of its data.
      same_labels: Whether the label embeddings or the head are among the weights taken.
      memo: Holds data that is already loaded.
    """
    here = ours.sampler.data
    if same_labels:
        for key in ("labels_per_class", "num_labels"):
            require(
                data[key] == here[key],
                f"its labels mean other classes: data.{key} is {data[key]} there and {here[key]} "
                "here.",
            )
    if facts["fingerprint"] == ours.fingerprint:
        return
    theirs = _load_earlier_data(data, facts, here, memo)
    changes = [
        f"data.{key} is {data[key]!r} there and {here[key]!r} here"
        for key in _SPLIT_SETTINGS
        if data[key] != here[key]
    ]
    cause = "; ".join(changes) or "the items differ"
    # One generator and seed give the same characters, even where other settings change their items.
    by_number = (
        ours.bank.generated and data.source == here.source and data.split_seed == here.split_seed
    )
    our_classes = ours.sampler.classes
    their_classes = theirs.sampler.classes
    their_training = _identities(theirs, their_classes.training, by_number)
    trained = set().union(*their_training)
    our_holdout = _identities(ours, our_classes.holdout, by_number)
    leaked = sum(bool(character & trained) for character in our_holdout)
    require(not leaked, f"it trained on {leaked:,} of this run's holdout characters: {cause}.")
    if not same_labels:
        return
    our_training = _identities(ours, our_classes.training, by_number)
    same_characters = len(their_training) == len(our_training) and all(
        first & second for first, second in zip(their_training, our_training)
    )
    same_transforms = np.array_equal(
        their_classes.transform[their_classes.training], our_classes.transform[our_classes.training]
    )
    require(
        same_characters and same_transforms,
        f"its labels mean other classes: {cause}. To take the rest of it, leave labels and head "
        "out of init_modules.",
    )


def _load_earlier_data(
    data: ConfigDict, facts: Mapping[str, Any], here: ConfigDict, memo: Memo
) -> Dataset:
    """Loads the earlier run's data at our image size, from our path if its own has gone."""
    path = facts["path"]
    if data.source == here.source and not (path and files.as_path(path).exists()):
        path = here.path
    data = ConfigDict(data.to_dict() | {"path": path})
    try:
        same = Dataset.load(data, memo).fingerprint == facts["fingerprint"]
        require(same, f"data.path={path!r} is not what it was trained on.")
    except UserError as error:
        raise UserError(f"its data is needed to check this run's holdout set: {error}") from None
    return Dataset.load(ConfigDict(data.to_dict() | {"image_size": here.image_size}), memo)


def _identities(dataset: Dataset, classes: np.ndarray, by_number: bool) -> list[set[Hashable]]:
    """Returns a set for each character of these classes: its items' hashes, or just its number.

    Two characters are the same if their sets overlap.
    """
    characters = dict.fromkeys(dataset.sampler.classes.character[classes])
    if by_number:
        return [{character} for character in characters]
    starts = dataset.bank.starts
    ends = starts + dataset.bank.sizes
    groups = (dataset.bank.items[starts[number] : ends[number]] for number in characters)
    return [{hashlib.sha256(item.tobytes()).digest() for item in group} for group in groups]
