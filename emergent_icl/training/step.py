"""One state and one pure step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import optax

from emergent_icl import settings
from emergent_icl.data import presentation
from emergent_icl.errors import UserError, requiring
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.tasks import hooks
from emergent_icl.tasks.batch import Batch, Targets
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.tasks.forward import Model
from emergent_icl.training import optimizer, pieces, warm_start

# Users add their own here: f(params, step, key), or with the config as well, returns new params.
INTERVENTIONS: dict[str, Callable[..., hk.Params]] = {}
settings.offer("interventions", INTERVENTIONS)


class State(NamedTuple):
    step: Any
    weights: Weights
    optimizer: optax.OptState
    loss_sum: Any  # Since the last evaluation that was due.
    loss_steps: Any


class Constants(NamedTuple):
    """Arguments of the compiled step, so that runs which differ only here have one program."""

    store: Any
    seed: Any  # Of the interventions.
    rates: Any  # [BLOCK_STEPS]
    until: Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """`average` averages over the devices that share a batch."""

    model: Model
    average: Callable[[Any], Any] = lambda tree: tree
    platform: str = dataclasses.field(default_factory=jax.default_backend)

    def init(self, seed: Any, example: Batch, store: Any) -> State:
        return self.start(self.model.init(jax.random.key(seed), example, Mode(store=store)))

    def start(self, weights: Weights) -> State:
        chain = optimizer.build(self.model.task.config, self.model.layout, jnp.float32(0))
        return State(
            jnp.int32(0), weights, chain.init(weights.params), jnp.float32(0), jnp.int32(0)
        )

    def loss(self, weights: Weights, batch: Batch, step: Any, store: Any) -> tuple[Any, hk.State]:
        """The mean of the run's loss over the task's targets, and batch norm's new statistics."""
        mode = self._mode(batch, store)
        (total, count), norms = self.model.loss(self._held(weights), batch, step, mode)
        return total.sum() / self._count(count), norms

    def gradient(self, weights: Weights, batch: Batch, step: Any, store: Any) -> tuple[Any, Any]:
        """Returns what `loss` does, and its gradient."""

        def whole(params: hk.Params) -> tuple[jax.Array, hk.State]:
            return self.loss(Weights(params, weights.norms), batch, step, store)

        def piece(params: hk.Params, part: Batch, targets: Targets) -> jax.Array:
            held = self._held(Weights(params, weights.norms))
            return self.model.summed_loss(held, part, self._mode(part, store), targets)

        if self.platform != "cpu" or not self.model.is_separable:
            return jax.value_and_grad(whole, has_aux=True)(weights.params)
        targets = self.model.task.targets(batch, training=True)
        targets = targets._replace(weights=targets.weights / self._count(targets.weights))
        loss, gradients = pieces.total(self.model, piece, weights.params, batch, targets)
        return (loss, weights.norms), gradients

    def step(self, state: State, constants: Constants, batch: Batch) -> State:
        config, layout, before = self.model.task.config, self.model.layout, state.weights
        (loss, norms), gradients = self.gradient(before, batch, state.step, constants.store)
        loss, gradients, norms = self._agreed(loss, gradients, norms)
        chain = optimizer.build(config, layout, constants.rates[state.step % BLOCK_STEPS])
        try:
            updates, moments = chain.update(gradients, state.optimizer, before.params, value=loss)
        except TypeError as error:
            raise UserError(
                f"OPTIMIZERS[{config.optimizer.name!r}] cannot update from gradients, parameters "
                f"and the loss's `value`: {error}"
            ) from error
        updates = jax.tree.map(jnp.multiply, updates, optimizer.factors(config, layout))
        params: Any = optax.apply_updates(before.params, updates)
        weights = Weights(self._intervened(params, state.step + 1, constants.seed), norms)
        return State(state.step + 1, weights, moments, state.loss_sum + loss, state.loss_steps + 1)

    def advance(self, state: State, constants: Constants, block: Batch) -> State:
        """Trains up to a step within `block`.

        That step is an argument, not a scan's fixed length, so a run compiles one program and
        computes the same bits wherever its calls happen to end.
        """

        def step(state: State) -> State:
            return self.step(state, constants, block.rows(state.step % BLOCK_STEPS))

        return jax.lax.while_loop(lambda state: state.step < constants.until, step, state)

    def _mode(self, batch: Batch, store: Any) -> Mode:
        config = self.model.task.config
        keys = jax.vmap(lambda key: presentation.subkey(key, presentation.DROPOUT))(batch.keys)
        inherited = "encoder" in optimizer.frozen(config) and warm_start.takes(config, "encoder")
        return Mode(True, self.average, self.platform, keys, fixed_norms=inherited, store=store)

    def _held(self, weights: Weights) -> Weights:
        factors = optimizer.factors(self.model.task.config, self.model.layout)
        return Weights(jax.tree.map(_held, factors, weights.params), weights.norms)

    def _count(self, weights: jax.Array) -> jax.Array:
        return jnp.maximum(self.average(weights.sum()), 1e-9)

    def _agreed(self, loss: Any, gradients: Any, norms: hk.State) -> tuple[Any, Any, hk.State]:
        """Haiku's own layers keep the statistics of their device. The package's already agree."""
        ours = {"moments", "weight", "mean", "std", "counter"}
        same, apart = hk.data_structures.partition(lambda _, name, __: name in ours, norms)
        loss, gradients, apart = self.average((loss, gradients, apart))
        return loss, gradients, hk.data_structures.merge(same, apart)

    def _intervened(self, params: hk.Params, step: Any, seed: Any) -> hk.Params:
        config = self.model.task.config
        changes = settings.components(config, "interventions")
        for index, (name, change) in enumerate(changes.items()):
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), index)
            before = jax.tree.map(jnp.asarray, params)  # The change may edit its argument.
            params = hooks.call(change, params, step, key, optional=config)
            with requiring(f"INTERVENTIONS[{name!r}] must return all the parameters, as shaped."):
                chex.assert_trees_all_equal_shapes_and_dtypes(before, params)
        return params


def _held(factor: float, parameter: jax.Array) -> jax.Array:
    return parameter if factor else jax.lax.stop_gradient(parameter)
