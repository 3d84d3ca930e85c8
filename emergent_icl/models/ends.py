"""Haiku layers from which a task builds the two ends of its model.

Shapes: B sequences, T items in each, R predictions, D width, V labels.
"""

import math

import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl.models import ops
from emergent_icl.models.layers import Mode, dense, initializer
from emergent_icl.models.network import narrow


def linear_in(config: ConfigDict, x: jax.Array, name: str = "embedding") -> jax.Array:
    """Maps vectors [..., any] to tokens [..., D]."""
    return dense(config.model, config.model.width, name)(narrow(config, x))


def linear_out(config: ConfigDict, states: jax.Array, width: int) -> jax.Array:
    """Maps states [B, R, D] to outputs [B, R, width]."""
    return ops.at_least_float32(dense(config.model, width, "head")(states))


def labels_in(
    config: ConfigDict, mode: Mode, labels: jax.Array, count: int, std: float
) -> jax.Array:
    """Looks up labels [B, T] in a table of `count` rows, and returns [B, T, D].

    The table starts with a standard deviation of `std`, or of 1 if the head is tied to it.
    """
    if config.model.tied_head:
        init = initializer(config.model, hk.initializers.RandomNormal())
    else:
        init = initializer(config.model, hk.initializers.TruncatedNormal(std))
    with mode.module("labels"), hk.name_scope("labels"):
        table = hk.get_parameter("embedding", (count, config.model.width), init=init)
    return narrow(config, jnp.asarray(table)[labels])


def labels_out(config: ConfigDict, states: jax.Array, count: int) -> jax.Array:
    """Maps states [B, R, D] to logits [B, R, V], through the table if the head is tied to it."""
    if not config.model.tied_head:
        return linear_out(config, states, count)
    width = states.shape[-1]
    table = hk.get_params()["labels"]["embedding"].astype(states.dtype)
    logits = ops.at_least_float32(ops.unembed(states.reshape(-1, width) / math.sqrt(width), table))
    if config.model.biases:
        with hk.name_scope("head"):
            logits += hk.get_parameter("bias", (count,), init=jnp.zeros)
    return logits.reshape(*states.shape[:-1], -1)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the loss [B, R] of logits [B, R, V], given the right labels."""
    return ops.cross_entropy(logits, labels)


def likeliest(logits: jax.Array) -> jax.Array:
    """Returns `logits.argmax(-1)`, at which a CPU is 15 times as slow.

    >>> likeliest(jnp.array([[1.0, 3.0, 3.0], [0.0, -1.0, 2.0]])).tolist()
    [1, 2]
    """
    labels = jnp.arange(logits.shape[-1], dtype=jnp.float32)
    best = logits == logits.max(-1, keepdims=True)
    return jnp.where(best, labels, labels[-1]).min(-1).astype(jnp.int32)


def interleave(items: jax.Array, labels: jax.Array, joined: bool = False) -> jax.Array:
    """Puts labels [B, T - 1, D] after their items [B, T, D], or if `joined` adds them to those."""
    labels = jnp.pad(labels, ((0, 0), (0, 1), (0, 0)))  # The query has none.
    if joined:
        return items + labels
    return jnp.stack([items, labels], axis=2).reshape(len(items), -1, items.shape[-1])[:, :-1]
