"""Tasks: what makes a problem, from its batches to both ends of its model and its evaluators."""

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data.memo import Memo
from emergent_icl.errors import require
from emergent_icl.tasks.batch import Batch, Score, Targets
from emergent_icl.tasks.markov import Markov
from emergent_icl.tasks.measures import Measure
from emergent_icl.tasks.pairs.task import Pairs
from emergent_icl.tasks.recall import Recall
from emergent_icl.tasks.regression import Regression
from emergent_icl.tasks.task import Task
from emergent_icl.tasks.text import Text

TASKS: dict[str, type[Task]] = {
    "pairs": Pairs,
    "markov": Markov,
    "recall": Recall,
    "text": Text,
    "regression": Regression,
}
settings.offer("task", TASKS)


def of(config: ConfigDict, memo: Memo | None = None) -> Task:
    (task,) = settings.components(config, "task").values()
    require(
        isinstance(task, type) and issubclass(task, Task),
        f"TASKS[{config.task!r}] must be a subclass of tasks.Task, not {task!r}.",
    )
    missing = ", ".join(sorted(task.__abstractmethods__))
    require(not missing, f"task={config.task} must define {missing}.")
    return task(config, memo)
