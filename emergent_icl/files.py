"""Local and gs:// paths, and writes that a crash cannot tear."""

import json
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

from etils import epath

from emergent_icl.errors import UserError, require

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> Path:
    """Returns an absolute path; Orbax accepts no other."""
    text = os.fspath(path)
    if is_remote(text):
        require(text.startswith("gs://"), f"{text} is neither a local path nor a gs:// path.")
        return Path(text)
    return Path(os.path.abspath(os.path.expanduser(text)))


def walk(path: Path) -> Iterator[Path]:
    """Yields the files at or under a path, in order."""
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        yield from walk(child)


def write(path: Path, content: bytes | str) -> None:
    """Replaces `path` whole or not at all."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(data)  # An object appears only once its upload completes.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(6).hex()}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
