"""What a slice is to run, and the checks that are made before a slice is paid for."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.data.bank import Bank
from emergent_icl.data.dataset import Dataset
from emergent_icl.data.memo import Memo
from emergent_icl.errors import require
from emergent_icl.launch.slices import Slice
from emergent_icl.runs import arrays
from emergent_icl.runs.directory import RunDir
from emergent_icl.settings import reading
from emergent_icl.storage import files
from emergent_icl.tasks import draws
from emergent_icl.tasks.forward import Model
from emergent_icl.training import configs, warm_start
from emergent_icl.training.sweeping import manifests, preflight
from emergent_icl.training.sweeps import Plan

PATH_SETTINGS = ("data.path", "init_from")


@dataclasses.dataclass(frozen=True)
class Job:
    """A `train` or `sweep` as the workers will run it.

    Attributes:
      command: Which of the two.
      workdir: Its gs:// work directory.
      arguments: The workers' command line.
      shipped: The local path of each file or folder that it needs, by its path on a worker.
      configs: The config of each run, by the run's folder.
      plans: The plans of a sweep.
      spread: Whether each run uses all the slice's chips. Otherwise each chip has its own runs.
    """

    command: Literal["train", "sweep"]
    workdir: files.Path
    arguments: Sequence[str]
    shipped: Mapping[str, str]
    configs: Mapping[files.Path, ConfigDict]
    plans: Sequence[Plan] = ()
    spread: bool = True

    def __post_init__(self) -> None:
        flag = f"--workdir={self.workdir}"
        require(files.is_remote(self.workdir), f"{flag} would be lost with the VM. Give gs://...")
        require(
            not re.search(r"[][*?#]", flag),
            f"{flag} holds one of [ ] * ? #, which gcloud reads as a pattern. Choose another path.",
        )

    @property
    def digest(self) -> str:
        """A hash of the job's configs. Code is left out, so a launch can attach after an edit."""
        runs = {str(run): config.to_dict() for run, config in self.configs.items()}
        return hashlib.sha256(json.dumps(runs, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def mailboxes(self) -> files.Path:
        """The folder that holds a mailbox for each slice that this job has requested."""
        return self.workdir / ".launch" / self.digest

    def check(self, tpu: Slice) -> None:
        """Raises the errors that the workers would meet, where finding them needs no network."""
        memo = Memo()
        # The seeds of a sweep's point share a parent folder, and one of them is enough.
        one_of_each_point = {run.parent: config for run, config in self.configs.items()}
        for config in one_of_each_point.values():
            require(
                not self.spread or config.batch_size % tpu.chips == 0,
                f"batch_size={config.batch_size} must be a multiple of the {tpu.chips} devices of "
                f"{tpu.accelerator}.",
            )
            values = settings.flatten(config)
            paths = {key: self.shipped.get(values[key], values[key]) for key in PATH_SETTINGS}
            _check_offline(settings.changed(config, paths), memo)

    def require_compatible(self) -> None:
        """Raises UserError if the work directory holds something that this job cannot resume."""
        if self.command == "train":
            run = RunDir(self.workdir)
            return run.require_compatible(self.configs[self.workdir])
        whole = [manifests.merged(self.workdir, plan) for plan in self.plans]
        preflight.check_directory(self.workdir, whole)

    def is_finished(self) -> bool:
        """Whether the work directory already holds all that this job would write."""
        states = (RunDir(run).state(config.steps) for run, config in self.configs.items())
        if self.command == "train":
            return set(states) == {"finished"}
        if not _runs_of(self.plans) <= _runs_of(manifests.read_all(self.workdir)):
            return False  # The sweep has yet to record some of its runs.
        return all(state in ("finished", "diverged") for state in states)


def _runs_of(plans: Iterable[Plan]) -> set[tuple[str, str]]:
    """Returns each run as its sweep's name and its folder."""
    return {(plan.name, member.folder) for plan in plans for member in plan.members}


def _check_offline(config: ConfigDict, memo: Memo) -> None:
    configs.check(config)
    data = config.data
    source = "" if "data.source" in reading.unread(config) else data.source
    from_tfds = source in ("omniglot", "tfds") and not data.path
    if not from_tfds and not files.is_remote(data.path):
        model = Model(tasks.of(config, memo))
        draws.exams(model.task, config.eval_sequences, under_way=True)
        if config.init_from and not files.is_remote(config.init_from):
            warm_start.inherit(model, arrays.zeros(model.layout.shapes))
    elif (
        source == "omniglot"
    ):  # Blank pictures in Omniglot's numbers are enough to check the split.
        blank = Bank.of(np.zeros((1623, 20, 1, 1, 1), np.uint8))
        Dataset.of(blank, settings.changed(config, {"data.protocol": "shuffled"}).data)
