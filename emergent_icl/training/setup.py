"""All that a config determines. Preparing it raises every error that its settings can cause."""

import dataclasses
import functools
from typing import Any

import chex
from ml_collections import ConfigDict

from emergent_icl import tasks
from emergent_icl.data.memo import Memo
from emergent_icl.errors import UserError, naming_users_code, require, requiring
from emergent_icl.runs import identity
from emergent_icl.runs.directory import RunDir
from emergent_icl.settings import reading, stages
from emergent_icl.tasks import draws
from emergent_icl.tasks.draws import Exam
from emergent_icl.tasks.forward import Model
from emergent_icl.training import computation, costs, devices, optimizer
from emergent_icl.training.devices import Devices
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.programs import Programs


@dataclasses.dataclass(frozen=True)
class Stage:
    """What trains, and what evaluates, once some number of steps is done."""

    programs: Programs
    scorer: Scorer

    @property
    def model(self) -> Model:
        return self.programs.model


@dataclasses.dataclass
class Setup:
    """`stages` are by the number of steps that are done when each begins."""

    stages: dict[int, Stage]
    exams: list[Exam]

    @classmethod
    def of(cls, config: ConfigDict, on: Devices, memo: Memo, under_way: bool = False) -> "Setup":
        """`under_way` says that the run exists, and so goes on without an unsolvable evaluator."""
        require(
            config.batch_size % on.count == 0,
            f"batch_size={config.batch_size} must be a multiple of the {on.count} devices.",
        )
        with naming_users_code():
            first, stores = _model(config, on, memo), devices.Stores(on)
            staged = {0: Stage(Programs(first, on, stores), Scorer(first, on, stores))}
            for start, later in list(stages.configs(config).items())[1:]:
                try:
                    model = _model(later, on, memo)
                    _require_same_model(first, model)
                except UserError as error:
                    raise UserError(f"The stage at step {start}: {error}") from None
                examiner = tasks.of(stages.config_at(config, start + 1, examining=True), memo)
                scorer = Scorer(Model(examiner), on, stores)
                staged[start] = Stage(Programs(model, on, stores), scorer)
            return cls(staged, draws.exams(first.task, config.eval_sequences, under_way))

    @property
    def model(self) -> Model:
        """The first stage's, from whose task the evaluators come."""
        return self.stages[0].model

    def stage(self, step: int) -> Stage:
        """Returns the stage that takes step number `step`, counted from 1."""
        return self.stages[stages.start_of(self.model.task.config, step)]

    def record(self) -> dict[str, Any]:
        task = self.model.task
        return {
            "data": dict(task.recorded),
            "chances": {exam.name: task.chance(exam.name, exam.batch) for exam in self.exams},
            "computation": self.computation,
        }

    def require_same(self, run: RunDir) -> None:
        """Refuses a run of other data, or of code that computed something else."""
        if not run.exists():
            return
        record, task, current = run.record(), self.model.task, self.computation
        identity.require_same_data(record, task.recorded, task.config, run.path)
        if "began" in record:  # In an earlier format.
            current = self._computation(record["computation"]["draws"])
        identity.require_same_code(record, current, run.path, run.reached())

    @functools.cached_property
    def computation(self) -> dict[str, Any]:
        """Making it runs every function of the user's that training will."""
        made = self._computation()
        if reading.has_users_code(self.model.task.config):
            again = self._computation()["digests"]
        else:  # No setting is a choice among kinds of sequence, which may be the user's too.
            again = computation.of_samplers(self._models, self.exams, made["draws"], False)
        for part, digest in again.items():
            require(
                digest == made["digests"][part],
                f"This run's {part} changes from one call to the next, so it could not be "
                "repeated. Take randomness from the `rng` or the key that your function is "
                "given, not from np.random or random.",
            )
        return made

    @property
    def _models(self) -> dict[int, tuple[Model, Scorer]]:
        return {start: (stage.model, stage.scorer) for start, stage in self.stages.items()}

    def _computation(self, former: int = 0) -> dict[str, Any]:
        with naming_users_code():
            return computation.of(self._models, self.exams, former)


def _model(config: ConfigDict, on: Devices, memo: Memo) -> Model:
    model = Model(tasks.of(config, memo))
    costs.require_feasible(model, on, devices.cores())
    optimizer.check_modules(config, model.layout)
    return model


def _require_same_model(first: Model, later: Model) -> None:
    require(
        later.task.recorded["fingerprint"] == first.task.recorded["fingerprint"],
        "it would change the items or their split, and so what the labels mean.",
    )
    with requiring("it would change the model's shapes."):
        chex.assert_trees_all_equal_shapes(first.layout.shapes.params, later.layout.shapes.params)
