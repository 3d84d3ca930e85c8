"""Paths in Cloud Storage. Names are taken literally, and listings are never cached.

gcsfs signs and retries the requests. Only its calls on single objects are used, since the others
would expand wildcards in a name.
"""

import contextlib
import dataclasses
import datetime
import email.utils
import functools
import json
import logging
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

from emergent_icl.errors import UserError

if TYPE_CHECKING:
    from gcsfs.core import GCSFileSystem

ABSENT = 0  # The generation of an object that does not exist.


class Stat(NamedTuple):
    """What the bucket knows of an object."""

    length: int  # In bytes.
    generation: int  # Cloud Storage's version number, which changes with every write.
    age: float  # Seconds since the last write, by the bucket's own clock.
    writer: str  # The name that the last writer gave to `write_if`.


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """A gs:// path, with those methods of `pathlib.Path` that a bucket allows.

    A bucket has no real folders: one exists for as long as it holds a file.
    """

    location: pathlib.PurePosixPath  # BUCKET/KEY

    def __fspath__(self) -> str:
        return f"gs://{self.location}"

    __str__ = __repr__ = __fspath__

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.location / name)

    @property
    def bucket(self) -> str:
        return self.location.parts[0]

    @property
    def key(self) -> str:
        return "/".join(self.location.parts[1:])

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def stem(self) -> str:
        return self.location.stem

    @property
    def suffix(self) -> str:
        return self.location.suffix

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.location.parent) if self.key else self

    def exists(self) -> bool:
        return (bool(self.key) and self.stat_or_none() is not None) or self.is_dir()

    def is_dir(self) -> bool:
        return next(self._keys(maxResults=1), None) is not None or not self.key

    def iterdir(self) -> Iterator["BucketPath"]:
        names = {key.removeprefix(self._prefix).rstrip("/") for key in self._keys(delimiter="/")}
        return (self / name for name in sorted(names - {"", ".", ".."}))

    def stat(self) -> Stat:
        with _client(self) as client:
            headers, body = client.call("GET", "b/{}/o/{}", self.bucket, self.key)
        found = json.loads(body)
        now = email.utils.parsedate_to_datetime(headers["Date"])
        age = now - datetime.datetime.fromisoformat(found["updated"])
        writer = found.get("metadata", {}).get("writer", "")
        return Stat(int(found["size"]), int(found["generation"]), age.total_seconds(), writer)

    def stat_or_none(self) -> Stat | None:
        try:
            return self.stat()
        except FileNotFoundError:
            return None

    def read_bytes(self) -> bytes:
        with _client(self) as client:
            return client.cat_file(str(self))

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        """Downloads to a temporary file and opens that, so that seeking needs no network."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with _client(self) as client, client.open(str(self), cache_type="readahead") as file:
            shutil.copyfileobj(file, copy)
        copy.seek(0)
        return copy

    def write_bytes(self, content: bytes) -> None:
        """Replaces the object in one step: readers never see a part of the upload."""
        with _client(self) as client:
            client.pipe_file(str(self), content)

    def upload(self, source: os.PathLike[str]) -> None:
        with _client(self) as client:
            client.put_file(os.fspath(source), str(self))

    def write_if(self, generation: int, content: bytes, writer: str) -> int | None:
        """Writes the object, but only if nobody has changed it.

        Args:
          generation: The generation to replace, or ABSENT to create the object.
          content: The new content.
          writer: A name that is unique to the caller.

        Returns:
          The new generation, or None if another writer was first.
        """
        try:
            with _client(self) as client:
                written = client.pipe_file(
                    str(self), content, metadata={"writer": writer}, if_generation_match=generation
                )
            return int(written["generation"])
        except (FileExistsError, BlockingIOError):
            current = self.stat_or_none()
        # If the reply to a write is lost, gcsfs retries, and conflicts with our own first attempt.
        if current and current.writer == writer:
            return self.write_if(current.generation, content, writer)
        return None

    def append(self, content: bytes) -> None:
        """Uploads only the new part, and has the bucket append it. A retry cannot add it twice."""
        before = self.stat_or_none()
        if before is None:
            return self.write_bytes(content)
        writer = os.urandom(6).hex()
        part = self.parent / f".{writer}.partial"
        part.write_bytes(content)
        request = {
            "sourceObjects": [{"name": self.key}, {"name": part.key}],
            "destination": {"contentType": "text/plain", "metadata": {"writer": writer}},
        }
        try:
            with _client(self) as client:
                route = ("b/{}/o/{}/compose", self.bucket, self.key)
                client.call("POST", *route, json=request, ifGenerationMatch=before.generation)
        except FileExistsError:
            if self.stat().writer != writer:  # Otherwise our own first attempt succeeded.
                raise
        finally:
            part.delete()

    def delete(self, generation: int | None = None) -> None:
        """Deletes the object if it exists and, where `generation` is given, still has that one."""
        self._delete(self.key, generation)

    def delete_tree(self) -> None:
        for key in list(self._keys()):
            self._delete(key)
        if self.key:
            self.delete()

    def _delete(self, key: str, generation: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError, FileExistsError), _client(self) as client:
            client.call("DELETE", "b/{}/o/{}", self.bucket, key, ifGenerationMatch=generation)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _keys(self, **query: str | int) -> Iterator[str]:
        """Lists the objects under this path. `query` holds parameters of the listing API."""
        query |= {"prefix": self._prefix, "json_out": True}
        while True:
            with _client(self) as client:
                page = client.call("GET", "b/{}/o", self.bucket, **query)
            yield from page.get("prefixes", ())
            yield from (item["name"] for item in page.get("items", ()))
            if "nextPageToken" not in page:
                return
            query["pageToken"] = page["nextPageToken"]


@functools.cache
def _filesystem() -> "GCSFileSystem":
    import gcsfs.core

    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each failure that it raises.
    return gcsfs.core.GCSFileSystem(use_listings_cache=False, skip_instance_cache=True)


@contextlib.contextmanager
def _client(path: BucketPath) -> Iterator["GCSFileSystem"]:
    """Yields gcsfs, and turns whatever it raises into an OSError or a UserError of one line."""
    from gcsfs.retry import GenerationMismatchError

    client = _filesystem()
    try:
        yield client
    except (FileExistsError, GenerationMismatchError):
        raise FileExistsError(f"{path} has been written by another process.") from None
    except FileNotFoundError:
        _require_bucket(path.bucket)
        raise FileNotFoundError(f"{path} does not exist.") from None
    except Exception as error:  # Its own errors, and those of aiohttp and google.auth.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        code = getattr(error, "code", None)
        anonymous = client.credentials.credentials is None
        _filesystem.cache_clear()  # So that the next call picks up a new login.
        if code == 401 or (anonymous and cause.startswith("Forbidden")):
            login = "gcloud auth application-default login"
            if "google.colab" in sys.modules:
                login = "from google.colab import auth; auth.authenticate_user()"
            raise UserError(
                f"{path} needs Google credentials, and none here are valid. Run: {login}"
            ) from None
        # 429 means too many writes: Cloud Storage allows about one a second to each object.
        failure = BlockingIOError if code == 429 else OSError
        raise failure(f"Cloud Storage failed on {path}: {cause}") from error


@functools.cache
def _require_bucket(bucket: str) -> None:
    """Raises UserError if the bucket is missing. Only a listing tells that from a missing file."""
    root = BucketPath(pathlib.PurePosixPath(bucket))
    with _client(root) as client, contextlib.suppress(FileNotFoundError):
        client.call("GET", "b/{}/o", bucket, maxResults=1)
        return
    raise UserError(
        f"The bucket gs://{bucket} does not exist. Check its name, or run: gcloud storage buckets "
        f"create gs://{bucket}"
    )
