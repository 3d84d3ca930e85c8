"""The list `starts` in run.json, which has an entry for each command that trained the run."""

import datetime
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class Start(TypedDict):
    """One command's part in a run.

    Attributes:
      id: A random name.
      from_step: The step at which it took the run up.
      started: When, in UTC.
      ended: When it finished, diverged or stopped. Absent while it trains, and if it was killed.
      command: The process's command line.
      commit: The commit of the Git checkout that held the working directory, if there was one.
      uncommitted_changes: Whether that checkout's tracked files differed from the commit.
    """

    id: str
    from_step: int
    started: str
    ended: NotRequired[str]
    command: list[str]
    commit: NotRequired[str]
    uncommitted_changes: NotRequired[bool]


def new(from_step: int) -> Start:
    """Describes this process, which is about to train on from a step."""
    start = Start(id=os.urandom(6).hex(), from_step=from_step, started=now(), command=[*sys.argv])
    status = _git_status()
    for line in status:
        if line.startswith("# branch.oid ") and not line.endswith("(initial)"):
            start["commit"] = line.split()[-1]
            start["uncommitted_changes"] = any(not entry.startswith("#") for entry in status)
    return start


def now() -> str:
    """Returns the time in UTC, in ISO 8601."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def trained_by(record: Mapping[str, Any], step: int) -> str:
    """Returns the id of the start that made a step's weights, or "" before format 4.

    The id changes when the run goes back to an earlier checkpoint and trains the step again.

    >>> record = {"starts": [{"id": "a", "from_step": 0}, {"id": "b", "from_step": 4}]}
    >>> [trained_by(record, step) for step in (0, 4, 5)]
    ['a', 'a', 'b']
    """
    for start in reversed(record.get("starts", [])):
        if start["from_step"] < step or start["from_step"] == 0:
            return start["id"]
    return ""


def _git_status() -> list[str]:
    """Returns the lines of `git status`, or none without Git or outside a checkout."""
    command = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
    try:
        done = subprocess.run(
            command.split(), stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.decode(errors="replace").splitlines()
