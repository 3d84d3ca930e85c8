"""All that a config determines. Preparing it raises every error that its settings can cause."""

import dataclasses
import functools
import math
from typing import Any

import jax
from ml_collections import ConfigDict

from emergent_icl.data.bank import require_memory
from emergent_icl.errors import require
from emergent_icl.models import transformer
from emergent_icl.runs.directory import RunDir
from emergent_icl.tasks import draws
from emergent_icl.tasks.task import Exam, Task
from emergent_icl.training import identity, optimizer, stages
from emergent_icl.training.devices import Devices
from emergent_icl.training.stages import Stage
from emergent_icl.training.workshop import Workshop

_COPIES_OF_PARAMETERS = 6  # With gradients, two moments, and a checkpoint on its way out and back.


@dataclasses.dataclass
class Setup:
    stages: list[Stage]
    exams: list[Exam]

    @classmethod
    def of(cls, config: ConfigDict, workshop: Workshop, under_way: bool = False) -> "Setup":
        """`under_way` says that the run exists, and so goes on without an unsolvable evaluator."""
        devices = workshop.devices
        require(
            config.batch_size % devices.count == 0,
            f"batch_size={config.batch_size} must be a multiple of the {devices.count} devices.",
        )
        staged = stages.load(config, workshop.task)
        for stage in staged:
            _require_room(stage.task, devices)
            optimizer.check_modules(stage.task.network)
        tasks = [stage.task for stage in staged]
        return cls(staged, draws.exams(tasks, config.eval_sequences, under_way))

    @property
    def task(self) -> Task:
        """The first stage's, from which the evaluators come."""
        return self.stages[0].task

    @functools.cached_property
    def computation(self) -> dict[str, Any]:
        return identity.of(self.stages, self.exams)

    def record(self) -> dict[str, Any]:
        return {
            "data": dict(self.task.facts()),
            "chances": {exam.name: exam.chance for exam in self.exams},
            "computation": self.computation,
        }

    def require_same(self, run: RunDir) -> None:
        """Refuses a run of other data, or of code that computed something else."""
        if run.exists():
            run.require_same_data(self.task.fingerprint, self.task.config)
            identity.require_same(run, self.computation, run.reached())


def memory_needed(task: Task, devices: int = 1) -> int:
    """Estimates the bytes that training takes on one device, beside the data."""
    network, config = task.network, task.config
    model, example, tokens = config.model, network.example, network.length
    weighed = min(tokens, transformer.LONG) if not config.hooks else tokens
    values = model.layers * tokens * (16 * model.width + 2 * model.heads * weighed)
    predictions = 1 if example.items is not None and not config.context_loss else tokens
    values += 3 * predictions * network.num_labels
    if example.items is not None:
        values += example.items.size * (16 if model.encoder == "resnet" else 2)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(network.shapes.params))
    return 4 * (_COPIES_OF_PARAMETERS * parameters + values * config.batch_size // devices)


def _require_room(task: Task, devices: Devices) -> None:
    needed = memory_needed(task, devices.count)
    remedy = "Lower batch_size, model.width, model.layers, or the sequences' length or labels."
    if devices.platform == "cpu":
        require_memory([needed * len(devices.local) // 2], 1, remedy, "Training")
        return
    limit = (devices.local[0].memory_stats() or {}).get("bytes_limit", math.inf)
    require(
        needed <= 2 * limit,  # Compilers save much, so only what is far too large is refused.
        f"Training needs about {needed / 1e9:,.1f} GB on a device of {limit / 1e9:,.1f}. {remedy}",
    )
