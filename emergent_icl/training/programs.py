"""One stage of a run, compiled for its devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.errors import require
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.tasks.forward import Model
from emergent_icl.training import optimizer
from emergent_icl.training.checks.inputs import compile_quickly
from emergent_icl.training.devices import Devices
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.step import Call, Constants, State, Trainer, advance


@dataclasses.dataclass
class Programs:
    """What trains and what evaluates in one stage.

    Attributes:
      trainer: Takes the steps.
      devices: Those that share a training batch.
      scorer: Evaluates the stage's weights.
    """

    trainer: Trainer
    devices: Devices
    scorer: Scorer

    def __post_init__(self) -> None:
        config = self.model.task.config
        self._seed = np.int32(draws.seed_of(config, "init_seed"))
        self._rates = compile_quickly(
            lambda at: optimizer.rates(config, at + jnp.arange(BLOCK_STEPS))
        )
        step = self.trainer.step

        def steps(state: State, arguments: tuple[Constants, Call], block: Batch) -> State:
            constants, call = arguments
            return advance(step, state, constants, block, call)

        self._advance = self.devices.parallel(steps, returns_rows=False)

    @property
    def model(self) -> Model:
        return self.trainer.model

    def initial_state(self) -> State:
        store = self.scorer.stores.place(self.model.store, self.devices.first(1))
        with jax.default_device(self.devices.local[0]):
            return compile_quickly(self.trainer.init)(self._seed, self.model.example, store)

    def constants(self, step: int, until: int) -> Constants:
        """Returns the constants of a call from one step to another of the same block."""
        first = step % BLOCK_STEPS
        with jax.default_device(self.devices.local[0]):
            rates = self._rates(np.int32(step - first))
        require(
            (rates[first : first + until - step] >= 0).all(),
            f"optimizer.schedule={self.model.task.config.optimizer.schedule} gives a rate that is "
            f"below 0, or no number, by step {until}.",
        )
        return Constants(self.model.store, self._seed, rates)

    def advance(self, state: State, constants: Constants, block: Batch, call: Call) -> State:
        """Starts one compiled call on this host's rows of a block."""
        constants = constants._replace(
            store=self.scorer.stores.place(constants.store, self.devices)
        )
        return self._advance(state, (constants, call), self.devices.split(block, axis=1))
