"""The folder in the bucket through which a slice's workers and `launch` talk.

Each worker writes HOST.log and HOST.state. A state is one line, `STATE COUNT MAY_DELETE LATEST`:
what the worker is doing or how it ended, how many lines of progress it has printed, whether it may
delete the slice (yes or no), and its last line of progress. `launch` writes launcher.state.
"""

import dataclasses
import os
from typing import NamedTuple

from emergent_icl.storage import files

_LIVE_STATES = ("installing", "running")
# The job's state is the first of these that any worker reports, so causes come before effects.
# A worker finishes only once the whole job has. An interruption of one worker makes the others
# fail, and a hang or a failure makes them stop.
_STATES = ("finished", "expired", "interrupted", "hung", "failed", "stopped", *_LIVE_STATES)


class Report(NamedTuple):
    """The states of all the workers, taken together.

    Attributes:
      state: One of `_STATES`, or "requested" before any worker has reported.
      live: Whether any worker is still installing or running.
      progress: How many lines of progress they have printed in all.
      latest: The last such line of the worker that has printed the most.
      stop_ordered: Whether `--stop` has been given.
      may_delete: False if any worker lacks the right to delete the slice.
    """

    state: str
    live: bool
    progress: int
    latest: str
    stop_ordered: bool
    may_delete: bool

    @property
    def ended(self) -> bool:
        return self.state != "requested" and not self.live


class _Worker(NamedTuple):
    state: str
    progress: int
    may_delete: bool
    latest: str

    @classmethod
    def parse(cls, line: str) -> "_Worker":
        state, progress, may_delete, latest = line.rstrip("\n").split(" ", 3)
        return cls(state, int(progress), may_delete != "no", latest)


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """One slice's folder. Each request gets a new one, so none holds an earlier slice's state."""

    path: files.Path

    @classmethod
    def new(cls, folder: files.Path, archive: files.Path, stall_seconds: int) -> "Mailbox":
        """Makes a mailbox in `folder`, named to sort last, and uploads the job's archive to it."""
        mailbox = cls(folder / f"{len(files.children(folder)):04d}-{os.urandom(3).hex()}")
        files.copy_tree(archive, mailbox.bundle)
        files.write_json(mailbox.path / "stall_seconds", stall_seconds)
        mailbox.order("run")
        return mailbox

    def stall_seconds(self) -> int:
        """Returns the limit that these workers were given, which a later launch may not share."""
        return files.read_json(self.path / "stall_seconds")

    @property
    def bundle(self) -> files.Path:
        return self.path / "bundle.tar.gz"

    def order(self, word: str) -> None:
        """Tells the workers to `run` or to `stop`."""
        files.write(self.path / "launcher.state", f"{word}\n")

    def report(self) -> Report:
        """Reads every worker's state."""
        lines = self._read(".state")
        stop_ordered = lines.pop("launcher", "") == "stop\n"
        workers = [_Worker.parse(line) for line in lines.values() if line.strip()]
        reported = {worker.state for worker in workers}
        state = next((state for state in _STATES if state in reported), "requested")
        _, latest = max(((worker.progress, worker.latest) for worker in workers), default=(0, ""))
        return Report(
            "stopped" if stop_ordered and state != "finished" else state,
            live=any(worker.state in _LIVE_STATES for worker in workers),
            progress=sum(worker.progress for worker in workers),
            latest=latest,
            stop_ordered=stop_ordered,
            may_delete=all(worker.may_delete for worker in workers),
        )

    def released_by_workers(self) -> bool:
        """Whether a worker has begun to delete the slice."""
        return bool(self._read(".releasing"))

    def logs(self) -> str:
        """Returns the end of each worker's log."""
        lines = []
        for host, log in self._read(".log").items():
            lines += [f"== {host}", *log.splitlines()[-40:]]
        return "\n".join(lines)

    def _read(self, suffix: str) -> dict[str, str]:
        """Returns the text of each file with this suffix, by the host that wrote it."""
        found = [path for path in files.children(self.path) if path.suffix == suffix]
        return {path.stem: path.read_bytes().decode(errors="replace") for path in found}
