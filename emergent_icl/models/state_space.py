"""A selective state-space core: the layers of Mamba-2 (Dao and Gu 2024).

It has 16 states for each channel, where Mamba-2 has 128, and each layer begins with a layer norm,
where Mamba-2 has an RMS norm.

Shapes: B sequences, S tokens, C chunks of Q tokens, D width, H heads of width P, N states.
"""

import dataclasses
import math
from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.models import ops
from emergent_icl.models.layers import LayerNorm, Linear, Mode
from emergent_icl.models.rows import Rows

_STATES = 16  # For each channel.
_EXPANSION = 2  # A layer has this many channels for each of the model's.
_KERNEL = 4  # Tokens that the short convolution sees.
_CHUNK = 32  # Tokens.


def state_space(config: ConfigDict, mode: Mode, tokens: jax.Array, rows: int) -> jax.Array:
    """Maps tokens [B, S, D] to the states of the last `rows` of them, always in float32."""
    require(
        config.width % config.heads == 0,
        f"model.width={config.width} must be a multiple of model.heads={config.heads}.",
    )
    x = ops.at_least_float32(tokens)
    length = x.shape[1]
    for index in range(config.layers):
        needed = Rows.last(rows, length) if index == config.layers - 1 else Rows.every(length)
        with mode.module("recurrent"):
            added = Layer(config.heads, name=f"state_space{index}")(x, needed)
        x = needed.pick(x) + mode.dropout(added, config.dropout, index, needed)
        x = mode.tap(f"layer{index}/output", x)
    return x


@dataclasses.dataclass
class Layer(hk.Module):
    heads: int
    name: str | None = None

    def __call__(self, x: jax.Array, rows: Rows) -> jax.Array:
        """Returns what the layer adds to those `rows` of [B, S, D]."""
        batch, length, width = x.shape
        channels = _EXPANSION * width
        normed = LayerNorm("norm")(x)
        values = self.project_and_convolve("value", normed, channels)
        write = self.project_and_convolve("write", normed, _STATES)
        read = self.project_and_convolve("read", normed, _STATES)

        # The time step selects: a short one keeps the state and ignores the token.
        offset = hk.get_parameter("step_offset", (self.heads,), init=_initial_step_offset)
        step = jax.nn.softplus(Linear(self.heads, name="step", bias=False)(normed) + offset)
        rate = jnp.exp(hk.get_parameter("log_rate", (self.heads,), init=_initial_log_rate))
        skip = hk.get_parameter("skip", (self.heads,), init=jnp.ones)
        y = scan(values.reshape(batch, length, self.heads, -1), step, rate, write, read, skip)

        gate = Linear(channels, name="gate", bias=False)(rows.pick(normed))
        y = rows.pick(y.reshape(batch, length, channels)) * jax.nn.silu(gate)
        scale = hk.get_parameter("scale", (channels,), init=jnp.ones)
        y = ops.multiply(ops.standardize(y.reshape(-1, channels), centre=False), scale)
        return Linear(width, name="output", bias=False)(y.reshape(gate.shape))

    @hk.transparent
    def project_and_convolve(self, name: str, x: jax.Array, channels: int) -> jax.Array:
        """Maps tokens to `channels`, and mixes each channel with its own last few values."""
        x = Linear(channels, name=name, bias=False)(x)
        init = hk.initializers.RandomUniform(-(_KERNEL**-0.5), _KERNEL**-0.5)
        kernel = hk.get_parameter(f"{name}_kernel", (_KERNEL, channels), init=init)
        y = hk.get_parameter(f"{name}_bias", (channels,), init=jnp.zeros)
        padded = jnp.pad(x, ((0, 0), (_KERNEL - 1, 0), (0, 0)))
        for tap, factor in enumerate(kernel):
            y = y + ops.multiply(padded[:, tap : tap + x.shape[1]], factor)
        return jax.nn.silu(y)


def scan(
    x: jax.Array,
    step: jax.Array,
    rate: jax.Array,
    write: jax.Array,
    read: jax.Array,
    skip: jax.Array,
) -> jax.Array:
    """Returns y[t] = read[t] @ h[t] + skip * x[t], for each head's state

        h[t] = exp(-rate * step[t]) * h[t - 1] + step[t] * outer(write[t], x[t]).

    Within a chunk this is a masked matrix product, so a state exists only between chunks.

    Args:
      x: [B, S, H, P], which is also the shape of y.
      step: [B, S, H].
      rate: [H].
      write: [B, S, N].
      read: [B, S, N].
      skip: [H].
    """
    batch, length, heads, width = x.shape
    count = math.ceil(length / _CHUNK)
    size = math.ceil(length / count)
    causal = np.tri(size, dtype=bool)

    def in_chunks(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, count * size - length), *[(0, 0)] * (array.ndim - 2)]
        return jnp.pad(array, padding).reshape(batch * count, size, *array.shape[2:])

    x = in_chunks(x).swapaxes(1, 2)  # [C, H, Q, P]
    step = in_chunks(step).mT  # [C, H, Q]
    write = in_chunks(write)  # [C, Q, N]
    read = in_chunks(read)

    # What each token takes from the tokens of its own chunk.
    log_decay = jnp.matmul(-rate[:, None] * step, causal.T, precision="highest")  # Cumulative.
    decay = jnp.exp(jnp.where(causal, log_decay[..., None] - log_decay[:, :, None], -jnp.inf))
    mixing = ops.multiply(decay, step[:, :, None])
    mixing = ops.multiply(mixing, ops.matmul(read, write.mT)[:, None])
    y = ops.matmul(mixing + skip[:, None, None] * np.eye(size, dtype=x.dtype), x)

    if count > 1:  # What it takes from the state with which its chunk begins.
        whole_chunk = log_decay[..., -1:]
        writes = write.mT[:, None] * (step * jnp.exp(whole_chunk - log_decay))[:, :, None]
        reads = read[:, None] * jnp.exp(log_decay)[..., None]  # [C, H, Q, N]
        states = _states_before_chunks(jnp.exp(whole_chunk), ops.matmul(writes, x), batch)
        y += ops.matmul(reads, states)
    return y.swapaxes(1, 2).reshape(batch, -1, heads, width)[:, :length]


def _states_before_chunks(decay: jax.Array, added: jax.Array, batch: int) -> jax.Array:
    """Returns states [C, H, N, P], given each chunk's `decay` [C, H, 1] and what it has `added`."""
    heads = added.shape[1]

    def chunks_first(array: jax.Array) -> jax.Array:
        return array.reshape(batch, len(added) // batch, heads, -1).swapaxes(0, 1)

    def advance(state: jax.Array, chunk: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return ops.multiply(state, chunk[0]) + chunk[1], state

    chunks = chunks_first(decay), chunks_first(added)
    _, states = jax.lax.scan(advance, jnp.zeros_like(chunks[1][0]), chunks)
    return states.swapaxes(0, 1).reshape(added.shape)


def _initial_step_offset(shape: Sequence[int], dtype: jnp.dtype) -> jax.Array:
    """Makes the first time steps log-uniform from 0.001 to 0.1."""
    steps = jnp.exp(hk.initializers.RandomUniform(math.log(1e-3), math.log(0.1))(shape, dtype))
    return jnp.log(jnp.expm1(steps))


def _initial_log_rate(shape: Sequence[int], dtype: jnp.dtype) -> jax.Array:
    return jnp.log(hk.initializers.RandomUniform(1, 16)(shape, dtype))
