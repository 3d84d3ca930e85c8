"""Faster forms of batch norm's operations, in the layout of `convolution`: [C, H, W, N].

Sums are matrix products, since XLA's own reductions are slow.
"""

import functools

import jax
import jax.numpy as jnp

from emergent_icl.models import ops
from emergent_icl.models.cpu.convolution import swap_layout
from emergent_icl.models.cpu.xla import barrier, divisor, view

Pair = tuple[jax.Array, jax.Array]

_MOST_TERMS = 1024  # That are added one after another, which bounds a sum's rounding.


def channel_moments(images: jax.Array, average: ops.Average) -> Pair:
    return _moments(swap_layout(images), average)


def scale_and_shift(images: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return swap_layout(_scale_and_shift(swap_layout(images), gain, shift))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _moments(x: jax.Array, average: ops.Average) -> Pair:
    count = x.size // len(x)
    mean = _channel_sums(x) / count
    squares = functools.reduce(jnp.add, [jnp.square(part - mean[:, None]) for part in _parts(x)])
    return ops.combine_moments(mean, _channel_sums(squares) / count, average)


def _moments_forward(x: jax.Array, average: ops.Average) -> tuple[Pair, Pair]:
    mean, variance = _moments(x, average)
    return (mean, variance), (x, mean)


def _moments_backward(average: ops.Average, saved: Pair, gradients: Pair) -> tuple[jax.Array]:
    x, mean = saved
    of_mean, of_variance = average(jnp.stack(gradients)) / (x.size // len(x))
    return (_scale_and_shift(x, 2 * of_variance, of_mean - 2 * of_variance * mean),)


_moments.defvjp(_moments_forward, _moments_backward)


@jax.custom_vjp
def _scale_and_shift(x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return x * gain[:, None, None, None] + shift[:, None, None, None]


def _scale_and_shift_backward(saved: Pair, gradient: jax.Array) -> tuple[jax.Array, ...]:
    x, gain = saved
    products = functools.reduce(jnp.add, map(jnp.multiply, _parts(x), _parts(gradient)))
    return gradient * gain[:, None, None, None], _channel_sums(products), _channel_sums(gradient)


_scale_and_shift.defvjp(
    lambda x, gain, shift: (_scale_and_shift(x, gain, shift), (x, gain)), _scale_and_shift_backward
)


def _parts(x: jax.Array) -> tuple[jax.Array, ...]:
    """Cuts each channel into a few parts. Adding their terms first leaves less to write and sum."""
    return jnp.unstack(view(x, len(x), divisor(x.size // len(x), 4), -1), axis=1)


def _channel_sums(x: jax.Array) -> jax.Array:
    terms = divisor(x.size // len(x), _MOST_TERMS)
    partial_sums = view(x, -1, terms) @ barrier(jnp.ones(terms, x.dtype))
    return partial_sums.reshape(len(x), -1).sum(1)
