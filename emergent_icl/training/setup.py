"""All that a config determines: each stage's model, the evaluators, and the compiled programs."""

import dataclasses
import functools
from typing import Any

import chex
import jax
from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.data.memo import Memo
from emergent_icl.errors import UserError, naming_users_code, require, requiring
from emergent_icl.settings import stages
from emergent_icl.storage import cache
from emergent_icl.tasks import draws, measures
from emergent_icl.tasks.forward import Model
from emergent_icl.training import cores, costs, optimizer_checks
from emergent_icl.training.checks import inputs
from emergent_icl.training.checks.behaviour import Checks, Results
from emergent_icl.training.devices import Devices, Stores
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.programs import Programs
from emergent_icl.training.step import Shortcuts, State, Trainer


@dataclasses.dataclass(frozen=True)
class Resources:
    """What the runs of one command share. No code is edited in the course of a command.

    Attributes:
      devices: Where the runs train.
      memo: The data that was loaded last.
      stores: The data that is on the devices.
      checked: The results of checks, by the settings that they are for.
    """

    devices: Devices
    memo: Memo = dataclasses.field(default_factory=Memo)
    stores: Stores = dataclasses.field(default_factory=Stores)
    checked: dict[str, Results] = dataclasses.field(default_factory=dict)

    def checks(self, config: ConfigDict) -> Checks:
        config = inputs.checked_config(config)
        results = self.checked.setdefault(repr(settings.flatten(config)), Results())
        return Checks(config, self.devices, self.memo, self.stores, results)


class Setup:
    """Preparing it raises every error that a run's settings can cause.

    Attributes:
      models: Each stage's, by the number of steps that are done when the stage begins.
      exams: The evaluators' sequences.
      checks: What the run's code computes, and which shortcuts hold for it.
    """

    def __init__(self, config: ConfigDict, resources: Resources, is_new: bool = True) -> None:
        """An evaluator that cannot be solved is an error if the run `is_new`, or else left out."""
        cache.cache_compilation()
        self.config = config
        self.resources = resources
        self.checks = resources.checks(config)
        self.models: dict[int, Model] = {}
        devices = resources.devices
        require(
            devices.are_cores or config.batch_size % devices.count == 0,
            f"batch_size={config.batch_size} must be a multiple of the {devices.count} devices.",
        )
        with naming_users_code():
            for start, staged in stages.configs(config).items():
                try:
                    self.models[start] = self._model(staged)
                except UserError as error:
                    if not start:
                        raise
                    raise UserError(f"The stage at step {start}: {error}") from None
            self.exams = draws.exams(self.model.task, config.eval_sequences, not is_new)

    @property
    def model(self) -> Model:
        """The first stage's, from whose task the evaluators come."""
        return self.models[0]

    @functools.cached_property
    def programs(self) -> dict[int, Programs]:
        """Each stage's. Making them runs every function of the user's that training will."""
        return {
            start: self._programs(start, shortcuts)
            for start, shortcuts in self.checks.shortcuts().items()
        }

    def stage(self, step: int) -> Programs:
        """Returns the programs of the stage that takes step number `step`, counted from 1."""
        return self.programs[stages.start_of(self.config, step)]

    def state_shapes(self, step: int) -> State:
        """Returns the shapes of the state after a step."""
        model = self.models[stages.start_of(self.config, step)]
        return jax.eval_shape(Trainer(model).start, model.layout.shapes)

    def evaluated_model(self, start: int) -> Model:
        """Returns a stage's model under the data settings with which the run began."""
        if not start:
            return self.model
        config = stages.config_at(self.config, start + 1, examining=True)
        return Model(tasks.of(config, self.resources.memo))

    def record(self) -> dict[str, Any]:
        """Returns what run.json holds of the run's data and code."""
        task = self.model.task
        return {
            "data": dict(task.recorded),
            "chances": {exam.name: task.chance(exam.name, exam.batch) for exam in self.exams},
            "measures": measures.record(task.measures),
            "behaviour": self.checks.behaviour(),
        }

    def _model(self, config: ConfigDict) -> Model:
        model = Model(tasks.of(config, self.resources.memo))
        costs.require_feasible(model, self._sharing_a_batch(model))
        optimizer_checks.check_modules(config, model.layout)
        if self.models:
            _require_same_model(self.model, model)
        return model

    def _sharing_a_batch(self, model: Model) -> Devices:
        devices = self.resources.devices
        if not devices.are_cores:
            return devices
        size = self.config.batch_size
        parameters = model.layout.parameters()
        return devices.first(cores.worth_using(devices.count, size, costs.flops(model), parameters))

    def _programs(self, start: int, shortcuts: Shortcuts) -> Programs:
        resources = self.resources
        model = self.models[start]
        devices = self._sharing_a_batch(model)
        if devices.are_cores and not shortcuts.shares:  # Each would compute the whole batch.
            devices = devices.first(1)
        evaluated = self.evaluated_model(start)
        scorer = Scorer(evaluated, resources.devices, resources.stores, shortcuts.forms)
        return Programs(Trainer(model, shortcuts, devices.peers), devices, scorer)


def _require_same_model(first: Model, later: Model) -> None:
    require(
        later.task.recorded["fingerprint"] == first.task.recorded["fingerprint"],
        "it would change the items or their split, and so what the labels mean.",
    )
    with requiring("it would change the model's shapes."):
        chex.assert_trees_all_equal_shapes(first.layout.shapes.params, later.layout.shapes.params)
