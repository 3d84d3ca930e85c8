"""The file format of checkpoints and exports: an .npz of named arrays and one JSON description."""

import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


class InvalidError(ValueError):
    """The bytes are damaged, or are not a file that `pack` made."""


def pack(
    arrays: Mapping[str, np.ndarray], description: Description, entry: str, compress: bool = False
) -> bytes:
    """Returns the content of a file, which `numpy.load` opens without pickle.

    Args:
      arrays: The arrays, by name.
      description: Anything that JSON can hold.
      entry: The name under which the description is stored, as an array of UTF-8 bytes.
      compress: Whether to deflate the arrays.

    >>> unpack(pack({"a": np.arange(2)}, {"step": 5}, "about.json"), "about.json")
    ({'a': array([0, 1])}, {'step': 5})
    """
    stored: dict[str, Any] = dict(arrays)
    dtypes = {}
    for name, array in arrays.items():
        if array.dtype.type.__module__ == "ml_dtypes":  # .npy has no name for bfloat16 and its kin.
            dtypes[name] = array.dtype.name
            stored[name] = array.view(f"u{array.itemsize}")
    text = json.dumps({**description, "array_count": len(arrays), "dtypes": dtypes})
    stored[entry] = np.frombuffer(text.encode(), np.uint8)
    buffer = io.BytesIO()
    save = np.savez_compressed if compress else np.savez
    save(buffer, **stored)
    return buffer.getvalue()


def unpack(content: bytes, entry: str) -> tuple[Arrays, Description]:
    """Returns the arrays and the description that were given to `pack`.

    Raises:
      InvalidError: A checksum fails, a part is missing, or the file is of another kind.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # Unlike numpy.load, this checks each member's CRC before it parses the member.
            members = {name: archive.read(name) for name in archive.namelist()}
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(member))
            for name, member in members.items()
        }
        description = dict(json.loads(arrays.pop(entry).tobytes()))
    except _INVALID_CONTENT as error:
        raise InvalidError(type(error).__name__) from error
    # Damage to the archive's index can hide members. Exports before format 4 have no count.
    if description.pop("array_count", len(arrays)) != len(arrays):
        raise InvalidError("arrays are missing")
    for name, dtype in description.pop("dtypes", {}).items():
        arrays[name] = arrays[name].view(getattr(ml_dtypes, dtype))
    return arrays, description


# What zipfile, NumPy and json raise on bad bytes. They read from memory, so no disk is at fault.
_INVALID_CONTENT = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)
