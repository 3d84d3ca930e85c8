"""Checks the command after `--` here, and rewrites it for the workers."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import cli, files, validation
from emergent_icl import config as settings
from emergent_icl.data.bank import Bank
from emergent_icl.data.dataset import Dataset
from emergent_icl.errors import require
from emergent_icl.launch.slices import Slice
from emergent_icl.training import experiment, scheduler


@dataclasses.dataclass(frozen=True)
class Job:
    """A `train` or `sweep` as the workers will run it.

    Attributes:
      arguments: Its command line.
      shipped: The local path of each file or folder that it names, by its path on a worker.
      configs: What it trains, by run directory.
    """

    workdir: str
    arguments: Sequence[str]
    shipped: dict[str, str]
    configs: dict[str, ConfigDict]
    shard: scheduler.Shard

    def digest(self) -> str:
        """Identifies the job by what it computes, so that editing code does not orphan it."""
        configs = {run: config.to_dict() for run, config in self.configs.items()}
        return hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()

    @property
    def mailbox(self) -> str:
        """Where the workers leave their outcome and logs, which so outlive the slice."""
        return f"{self.workdir}/.launch/{self.digest()[:8]}"

    @property
    def claim(self) -> str:
        """Where the place of the job that writes these runs is noted: a bucket has no lock."""
        return f"{self.workdir}/.launch/writer-{self.shard[0]}-of-{self.shard[1]}"


def parse(arguments: Sequence[str]) -> Job:
    require(
        arguments and arguments[0] in ("train", "sweep"),
        "launch needs a command: end with -- train ... or -- sweep ...",
    )
    call = cli.parse(arguments)
    given, workdir = call.flags, call.flags.workdir.rstrip("/")
    require(
        workdir.startswith("gs://") and workdir[5:],
        f"--workdir={given.workdir} would be lost with the VM. Give a gs:// path.",
    )
    for name in ("coordinator", "num_processes", "process_id", "parallel", "list"):
        require(
            name not in given or given[name].value == given[name].default,
            f"--{name} has no place on a slice, whose hosts train one run together. Drop it.",
        )
    configs, swept = {workdir: call.config}, set()
    shard = scheduler.shard_of(given.shard) if "shard" in given else (0, 1)
    if call.command == "sweep":
        plans = cli.sweep_plans(call)
        jobs = scheduler.jobs_of(plans, shard)
        require(jobs, f"--shard={given.shard} holds no run.")
        configs = {f"{workdir}/{job.folder}": job.config for job in jobs}
        swept = {job.point.changes.get("data.path") for job in jobs}
    local = {config.data.path for config in configs.values()}
    local = {path for path in local if path and not files.is_remote(path)}
    require(
        not local & swept and (not local or len({c.data.path for c in configs.values()}) == 1),
        "A sweep over data.path needs gs:// paths: only one local data.path can be shipped.",
    )

    shipped: dict[str, str] = {}

    def ship(path: str) -> str:
        source = os.fspath(files.as_path(path))
        target = f"files/{len(shipped)}/{os.path.basename(source)}"
        shipped[target] = source
        return target

    remote = [call.command, "--distributed"]
    for name in given:
        value = getattr(given, name)
        if name in ("config", "plugin"):
            paths = value if name == "plugin" else [value]
            is_file = name == "plugin" or value not in settings.SHIPPED
            remote += [f"--{name}={ship(path) if is_file else path}" for path in paths]
        elif name != "distributed" and given[name].present:
            remote += [f"--{name}={one}" for one in (value if isinstance(value, list) else [value])]
    overrides = call.overrides | ({"data.path": ship(*local)} if local else {})
    remote += [f"--config.{key}={value}" for key, value in overrides.items()]
    return Job(workdir, remote, shipped, configs, shard)


def check(job: Job, tpu: Slice) -> None:
    """Raises what the workers would, as far as that needs no download."""
    for config in {run.rpartition("/")[0]: config for run, config in job.configs.items()}.values():
        validation.validate(config)
        require(
            config.batch_size % tpu.chips == 0,
            f"batch_size={config.batch_size} must be a multiple of the {tpu.chips} devices of "
            f"{tpu.accelerator}.",
        )
        data = config.data
        far = files.is_remote(data.path) or (data.source in ("omniglot", "tfds") and not data.path)
        if not far:
            experiment.Plan.of(config)
        elif data.source == "omniglot":  # Its sizes are all that a config can contradict.
            blank = Bank.of(np.zeros((1623, 20, 1, 1, 1), np.uint8))
            experiment.Plan.of(config, Dataset.of(blank, data))
