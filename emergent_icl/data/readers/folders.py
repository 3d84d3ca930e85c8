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
from emergent_icl.errors import UserError, log, require
from emergent_icl.storage import files

_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]  # By suffix.
# A file with such a suffix is meant as a picture, so it is an error if it cannot be read.
_PICTURE_SUFFIXES = {
    # The pattern leaves out image/svg+xml.
    *(suffix for suffix, kind in _MEDIA_TYPES.items() if re.fullmatch(r"image/[^+]*", kind)),
    *(".webp", ".avif", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw"),
}
# The mark in owl_thumb, owl.thumbnail or thumb-owl.
_THUMBNAIL = re.compile(r"(?i)[ ._-]thumb(nail)?$|(?<=/)thumb(nail)?[ ._-](?=[^/]*$)")
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Entry(NamedTuple):
    """A file on disk or in a zip. Its `name` is a path that starts with the root's name."""

    name: str
    open: Callable[[], IO[bytes]]


def read(roots: Sequence[files.Path], label: str, size: int) -> Bank:
    """Reads all the pictures under some folders or zip archives.

    Args:
      roots: The folders or archives.
      label: The setting `data.label`, which says which folders make a class.
      size: The side to which pictures are resized.

    Returns:
      The pictures, without copies.
    """
    with contextlib.ExitStack() as archives:
        entries = [
            entry
            for root in roots
            for entry in _walk(root, root.name, archives)
            if _is_picture(entry)
        ]
        entries = _without_thumbnails(entries)
        require(entries, f"data.path={roots[0]} holds no images.")
        in_root = [entry.name for entry in entries if entry.name.count("/") < 2]
        require(
            not in_root,
            f"data.path needs one sub-folder per class, but {', '.join(in_root[:3])} is in none.",
        )
        folders = [posixpath.dirname(entry.name) for entry in entries]
        classes = folder_classes.classes(folders, label)
        pictures.require_room(len(entries), size, channels=1)
        digest = hashlib.sha256(label.encode())
        for entry in entries:
            digest.update(ascii(entry.name).encode() + hashlib.sha256(_content(entry)).digest())

        def get(index: int) -> picture_banks.PictureFile:
            return classes[folders[index]], entries[index].name, _content(entries[index])

        found = picture_banks.PictureFiles(
            count=len(entries), stream=lambda: map(get, range(len(entries))), get=get
        )
        return picture_banks.bank_of(lambda: found, digest.hexdigest(), size)


def _without_thumbnails(entries: list[Entry]) -> list[Entry]:
    """Drops owl_thumb.jpg if owl.png is beside it. Pixels would miss a cropped thumbnail."""
    stems = [posixpath.splitext(entry.name)[0] for entry in entries]
    known = set(stems)
    kept = []
    for entry, stem in zip(entries, stems):
        original = _THUMBNAIL.sub("", stem)
        if original == stem or original not in known:
            kept.append(entry)
    if len(kept) < len(entries):
        log(f"Left out {len(entries) - len(kept):,} thumbnail(s).")
    return kept


def _walk(
    path: files.Path, name: str, archives: contextlib.ExitStack, ancestors: tuple[str, ...] = ()
) -> Iterator[Entry]:
    """Yields the visible files at or under `path`. Zips stay open as long as `archives`."""
    if not path.is_dir():
        # Skip pipes and devices, which could block. Keep a broken link, so that it is reported if
        # it is named like a picture.
        if os.path.isfile(path) or not os.path.exists(path):
            yield from _unpack(Entry(name, functools.partial(path.open, "rb")), archives)
        return
    real_path = os.path.realpath(path)
    if real_path in ancestors:  # A link back up the tree.
        return
    try:
        children = sorted(path.iterdir(), key=lambda child: child.name)
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error}") from None
    for child in children:
        if not files.is_hidden(child.name):
            yield from _walk(child, f"{name}/{child.name}", archives, (*ancestors, real_path))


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
    if suffix in _PICTURE_SUFFIXES or suffix in _MEDIA_TYPES:
        return suffix in _PICTURE_SUFFIXES
    try:  # The suffix is unknown, so the content decides.
        with entry.open() as file:
            # A stub is a format that Pillow recognises but cannot decode, such as HDF5.
            return not isinstance(Image.open(file), ImageFile.StubImageFile)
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
