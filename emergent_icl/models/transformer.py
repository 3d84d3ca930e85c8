"""The causal transformer core.

Shapes: B sequences, S tokens, R rows (the tokens whose output is needed), D width, H heads,
K width of a head. `mode.tap` names an activation, so that a hook can see or replace it.
"""

import dataclasses
import functools
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.models import ops
from emergent_icl.models.blocks import attend_in_blocks
from emergent_icl.models.layers import LayerNorm, Mode, dense, unchanged
from emergent_icl.models.positions import POSITIONS, ScoreBias
from emergent_icl.models.rows import Rows

Transform = Callable[[jax.Array], jax.Array]


def transformer(config: ConfigDict, mode: Mode, tokens: jax.Array, rows: Rows | int) -> jax.Array:
    """Maps tokens [B, S, D] to the states [B, R, D] of `rows`, or of the last so many tokens."""
    _, length, width = tokens.shape
    require(
        width % config.heads == 0,
        f"model.width={width} must be a multiple of model.heads={config.heads}.",
    )
    if isinstance(rows, int):
        rows = Rows.last(rows, length)
    x = POSITIONS[config.positions](config).add_to_tokens(tokens)
    for index in range(config.layers):
        is_last = index == config.layers - 1
        layer = Layer(config, mode, index, name=f"layer{index}")
        x = layer(x, rows if is_last else Rows.every(length))
    return x


@ops.replaceable
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rows: Rows,
    bias: ScoreBias | None = None,
    linear: bool = False,
    tap: Transform | None = None,
) -> jax.Array:
    """Causal attention.

    Args:
      query: [B, H, R, K].
      key: [B, H, S, K].
      value: [B, H, S, K].
      rows: Where the queries are.
      bias: What the position scheme adds to the scores.
      linear: Weigh the values by the scores themselves, with no softmax.
      tap: Sees the weights [B, H, R, S], and returns their replacement.

    Returns:
      Each head's output, [B, H, R, K].
    """
    scores = ops.at_least_float32(query @ key.mT) * key.shape[-1] ** -0.5
    if bias:
        scores += bias(query, rows)
    visible = rows.distances()[:, None] >= 0
    if linear:
        weights = jnp.where(visible, scores, 0) / visible.sum(-1, keepdims=True)
    else:
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
    if tap:
        weights = tap(weights)
    return weights.astype(value.dtype) @ value


@dataclasses.dataclass
class Layer(hk.Module):
    """Pre-norm attention, and then an MLP."""

    config: ConfigDict
    mode: Mode
    index: int
    name: str | None = None

    def __call__(self, x: jax.Array, rows: Rows) -> jax.Array:
        """Maps [B, S, D] to those `rows` of the layer's output, [B, R, D]."""
        rate = self.config.dropout
        site = 2 * self.index
        x = rows.pick(x) + self.mode.dropout(self.self_attention(x, rows), rate, site, rows)
        if not self.config.attention_only:
            with self.mode.module("mlp"):
                x += self.mode.dropout(self.mlp(x), rate, site + 1, rows)
        return self.tap("output", x)

    @hk.transparent
    def self_attention(self, x: jax.Array, rows: Rows) -> jax.Array:
        norm = self.norm("attention_norm")
        normed = norm(x)

        def input_of(projection: str) -> jax.Array:
            """A hook may change what one projection reads, and leave the other two alone."""
            if f"layer{self.index}/{projection}_input" in self.mode.wanted:
                return norm(self.tap(f"{projection}_input", x))
            return normed

        query = self.project("query", rows.pick(input_of("query")))
        heads = attend_to_tokens(self, query, input_of("key"), input_of("value"), rows)
        heads = self.tap("heads", heads)  # [B, H, R, K]
        merged = heads.swapaxes(1, 2).reshape(len(x), rows.count, -1)  # Heads side by side.
        return dense(self.config, self.config.width, "output", to_residual=True)(merged)

    @hk.transparent
    def mlp(self, x: jax.Array) -> jax.Array:
        hidden = dense(self.config, 4 * self.config.width, "mlp_in")(self.norm("mlp_norm")(x))
        hidden = self.tap("mlp", jax.nn.gelu(hidden, approximate=True))
        return dense(self.config, self.config.width, "mlp_out", to_residual=True)(hidden)

    @hk.transparent
    def project(self, name: str, x: jax.Array) -> jax.Array:
        """Maps tokens [B, T, D] to their queries, keys or values, [B, H, T, K]."""
        linear = dense(self.config, self.config.width, name)
        if name == "key" and self.config.attention == "linear":
            # As in Zhang et al. (2024), the keys start equal to the queries. From two independent
            # matrices, linear attention often settles on a solution of rank 1.
            linear.init = lambda shape, dtype: self.parameters_of("query")["weight"]
        heads = linear(x).reshape(*x.shape[:2], self.config.heads, -1)
        return self.tap(name, heads.swapaxes(1, 2))

    @hk.transparent
    def norm(self, name: str) -> Transform:
        return LayerNorm(name) if self.config.norms else unchanged

    def parameters_of(self, name: str) -> dict[str, jax.Array]:
        return dict(hk.get_params()[f"{self.module_name}/{name}"])

    def tap(self, name: str, x: jax.Array) -> jax.Array:
        return self.mode.tap(f"layer{self.index}/{name}", x)


@ops.replaceable
def attend_to_tokens(
    layer: Layer, query: jax.Array, for_keys: jax.Array, for_values: jax.Array, rows: Rows
) -> jax.Array:
    """Makes a layer's keys and values from tokens [B, S, D], and lets the queries attend."""
    config = layer.config
    key = layer.project("key", for_keys)
    value = layer.project("value", for_values)

    positions = POSITIONS[config.positions](config)
    query = positions.rotate(query, rows)
    key = positions.rotate(key, Rows.every(rows.length))
    bias = positions.score_bias(rows.length)

    attend = functools.partial(attention, bias=bias, linear=config.attention == "linear")
    if layer.mode.hook:  # A hook needs the weights whole, so the queries are not cut into blocks.
        return attend(query, key, value, rows, tap=functools.partial(layer.tap, "attention"))
    if hk.running_init():  # Haiku cannot make a parameter inside the loop over blocks.
        return attend(query, key, value, rows)
    return attend_in_blocks(attend, query, key, value, rows)
