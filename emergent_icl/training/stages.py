"""Stages: settings that change during a run."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError, require
from emergent_icl.tasks.task import Task

settings.declare(
    "stages",
    (),
    "`(step, key, value)` triples: after that many steps, the key has that value. Those at or "
    "beyond the last checkpoint may be added or changed on resuming",
    may_change="never",
)


@dataclasses.dataclass(frozen=True)
class Stage:
    """What holds after `start` steps: the task that trains, and the one that evaluates."""

    start: int
    task: Task
    examiner: Task


def check(config: ConfigDict) -> None:
    seen = set()
    for stage in config.stages:
        shaped = isinstance(stage, tuple) and len(stage) == 3
        require(
            shaped and type(stage[0]) is int and stage[0] > 0 and isinstance(stage[1], str),
            f"stages={config.stages} must hold (step, key, value) triples with steps from 1, such "
            "as ((4000, 'data.p_bursty', 0.0),).",
        )
        step, key, _ = stage
        settings.require_setting(key)
        require(settings.SETTINGS[key].may_change == "in stages", f"A stage cannot change {key}.")
        require((step, key) not in seen, f"stages sets {key} twice at step {step}.")
        seen.add((step, key))


def config_at(config: ConfigDict, step: int, examining: bool = False) -> ConfigDict:
    """Returns the settings under which step number `step` is taken, or else evaluated.

    Evaluation follows the model and its hooks, and keeps the data that the run began with.
    """
    values = settings.flatten(config)
    for start, key, value in sorted(config.stages, key=lambda stage: stage[0]):
        if start < step and not (examining and key.startswith(("data.", "optimizer."))):
            values[key] = value
    return settings.restored(values)


def starts(config: ConfigDict) -> list[int]:
    return sorted({0, *(start for start, _, _ in config.stages)})


def load(config: ConfigDict, task_of: Callable[[ConfigDict], Task]) -> list[Stage]:
    """Refuses a stage that would change the data set, the meaning of a label or the model."""
    first = task_of(config)
    stages = [Stage(0, first, first)]
    for start in starts(config)[1:]:
        try:
            task = task_of(config_at(config, start + 1))
            require(
                task.fingerprint == first.fingerprint,
                "it would change the items or their split, and so what the labels mean.",
            )
            require(_shapes(task) == _shapes(first), "it would change the model's shapes.")
        except UserError as error:
            raise UserError(f"The stage at step {start}: {error}") from None
        stages.append(Stage(start, task, task_of(config_at(config, start + 1, examining=True))))
    return stages


def taking(stages: Sequence[Stage], step: int) -> Stage:
    """Returns the stage that takes step number `step`, counted from 1."""
    return [stage for stage in stages if stage.start < max(step, 1)][-1]


def _shapes(task: Task) -> object:
    return jax.tree.map(lambda leaf: leaf.shape, task.network.shapes.params)
