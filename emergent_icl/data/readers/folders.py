"""Finds the pictures in folders and zip archives."""

import contextlib
import functools
import hashlib
import mimetypes
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from PIL import Image, ImageFile

from emergent_icl.data.bank import Bank
from emergent_icl.data.readers import folder_classes, picture_banks, pictures
from emergent_icl.errors import UserError, require, tell
from emergent_icl.storage import files

_TYPES = mimetypes.MimeTypes().types_map[True]
# A file with such a name that cannot be read is an error, not clutter.
_PICTURE_SUFFIXES = {
    *(suffix for suffix, kind in _TYPES.items() if re.fullmatch(r"image/[^+]*", kind)),  # Not SVG.
    *(".webp", ".avif", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw"),
}
_THUMBNAIL = re.compile(r"(?i)[ ._-]thumb(nail)?$|(?<=/)thumb(nail)?[ ._-](?=[^/]*$)")
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Entry(NamedTuple):
    name: str
    open: Callable[[], IO[bytes]]


def read(roots: Sequence[files.Path], label: str, size: int) -> Bank:
    with contextlib.ExitStack() as archives:
        entries = [
            entry
            for root in roots
            for entry in _walk(root, root.name, archives)
            if _is_picture(entry)
        ]
        entries = _without_thumbnails(entries)
        require(entries, f"data.path={roots[0]} holds no images.")
        loose = [name for name, _ in entries if name.count("/") < 2]
        require(
            not loose,
            f"data.path needs one sub-folder per class, but {', '.join(loose[:3])} is in none.",
        )
        classes = folder_classes.classes((posixpath.dirname(name) for name, _ in entries), label)
        pictures.require_room(len(entries), size, 1)
        digest = hashlib.sha256(label.encode())
        for entry in entries:
            digest.update(ascii(entry.name).encode() + hashlib.sha256(_content(entry)).digest())

        def at(index: int) -> picture_banks.Encoded:
            entry = entries[index]
            return classes[posixpath.dirname(entry.name)], entry.name, _content(entry)

        found = picture_banks.Files(len(entries), lambda: map(at, range(len(entries))), at)
        return picture_banks.bank_of(lambda: found, digest.hexdigest(), size)


def _without_thumbnails(entries: list[Entry]) -> list[Entry]:
    """Drops owl_thumb.jpg if owl.png is beside it. It may be cropped, so pixels cannot tell."""
    stems = [posixpath.splitext(entry.name)[0] for entry in entries]
    known = set(stems)
    kept = []
    for entry, stem in zip(entries, stems):
        original = _THUMBNAIL.sub("", stem)
        if original == stem or original not in known:
            kept.append(entry)
    if len(kept) < len(entries):
        tell(f"Left out {len(entries) - len(kept):,} thumbnail(s).")
    return kept


def _walk(
    path: files.Path, name: str, archives: contextlib.ExitStack, above: tuple[str, ...] = ()
) -> Iterator[Entry]:
    if not path.is_dir():
        # Opening a pipe would wait for ever. A link to nothing is judged by its name.
        if os.path.isfile(path) or not os.path.exists(path):
            yield from _unpack(Entry(name, functools.partial(path.open, "rb")), archives)
        return
    real = os.path.realpath(path)
    if real in above:  # A link back up the tree.
        return
    try:
        children = sorted(path.iterdir(), key=lambda child: child.name)
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error}") from None
    for child in children:
        if not files.is_hidden(child.name):
            yield from _walk(child, f"{name}/{child.name}", archives, (*above, real))


def _unpack(entry: Entry, archives: contextlib.ExitStack) -> Iterator[Entry]:
    """Yields a file, or what is inside it if it is an archive."""
    if not entry.name.lower().endswith(".zip"):
        yield entry
        return
    try:
        archive = zipfile.ZipFile(archives.enter_context(entry.open()))
    except _UNREADABLE as error:
        raise UserError(
            f"{entry.name} is not a readable zip archive ({error}). Repair or remove it."
        ) from None
    for member in archive.infolist():
        inner = posixpath.normpath(member.filename.replace("\\", "/"))
        if not member.is_dir() and not any(map(files.is_hidden, inner.split("/"))):
            opener = functools.partial(archive.open, member)
            yield from _unpack(Entry(f"{entry.name}/{inner}", opener), archives)


def _is_picture(entry: Entry) -> bool:
    suffix = posixpath.splitext(entry.name)[1].lower()
    if suffix in _PICTURE_SUFFIXES or suffix in _TYPES:
        return suffix in _PICTURE_SUFFIXES
    try:  # The name says nothing, so the content decides.
        with entry.open() as file:
            return not isinstance(Image.open(file), ImageFile.StubImageFile)  # Such as HDF5.
    except Image.DecompressionBombError:
        return True
    except (*_UNREADABLE, ValueError):
        return False


def _content(entry: Entry) -> bytes:
    try:
        with entry.open() as file:
            return file.read()
    except _UNREADABLE as error:
        raise UserError(f"{entry.name} cannot be read: {error}") from None
