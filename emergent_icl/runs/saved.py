"""Opens saved weights, whether of a run directory, an exported file or the package."""

import contextlib
import dataclasses
import functools
import importlib.resources
import numbers
import os
from collections.abc import Callable

from ml_collections import ConfigDict

from emergent_icl.errors import UserError, choose, require
from emergent_icl.runs import checkpoints, exports, migrations
from emergent_icl.runs.directory import Record, RunDir
from emergent_icl.runs.npz import Arrays
from emergent_icl.runs.rows import Row
from emergent_icl.storage import files


@dataclasses.dataclass(frozen=True)
class Saved:
    """A run, as it was when opened.

    Attributes:
      path: Where it was opened from.
      config: Its settings.
      record: The content of its run.json.
      metrics: Its evaluations, with any results measured afterwards.
      sources: The text of the user's files, by name.
      steps: Lists the steps that are saved now.
      at: Returns a step and its arrays: the latest for None, and the initial weights for 0.
    """

    path: files.Path
    config: ConfigDict
    record: Record
    metrics: list[Row]
    sources: dict[str, str]
    steps: Callable[[], list[int]]
    at: Callable[[int | None], tuple[int, Arrays]]


def open(path: files.PathLike) -> Saved:
    """Opens a run directory, an exported file or `pretrained:NAME`. No JAX backend is started."""
    if files.is_pretrained(path):
        name = os.fspath(path).removeprefix(files.PRETRAINED)
        return _open_export(choose(_pretrained_files(), name, "pretrained"))
    location = files.as_path(path)
    if location.exists() and not location.is_dir():
        return _open_export(location)
    run = RunDir(location).require_run()
    record, values = run.opened()
    config = migrations.config(record, values)
    at = functools.partial(_arrays_at, run)
    return Saved(location, config, record, run.metrics(), run.sources(), run.saved_steps, at)


def _pretrained_files() -> dict[str, files.Path]:
    folder = files.as_path(str(importlib.resources.files("emergent_icl") / "weights"))
    return {path.stem: path for path in files.children(folder) if path.suffix == ".npz"}


def _open_export(path: files.Path) -> Saved:
    export = exports.read(path)

    def at(step: int | None) -> tuple[int, Arrays]:
        require(step in (None, export.step), f"{path} holds only step {export.step}, not {step!r}.")
        return export.step, {name: array.copy() for name, array in export.arrays.items()}

    return Saved(
        path,
        export.config,
        export.record,
        export.metrics,
        export.sources,
        lambda: [export.step],
        at,
    )


def _arrays_at(run: RunDir, step: int | None) -> tuple[int, Arrays]:
    if step is None:
        latest = checkpoints.load_latest(run.checkpoints)
        if latest is None:
            raise UserError(
                f"{run.path} is a run, but it has no checkpoint. emergent_icl.table and report "
                "read its metrics without one."
            )
        return latest.step, state_of(latest)
    if step == 0 and run.initial.exists():
        return 0, exports.read(run.initial).arrays
    if step == 0:  # Format 1 did not save the initial weights, so they are computed again.
        require(run.record().get("began") == 1, f"{run.initial} is missing.")
        return 0, migrations.initial(run.config(), run.record()["data"], _arrays_at(run, None)[1])
    if isinstance(step, numbers.Real) and float(step).is_integer():
        with contextlib.suppress(FileNotFoundError):
            return int(step), state_of(checkpoints.load(run.checkpoints, int(step)))
    available = ", ".join(map(str, run.saved_steps())) or "none"
    raise UserError(f"{run.path} has no checkpoint at step {step!r}. It has: {available}.")


def state_of(checkpoint: checkpoints.Checkpoint) -> Arrays:
    """Returns a checkpoint's arrays under the names of the current format."""
    return migrations.state(checkpoint.arrays, checkpoint.step, checkpoint.metrics)
