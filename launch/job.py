"""What a slice is to run, and all that can be known to be wrong with it before one is paid for."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from ml_collections import ConfigDict

from emergent_icl import files
from emergent_icl.errors import require
from emergent_icl.training.rundir import RunDir


@dataclasses.dataclass(frozen=True)
class Job:
    """A `train` or `sweep` as the workers will run it.

    Attributes:
      command: Which of the two.
      workdir: Its gs:// path.
      arguments: The workers' command line, from the command's name on.
      shipped: The local path of each file or folder that it needs, by its path on a worker.
      configs: What it trains, by run folder.
    """

    command: Literal["train", "sweep"]
    workdir: files.Path
    arguments: Sequence[str]
    shipped: Mapping[str, str]
    configs: Mapping[files.Path, ConfigDict]

    def __post_init__(self) -> None:
        require(
            files.is_remote(self.workdir),
            f"--workdir={self.workdir} would be lost with the VM. Give a gs:// path.",
        )
        require(
            not re.search(r"[][*?#]", str(self.workdir)),
            f"--workdir={self.workdir} holds one of [ ] * ? #, which the workers' gcloud would "
            "read as a pattern. Choose another path.",
        )

    @property
    def digest(self) -> str:
        """Identifies the job by what it computes, so that editing code does not orphan it."""
        configs = {str(run): config.to_dict() for run, config in self.configs.items()}
        return hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def mailboxes(self) -> files.Path:
        return self.workdir / ".launch" / self.digest

    def require_compatible(self) -> None:
        for run, config in self.configs.items():
            RunDir(run).require_compatible(config)

    def is_finished(self) -> bool:
        done = ("finished", "diverged") if self.command == "sweep" else ("finished",)
        return all(RunDir(run).state(config.steps) in done for run, config in self.configs.items())
