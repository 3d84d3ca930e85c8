"""Tasks: what makes a problem, from its batches to its loss and its evaluators."""

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import choose, require
from emergent_icl.settings.declarations import NEEDS_PLUGIN
from emergent_icl.tasks import markov, pairs, recall, text
from emergent_icl.tasks.task import TaskType

TASKS: dict[str, TaskType] = {
    "pairs": pairs.PAIRS,
    "markov": markov.MARKOV,
    "recall": recall.RECALL,
    "text": text.TEXT,
}

settings.declare("task", "pairs", "What the model learns", choices=TASKS, may_change="never")


def type_of(config: ConfigDict) -> TaskType:
    return choose(TASKS, config.task, "task", f" {NEEDS_PLUGIN}")


def check(config: ConfigDict) -> None:
    """Refuses what the task cannot do or would ignore, without reading any data."""
    task, values = type_of(config), settings.flatten(config)
    for name, other in TASKS.items():
        for key in sorted(set(other.reads) - set(task.reads)):
            require(
                values[key] == settings.SETTINGS[key].default,
                f"task={config.task} does not read {key}={values[key]}. Leave it unset, or use "
                f"task={name}.",
            )
    task.check(config)
