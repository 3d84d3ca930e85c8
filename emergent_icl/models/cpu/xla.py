"""Ways around what XLA's CPU back end does slowly.

XLA has a fast matrix product only for a left operand that is not transposed, and is slow at a sum
that it has fused with other work.
"""

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

LANES = 16  # Numbers in the widest vector register.

_reshape = jax.jit(jnp.reshape, static_argnums=1)
# Stops XLA from folding a transpose into a matrix product, which would then get a slower kernel.
barrier = jax.lax.optimization_barrier


def view(x: jax.Array, *shape: int) -> jax.Array:
    """A reshape that copies nothing, and that XLA fuses nothing across.

    Given a plain reshape, XLA joins the loops on either side, which must then divide to find each
    element and are no longer vectorised. An `optimization_barrier` does not stop that; a call does.
    """
    with set_xla_metadata(inlineable="false"):
        return _reshape(x, shape or x.shape)


def divisor(number: int, most: int) -> int:
    """Returns the largest divisor of `number` that is at most `most`, or else 1."""
    return max(part for part in range(1, min(number, max(most, 1)) + 1) if number % part == 0)


def transposed(x: jax.Array) -> jax.Array:
    """Returns `x.T`. Long rows are first cut into tiles, which stay in cache."""
    tiles = view(x, len(x), -1, divisor(x.shape[1], LANES)).swapaxes(0, 1)
    return view(view(tiles).mT, -1, len(x))


def outer(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns `x.mT @ y`, after copying the narrower of the two into its transpose."""
    if x.shape[-1] > y.shape[-1]:
        return view(outer(y, x)).mT
    return barrier(view(x).mT) @ y


def row_sums(x: jax.Array) -> jax.Array:
    """Sums the last axis. For short rows, a product with ones is the fastest way."""
    return view(view(x, -1, x.shape[-1]) @ barrier(jnp.ones(x.shape[-1], x.dtype)), *x.shape[:-1])
