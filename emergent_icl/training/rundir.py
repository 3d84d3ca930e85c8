"""The run directory, apart from the checkpoints' contents. docs/runs.md describes the format."""

import contextlib
import dataclasses
import importlib.metadata
import io
import json
import platform
import time
from collections.abc import Iterator
from typing import Any

import filelock
from ml_collections import ConfigDict
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from emergent_icl import config as settings
from emergent_icl import files
from emergent_icl.errors import UserError, require

FORMAT = 1
# None of these changes a result. The data at a new path is checked by its fingerprint.
MAY_CHANGE = ("steps", "data.path", "checkpoint_every", "keep_checkpoints")
_LIBRARIES = (
    *("emergent-icl", "jax", "jaxlib", "libtpu", "dm-haiku", "optax", "orbax-checkpoint"),
    *("numpy", "pillow", "tensorflow", "tensorflow-cpu", "tensorflow-datasets"),
)

Row = dict[str, float]


@dataclasses.dataclass(frozen=True)
class RunDir:
    path: files.Path

    @classmethod
    def at(cls, path: files.PathLike) -> "RunDir":
        return cls(files.as_path(path))

    @property
    def checkpoints(self) -> files.Path:
        return self.path / "checkpoints"

    def exists(self) -> bool:
        return (self.path / "run.json").exists() and (self.path / "config.json").exists()

    def require_run(self) -> "RunDir":
        if not self.exists():
            inside = sorted(self.path.glob("*/run.json")) + sorted(self.path.glob("*/*/*/run.json"))
            hint = f" One run inside it is {inside[0].parent}." if inside else ""
            raise UserError(f"{self.path} is not a run directory: {contents(self.path)}.{hint}")
        return self

    def record(self) -> dict[str, Any]:
        record = files.read_json(self.path / "run.json")
        require(
            isinstance(record, dict) and isinstance(record.get("emergent_icl_format"), int),
            f"{self.path / 'run.json'} was not written by emergent-icl. Use another directory.",
        )
        require(
            record["emergent_icl_format"] <= FORMAT,
            f"{self.path} has format {record['emergent_icl_format']}, and this release reads up "
            f"to format {FORMAT}. Upgrade emergent-icl.",
        )
        return record

    def config(self) -> ConfigDict:
        self.record()
        return settings.complete(files.read_json(self.path / "config.json"))

    def metrics(self) -> list[Row]:
        path = self.path / "metrics.jsonl"
        try:
            lines = path.read_bytes().splitlines() if path.exists() else []
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError:
            raise UserError(f"{path} is damaged. The run's train command rebuilds it.") from None

    def state(self, steps: int) -> str:
        """Says how far a run of `steps` has come: new, started, diverged or finished."""
        if not self.exists():
            return "new"
        if "diverged_by_step" in self.record():
            return "diverged"
        evaluated = [row["step"] for row in self.metrics()[-1:]] == [steps]
        return "finished" if evaluated and steps in self.saved_steps() else "started"

    def saved_steps(self) -> list[int]:
        return saved_steps(self.checkpoints)

    def require_compatible(self, config: ConfigDict) -> None:
        """Refuses a directory that holds anything but nothing, or a run of this config."""
        if self.exists():
            require_same_config(self.config(), config, f"{self.path} holds a run")
        elif (self.path / "run.json").exists():
            self.record()  # A start that was cut short, if the file is ours.
        else:
            require_empty(self.path)

    def require_not_past(self, steps: int, reached: int) -> None:
        require(
            reached <= steps,
            f"steps={steps}, but {self.path} has reached step {reached}. Raise steps to extend "
            "it, or use another --workdir.",
        )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the directory. The operating system lets go however the process ends."""
        if files.is_remote(self.path):
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with held:
            yield

    def require_same_data(self, fingerprint: str, data: ConfigDict) -> None:
        saved = self.record()["data"]["fingerprint"]
        require(
            saved == fingerprint,
            f"The data of data.source={data.source}, data.path={data.path!r} is not what "
            f"{self.path} was trained on: its fingerprint is {fingerprint[:12]}, not {saved[:12]}. "
            "Point to the original data, or train in another --workdir.",
        )

    def begin(self, config: ConfigDict, data: dict[str, Any], machine: dict[str, Any]) -> None:
        """Records a start or a resume. The config goes last: with it, the directory is a run."""
        environments = self.record()["environments"] if self.exists() else []
        environment = {"python": platform.python_version(), **_versions(), **machine}
        if environment not in environments:
            environments.append(environment)
        record = {"emergent_icl_format": FORMAT, "data": data, "environments": environments}
        files.write_json(self.path / "run.json", record)
        files.write_json(self.path / "config.json", config.to_dict())

    def mark_diverged(self, step: int) -> None:
        files.write_json(self.path / "run.json", {**self.record(), "diverged_by_step": step})

    def write_metrics(self, rows: list[Row]) -> None:
        """Makes metrics.jsonl and the TensorBoard events say exactly `rows`."""
        files.write(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        # A file for each step, since neither a bucket nor a safe rewrite allows appending.
        folder = self.path / "tensorboard"
        wanted = {f"events.out.tfevents.{row['step']:010d}.icl": row for row in rows}
        present = {path.name for path in folder.glob("events.out.tfevents.*.icl")}
        for name in present - wanted.keys():
            (folder / name).unlink()
        for name in sorted(wanted.keys() - present):
            files.write(folder / name, _events(wanted[name]))


def require_same_config(there: ConfigDict, here: ConfigDict, holder: str) -> None:
    lines = [
        f"\n  {key}: {old!r} there, {new!r} here"
        for key, (old, new) in settings.differences(there, here).items()
        if key not in MAY_CHANGE
    ]
    require(
        not lines,
        f"{holder} with another config:{''.join(lines)}\n"
        "Use its settings to resume it, or another --workdir.",
    )


def saved_steps(folder: files.Path) -> list[int]:
    found = [
        path for path in (folder.iterdir() if folder.exists() else ()) if path.name.isdecimal()
    ]
    if files.is_remote(folder):  # A local save is renamed into place; a bucket's is marked.
        found = [path for path in found if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in found)


def require_empty(path: files.Path) -> None:
    require(
        not path.exists() or (path.is_dir() and not _visible(path)),
        f"--workdir={path} is in use for something else: {contents(path)}. Give a new or empty "
        "directory.",
    )


def contents(path: files.Path) -> str:
    if not path.exists():
        return "it does not exist"
    if not path.is_dir():
        return "it is a file"
    names = _visible(path)
    return (
        f"it holds {', '.join(names[:5])}{', ...' * (len(names) > 5)}" if names else "it is empty"
    )


def _visible(path: files.Path) -> list[str]:
    return sorted(child.name for child in path.iterdir() if not child.name.startswith("."))


def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _events(row: Row) -> bytes:
    event = event_pb2.Event(wall_time=time.time(), step=row["step"])
    for tag, value in row.items():
        if tag != "step":
            event.summary.value.add(tag=tag, simple_value=value)
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
