"""Dropout's masks, with the same random bits as JAX gives, computed in one loop."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models.cpu.xla import view


def dropout_mask(keys: jax.Array, site: int, share: float, shape: tuple[int, ...]) -> jax.Array:
    first, second = jax.random.key_data(keys).T[..., None]
    first, second = view(jnp.stack(_threefry(first, second, np.uint32(site))))  # As `fold_in`.
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    bits = jnp.bitwise_xor(*_threefry(first, second, counters))
    # A uniform float32 is the leading 23 bits, as a fraction.
    return view(bits >> 9 < math.ceil(np.float32(share) * 2**23)).reshape(len(keys), *shape)


def _threefry(
    first: jax.Array, second: jax.Array, counter: jax.Array | np.uint32
) -> tuple[jax.Array, jax.Array]:
    """The generator of Salmon et al. (2011). JAX's own writes to memory after every four rounds."""
    key = (first, second, first ^ second ^ np.uint32(0x1BD11BDA))
    x = first
    y = second + counter
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (y << bits | y >> (32 - bits))
        x = x + key[turn % 3]
        y = y + (key[(turn + 1) % 3] + turn)
    return x, y
