"""Reads pictures from folders and zip archives: each folder that holds some is a class."""

import contextlib
import functools
import hashlib
import io
import mimetypes
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence

from PIL import Image

from emergent_icl import files
from emergent_icl.data import pictures
from emergent_icl.data.bank import Bank
from emergent_icl.errors import UserError, require

# Pictures that `mimetypes` may not know as such. An unreadable one is an error, not clutter.
_PICTURE_SUFFIXES = (".webp", ".avif", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw")
_PICTURE_TYPES = mimetypes.MimeTypes()
_SPLIT = re.compile(
    r"/((train|test|eval|val|dev)(ing|id|idation|uation)?(\.zip)?/)+", re.IGNORECASE
)

Entry = tuple[str, Callable[[], bytes]]  # A file's name, and how to read it.


def read(roots: Sequence[files.Path], size: int) -> Bank:
    with contextlib.ExitStack() as archives:
        entries = [
            entry
            for root in roots
            for entry in _walk(root, root.name, archives)
            if _is_picture(entry)
        ]
        require(entries, f"data.path={roots[0]} holds no images.")
        loose = [name for name, _ in entries if name.count("/") < 2]
        require(
            not loose,
            f"data.path needs one sub-folder per class, but {', '.join(loose[:3])} is in none.",
        )
        _refuse_split_classes({posixpath.dirname(name) for name, _ in entries})
        pictures.require_room(len(entries), size, 1)
        digest = hashlib.sha256()
        for entry in entries:
            digest.update(ascii(entry[0]).encode() + hashlib.sha256(_content(entry)).digest())
        encoded = ((posixpath.dirname(entry[0]), entry[0], _content(entry)) for entry in entries)
        return pictures.bank_of(lambda: (len(entries), encoded), digest.hexdigest(), size)


def _refuse_split_classes(folders: set[str]) -> None:
    """train/owl and val/owl would be two classes, and one could be held out from the other."""
    seen: dict[str, str] = {}
    for folder in sorted(folders):
        twin = seen.setdefault(_SPLIT.sub("/", folder), folder)
        require(
            twin == folder,
            f"{twin} and {folder} look like one class in two splits. Point data.path to one "
            "split, or merge them: the run holds out whole classes itself.",
        )


def _walk(path: files.Path, name: str, archives: contextlib.ExitStack) -> Iterator[Entry]:
    if path.is_dir():
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            if not _is_hidden(child.name):
                yield from _walk(child, f"{name}/{child.name}", archives)
    else:
        yield from _unpack((name, path.read_bytes), lambda: path.open("rb"), archives)


def _unpack(entry: Entry, opener: Callable, archives: contextlib.ExitStack) -> Iterator[Entry]:
    """Yields a file, or what is inside it if it is an archive."""
    name = entry[0]
    if not name.lower().endswith(".zip"):
        yield entry
        return
    try:
        archive = zipfile.ZipFile(archives.enter_context(opener()))
    except zipfile.BadZipFile:
        raise UserError(f"{name} is not a readable zip archive.") from None
    for member in archive.infolist():
        inner = posixpath.normpath(member.filename.replace("\\", "/"))
        if not member.is_dir() and not any(map(_is_hidden, inner.split("/"))):
            reader = functools.partial(archive.read, member)
            nested = functools.partial(archive.open, member)
            yield from _unpack((f"{name}/{inner}", reader), nested, archives)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_picture(entry: Entry) -> bool:
    suffix = posixpath.splitext(entry[0])[1].lower()
    kind = _PICTURE_TYPES.types_map[True].get(suffix, "")
    if suffix in _PICTURE_SUFFIXES or kind.startswith("image/"):
        return True
    if kind:
        return False
    try:  # The name says nothing, so the content decides.
        Image.open(io.BytesIO(_content(entry)))
    except Image.UnidentifiedImageError:
        return False
    return True


def _content(entry: Entry) -> bytes:
    name, reader = entry
    try:
        return reader()
    except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{name} cannot be read: {error}") from None
