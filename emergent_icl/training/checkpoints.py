"""Orbax checkpoints of NumPy arrays, which open on any number of devices.

A checkpoint is a flat mapping from a leaf's path to its array. Its metadata holds the metrics so
far and a digest of everything, because damaged arrays can load without complaint.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from emergent_icl import files
from emergent_icl.errors import UserError, require, tell
from emergent_icl.training.rundir import saved_steps

T = TypeVar("T")
Rows = list[dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: dict[str, np.ndarray]
    metrics: Rows

    @classmethod
    def of(cls, step: int, tree: Any, metrics: Rows) -> "Checkpoint":
        leaves = jax.tree.leaves_with_path(tree)
        return cls(step, {_name(path): np.asarray(leaf) for path, leaf in leaves}, metrics)

    def fill(self, template: T) -> T:
        """Returns `template` with the saved array in place of each leaf."""

        def saved(path: Any, leaf: Any) -> np.ndarray:
            array = self.arrays.get(_name(path))
            require(
                array is not None and array.shape == leaf.shape,
                f"Checkpoint {self.step} does not fit the run's config: it has no "
                f"{_name(path)} of shape {leaf.shape}.",
            )
            return np.asarray(array)

        return jax.tree.map_with_path(saved, template)

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps([self.step, self.metrics], sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()


class DamagedError(UserError):
    """A checkpoint cannot be read, or is not what was saved."""


def save(folder: files.Path, checkpoint: Checkpoint) -> None:
    metadata: Any = {"digest": checkpoint.digest(), "metrics": json.dumps(checkpoint.metrics)}
    path = folder / str(checkpoint.step)
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(path, checkpoint.arrays, force=True, custom_metadata=metadata)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        with contextlib.suppress(OSError):  # Writes may still be in flight; a resume tidies up.
            remove_unfinished(folder)
        cause = "No space left on device" if "No space" in str(error) else str(error)[:300]
        raise OSError(
            f"Could not save {path}: {cause}. Earlier checkpoints are whole, and the same command "
            "resumes from them."
        ) from error


def load(folder: files.Path, step: int) -> Checkpoint:
    path = folder / str(step)
    try:
        return _read(path, step)
    except DamagedError:
        # Orbax fails alike on damage and on a lost connection. Reading the files tells them apart.
        for file in files.walk(path):
            file.read_bytes()
        return _read(path, step)


def _read(path: files.Path, step: int) -> Checkpoint:
    try:
        with _checkpointer() as checkpointer:
            arrays = checkpointer.restore(path)
            metadata: Any = checkpointer.metadata(path).custom_metadata
        checkpoint = Checkpoint(step, arrays, json.loads(metadata["metrics"]))
        whole = checkpoint.digest() == metadata["digest"]
    except Exception as error:  # Damage can surface as any error of Orbax, TensorStore or JSON.
        raise DamagedError(f"Checkpoint {path} is damaged ({type(error).__name__}).") from error
    if not whole:
        raise DamagedError(f"Checkpoint {path} is damaged (its digest differs).")
    return checkpoint


def load_latest(folder: files.Path) -> Checkpoint | None:
    """Returns the newest checkpoint that is whole, or None if there is none at all."""
    saved = saved_steps(folder)
    for step in reversed(saved):
        try:
            return load(folder, step)
        except DamagedError as error:
            if step == saved[0]:
                raise DamagedError(
                    f"{error} No earlier one is left. Restore {folder} from a copy, or move it "
                    "away to train again from the start."
                ) from error
            tell(f"{error} Falling back to the one before.")
    return None


def set_aside(folder: files.Path, after: int) -> None:
    """Renames the checkpoints beyond a step, so that training can write theirs again."""
    for step in saved_steps(folder):
        if step > after:
            (folder / str(step)).rename(folder / f"{step}.damaged-{os.urandom(3).hex()}")


def prune(folder: files.Path, keep: int) -> None:
    for step in saved_steps(folder)[:-keep] if keep else ():
        (folder / str(step)).rmtree()


def remove_unfinished(folder: files.Path) -> None:
    for path in folder.glob("*.orbax-checkpoint-tmp*"):
        path.rmtree()


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


@contextlib.contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    """Keeps Orbax from waiting for other hosts, and from logging the failures that it raises.

    Its v1 API would wait: every save there is a collective of all hosts, whichever are active.
    """
    _ignore_late_callbacks()
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        logger.setLevel(level)


@functools.cache
def _ignore_late_callbacks() -> None:
    """After a failure, each read or write still in flight would print a traceback of its own."""
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = hook
