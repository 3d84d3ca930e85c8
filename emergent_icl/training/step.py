"""One state and one pure step.

Shapes: B sequences on this device, T items in each, V labels.
"""

import dataclasses
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from emergent_icl.data import presentation
from emergent_icl.data.dataset import Statistics
from emergent_icl.data.presentation import Presenter, Showings, Store
from emergent_icl.data.sampling import BLOCK_STEPS
from emergent_icl.data.sequences import Batch
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Network, Weights
from emergent_icl.training import devices, optimizer


class State(NamedTuple):
    step: Any
    weights: Weights
    optimizer: optax.OptState
    loss_sum: Any  # Since the last evaluation.


@dataclasses.dataclass(frozen=True)
class Trainer:
    network: Network
    presenter: Presenter
    platform: str = dataclasses.field(default_factory=jax.default_backend)

    def init(self, seed: Any, statistics: Statistics) -> State:
        weights = self.network.init(jax.random.key(seed), statistics)
        moments = optimizer.build(self.network.config).init(weights.params)
        return State(jnp.zeros((), jnp.int32), weights, moments, jnp.zeros((), jnp.float32))

    def initial_state(self, seed: int, statistics: Statistics) -> State:
        """`init` as NumPy arrays. It runs once, so optimising its code would only cost time."""
        options = {"xla_backend_optimization_level": 0} if self.platform == "cpu" else {}
        return jax.device_get(jax.jit(self.init, compiler_options=options)(seed, statistics))

    def loss(self, weights: Weights, items: jax.Array, batch: Batch) -> tuple[jax.Array, hk.State]:
        """The query's cross-entropy, mixed with the context's by `context_loss`."""
        share = self.network.config.context_loss
        keys = jax.vmap(lambda key: presentation.subkey(key, presentation.DROPOUT))(batch.keys)
        mode = Mode(True, devices.average, self.platform, keys)
        embedded, norms = self.network.encode(weights, items, mode)
        embedded = embedded.reshape(*batch.labels.shape, -1)
        logits = self.network.logits(weights, embedded, batch.labels[:, :-1], mode, share > 0)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels
        if not share:
            return cross_entropy(logits, batch.labels[:, -1]).mean(), norms
        losses = cross_entropy(logits, batch.labels)  # [B, T]
        return (1 - share) * losses[:, -1].mean() + share * losses[:, :-1].mean(), norms

    def step(self, state: State, store: Store, batch: Batch) -> State:
        weights = state.weights
        items = self.presenter(store, weights.statistics, Showings.of(batch))

        def loss_of(params: hk.Params) -> tuple[jax.Array, hk.State]:
            return self.loss(dataclasses.replace(weights, params=params), items, batch)

        (loss, norms), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights.params)
        loss, gradients = devices.average((loss, gradients))
        updates, moments = optimizer.build(self.network.config).update(
            gradients, state.optimizer, weights.params
        )
        params: Any = optax.apply_updates(weights.params, updates)
        weights = Weights(params, norms, weights.statistics)
        return State(state.step + 1, weights, moments, state.loss_sum + loss)

    def advance(self, state: State, constants: tuple[Store, Any], block: Batch) -> State:
        """Trains up to a step within `block`.

        That step is an argument, not a scan's fixed length, so a run compiles one program and
        computes the same bits wherever its calls happen to end.
        """
        store, until = constants

        def step(state: State) -> State:
            batch = jax.tree.map(lambda array: array[state.step % BLOCK_STEPS], block)
            return self.step(state, store, batch)

        return jax.lax.while_loop(lambda state: state.step < until, step, state)
