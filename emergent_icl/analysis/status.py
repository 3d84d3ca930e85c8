"""A line for each run in a folder or sweep, for `emergent-icl status`.

It reads the runs' text files as they were written. So it needs no plugin, and imports none of
JAX, pandas and Matplotlib, which would take longer than the reading.
"""

import concurrent.futures
import dataclasses
import json
import math
import os
import time
from collections.abc import Mapping, Sequence

from emergent_icl import settings
from emergent_icl.errors import UserError, log
from emergent_icl.runs import checkpoints, directory, migrations, rows
from emergent_icl.runs.directory import RunDir
from emergent_icl.runs.rows import Row
from emergent_icl.storage import files
from emergent_icl.storage.buckets import BucketPath

_SEARCH_DEPTH = 6
_THREADS = 16  # In a bucket, most of the time goes on waiting for answers.
_MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclasses.dataclass(frozen=True)
class Status:
    """How far one run has come.

    Attributes:
      folder: Its path inside the work directory.
      state: One of new, started, stopped, diverged, finished, dropped and unreadable.
      values: Its settings, by dotted key.
      step: The last step that it evaluated or saved.
      row: Its latest evaluation.
      age: Seconds since it last wrote.
    """

    folder: str
    state: str
    values: Mapping[str, object] = dataclasses.field(default_factory=dict)
    step: int = 0
    row: Row = dataclasses.field(default_factory=dict)
    age: float | None = None


def read(workdir: files.PathLike) -> list[Status]:
    """Returns the status of every run at or below a folder, by path.

    Args:
      workdir: A run, a sweep or a folder of them. A sweep's runs that have not begun are included.

    Raises:
      UserError: There are no runs.
    """
    root = files.as_path(workdir)
    runs = directory.find(root, _SEARCH_DEPTH)
    with concurrent.futures.ThreadPoolExecutor(_THREADS if files.is_remote(root) else 1) as pool:
        begun = list(pool.map(lambda run: _read_run(run, root), runs))
    planned = _planned(root)
    by_folder = {status.folder: status for status in planned if status.state == "new"}
    dropped = {status.folder for status in planned} - by_folder.keys()
    for status in begun:
        state = "dropped" if status.folder in dropped else status.state
        by_folder[status.folder] = dataclasses.replace(status, state=state)
    if not by_folder:
        raise UserError(f"{root} has no runs: {directory.contents(root)}.")
    return [by_folder[folder] for folder in sorted(by_folder)]


def table(statuses: Sequence[Status]) -> str:
    """Returns a header and a line for each run, with the settings in which the runs differ.

    >>> print(table([Status(f"run{n}", "new", {"seed": n, "steps": 9}) for n in (0, 1)]))
    seed  state  step  last wrote  run
    0     new    0/9               run0
    1     new    0/9               run1
    """
    keys = _differing(statuses)
    metrics = dict.fromkeys(name for status in statuses for name in rows.main_metrics(status.row))
    lines = [[*keys, "state", "step", *metrics, "last wrote", "run"]]
    for status in statuses:
        line = [str(status.values.get(key, "")) for key in keys]
        line.append(status.state)
        line.append(f"{status.step}/{status.values['steps']}" if status.values else "")
        line += [f"{status.row[name]:.3f}" if name in status.row else "" for name in metrics]
        line.append("" if status.age is None else _ago(status.age))
        line.append(status.folder)
        lines.append(line)
    lines = [[_printable(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _read_run(run: RunDir, root: files.Path) -> Status:
    folder = os.path.relpath(run.path, root)
    try:
        record = directory.checked(files.read_json(run.path / "run.json"), run.path, None)
        values = settings.flatten(files.read_json(run.path / "config.json"))
        row = rows.read_last(run.metrics_file) or {}
        saved = checkpoints.paths(run.checkpoints)
        state = directory.state_of(record, [row] if row else [], values["steps"])
        if state == "started" and "ended" in record.get("starts", [{}])[-1]:
            state = "stopped"
        step = max([int(row.get("step", 0)), *saved])
        written = [run.path / "run.json", run.metrics_file, *list(saved.values())[-1:]]
        age = min(map(_seconds_since_written, written))
    except _MALFORMED as error:  # One broken run must not hide the others.
        log(f"Cannot read {run.path}: {error}")
        return Status(folder, "unreadable")
    return Status(folder, state, migrations.values(record, values), step, row, age)


def _planned(root: files.Path) -> list[Status]:
    """Returns the runs that the sweeps in a work directory list, each as new or dropped."""
    planned = []
    for path in files.children(root / "sweeps"):
        if path.suffix != ".json" or path.name.startswith("."):
            continue
        try:
            manifest = migrations.manifest(files.read_json(path))
            for point in manifest["points"]:
                state = "dropped" if point["label"] in manifest.get("dropped", ()) else "new"
                shared = settings.flatten(point["config"])
                for run in point["runs"]:
                    values = shared | {"seed": run["seed"]} | run.get("tied", {})
                    planned.append(Status(run["folder"], state, values))
        except _MALFORMED:
            log(f"{path} does not describe a sweep, and is passed over.")
    return planned


def _differing(statuses: Sequence[Status]) -> list[str]:
    """Returns the settings that have several values, with the seed last. `steps` is left out."""
    seen: dict[str, set[str]] = {}
    for status in statuses:
        for key, value in status.values.items():
            seen.setdefault(key, set()).add(repr(value))
    keys = [key for key, values in seen.items() if len(values) > 1 and key != "steps"]
    return sorted(keys, key=lambda key: key == "seed")


def _seconds_since_written(path: files.Path) -> float:
    try:
        if isinstance(path, BucketPath):
            return path.stat().age
        return time.time() - os.path.getmtime(path)
    except FileNotFoundError:  # A checkpoint that was just pruned, or one of an older format.
        return math.inf


def _ago(seconds: float) -> str:
    """Words an age in its largest unit of which there are at least two.

    >>> [_ago(seconds) for seconds in (90, 150, 9_000, 900_000)]
    ['90 s ago', '2 min ago', '2 h ago', '10 days ago']
    """
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)} {unit} ago"
    return f"{max(int(seconds), 0)} s ago"


def _printable(text: str) -> str:
    """Escapes newlines, a terminal's control codes, and the bytes of a name that is not UTF-8."""
    return text if text.isprintable() else json.dumps(text)
