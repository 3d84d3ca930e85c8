"""Caches of decoded images and compiled programs. Deleting them loses only time."""

import contextlib
import os
import pathlib
import tempfile
import zipfile
from collections.abc import Callable

import numpy as np
import platformdirs

Arrays = dict[str, np.ndarray]


def directory() -> pathlib.Path:
    """Returns the folder that `EMERGENT_ICL_CACHE` names, or else one in the user's cache."""
    chosen = os.environ.get("EMERGENT_ICL_CACHE")
    return pathlib.Path(chosen) if chosen else platformdirs.user_cache_path("emergent-icl")


def arrays(key: str, build: Callable[[], Arrays]) -> Arrays:
    """Reads arrays from the cache, or builds and stores them.

    Args:
      key: A hash of everything that the arrays depend on.
      build: Makes the arrays. It is called if they are missing or damaged.

    Returns:
      The arrays by name.
    """
    path = directory() / "banks" / f"{key}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        with np.load(path) as stored:  # The archive's checksums detect damage.
            found = dict(stored)
        if found.pop("key") == key:
            return found
    built = build()
    with contextlib.suppress(OSError):  # A full or read-only cache must not stop a run.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            np.savez(f"{scratch}/bank.npz", key=key, **built)  # type: ignore[arg-type]
            os.replace(f"{scratch}/bank.npz", path)
    return built


def cache_compilation() -> None:
    """Turns on JAX's persistent cache of compiled programs, unless the user has set one up."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = directory() / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
