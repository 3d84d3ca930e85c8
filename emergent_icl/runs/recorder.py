"""Writes a run directory: its record, metrics, TensorBoard events, checkpoints and curves."""

import contextlib
import functools
import importlib.metadata
import platform
import threading
import time
from collections.abc import Callable, Mapping

from ml_collections import ConfigDict

from emergent_icl import plots, settings
from emergent_icl.errors import log
from emergent_icl.runs import checkpoints, curves, exports, starts
from emergent_icl.runs.checkpoints import Checkpoint, DamagedError
from emergent_icl.runs.directory import Record, RunDir
from emergent_icl.runs.events import EventLog
from emergent_icl.runs.migrations import FORMAT
from emergent_icl.runs.npz import Arrays
from emergent_icl.runs.rows import Row, retired_apart, to_line
from emergent_icl.storage import files, locks

_LIBRARIES = (
    "emergent-icl",
    "jax",
    "jaxlib",
    "libtpu",
    "dm-haiku",
    "optax",
    "numpy",
    "pillow",
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-datasets",
)
_SECONDS_BETWEEN_DRAWINGS = 120
_SECONDS_BETWEEN_RUNS_DRAWINGS = 5  # So that a large stack does not spend its time drawing.
_MATPLOTLIB = threading.Lock()  # Matplotlib is not safe to use from two threads at once.


class Recorder:
    """The one writer of a run. The cost of an evaluation or a save does not grow with the run.

    Call `rewind` if the run exists, then `begin`, `write` for each evaluation or save, and `close`.
    Any thread may make the calls, one at a time. Recorders of different runs work in parallel.

    Attributes:
      rows: Every evaluation so far.
    """

    _any_drawn_at = 0.0  # When any run of this process last redrew its curves.

    def __init__(self, run: RunDir, config: ConfigDict, check_claim: Callable[[], None]) -> None:
        """`check_claim` raises if another process has taken over the run."""
        self.rows: list[Row] = []
        self._run = run
        self._config = config
        self._check_claim = check_claim
        self._record: Record = run.record() if run.exists() else {}
        self._events = EventLog(run.path / "tensorboard")
        self._first_step = 0
        self._start: starts.Start | None = None  # This command's entry, if it trains.
        self._rows_saved = 0  # How many of the rows are in checkpoints.
        self._rows_drawn = 0
        self._drawn_at = time.monotonic()

    def retire(self, keys: list[str], step: int) -> None:
        """Notes that these metrics have had another definition so far. Call it before `rewind`."""
        self._record.setdefault("retired", []).append({"until": step, "keys": keys})
        for key in keys:
            self._record.get("untrained", {}).pop(key, None)

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Puts the run back to how it stood at a checkpoint, or at step 0 for None."""
        run = self._run
        step = checkpoint.step if checkpoint else 0
        written, undamaged = run.readable_metrics()
        self._back_up_lost_rows(written, step)
        checkpoints.set_aside(run.checkpoints, after=step)

        earlier = [row for row in written if row["step"] <= step]
        self.rows = _with_checkpointed_rows(run, earlier, checkpoint, undamaged)
        # What is evaluated again from here on is under the present definitions.
        for entry in self._record.get("retired", ()):
            entry["until"] = min(entry["until"], step)
        self.rows = retired_apart(self._record, self.rows)
        self._rows_saved = len(self.rows)
        self._first_step = step
        content = "".join(map(to_line, self.rows)).encode()
        if not run.metrics_file.exists() or run.metrics_file.read_bytes() != content:
            files.write(run.metrics_file, content)
        self._events.rewind(self.rows)

    def begin(
        self,
        facts: Record,
        machine: Mapping[str, object],
        initial: Arrays | None,
        sources: Mapping[str, str],
    ) -> None:
        """Records that training starts or resumes. With no step to train, run.json stays as it is.

        Args:
          facts: Entries for run.json, which replace any that it has.
          machine: The devices and hosts.
          initial: The weights, if the run is at step 0.
          sources: The text of the user's files, which is kept if the run has none yet.
        """
        self._record = {"emergent_icl_format": FORMAT, **self._record, **facts}
        if self._first_step == self._config.steps:
            self._shorten_config()
            return

        environment = {"python": platform.python_version(), **_versions(), **machine}
        environments = self._record.setdefault("environments", [])
        if environment not in environments:
            environments.append(environment)
        self._record["settings"] = {
            key: {"default": setting.default, "help": setting.help}
            for key, setting in settings.SETTINGS.items()
            if not setting.built_in
        }
        self._start = starts.new(self._first_step)
        self._record.setdefault("starts", []).append(self._start)
        self._record.pop("diverged_by_step", None)
        self._write_record()

        if sources and not self._run.sources_file.exists():
            files.write_json(self._run.sources_file, sources)
        if initial is not None:
            export = exports.Export(0, initial, self._config, self._record, [])
            exports.write(self._run.initial, export, compress=False)
        if not self._run.metrics_file.exists():
            files.write(self._run.metrics_file, "")
        # The config is written last, because the directory counts as a run once it is there.
        files.write_json(self._run.path / "config.json", self._config.to_dict())

    def write(self, step: int, row: Row | None, state: Arrays | None) -> None:
        """Records an evaluation, a checkpoint, or both.

        The checkpoint goes first and includes the row, so a kill between the two loses nothing.
        """
        self._check_claim()
        new_rows = [] if row is None else [row]
        if state is not None:
            recent = self.rows[max(self._rows_saved - 1, 0) :] + new_rows
            checkpoints.save(self._run.checkpoints, Checkpoint(step, state, recent))
            self._rows_saved = len(self.rows) + len(new_rows)
        if row is not None:
            self._events.append(row)
            files.append(self._run.metrics_file, to_line(row))
            self.rows.append(row)
        if state is not None:
            checkpoints.prune(self._run.checkpoints, self._config.keep_checkpoints)
        now = time.monotonic()
        is_due = now - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS
        if is_due and now - Recorder._any_drawn_at > _SECONDS_BETWEEN_RUNS_DRAWINGS:
            Recorder._any_drawn_at = now
            self._draw_curves()

    def note_untrained(self, scores: Row) -> None:
        """Records the scores of the first weights, from which a report measures emergence."""
        self._record["untrained"] = scores
        self._write_record()

    def mark_diverged(self, step: int) -> None:
        """Records that the loss or the weights were not finite at a step."""
        self._record["diverged_by_step"] = step
        self._write_record()

    def close(self) -> None:
        """Records when training ended, for whatever reason, and draws the final curves."""
        with contextlib.suppress(locks.Taken):  # The run is now another process's to write.
            self._check_claim()
            if self._start is not None:
                self._start["ended"] = starts.now()
                self._write_record()
            self._draw_curves()

    def _write_record(self) -> None:
        files.write_json(self._run.path / "run.json", self._record)

    def _shorten_config(self) -> None:
        """Lets a command finish a stopped run, by lowering `steps` to its last checkpoint."""
        path = self._run.path / "config.json"
        saved = files.read_json(path)
        if saved["steps"] != self._config.steps:
            files.write_json(path, saved | {"steps": self._config.steps})

    def _draw_curves(self) -> None:
        if len(self.rows) > self._rows_drawn:
            with _MATPLOTLIB:
                figure = curves.draw(
                    self.rows,
                    self._record["chances"],
                    self._config.stages,
                    self._record.get("measures"),
                )
                picture = plots.render(figure, "png", dpi=120)
            files.write(self._run.path / "curves.png", picture)
        self._rows_drawn = len(self.rows)
        self._drawn_at = time.monotonic()

    def _back_up_lost_rows(self, written: list[Row], step: int) -> None:
        """Copies the metrics aside if the checkpoint that should follow `step` has been lost.

        Rows between the last checkpoint and a kill are normal, and are dropped without a copy.
        """
        if not written or written[-1]["step"] <= step:
            return
        last = written[-1]["step"]
        saved = self._run.config()
        save_was_due = last // saved.checkpoint_every > step // saved.checkpoint_every
        if step == 0 or last == saved.steps or save_was_due:
            copy = self._run.path / f"metrics.until-{last}.jsonl"
            files.write(copy, "".join(map(to_line, written)))
            log(
                f"{self._run.path} had reached step {last}, but has no whole checkpoint after "
                f"step {step}, and trains again from there. Its metrics so far are in {copy.name}."
            )


def _with_checkpointed_rows(
    run: RunDir, rows: list[Row], checkpoint: Checkpoint | None, undamaged: bool
) -> list[Row]:
    """Adds the rows that checkpoints hold and metrics.jsonl lacks.

    It goes back from `checkpoint` until it meets a row that the file has. If the file has damaged
    lines, it goes through every checkpoint.
    """
    by_step = {row["step"]: row for row in rows}
    earlier_steps = run.saved_steps()[:-1]
    while checkpoint and checkpoint.metrics:
        overlaps = undamaged and checkpoint.metrics[0]["step"] in by_step
        for row in checkpoint.metrics:
            by_step.setdefault(row["step"], row)
        if overlaps or not earlier_steps:
            break
        with contextlib.suppress(DamagedError):
            checkpoint = checkpoints.load(run.checkpoints, earlier_steps.pop())
    return [by_step[step] for step in sorted(by_step)]


@functools.cache
def _versions() -> dict[str, str]:
    """Returns the installed libraries' versions, as they were when this process first asked."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
