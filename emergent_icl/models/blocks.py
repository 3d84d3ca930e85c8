"""Attention over long sequences, in memory that grows only with their length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from emergent_icl.models import ops
from emergent_icl.models.rows import Rows

LONG = 256  # With more queries than this, attention is computed in blocks.
BLOCK = 64  # Queries in a block.

# Takes queries [B, H, R, K], keys and values [B, H, S, K], and the queries' rows.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Rows], jax.Array]


@ops.replaceable
def attend_in_blocks(
    attend: Attend, query: jax.Array, key: jax.Array, value: jax.Array, rows: Rows
) -> jax.Array:
    """Returns `attend(query, key, value, rows)`, without holding all its weights at once."""
    if rows.count <= LONG:
        return attend(query, key, value, rows)

    @jax.checkpoint  # The gradient computes a block's weights again.
    def attend_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, positions = block
        return attend(queries, key, value, Rows(positions, rows.length))

    blocks = _split(query, axis=2), _split(jnp.asarray(rows.positions), axis=1)
    outputs = jnp.moveaxis(jax.lax.map(attend_block, blocks), 0, 2)  # [B, H, blocks, BLOCK, K]
    return outputs.reshape(*query.shape[:2], -1, value.shape[-1])[:, :, : rows.count]


def _split(x: jax.Array, axis: int) -> jax.Array:
    """Pads an axis to whole blocks, and returns the blocks along a new first axis."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % BLOCK)
    blocks = jnp.pad(x, padding).reshape(*x.shape[:axis], -1, BLOCK, *x.shape[axis + 1 :])
    return jnp.moveaxis(blocks, axis, 0)
