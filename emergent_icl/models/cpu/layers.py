"""Faster forms of the small operations in `ops`. Most of the gain is in their gradients."""

import functools

import jax
import jax.numpy as jnp

from emergent_icl.models import ops
from emergent_icl.models.cpu.xla import outer, row_sums, transposed, view

Pair = tuple[jax.Array, jax.Array]


@jax.custom_vjp
def matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    return x @ y


def _matmul_backward(saved: Pair, gradient: jax.Array) -> Pair:
    x, y = saved
    return gradient @ y.mT, outer(x, gradient)


matmul.defvjp(lambda x, y: (x @ y, (x, y)), _matmul_backward)


@jax.custom_vjp
def unembed(states: jax.Array, table: jax.Array) -> jax.Array:
    return states @ table.T


def _unembed_backward(saved: Pair, gradient: jax.Array) -> Pair:
    states, table = saved
    if len(states) < table.shape[1]:  # The logits are then the smaller array to transpose.
        return gradient @ table, transposed(gradient) @ states
    return gradient @ table, transposed(outer(states, gradient))


unembed.defvjp(lambda states, table: (states @ table.T, (states, table)), _unembed_backward)


def multiply(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x * _broadcast(factor, x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A broadcast whose gradient, a sum, is kept from fusing with anything."""
    return jnp.broadcast_to(x, shape)


def _broadcast_backward(
    shape: tuple[int, ...], x: jax.Array, gradient: jax.Array
) -> tuple[jax.Array]:
    return jax.linear_transpose(lambda x: jnp.broadcast_to(x, shape), x)(view(gradient))


_broadcast.defvjp(lambda x, shape: (jnp.broadcast_to(x, shape), x), _broadcast_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def standardize(x: jax.Array, centre: bool) -> jax.Array:
    return _standardize_forward(x, centre)[0]


def _standardize_forward(x: jax.Array, centre: bool) -> tuple[jax.Array, Pair]:
    if centre:
        x = x - _row_means(x)
    gain = view(jax.lax.rsqrt(_row_means(x * x) + ops.EPSILON), -1).reshape(*x.shape[:-1], 1)
    y = x * gain
    return y, (y, gain)


def _standardize_backward(centre: bool, saved: Pair, gradient: jax.Array) -> tuple[jax.Array]:
    y, gain = saved
    projected = gradient - y * _row_means(gradient * y)
    if centre:
        projected -= _row_means(gradient)
    return (gain * projected,)


standardize.defvjp(_standardize_forward, _standardize_backward)


def _row_means(x: jax.Array) -> jax.Array:
    return row_sums(x)[..., None] / x.shape[-1]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.ravel()).reshape(
        labels.shape
    )


@jax.custom_vjp
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _cross_entropy_forward(logits, labels)[0]


def _cross_entropy_forward(
    logits: jax.Array, labels: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    logits = view(logits)
    largest = view(logits.max(1))
    powers = view(jnp.exp(logits - largest[:, None]))
    total = view(powers.sum(1))
    right = logits[jnp.arange(len(labels)), labels]
    return jnp.log(total) + (largest - right), (powers, total, labels)


def _cross_entropy_backward(
    saved: tuple[jax.Array, ...], gradient: jax.Array
) -> tuple[jax.Array, None]:
    powers, total, labels = saved
    of_logits = view(powers * view(gradient / total)[:, None])
    return view(of_logits.at[jnp.arange(len(labels)), labels].add(-gradient)), None


_cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)
