"""Reads a text from a file or a folder. A file's suffixes say how it is read."""

import bz2
import gzip
import io
import json
import lzma
import os
import posixpath
import zlib
from collections.abc import Callable, Iterator

from emergent_icl.errors import UserError, require
from emergent_icl.storage import files

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
_PLAIN_TEXT = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
# Tables, markup and archives. Read as prose, their syntax would be counted as words.
_OTHER_FORMATS = (
    *(".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".conllu", ".yaml", ".yml", ".ipynb"),
    *(".html", ".htm", ".xhtml", ".xml", ".rtf", ".pdf", ".epub", ".doc", ".docx", ".odt"),
    *(".srt", ".vtt", ".warc", ".wet", ".zip", ".tar", ".tgz", ".7z", ".rar", ".zst", ".lz4"),
)
_RULE = (
    f"Plain text ends in {', '.join(_PLAIN_TEXT)}, and JSON Lines in {', '.join(_JSON_LINES)}. "
    f"Either may be compressed as {', '.join(_DECOMPRESSORS)}."
)


def read(path: files.Path) -> str:
    """Reads a file, or every file in a folder and its subfolders, in order of name.

    Args:
      path: The file or folder. A file that is named here may have any suffix but that of a table,
        markup or an archive. Those in a folder need the suffix of plain text or of JSON Lines.

    Returns:
      The texts of all files and JSON lines, with a line break between them.

    Example:
      text = read(files.as_path("corpora/stories.jsonl.gz"))
    """
    if path.is_dir():
        paths = _files_of_text(path)
    else:
        suffix = _format_suffix(path)
        require(
            suffix not in _OTHER_FORMATS,
            f"{path} is a {suffix} file, which is not read as text. Convert or unpack it. {_RULE}",
        )
        paths = [path]
    return "\n".join(text.strip() for file in paths for text in _texts_in(file))


def read_as_before(path: files.Path) -> str:
    """Reads what a run of release 0.3 or earlier read: one file as prose, or a folder's own .txt.

    Args:
      path: The file or folder.

    Returns:
      The files' texts, with a line break between them.
    """
    paths = [path]
    if path.is_dir():
        visible = [child for child in files.children(path) if not child.name.startswith(".")]
        paths = [file for file in visible if file.suffix.lower() == ".txt" and not file.is_dir()]
    return "\n".join(_decode(file.read_bytes(), file).strip() for file in paths)


def _files_of_text(folder: files.Path) -> list[files.Path]:
    """Lists a folder's files, and refuses it if any is not named as text."""
    paths = list(_visible_files(folder))
    require(paths, f"{folder} holds no file of text. {_RULE}")
    others = [str(path) for path in paths if _format_suffix(path) not in _PLAIN_TEXT + _JSON_LINES]
    more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
    require(
        not others,
        f"Cannot tell how to read {', '.join(others[:3])}{more}. {_RULE} Rename or convert what "
        f"belongs to the text, and move the rest out of {folder}.",
    )
    return paths


def _visible_files(path: files.Path, ancestors: tuple[str, ...] = ()) -> Iterator[files.Path]:
    if not path.is_dir():
        yield path
        return
    real_path = os.path.realpath(path)
    if real_path in ancestors:  # A link back up the tree.
        return
    for child in files.children(path):
        if not files.is_hidden(child.name):
            yield from _visible_files(child, (*ancestors, real_path))


def _format_suffix(path: files.Path) -> str:
    """Returns the last suffix in lower case, or the one before it if the file is compressed."""
    stem, suffix = posixpath.splitext(path.name.lower())
    if suffix in _DECOMPRESSORS:
        stem, suffix = posixpath.splitext(stem)
    # Shards and other spellings: a.jsonl-00001-of-00004, a.jsonl.1, a.jsonlines.
    if suffix not in _PLAIN_TEXT + _OTHER_FORMATS and ".json" in stem + suffix:
        return ".jsonl"
    return suffix


def _texts_in(path: files.Path) -> list[str]:
    """Returns a plain file's one text, or the text of each JSON line."""
    decompress = _DECOMPRESSORS.get(path.suffix.lower(), bytes)
    try:
        content = decompress(path.read_bytes())
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    text = _decode(content, path)
    if _format_suffix(path) not in _JSON_LINES:
        return [text]
    lines = enumerate(text.split("\n"), start=1)
    return [_text_field(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _decode(content: bytes, path: files.Path) -> str:
    """Decodes UTF-8, and turns every kind of line end into a line feed."""
    # UTF-16 without a byte-order mark can pass for UTF-8, but for its zero bytes.
    require(b"\0" not in content, f"{path} is not UTF-8 text: it has zero bytes. Save it as UTF-8.")
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _text_field(line: str, where: str) -> str:
    expected = 'JSON Lines have one object on each line, such as {"text": "Once upon a time"}.'
    try:
        record = json.loads(line)
    except ValueError:
        raise UserError(f"{where} is not complete JSON: {line[:60]!r}. {expected}") from None
    text = record.get("text") if isinstance(record, dict) else None
    if not isinstance(text, str):
        raise UserError(f'{where} has no string named "text": {line[:60]!r}. {expected}')
    # JSON can spell half of an emoji, which is no character. It becomes a question mark.
    return text.encode(errors="replace").decode().replace("\r\n", "\n")
