"""Runs users' Python files."""

import contextlib
import os
import pathlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from emergent_icl.errors import UserError, require

# The modules that users' files have imported from their own folders: name -> file.
NEIGHBOURS: dict[str, pathlib.Path] = {}
_RUN_FILES: set[str] = set()


def files() -> list[str]:
    """Returns the files that this process has run, and those that they imported."""
    return [*_RUN_FILES, *map(str, NEIGHBOURS.values())]


def is_python(path: str) -> bool:
    """Whether a file is taken for Python: its name ends in .py, or has no suffix."""
    return pathlib.Path(path).suffix.lower() in (".py", "")


def run_file(path: str) -> dict[str, Any]:
    """Runs a file, which may declare settings and add to any mapping, and returns its globals."""
    require(os.path.isfile(path), f"{path} does not exist.")
    require(is_python(path), f"{path} is not a Python file, whose name would end in .py.")
    _RUN_FILES.add(os.path.abspath(path))
    with beside(path):
        return runpy.run_path(path)


@contextlib.contextmanager
def beside(path: str) -> Iterator[None]:
    """Lets a file import the files beside it, and turns its failures into errors with a line."""
    folder = pathlib.Path(path).resolve().parent
    for name, file in NEIGHBOURS.items():
        if not file.is_relative_to(folder):  # This folder may have its own of that name.
            sys.modules.pop(name, None)
    imported_before = set(sys.modules)
    dont_write_bytecode = sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    # Cached bytecode would hide an edit made in the same second as the cache was written.
    sys.dont_write_bytecode = True
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == path]
        where = path + "".join(lines[-1:])
        raise UserError(f"{where} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # Its functions may import when they are called.
        _note_neighbours(folder, set(sys.modules) - imported_before)


def _note_neighbours(folder: pathlib.Path, names: set[str]) -> None:
    for name in names:
        top = name.partition(".")[0]
        file = pathlib.Path(getattr(sys.modules[name], "__file__", None) or "")
        is_beside = file == folder / f"{top}.py" or file.is_relative_to(folder / top)
        if is_beside and top != "emergent_icl":
            NEIGHBOURS[name] = file
