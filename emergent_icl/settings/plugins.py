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


def run_file(path: str) -> dict[str, Any]:
    """Executes a file that may declare settings and add to any mapping, and returns its names."""
    require(os.path.isfile(path), f"{path} does not exist.")
    with beside(path):
        return runpy.run_path(path)


@contextlib.contextmanager
def beside(path: str) -> Iterator[None]:
    """Lets a file's code import its neighbours, and reports its failures by line."""
    folder = pathlib.Path(path).resolve().parent
    for name, file in NEIGHBOURS.items():
        if not file.is_relative_to(folder):  # Another folder may use the name for other code.
            sys.modules.pop(name, None)
    before, bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # Python misses an edit made within a second of its cache.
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
        sys.dont_write_bytecode = bytecode
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # For imports inside its functions.
        _note_neighbours(folder, set(sys.modules) - before)


def _note_neighbours(folder: pathlib.Path, names: set[str]) -> None:
    for name in names:
        top = name.partition(".")[0]
        file = pathlib.Path(getattr(sys.modules[name], "__file__", None) or "")
        is_near = file == folder / f"{top}.py" or file.is_relative_to(folder / top)
        if is_near and top != "emergent_icl":
            NEIGHBOURS[name] = file
