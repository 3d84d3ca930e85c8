"""What a worker is given: its scripts, and an archive of the code and the job's files."""

import contextlib
import importlib.metadata
import io
import os
import pathlib
import re
import shlex
import sys
import tarfile

import emergent_icl
from emergent_icl import configs, launch
from emergent_icl.launch.gcloud import Place
from emergent_icl.launch.job import Job

TICK_SECONDS = 30  # Between a worker's exchanges with the bucket.
GRACE_SECONDS = 300  # How long a job may take to save, and a machine to go down or come back.
# Matches the lines that `train` and `sweep` print only when training has advanced.
PROGRESS = r"^(step [0-9]+/|\[[0-9]+/)"
# The shutdown script. A shutdown's SIGTERM does not reach the startup script, so this passes it on.
# It then keeps the machine and its network up until the job has saved.
SHUTDOWN = f"""#!/bin/bash
cd "${{HOME:-/root}}/emergent-icl" || exit
flock --nonblock pid true || kill -TERM "$(cat pid)"
flock --wait {GRACE_SECONDS} pid true
"""


def script(job: Job, place: Place, mailbox: str, stall_seconds: int, max_seconds: int) -> bytes:
    """Writes the startup script: startup.sh, below the variables that it reads.

    The user's text enters only as quoted variables, so the shell never runs it.

    Args:
      job: What the workers run.
      place: The queued resource, which they delete at the end.
      mailbox: The gs:// folder in which they report.
      stall_seconds: How long the job may go without progress.
      max_seconds: How long the slice may be held; 0 for no limit.

    Returns:
      The script's text.
    """
    lists = {  # The last three are gcloud commands, without the word gcloud.
        "arguments": job.arguments,
        "delete_slice": place.delete()[1:],
        "describe_health": place.health(place.node(job.digest))[1:],
        "delete_absent_slice": place.delete(suffix="-eicl-absent")[1:],
    }
    values = {
        "mailbox": mailbox,
        "python_version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "progress_pattern": PROGRESS,
        "tick_seconds": TICK_SECONDS,
        "grace_seconds": GRACE_SECONDS,
        "stall_seconds": stall_seconds,
        "max_seconds": max_seconds,
        "together": int(job.spread),
    }
    if os.environ.get("TFDS_DATA_DIR", "").startswith("gs://"):
        values["export TFDS_DATA_DIR"] = os.environ["TFDS_DATA_DIR"]
    lines = ["#!/bin/bash"]
    lines += [f"{name}=({shlex.join(words)})" for name, words in lists.items()]
    lines += [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    lines.append(pathlib.Path(__file__).with_name("startup.sh").read_text(encoding="utf-8"))
    return os.fsencode("\n".join(lines))


def write(archive: pathlib.Path, job: Job) -> None:
    """Packs the code in use here, its libraries' versions and the job's files."""
    version = emergent_icl.__version__
    declared = importlib.metadata.requires("emergent-icl") or []
    requirements = [line for line in declared if "extra ==" not in line]
    texts = {
        "requirements.txt": "\n".join([*requirements, "jax[tpu]"]),
        "constraints.txt": "\n".join(_pins(requirements)),
        f"emergent_icl-{version}.dist-info/METADATA": f"Name: emergent-icl\nVersion: {version}",
    }
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for package in (emergent_icl, configs, launch):  # In a clone they lie side by side.
            folder = pathlib.Path(vars(package)["__file__"]).parent
            tar.add(folder, package.__name__.replace(".", "/"), filter=_without_bytecode)
        for target, source in job.shipped.items():
            tar.add(source, target)
        for name, text in texts.items():
            content = os.fsencode(text + "\n")
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def _pins(requirements: list[str]) -> list[str]:
    """Pins each requirement to the version that is installed here."""
    pins = []
    for line in requirements:
        name = re.split(r"[^\w.-]", line)[0]
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version, _, _ = importlib.metadata.version(name).partition("+")  # Without a local tag.
            pins.append(f"{name}=={version}")
    return pins


def _without_bytecode(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("__pycache__") else entry
