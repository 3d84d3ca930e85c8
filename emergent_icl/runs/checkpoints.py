"""Checkpoints: one file of NumPy arrays for each saved step, `checkpoints/STEP.npz`.

A run of formats 1 to 3 has a folder `checkpoints/STEP` instead, and both kinds once it is resumed.
Nothing here starts a JAX backend.
"""

import contextlib
import dataclasses
import os
import re

from emergent_icl.errors import UserError, log
from emergent_icl.runs import npz
from emergent_icl.runs.npz import Arrays
from emergent_icl.runs.rows import Row
from emergent_icl.storage import files

_DESCRIPTION = "checkpoint.json"
_NAME = re.compile(r"(0|[1-9][0-9]*)(\.npz)?")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The training state at one step.

    Attributes:
      step: How many steps had been taken.
      arrays: The weights and the optimiser's state, by path.
      metrics: The evaluations since the previous checkpoint, and the last one before those. A
        damaged metrics.jsonl is rebuilt from them.
    """

    step: int
    arrays: Arrays
    metrics: list[Row]


class DamagedError(UserError):
    """A checkpoint was read, and is not what was saved."""


def saved_steps(folder: files.Path) -> list[int]:
    """Returns the steps that have a checkpoint in `folder`, in rising order."""
    return list(paths(folder))


def paths(folder: files.Path) -> dict[int, files.Path]:
    """Returns the path of each checkpoint in `folder`, by rising step."""
    found = {}
    for path in files.children(folder):
        match = _NAME.fullmatch(path.name)
        if match and (path.suffix or _is_complete_folder(path)):
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def save(folder: files.Path, checkpoint: Checkpoint) -> None:
    """Writes a checkpoint whole or not at all, and checks it by reading it back.

    Raises:
      OSError: The write failed. Earlier checkpoints are untouched.
    """
    description = {"step": checkpoint.step, "metrics": checkpoint.metrics}
    content = npz.pack(checkpoint.arrays, description, _DESCRIPTION)
    path = folder / f"{checkpoint.step}.npz"
    # A local file gets its name once it is checked. A bucket shows only complete uploads.
    target = path if files.is_remote(folder) else folder / f"{path.name}{files.PARTIAL}"
    try:
        files.write(target, content)
        if target.read_bytes() != content:
            raise OSError("what was read back differs from what was written")
        if target != path:
            os.replace(target, path)
    except OSError as error:
        with contextlib.suppress(OSError):  # If this fails too, the next start removes the file.
            files.remove(target)
        cause = str(error)[:300].rstrip(".")
        raise OSError(
            f"Could not save {path}: {cause}. Earlier checkpoints are whole, and the same command "
            "resumes from them."
        ) from error


def load(folder: files.Path, step: int) -> Checkpoint:
    """Reads the checkpoint of a step.

    Raises:
      FileNotFoundError: There is none, or it was pruned while it was being read.
      DamagedError: It is not what was saved.
      OSError: The disk or the network failed.
    """
    file = folder / f"{step}.npz"
    path = file if file.exists() else paths(folder).get(step)
    if path is not None:
        try:
            return _read(path, step)
        except (DamagedError, OSError):
            if step in saved_steps(folder):
                raise
    raise FileNotFoundError(f"{folder} does not hold step {step}.")


def load_latest(folder: files.Path) -> Checkpoint | None:
    """Returns the newest undamaged checkpoint, or None if `folder` has no checkpoints.

    Raises:
      DamagedError: Every checkpoint is damaged.
    """
    damaged: dict[int, DamagedError] = {}
    while steps := [step for step in saved_steps(folder) if step not in damaged]:
        newest = steps[-1]
        try:
            checkpoint = load(folder, newest)
        except DamagedError as error:
            damaged[newest] = error
        except FileNotFoundError:
            # If training has pruned it meanwhile, the next listing has a newer one.
            if newest in saved_steps(folder):
                raise
        else:
            for failure in damaged.values():
                log(f"{failure} Falling back to the one before.")
            return checkpoint
    if damaged:
        raise DamagedError(
            f"{damaged[max(damaged)]} No earlier one is whole. Restore {folder} from a copy, or "
            "train in another --workdir."
        )
    return None


def set_aside(folder: files.Path, after: int) -> None:
    """Removes unfinished saves, and renames the checkpoints beyond step `after` as damaged."""
    saved = paths(folder)
    for path in files.children(folder):
        is_temporary = path.name.endswith(files.PARTIAL) or ".orbax-checkpoint-tmp" in path.name
        is_cut_upload = (
            path.name.isdecimal() and files.is_remote(path) and path not in saved.values()
        )
        if is_temporary or is_cut_upload:
            files.remove(path)
    for step, path in saved.items():
        if step > after:
            files.rename(path, folder / f"{step}.damaged-{os.urandom(3).hex()}{path.suffix}")


def prune(folder: files.Path, keep: int) -> None:
    """Removes all but the newest `keep` checkpoints. With `keep=0` it removes none."""
    if not keep:
        return
    for step, path in list(paths(folder).items())[:-keep]:
        if not path.suffix and not files.is_remote(path):
            # Rename a folder first, so that no reader finds half of it.
            files.rename(path, folder / f"{step}{files.PARTIAL}")
            path = folder / f"{step}{files.PARTIAL}"
        files.remove(path)


def _is_complete_folder(path: files.Path) -> bool:
    """A local folder was renamed into place when complete. One in a bucket got a marker file."""
    return (path / files.COMMIT).exists() if files.is_remote(path) else path.is_dir()


def _read(path: files.Path, step: int) -> Checkpoint:
    try:
        if path.suffix:
            arrays, description = npz.unpack(path.read_bytes(), _DESCRIPTION)
        else:
            from emergent_icl.runs import orbax_io  # Only older runs pay for importing TensorStore.

            arrays, description = orbax_io.read(path, step)
    except npz.InvalidError as error:
        raise DamagedError(f"Checkpoint {path} is damaged ({error}).") from error
    if description["step"] != step:
        raise DamagedError(f"Checkpoint {path} is damaged (it holds step {description['step']}).")
    return Checkpoint(step, arrays, description["metrics"])
