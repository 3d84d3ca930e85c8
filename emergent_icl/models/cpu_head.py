"""The head and its cross-entropy in one, for a CPU, so that the logits are never held whole."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from emergent_icl.models.cpu_layers import outer, transposed, view

_LOGITS = 2**19  # At a time.
_FEWEST = 256  # Rows at a time, since each chunk also reads the whole table.


@jax.custom_vjp
def cross_entropy(states: Any, table: Any, bias: Any, labels: Any, weights: Any) -> jax.Array:
    """Returns the weighted sum of the cross-entropies of the rows of `states @ table.T + bias`."""
    return _with_gradient(states, table, bias, labels, weights)[0]


def _with_gradient(states: Any, table: Any, bias: Any, labels: Any, weights: Any) -> Any:
    rows, width = states.shape
    count = math.ceil(rows / max(_FEWEST, _LOGITS // len(table)))
    size = math.ceil(rows / count)

    def chunks(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, count * size - rows), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(count, size, *x.shape[1:])

    def add(sums: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        states, labels, weights = chunk
        logits, right = view(states @ table.T + bias), (jnp.arange(size), labels)
        top = view(logits.max(1))
        powers = view(jnp.exp(logits - top[:, None]))
        total = view(powers.sum(1))
        # The logits' gradient, but for a factor in each row that is cheaper to apply to the others.
        errors, factors = powers.at[right].add(-total), (weights / total)[:, None]
        sums += outer(jnp.hstack([states * factors, factors]), errors)
        return sums, (jnp.log(total) + (top - logits[right]), errors @ table * factors)

    sums = jnp.zeros((width + 1, len(table)), states.dtype)
    sums, found = jax.lax.scan(add, sums, jax.tree.map(chunks, (states, labels, weights)))
    losses, of_states = found[0].ravel()[:rows], found[1].reshape(-1, width)[:rows]
    return (losses * weights).sum(), (of_states, transposed(sums[:-1]), sums[-1], None, losses)


cross_entropy.defvjp(_with_gradient, lambda found, by: jax.tree.map(lambda x: by * x, found))
