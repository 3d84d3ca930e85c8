"""Prepares a TFDS data set once, however many processes ask for it at the same time."""

import contextlib
import pathlib
import re
import tempfile
import textwrap
import urllib.parse
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.error import URLError

import filelock
from absl import logging as absl_logging
from etils import epath

from emergent_icl.data import pipeline
from emergent_icl.errors import UserError, log, require
from emergent_icl.storage import files

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

ANSWER_SECONDS = 15  # How long a server has to answer, before its download begins.

# TFDS warns of this whenever it is asked about a data set that is still to be prepared.
absl_logging.get_absl_logger().addFilter(
    lambda record: "has no dataset_info" not in record.getMessage()
)


@contextlib.contextmanager
def plain_path(root: epath.Path) -> Iterator[epath.Path]:
    """Yields `root`, or a link to it if TFDS would take part of its name for a wildcard."""
    if not re.search(r"[][*?{}@\\]", root.as_posix()):
        yield root
        return
    require(not files.is_remote(root), f"TFDS would read {root} as a pattern. Rename it.")
    with tempfile.TemporaryDirectory() as scratch:
        link = f"{scratch}/data"
        pathlib.Path(link).symlink_to(root, target_is_directory=True)
        yield epath.Path(link)


def prepared(
    name: str, root: epath.Path, plain: epath.Path, offline_advice: str
) -> "DatasetBuilder":
    """Downloads and prepares a data set, unless that has been done.

    Args:
      name: Its name in TFDS.
      root: The TFDS data directory, as messages show it.
      plain: The same directory, as `plain_path` gives it.
      offline_advice: Added to the message if the data set cannot be prepared.

    Returns:
      Its builder, ready to be read.
    """
    builder = _builder(name, plain)
    if builder.is_prepared():
        return builder
    try:
        with _preparation_lock(root, builder.name):
            if not _builder(name, plain).is_prepared():
                log(f"Downloading {name} to {root}.")
                _prepare(name, plain)
    except Exception as error:  # TFDS passes on whatever its downloader or a data set raised.
        # Another host, which the lock does not reach, may have prepared it in the meantime.
        if not _builder(name, plain).is_prepared():
            raise UserError(
                f"{name} is not in {root} and {_cause_and_advice(error)}, or set TFDS_DATA_DIR to "
                f"a prepared copy{offline_advice}."
            ) from None
    builder = _builder(name, plain)
    require(
        builder.is_prepared(),
        f"{root} holds only part of {builder.info.full_name}. Delete that to download it again.",
    )
    return builder


def _builder(name: str, root: epath.Path) -> "DatasetBuilder":
    pipeline.tensorflow()
    import tensorflow_datasets as tfds

    try:
        return tfds.builder(name, data_dir=root)
    except tfds.core.DatasetNotFoundError:
        raise UserError(f"data.name={name!r} is not a data set that TFDS knows.") from None
    except (ValueError, TypeError, AssertionError, OSError) as error:
        raise UserError(f"TFDS cannot open data.name={name!r}: {_brief(error)}") from None


@contextlib.contextmanager
def _preparation_lock(root: epath.Path, name: str) -> Iterator[None]:
    """Waits for any other process that is preparing `name`."""
    with contextlib.ExitStack() as stack:
        if not files.is_remote(root):
            root.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(root / f".{name}.lock")
            with contextlib.suppress(NotImplementedError):  # A file system without locks.
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    log(f"Waiting for another process that is preparing {name}.")
                    stack.enter_context(lock.acquire())
        yield


def _prepare(name: str, root: epath.Path) -> None:
    import tensorflow_datasets as tfds

    config = tfds.download.DownloadConfig(
        try_download_gcs=False, manual_dir=root / "downloads" / "manual"
    )
    if not files.is_remote(root):
        builder = _builder(name, root)
        _check_connection(builder, root / "downloads")
        builder.download_and_prepare(download_config=config)
        return
    # A bucket has no locks and cannot rename a folder in one step. So each host prepares the files
    # on its own disk and uploads them. dataset_info.json, which marks them as complete, goes last.
    with tempfile.TemporaryDirectory() as scratch:
        builder = _builder(name, epath.Path(scratch))
        _check_connection(builder, root / "downloads")
        builder.download_and_prepare(download_config=config)
        made = map(epath.Path, files.walk(epath.Path(scratch) / builder.name))
        for path in sorted(made, key=lambda path: path.name == "dataset_info.json"):
            target = root / path.relative_to(scratch)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                path.copy(target, overwrite=True)


def _check_connection(builder: "DatasetBuilder", downloads: epath.Path) -> None:
    """Raises if the data set has to be downloaded and none of its servers answers.

    TFDS has no time-out, and would keep a user who is offline waiting for minutes.
    """
    import requests

    for folder in (downloads / "manual", downloads / builder.name):
        if folder.exists() and any(folder.iterdir()):  # The archives may be here already.
            return
    urls = [url for url in builder.url_infos or {} if url.startswith("http")]
    url_by_server = {urllib.parse.urlsplit(url).netloc: url for url in urls}
    failures = []
    for url in url_by_server.values():
        try:
            requests.head(url, timeout=ANSWER_SECONDS)
            return
        except (requests.ConnectionError, requests.Timeout) as error:
            failures.append(error)
    if failures:
        raise failures[0]


def _cause_and_advice(error: BaseException) -> str:
    import requests

    network = (requests.ConnectionError, requests.Timeout, ConnectionError, TimeoutError, URLError)
    if isinstance(error, network):
        return f"could not be downloaded ({_brief(error)}). Connect to the network and try again"
    return f"could not be prepared ({_brief(error)}). Fix that"


def _brief(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600)
