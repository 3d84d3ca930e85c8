"""Packs all that a worker needs: the code in use here, its library versions and the job's files."""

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

# How long a slice outlives its job: enough for an attached launcher to fetch the outcome and log.
GRACE_SECONDS = 120


def write(archive: pathlib.Path, job: Job, place: Place) -> None:
    installed = importlib.metadata.distribution("emergent-icl")
    requirements = [line for line in installed.requires or () if "extra ==" not in line]
    texts = {
        "job.sh": _variables(job, place),
        "requirements.txt": "\n".join([*requirements, "jax[tpu]"]),
        "constraints.txt": "\n".join(_pins(requirements)),
        f"emergent_icl-{installed.version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: emergent-icl\nVersion: {installed.version}\n"
        ),
    }
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        packages = {_folder(package): package for package in (emergent_icl, configs, launch)}
        for folder, package in packages.items():
            # In an installed wheel the last two lie inside the first.
            if folder.parent not in packages:
                tar.add(folder, package.__name__.replace(".", "/"), filter=_without_bytecode)
        tar.add(_folder(launch) / "worker.sh", "worker.sh")
        for target, source in job.shipped.items():
            tar.add(source, target)
        for name, text in texts.items():
            entry, content = tarfile.TarInfo(name), os.fsencode(text + "\n")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def _variables(job: Job, place: Place) -> str:
    """Writes quoted shell variables, the only form in which a worker sees users' text."""
    data_dir = os.environ.get("TFDS_DATA_DIR", "")
    lines = [
        f"arguments=({shlex.join(job.arguments)})",
        f"release=({shlex.join(place.delete())})",
        f"mailbox={shlex.quote(job.mailbox)}",
        f"python_version={sys.version_info.major}.{sys.version_info.minor}",
        f"grace_seconds={GRACE_SECONDS}",
        *[f"export TFDS_DATA_DIR={shlex.quote(data_dir)}"] * data_dir.startswith("gs://"),
    ]
    return "\n".join(lines)


def _pins(requirements: list[str]) -> list[str]:
    pins = []
    for name in (re.split(r"[^\w.-]", line)[0] for line in requirements):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            pins.append(f"{name}=={importlib.metadata.version(name).partition('+')[0]}")
    return pins


def _folder(package: object) -> pathlib.Path:
    return pathlib.Path(vars(package)["__file__"]).parent


def _without_bytecode(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("__pycache__") else entry
