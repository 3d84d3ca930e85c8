"""Sums a batch's gradient over pieces that fit in a CPU's cache and skip what is not scored.

Shapes: n sequences in a piece, S tokens in each, R rows.
"""

import dataclasses
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models.cpu.xla import divisor
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import EVERY, Batch, Targets
from emergent_icl.tasks.forward import Model

_VALUES = 400_000  # Of a piece's named activations.
_VALUES_PER_PARAMETER = 8  # More, since each piece also reads and writes all the parameters.

Loss = Callable[[hk.Params, Batch, Targets], jax.Array]
Sums = tuple[jax.Array, hk.Params]  # A loss and its gradient.


@dataclasses.dataclass(frozen=True)
class Pieces:
    """How a batch is cut up.

    Attributes:
      sequences: The most that a piece has.
      rows: How many scored rows of each sequence a pass computes, or 0 for all its rows.
    """

    sequences: int
    rows: int = 0

    @classmethod
    def for_model(cls, model: Model) -> "Pieces":
        return cls(_sequences_in_cache(model), _most_scored_rows(model))

    def total(self, loss: Loss, params: hk.Params, batch: Batch, targets: Targets) -> Sums:
        """Sums `loss(params, batch, targets)` and its gradient, with each scored target in once."""

        def add_piece(sums: Sums, piece: tuple[Batch, jax.Array, jax.Array]) -> tuple[Sums, None]:
            sequences, values, weights = piece
            every_row = Targets(values, weights, targets.places)

            def add(sums: Sums, chosen: Targets) -> Sums:
                found = jax.value_and_grad(loss)(params, sequences, chosen)
                return jax.tree.map(jnp.add, sums, found)

            def add_rows(turn: jax.Array, sums: Sums) -> Sums:
                return add(sums, _scored(every_row, turn * self.rows + jnp.arange(self.rows)))

            if not self.rows:
                return add(sums, every_row), None
            # A turn covers `self.rows` scored tokens of each sequence. That was enough for the
            # sequences from which it was chosen, but one of these may have more.
            turns = ((weights != 0).sum(1).max() + self.rows - 1) // self.rows
            return jax.lax.fori_loop(0, turns, add_rows, sums), None

        size = divisor(len(batch), self.sequences)
        whole = (batch, targets.values, targets.weights)
        pieces = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), whole)
        zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params))
        return jax.lax.scan(add_piece, zeros, pieces)[0]


def _scored(targets: Targets, ranks: jax.Array) -> Targets:
    """Takes each sequence's scored targets of those `ranks`. One that it lacks has no weight."""
    scored_so_far = jnp.cumsum(targets.weights != 0, 1)
    places = (scored_so_far[:, None, :-1] <= ranks[:, None]).sum(2)  # [n, R]
    index = (jnp.arange(len(places))[:, None], places)
    weights = jnp.where(ranks < scored_so_far[:, -1:], targets.weights[index], 0)
    return Targets(targets.values[index], weights, places)  # type: ignore[arg-type]


def _sequences_in_cache(model: Model) -> int:
    if "recurrent" in model.layout.modules.values():  # Each piece would loop over all the tokens.
        return model.task.config.batch_size
    each = sum(size for name, size in model.layout.sizes().items() if name != "logits")
    return (_VALUES + _VALUES_PER_PARAMETER * model.layout.parameters()) // each


def _most_scored_rows(model: Model) -> int:
    """Returns how many rows a sequence of a probe scores at most, or 0 to compute them all."""
    config = model.task.config
    if config.hooks or config.loss != "task":  # Those see every token.
        return 0
    targets = model.task.targets(draws.probe(model.task, "train", draws.BLOCK_STEPS), True)
    most = max(1, int(np.count_nonzero(targets.weights, axis=1).max()))
    return most if targets.places == EVERY and 2 * most <= targets.weights.shape[1] else 0
