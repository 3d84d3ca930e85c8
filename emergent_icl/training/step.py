"""One state and one pure step."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from emergent_icl import settings
from emergent_icl.data import presentation
from emergent_icl.errors import requiring
from emergent_icl.models import ops
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.tasks import hooks, indices
from emergent_icl.tasks.batch import Batch, Score, Targets
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.tasks.forward import Model, Store
from emergent_icl.training import optimizer, warm_start
from emergent_icl.training.devices import ALONE, Peers
from emergent_icl.training.pieces import Pieces

# Users add their own here: f(params, step, key), or with the config as well, returns new params.
INTERVENTIONS: dict[str, Callable[..., hk.Params]] = {}
settings.offer("interventions", INTERVENTIONS)


class State(NamedTuple):
    """All that changes during training."""

    step: jax.Array
    weights: Weights
    optimizer: optax.OptState
    loss_sum: jax.Array  # Of the batches since the last evaluation that was due.
    loss_steps: jax.Array  # How many of those batches scored anything.


class Constants(NamedTuple):
    """Arguments of the compiled step, so that runs which differ only here have one program."""

    store: Store
    seed: ArrayLike  # Of the interventions.
    rates: jax.Array | np.ndarray  # [BLOCK_STEPS]


class Call(NamedTuple):
    """What differs from one compiled call to the next."""

    steps: ArrayLike  # How many to take. They lie within one block.
    restart_loss: ArrayLike  # Whether the sum of losses starts again from 0.


Step = Callable[[State, Constants, Batch], State]


@dataclasses.dataclass(frozen=True)
class Shortcuts:
    """Faster ways to the same gradient. `checks.shortcuts` finds those that hold for a model.

    Attributes:
      forms: Faster forms of the model's operations.
      shares: Each device computes only its share of the batch, and not all of it.
      pieces: A device sums its gradient over such pieces of its batch.
    """

    forms: ops.Forms = dataclasses.field(default_factory=dict)
    shares: bool = False
    pieces: Pieces | None = None


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains a model on one of the devices of a run."""

    model: Model
    shortcuts: Shortcuts = dataclasses.field(default_factory=Shortcuts)
    peers: Peers = ALONE

    def init(self, seed: ArrayLike, example: Batch, store: Store) -> State:
        return self.start(self.model.init(presentation.key(seed), example, Mode(store=store)))

    def start(self, weights: Weights) -> State:
        chain = optimizer.build(self.model.task.config, self.model.layout, jnp.float32(0))
        moments = chain.init(weights.params)
        return State(jnp.int32(0), weights, moments, jnp.float32(0), jnp.int32(0))

    def step(self, state: State, constants: Constants, block: Batch) -> State:
        """Takes one step, on the state's batch of a block [BLOCK_STEPS, B, ...]."""
        place = state.step % BLOCK_STEPS
        batch = block.rows(place)
        loss, gradients, norms = self.gradient(state.weights, batch, state.step, constants.store)
        params, moments = self.update(state, gradients, loss.total, constants.rates[place])
        params = self.intervene(params, state.step + 1, constants.seed)
        return State(
            step=state.step + 1,
            weights=Weights(params, norms),
            optimizer=moments,
            loss_sum=state.loss_sum + loss.total.astype(jnp.float32),
            loss_steps=state.loss_steps + loss.count,
        )

    def gradient(
        self, weights: Weights, batch: Batch, step: ArrayLike, store: Store
    ) -> tuple[Score, hk.Params, hk.State]:
        """Returns the batch's mean loss, its gradient, and the new running statistics.

        The loss has a count of 1, or of 0 if the batch scores nothing.
        """
        peers = self.peers
        if not self.shortcuts.shares:
            batch = peers.gather(batch)
        targets = self.model.task.targets(batch, training=True)
        count = peers.average(abs(targets.weights).sum())

        def loss(params: hk.Params, batch: Batch, targets: Targets) -> tuple[jax.Array, hk.State]:
            losses, norms = self.losses(Weights(params, weights.norms), batch, step, store, targets)
            return losses.total.sum() / jnp.maximum(count, 1e-9), norms

        if self.shortcuts.pieces:  # Only a model without running statistics is cut into pieces.
            value, gradients = self.shortcuts.pieces.total(
                lambda *arguments: loss(*arguments)[0], weights.params, batch, targets
            )
            norms = weights.norms
        else:
            with_gradient = jax.value_and_grad(loss, has_aux=True)
            (value, norms), gradients = with_gradient(weights.params, batch, targets)
        value, gradients = peers.average((value, gradients))
        return Score(value, (count > 0).astype(jnp.int32)), gradients, norms

    def losses(
        self,
        weights: Weights,
        batch: Batch,
        step: ArrayLike,
        store: Store,
        targets: Targets | None = None,
    ) -> tuple[Score, hk.State]:
        """Takes a training pass. Returns each sequence's loss, and the new running statistics."""
        config = self.model.task.config
        factors = optimizer.factors(config, self.model.layout)
        params = jax.tree.map(_stop_gradient_if_frozen, factors, weights.params)
        keys = jax.vmap(lambda key: presentation.subkey(key, presentation.DROPOUT))(batch.keys)
        # A frozen encoder that comes from another run keeps that run's statistics too.
        fixed_norms = "encoder" in optimizer.frozen(config) and warm_start.takes(config, "encoder")
        mode = Mode(True, self.peers.average, keys, fixed_norms=fixed_norms, store=store)
        with ops.using(self.shortcuts.forms):
            return self.model.loss(Weights(params, weights.norms), batch, step, mode, None, targets)

    def update(
        self, state: State, gradients: hk.Params, loss: jax.Array, rate: ArrayLike
    ) -> tuple[hk.Params, optax.OptState]:
        """Returns the parameters and the optimiser's state after one update."""
        config = self.model.task.config
        params = state.weights.params
        chain = optimizer.build(config, self.model.layout, rate)
        updates, moments = chain.update(gradients, state.optimizer, params, value=loss)
        updates = jax.tree.map(jnp.multiply, updates, optimizer.factors(config, self.model.layout))
        return optax.apply_updates(params, updates), moments  # type: ignore[return-value]

    def intervene(self, params: hk.Params, steps_done: ArrayLike, seed: ArrayLike) -> hk.Params:
        """Applies the run's interventions."""
        config = self.model.task.config
        interventions = settings.components(config, "interventions")
        for index, (name, intervention) in enumerate(interventions.items()):
            key = jax.random.fold_in(jax.random.fold_in(presentation.key(seed), steps_done), index)
            before = jax.tree.map(jnp.asarray, params)  # A copy, since it may edit its argument.
            with indices.checked(f"INTERVENTIONS[{name!r}]"):
                params = hooks.call(intervention, params, steps_done, key, optional=config)
            with requiring(f"INTERVENTIONS[{name!r}] must return all the parameters, as shaped."):
                chex.assert_trees_all_equal_shapes_and_dtypes(before, params)
        return params


def advance(step: Step, state: State, constants: Constants, block: Batch, call: Call) -> State:
    """Takes the steps of one compiled call, of one run or of a stack of runs.

    Their number is an argument, and not the fixed length of a scan. So a run compiles one program,
    and computes the same bits wherever its calls happen to end.
    """
    state = state._replace(
        loss_sum=jnp.where(call.restart_loss, 0, state.loss_sum),
        loss_steps=jnp.where(call.restart_loss, 0, state.loss_steps),
    )
    return jax.lax.fori_loop(0, call.steps, lambda _, state: step(state, constants, block), state)


def _stop_gradient_if_frozen(factor: float, parameter: jax.Array) -> jax.Array:
    return parameter if factor else jax.lax.stop_gradient(parameter)
