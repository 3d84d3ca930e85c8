"""Reads a labelled image data set through TensorFlow Datasets."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from emergent_icl import files
from emergent_icl.data import pictures, pipeline
from emergent_icl.data.bank import Bank
from emergent_icl.errors import UserError, require, tell

# Larger data sets have their size in memory checked before anything is hashed.
_HASH_AT_ONCE_BYTES = 200_000_000


def read(name: str, split: str, data_dir: str, size: int, offline_advice: str = "") -> Bank:
    root = files.as_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    folder = root / name.split(":")[0]

    def records() -> tuple[int, Iterable[pictures.Encoded]]:
        return _records(_prepare(name, root, offline_advice), split, size)

    # A prepared data set that is also in the cache needs neither TFDS nor TensorFlow.
    stored = sum(path.stat().length for path in _prepared_files(folder))
    if not 0 < stored <= _HASH_AT_ONCE_BYTES:
        records()
    digest = hashlib.sha256(f"{name} {split}".encode())
    for path in _prepared_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[arg-type]
    return pictures.bank_of(records, digest.hexdigest(), size)


def _prepared_files(folder: files.Path) -> list[files.Path]:
    found = files.walk(folder) if folder.is_dir() else ()
    return [path for path in found if not path.parent.name.startswith("incomplete")]


def _prepare(name: str, root: files.Path, offline_advice: str) -> Any:
    pipeline.tensorflow()
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader

    try:
        builder = tfds.builder(name, data_dir=root)
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(f"data.name={name!r} is not a data set that TFDS knows.") from None
    if not builder.is_prepared():
        tell(f"Downloading {name} to {root}.")
        # Its ten retries would keep a user who is offline waiting for minutes.
        downloader.MAX_RETRIES = 3
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
        try:
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
        except Exception as error:  # TFDS passes on whatever its downloader raised.
            raise UserError(
                f"{name} is not in {root} and could not be downloaded "
                f"({type(error).__name__}: {str(error)[:70]}...). Connect to the network, or set "
                f"TFDS_DATA_DIR to a prepared copy{offline_advice}."
            ) from None
    return builder


def _records(builder: Any, split: str, size: int) -> tuple[int, Iterable[pictures.Encoded]]:
    import tensorflow_datasets as tfds

    info = builder.info
    image, label = info.supervised_keys or ("image", "label")
    features = dict(info.features.items())
    require(
        isinstance(features.get(image), tfds.features.Image)
        and isinstance(features.get(label), tfds.features.ClassLabel),
        f"data.name={info.name!r} does not pair one image with one class label; its features "
        f"are {', '.join(features)}.",
    )
    try:
        count = info.splits[split].num_examples
    except (KeyError, ValueError, AssertionError):
        raise UserError(f"data.split={split!r}: choose from {', '.join(info.splits)}.") from None
    pictures.require_room(count, size, 1)

    def encoded() -> Iterator[pictures.Encoded]:
        examples = builder.as_dataset(split=split, decoders={image: tfds.decode.SkipDecoding()})
        pairs = examples.map(lambda example: (example[image], example[label]))
        names = features[label].names
        for contents, labels in pairs.batch(256).as_numpy_iterator():
            require(labels.min() >= 0, f"data.split={split!r} has unlabelled images.")
            for content, number in zip(contents, labels):
                yield names[number], f"An image of class {names[number]}", content

    return count, encoded()
