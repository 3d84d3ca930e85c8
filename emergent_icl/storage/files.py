"""Local and gs:// paths, and writes that a crash cannot leave half done.

Names are taken literally: * and [ are never wildcards.
"""

import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator
from typing import Any, TypeAlias

from etils import epath

from emergent_icl.errors import UserError, require
from emergent_icl.storage.buckets import BucketPath

# Both have /, name, parent, suffix, exists, is_dir, iterdir, read_bytes, open("rb") and stat.
Path: TypeAlias = epath.Path | BucketPath
PathLike = str | os.PathLike[str]
PARTIAL = ".partial"  # The suffix of a file that is still being written.
# A bucket cannot copy or remove a folder in one step. So a file of this name, which is Orbax's,
# marks a folder as complete: it is the last to be copied and the first to be removed.
COMMIT = "commit_success.txt"
PRETRAINED = "pretrained:"  # Begins the name of weights that ship with the package.


def is_remote(path: PathLike) -> bool:
    """Says whether a path is a URL, such as gs://bucket/run."""
    return "://" in os.fspath(path)


def is_pretrained(path: PathLike) -> bool:
    """Says whether a path names weights that ship with the package."""
    return os.fspath(path).startswith(PRETRAINED)


def is_hidden(name: str) -> bool:
    """Says whether a file or folder of this name is hidden, or was left by an operating system."""
    system_names = ("__MACOSX", "@eaDir", "lost+found", "Thumbs.db", "desktop.ini")
    return name.startswith(".") or name in system_names


def as_path(path: PathLike) -> Path:
    """Turns a user's path into an absolute one.

    Args:
      path: A local path, which may start with ~, or a gs:// path.

    Returns:
      The path, for the other functions here.

    >>> as_path("gs://bucket/runs") / "a"
    gs://bucket/runs/a
    """
    text = os.fspath(path)
    require(
        not is_pretrained(text),
        f"{text} names shipped weights, which can be loaded, evaluated, exported or given as "
        f"init_from. For a folder of that name, write ./{text}.",
    )
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    require(text.startswith("gs://"), f"{text} is neither a local path nor a gs:// path.")
    require(
        re.match(r"gs://[a-z0-9][a-z0-9._-]*(/|\Z)", text),
        f"{text} names no bucket. Write gs://BUCKET/FOLDER, with the bucket in lower case.",
    )
    return BucketPath(pathlib.PurePosixPath(text.removeprefix("gs://")))


def children(path: Path) -> list[Path]:
    """Lists a folder in order of name. A file or a missing folder has no children."""
    if isinstance(path, BucketPath):
        return list(path.iterdir())
    try:
        return [path / name for name in sorted(os.listdir(path))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(path: Path) -> Iterator[Path]:
    """Yields the files at or under a path, in order."""
    if not path.is_dir():
        yield path
        return
    for child in children(path):
        yield from walk(child)


def write(path: Path, content: bytes | str) -> None:
    """Replaces a file in one step, so that a crash leaves either its old content or the new."""
    if isinstance(path, BucketPath):
        return path.write_bytes(_bytes(content))
    partial = path.parent / f".{os.urandom(6).hex()}{PARTIAL}"
    try:
        append(partial, content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def append(path: Path, content: bytes | str) -> None:
    """Adds to the end of a file, without rewriting the rest, and flushes it to disk.

    Only one process may append at a time. A crash may leave part of `content` in a local file.
    """
    if isinstance(path, BucketPath):
        return path.append(_bytes(content))
    os.makedirs(path.parent, exist_ok=True)
    with open(path, "ab") as file:
        file.write(_bytes(content))
        file.flush()
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    """Removes a file or a tree, if there is one."""
    if isinstance(path, BucketPath):
        (path / COMMIT).delete()
        path.delete_tree()
    elif path.is_dir() and not os.path.islink(path):
        (path / COMMIT).unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def copy_tree(source: Path, target: Path) -> None:
    """Copies a file, or a folder's files. Raises FileNotFoundError if any has vanished."""
    if source.is_dir():
        inside = children(source)
        if not inside and not source.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        for child in sorted(inside, key=lambda child: child.name == COMMIT):
            copy_tree(child, target / child.name)
    elif isinstance(target, BucketPath) and not isinstance(source, BucketPath):
        target.upload(source)
    else:
        write(target, source.read_bytes())


def rename(source: Path, target: Path) -> None:
    """Moves a folder to a new name: in one step locally, and by copying in a bucket."""
    if target.exists():
        raise FileExistsError(f"Cannot move {source}: {target} exists.")
    if is_remote(source) or is_remote(target):
        copy_tree(source, target)
        remove(source)
    else:
        os.makedirs(target.parent, exist_ok=True)
        os.rename(source, target)


def write_json(path: Path, value: object) -> None:
    """Replaces a file with indented JSON, in one step."""
    write(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Returns the value in a JSON file, or raises UserError if it is not valid JSON."""
    content = path.read_bytes()
    try:
        return json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def _bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content
