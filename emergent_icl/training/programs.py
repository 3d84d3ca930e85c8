"""A task's model, compiled for some devices.

Programs are never shared between runs or stages. JAX's cache of compiled code does that safely, by
the operations themselves.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.errors import require
from emergent_icl.storage import cache
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.tasks.forward import Model
from emergent_icl.training import optimizer
from emergent_icl.training.devices import Devices, Stores
from emergent_icl.training.step import Constants, State, Trainer


@dataclasses.dataclass
class Programs:
    model: Model
    devices: Devices
    stores: Stores

    def __post_init__(self) -> None:
        cache.cache_compilation()
        self._config = config = self.model.task.config
        self.trainer = Trainer(self.model, self.devices.average, self.devices.platform)
        self._advance = self.devices.parallel(self.trainer.advance, update=True)
        self._rates = self._small(lambda at: optimizer.rates(config, at + jnp.arange(BLOCK_STEPS)))

    def initial_state(self) -> State:
        seed = draws.seed_of(self._config, "init_seed")
        return self._small(self.trainer.init)(seed, self.model.example, self.model.store)

    def advance(self, state: State, step: int, until: int, block: Batch) -> State:
        """Trains from `step`, which is that of the state, up to a step of the same block."""
        seed = np.int32(draws.seed_of(self._config, "init_seed"))
        rates = self._rates(step - step % BLOCK_STEPS)
        first = step % BLOCK_STEPS
        require(
            (rates[first : first + until - step] >= 0).all(),
            f"optimizer.schedule={self._config.optimizer.schedule} gives a rate that is below 0, "
            f"or no number, by step {until}.",
        )
        constants = Constants(self.stores(self.model.store), seed, rates, np.int32(until))
        return self._advance(state, constants, block)

    @functools.cached_property
    def shapes(self) -> State:
        return jax.eval_shape(self.trainer.start, self.model.layout.shapes)

    def _small(self, function: Any) -> Any:
        """Compiles what is not worth optimising, to run on one device and return NumPy arrays."""
        options = {"xla_backend_optimization_level": 0} if self.devices.platform == "cpu" else {}
        compiled = jax.jit(function, compiler_options=options)

        def call(*arguments: Any) -> Any:
            with jax.default_device(self.devices.local[0]):
                return jax.device_get(compiled(*arguments))

        return call
