"""Reads a labelled image data set through TensorFlow Datasets."""

import contextlib
import functools
import hashlib
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from etils import epath
from PIL import Image

from emergent_icl.data import pipeline
from emergent_icl.data.bank import Bank
from emergent_icl.data.readers import picture_banks, pictures, tfds_downloads
from emergent_icl.errors import UserError, require
from emergent_icl.storage import files

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo, SplitInfo
    from tensorflow_datasets.core.features import FeatureConnector

Features = dict[str, "FeatureConnector"]

# Hashing a larger data set is slow, so it is first checked to fit in memory.
_QUICK_TO_HASH_BYTES = 200_000_000
_RECORDS_PER_READ = 256


class Request(NamedTuple):
    """Which data to read.

    Attributes:
      name: The data set's name in TFDS.
      split: A split, in TFDS's notation.
      label: The feature that gives the classes. If empty, the data set's own class label.
      data_dir: The TFDS data directory. If empty, `TFDS_DATA_DIR` or TFDS's default.
      offline_advice: Added to the message if the data set cannot be downloaded.
      tell_label: Whether to tell the user which feature gave the classes.
    """

    name: str
    split: str
    label: str
    data_dir: str
    offline_advice: str = ""
    tell_label: bool = True


def read(request: Request, size: int) -> Bank:
    """Returns a data set's pictures at a side of `size`. The first call downloads them."""
    root = request.data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root_path = files.as_path(root)
    folder = root_path / request.name.split(":")[0]
    with contextlib.ExitStack() as stack:

        @functools.cache
        def find_files() -> picture_banks.PictureFiles:
            tfds_root = epath.Path(str(root_path))  # TFDS needs its own class of path.
            plain = stack.enter_context(tfds_downloads.plain_path(tfds_root))
            builder = tfds_downloads.prepared(
                request.name, tfds_root, plain, request.offline_advice
            )
            return _picture_files(builder, request, size)

        # A prepared data set that is also in the cache needs neither TFDS nor TensorFlow.
        stored_bytes = sum(path.stat().length for path in _prepared_files(folder))
        if not 0 < stored_bytes <= _QUICK_TO_HASH_BYTES:
            find_files()
        digest = hashlib.sha256(ascii(request._replace(data_dir="")).encode())
        for path in _prepared_files(folder):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[arg-type]
        return picture_banks.bank_of(find_files, digest.hexdigest(), size)


def _prepared_files(folder: files.Path) -> Iterator[files.Path]:
    """Yields the files of finished versions, and none that another process is still writing."""
    if (folder / "dataset_info.json").exists():
        yield from files.walk(folder)
    elif folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.name.startswith(("incomplete", ".")) and child.is_dir():
                yield from _prepared_files(child)


def _picture_files(
    builder: "DatasetBuilder", request: Request, size: int
) -> picture_banks.PictureFiles:
    info = builder.info
    features = dict(_leaves(info.features))
    supervised = pipeline.tensorflow().nest.flatten(info.supervised_keys)
    image_key = _image_key(features, supervised, request)
    label_key, note = _label_key(features, supervised, request)
    try:
        split = info.splits[request.split]
    except (KeyError, ValueError, AssertionError):
        choices = ", ".join(info.splits)
        raise UserError(f"data.split={request.split!r}: choose from {choices}.") from None
    require(split.num_examples, f"data.split={request.split!r} holds no images.")
    pictures.require_room(split.num_examples, size, channels=1)
    names = getattr(features[label_key], "names", None)
    is_float = features[image_key].np_dtype == np.float32

    def stream() -> Iterator[picture_banks.PictureFile]:
        parse = pipeline.tensorflow().train.Example.FromString
        for record in _records(info, split):
            example = parse(record).features.feature
            found = [*example[label_key].int64_list.value, *example[label_key].bytes_list.value]
            require(
                len(found) == 1 and found[0] != -1,
                f"data.split={request.split!r} has unlabelled images: they have no {label_key}.",
            )
            name = f"{names[found[0]]} ({found[0]})" if names else repr(found[0])
            content = example[image_key].bytes_list.value[0]
            yield name, f"An image of class {name}", _float_tiff(content) if is_float else content

    return picture_banks.PictureFiles(
        split.num_examples, stream, notes=(note,) if request.tell_label else ()
    )


def _leaves(feature: "FeatureConnector", key: str = "") -> Iterator[tuple[str, "FeatureConnector"]]:
    """Flattens nested features, and yields each with its key in a record, such as about/kind."""
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.FeaturesDict):
        for name, inner in feature.items():
            yield from _leaves(inner, f"{key}/{name}" if key else name)
    else:
        yield key, feature


def _image_key(features: Features, supervised: list[str], request: Request) -> str:
    import tensorflow_datasets as tfds

    images = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
    preferred = [key for key in (*supervised, "image") if key in images]
    require(
        preferred or len(images) == 1,
        f"data.name={request.name!r} does not pair one image with a class label; its features "
        f"are {', '.join(features)}.",
    )
    return (preferred or images)[0]


def _label_key(features: Features, supervised: list[str], request: Request) -> tuple[str, str]:
    """Returns the key of the feature that gives the classes, and a note on that for the user."""
    import tensorflow_datasets as tfds

    classes = [
        key for key, feature in features.items() if isinstance(feature, tfds.features.ClassLabel)
    ]
    possible = [  # Any single integer or string could name a class.
        key
        for key, feature in features.items()
        if isinstance(feature, tfds.features.Tensor)
        and feature.shape == ()
        and np.dtype(feature.np_dtype).kind in "biuUSO"
    ]
    label = request.label
    if not label and len(classes) == 1:
        label = classes[0]
    elif not label and "label" in classes and set(supervised) & set(classes) <= {"label"}:
        label = "label"
    require(
        possible,
        f"data.name={request.name!r} has no class label; its features are {', '.join(features)}.",
    )
    require(
        label in possible,
        f"data.label={label!r} does not say which feature of {request.name} gives the classes. "
        f"Set it to one of: {', '.join(dict.fromkeys(classes + possible))}.",
    )
    others = [key for key in classes if key != label]
    choice = f" data.label could also be {', '.join(others)}." if others else ""
    return label, f"The classes of {request.name} are its feature {label}.{choice}"


def _records(info: "DatasetInfo", split: "SplitInfo") -> Iterator[bytes]:
    """Yields a split's serialised examples, in any of TFDS's file formats."""
    from tensorflow_datasets.core import file_adapters

    file_format = info.file_format or file_adapters.DEFAULT_FILE_FORMAT
    for shard in split.file_instructions:
        try:
            if file_format == file_adapters.FileFormat.ARRAY_RECORD:  # Which tf.data cannot read.
                from array_record.python.array_record_data_source import ArrayRecordDataSource

                with ArrayRecordDataSource([shard]) as source:
                    yield from (source[index] for index in range(len(source)))
            else:
                records = file_adapters.ADAPTER_FOR_FORMAT[file_format].make_tf_data(shard.filename)
                batches = records.skip(shard.skip).take(shard.take).batch(_RECORDS_PER_READ)
                for batch in batches.as_numpy_iterator():
                    yield from batch
        except (pipeline.tensorflow().errors.OpError, OSError, RuntimeError) as error:
            raise UserError(
                f"{os.path.basename(shard.filename)} cannot be read ({type(error).__name__}). "
                f"Delete {info.full_name} from the TFDS data directory to prepare it again."
            ) from None


def _float_tiff(content: bytes) -> bytes:
    """Converts to a TIFF a picture of floats, which TFDS stores as a PNG of four channels."""
    values = np.asarray(pictures.load(content, "An image")).view(np.float32)[..., 0]
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "TIFF")
    return buffer.getvalue()
