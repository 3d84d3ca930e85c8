"""The causal transformer core.

Shapes: B sequences, S tokens, R rows still needed, D width, H heads, K width of a head.
"""

import dataclasses

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.models.layers import LayerNorm, Linear, Mode, wide
from emergent_icl.settings import declare

declare("model.heads", 8, "Must divide the width", minimum=1, may_change="never")
declare("model.attention_only", False, "Layers have no MLP", may_change="never")
declare(
    "model.positions",
    "sinusoidal",
    "Recurrent cores have none",
    choices=("sinusoidal", "learned", "rotary", "none"),
    may_change="never",
)
declare(
    "model.timescale",
    30.0,
    "The base of sinusoidal and rotary positions",
    minimum=1,
    may_change="never",
)


def sinusoids(length: int, width: int, timescale: float = 30.0) -> np.ndarray:
    """Returns all sines, then all cosines, of position * timescale ** (-2i / width).

    >>> sinusoids(2, 4).round(2).tolist()
    [[0.0, 0.0, 1.0, 1.0], [0.84, 0.18, 0.54, 0.98]]
    """
    angles = np.arange(length)[:, None] * timescale ** (-np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def rotate(x: jax.Array, length: int, timescale: float = 30.0) -> jax.Array:
    """Applies rotary positions to [B, H, R, K], the last R of `length` tokens."""
    table = sinusoids(length, x.shape[-1], timescale)[-x.shape[2] :]
    sin, cos = jnp.split(jnp.asarray(table, x.dtype), 2, axis=-1)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


@dataclasses.dataclass
class Layer(hk.Module):
    config: ConfigDict
    mode: Mode
    index: int
    name: str | None = None

    def __call__(self, x: jax.Array, rows: int) -> jax.Array:
        """Returns the last `rows` tokens of the layer's output."""
        config, mode = self.config, self.mode
        attended = self._attend(x, rows)
        x = x[:, -rows:] + mode.dropout(attended, config.dropout, 2 * self.index)
        if not config.attention_only:
            with mode.module("mlp"):
                hidden = Linear(4 * config.width, name="mlp_in")(LayerNorm(name="mlp_norm")(x))
                hidden = self._tap("mlp", jax.nn.gelu(hidden, approximate=True))
                output = Linear(config.width, name="mlp_out")(hidden)
            x += mode.dropout(output, config.dropout, 2 * self.index + 1)
        return self._tap("output", x)

    @hk.transparent
    def _attend(self, x: jax.Array, rows: int) -> jax.Array:
        (batch, length, width), heads = x.shape, self.config.heads
        norm = LayerNorm(name="attention_norm")
        normed = norm(x)

        def project(name: str, count: int) -> jax.Array:
            tokens = normed
            if f"layer{self.index}/{name}_input" in self.mode.wanted:
                tokens = norm(self._tap(f"{name}_input", x))
            flat = Linear(width, name=name)(tokens[:, -count:])
            return self._tap(name, flat.reshape(batch, -1, heads, width // heads).swapaxes(1, 2))

        query = project("query", rows)  # [B, H, R, K]
        key, value = project("key", length), project("value", length)  # [B, H, S, K]
        if self.config.positions == "rotary":
            query, key = (rotate(part, length, self.config.timescale) for part in (query, key))
        scores = wide(jnp.einsum("bhrk,bhsk->bhrs", query, key)) * (width // heads) ** -0.5
        causal = np.tri(length, dtype=bool)[-rows:]
        weights = self._tap("attention", jax.nn.softmax(jnp.where(causal, scores, -1e30)))
        mixed = self._tap("heads", jnp.einsum("bhrs,bhsk->bhrk", weights.astype(x.dtype), value))
        return Linear(width, name="output")(mixed.swapaxes(1, 2).reshape(batch, rows, width))

    def _tap(self, name: str, x: jax.Array) -> jax.Array:
        return self.mode.tap(f"layer{self.index}/{name}", x)


def transformer(config: ConfigDict, mode: Mode, x: jax.Array, rows: int) -> jax.Array:
    """Maps tokens [B, S, D] to the states of the last `rows` of them."""
    _, length, width = x.shape
    require(
        width % config.heads == 0,
        f"model.width={width} must be a multiple of model.heads={config.heads}.",
    )
    require(
        config.positions != "rotary" or width // config.heads % 2 == 0,
        f"model.positions=rotary needs an even width per head; change model.width={width}.",
    )
    if config.positions == "sinusoidal":
        require(width % 2 == 0, f"Sinusoidal positions need an even width, not {width}.")
        x += sinusoids(length, width, config.timescale).astype(x.dtype)
    elif config.positions == "learned":
        # At the scale of the sinusoids that they replace.
        init = hk.initializers.RandomNormal(0.5**0.5)
        x += hk.Embed(length, width, w_init=init, name="positions").embeddings.astype(x.dtype)
    for index in range(config.layers):
        last = index == config.layers - 1
        x = Layer(config, mode, index, name=f"layer{index}")(x, rows if last else length)
    return x
