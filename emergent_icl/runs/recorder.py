"""Writes a run directory: its record, metrics, TensorBoard events, checkpoints and curves."""

import contextlib
import importlib.metadata
import json
import platform
import threading
import time
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from emergent_icl import plots, settings
from emergent_icl.errors import tell
from emergent_icl.runs import checkpoints, curves, exports
from emergent_icl.runs.arrays import Arrays
from emergent_icl.runs.checkpoints import Checkpoint, DamagedError, Row
from emergent_icl.runs.directory import Record, RunDir
from emergent_icl.runs.events import EventLog
from emergent_icl.runs.migrations import FORMAT
from emergent_icl.storage import files

_LIBRARIES = (
    *("emergent-icl", "jax", "jaxlib", "libtpu", "dm-haiku", "optax", "orbax-checkpoint"),
    *("numpy", "pillow", "tensorflow", "tensorflow-cpu", "tensorflow-datasets"),
)
_SECONDS_BETWEEN_DRAWINGS = 120
_MATPLOTLIB = threading.Lock()


class Recorder:
    """The one writer of a run. The cost of an evaluation or a save does not grow with the run.

    Attributes:
      rows: Every evaluation so far.
    """

    def __init__(self, run: RunDir, config: ConfigDict, check_claim: Callable[[], None]) -> None:
        self._run, self._config, self._check_claim = run, config, check_claim
        self._record: Record = run.record() if run.exists() else {}
        self.rows: list[Row] = []
        self._events = EventLog(run.path / "tensorboard")
        self._saved_rows, self._drawn_rows, self._drawn_at = 0, 0, time.monotonic()

    def begin(self, facts: Record, machine: dict[str, Any], initial: Arrays | None) -> None:
        """Records a start or a resume. The config goes last: with it, the directory is a run."""
        environments = self._record.get("environments", [])
        environment = {"python": platform.python_version(), **_versions(), **machine}
        if environment not in environments:
            environments.append(environment)
        own = {
            key: {"default": setting.default, "help": setting.help}
            for key, setting in settings.SETTINGS.items()
            if not setting.built_in
        }
        self._record = {"emergent_icl_format": FORMAT, **self._record, **facts, "settings": own}
        self._record["environments"] = environments
        self._record.pop("diverged_by_step", None)
        files.write_json(self._run.path / "run.json", self._record)
        if initial is not None:
            export = exports.Export(0, initial, self._config, self._record, [])
            exports.write(self._run.initial, export, compress=False)
        if not (self._run.path / "metrics.jsonl").exists():
            files.write(self._run.path / "metrics.jsonl", "")
        files.write_json(self._run.path / "config.json", self._config.to_dict())

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Puts the metrics back to how they stood at a checkpoint, or at the start."""
        run, step = self._run, checkpoint.step if checkpoint else 0
        written, whole = run.readable_metrics()
        self._keep_if_once_saved(written, step)
        checkpoints.set_aside(run.checkpoints, after=step)
        self.rows = _completed(run, [r for r in written if r["step"] <= step], checkpoint, whole)
        self._saved_rows = len(self.rows)
        path, text = run.path / "metrics.jsonl", "".join(map(_line, self.rows))
        if not path.exists() or path.read_bytes() != text.encode():
            files.write(path, text)
        self._events.rewind(self.rows)

    def write(self, step: int, row: Row | None, state: Arrays | None) -> None:
        """Records an evaluation, a checkpoint, or both: the checkpoint first, holding the row."""
        self._check_claim()
        rows = [] if row is None else [row]
        if state is not None:
            recent = self.rows[max(self._saved_rows - 1, 0) :] + rows
            checkpoints.save(self._run.checkpoints, Checkpoint(step, state, recent))
            self._saved_rows = len(self.rows) + len(rows)
        if row is not None:
            self._events.append(row)
            files.append(self._run.path / "metrics.jsonl", _line(row))
            self.rows.append(row)
        if state is not None:
            checkpoints.prune(self._run.checkpoints, self._config.keep_checkpoints)
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self.draw()

    def mark_diverged(self, step: int) -> None:
        files.write_json(self._run.path / "run.json", self._record | {"diverged_by_step": step})

    def draw(self) -> None:
        if len(self.rows) > self._drawn_rows:
            with _MATPLOTLIB:
                figure = curves.draw(self.rows, self._record["chances"], self._config.stages)
                files.write(self._run.path / "curves.png", plots.render(figure, "png", dpi=120))
        self._drawn_rows, self._drawn_at = len(self.rows), time.monotonic()

    def _keep_if_once_saved(self, written: list[Row], step: int) -> None:
        """Rows that a lost checkpoint had covered are results, where later ones were in flight."""
        if not written or written[-1]["step"] <= step:
            return
        last, saved = written[-1]["step"], self._run.config()
        if (
            not step
            or last == saved.steps
            or last // saved.checkpoint_every > step // saved.checkpoint_every
        ):
            copy = self._run.path / f"metrics.until-{last}.jsonl"
            files.write(copy, "".join(map(_line, written)))
            tell(
                f"{self._run.path} had reached step {last}, but has no whole checkpoint after "
                f"step {step}, and trains again from there. Its metrics so far are in {copy.name}."
            )


def _completed(
    run: RunDir, rows: list[Row], checkpoint: Checkpoint | None, whole: bool
) -> list[Row]:
    """Adds the rows that only checkpoints hold: the newest's last, or all if lines were lost."""
    by_step = {row["step"]: row for row in rows}
    earlier = run.saved_steps()[:-1]
    while checkpoint and checkpoint.metrics:
        overlaps = whole and checkpoint.metrics[0]["step"] in by_step
        by_step = {row["step"]: row for row in checkpoint.metrics} | by_step
        if overlaps or not earlier:
            break
        with contextlib.suppress(DamagedError):
            checkpoint = checkpoints.load(run.checkpoints, earlier.pop())
    return [by_step[step] for step in sorted(by_step)]


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"


def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
