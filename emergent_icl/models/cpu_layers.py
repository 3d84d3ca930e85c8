"""Layers arranged for XLA's CPU back end. Each equals its plain version in `layers`.

XLA has a fast matrix product only for a left operand that is not transposed, and is slow at a sum
that it has fused with other work. So gradients are written by hand, which rules out `jax.jvp`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

LANES = 16  # Numbers in the widest vector register.

_reshape = jax.jit(jnp.reshape, static_argnums=1)
# Stops XLA from folding a transpose into a matrix product, which would then get a slower kernel.
apart = jax.lax.optimization_barrier


def view(x: jax.Array, *shape: int) -> jax.Array:
    """A reshape that copies nothing, and that XLA fuses nothing across.

    Given a plain reshape, XLA joins the loops on either side, which must then divide to find each
    element and are no longer vectorised. An `optimization_barrier` does not stop that; a call does.
    """
    with set_xla_metadata(inlineable="false"):
        return _reshape(x, shape or x.shape)


def divisor(number: int, most: int) -> int:
    """Returns the largest divisor of `number` up to `most`, which may be 0."""
    return max(part for part in range(1, min(number, max(most, 1)) + 1) if number % part == 0)


def transposed(x: jax.Array) -> jax.Array:
    """Returns `x.T`. Long rows are first cut into tiles, which stay in cache."""
    tiles = view(x, len(x), -1, divisor(x.shape[1], LANES)).swapaxes(0, 1)
    return view(view(tiles).mT, -1, len(x))


def outer(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns `x.mT @ y`, by really transposing the narrower of the two."""
    if x.shape[-1] > y.shape[-1]:
        return view(outer(y, x)).mT
    return apart(view(x).mT) @ y


def row_sums(x: jax.Array) -> jax.Array:
    """Sums the last axis. For short rows, a product with ones is the fastest way."""
    return view(view(x, -1, x.shape[-1]) @ apart(jnp.ones(x.shape[-1], x.dtype)), *x.shape[:-1])


@jax.custom_vjp
def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight


def _product_backward(saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    return gradient @ weight.mT, outer(x, gradient)


product.defvjp(lambda x, weight: (x @ weight, (x, weight)), _product_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def standardize(x: jax.Array, epsilon: float, centre: bool) -> jax.Array:
    """Gives each row of a matrix a mean square of 1, after a mean of 0 if asked to `centre` it."""
    return _standardize(x, epsilon, centre)[0]


def _standardize(x: jax.Array, epsilon: float, centre: bool) -> tuple[jax.Array, Any]:
    if centre:
        x -= _means(x)
    gain = view(jax.lax.rsqrt(_means(x * x) + epsilon), -1)[:, None]
    return x * gain, (x * gain, gain)


def _standardize_backward(_: float, centre: bool, saved: Any, gradient: jax.Array) -> Any:
    y, gain = saved
    return (gain * (gradient - y * _means(gradient * y) - (_means(gradient) if centre else 0)),)


def _means(x: jax.Array) -> jax.Array:
    return row_sums(x)[:, None] / x.shape[1]


standardize.defvjp(_standardize, _standardize_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def spread(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A broadcast, whose gradient is a sum that XLA fuses with nothing."""
    return jnp.broadcast_to(x, shape)


def _spread_backward(shape: tuple[int, ...], x: jax.Array, gradient: jax.Array) -> Any:
    return jax.linear_transpose(lambda x: jnp.broadcast_to(x, shape), x)(view(gradient))


spread.defvjp(lambda x, shape: (jnp.broadcast_to(x, shape), x), _spread_backward)


def bernoulli(keys: jax.Array, site: int, share: float, indices: jax.Array) -> jax.Array:
    """For each key, returns those flat `indices` of `bernoulli(fold_in(key, site), share)`."""
    first, second = jax.random.key_data(keys).T[..., None]
    first, second = view(jnp.stack(_threefry(first, second, np.uint32(site))))
    bits = jnp.bitwise_xor(*_threefry(first, second, indices.astype(jnp.uint32)))
    return view(bits >> 9 < math.ceil(np.float32(share) * 2**23))


def _threefry(first: jax.Array, second: jax.Array, counter: Any) -> tuple[jax.Array, jax.Array]:
    """JAX's generator (Salmon et al. 2011). Its own goes through memory after every four rounds."""
    key = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    x, y = first, second + counter
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x += y
            y = x ^ (y << bits | y >> (32 - bits))
        x, y = x + key[turn % 3], y + (key[(turn + 1) % 3] + turn)
    return x, y
