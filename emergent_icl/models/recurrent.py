"""Stacked recurrent cores."""

import haiku as hk
import jax
import optax
from ml_collections import ConfigDict

from emergent_icl.models import ops
from emergent_icl.models.layers import Mode
from emergent_icl.models.rows import Rows


def recurrent(
    cell: type[hk.LSTM | hk.GRU | hk.VanillaRNN],
    config: ConfigDict,
    mode: Mode,
    tokens: jax.Array,
    rows: int,
) -> jax.Array:
    """Maps tokens [B, S, D] to the states of the last `rows` of them, always in float32."""
    x = ops.at_least_float32(tokens)
    for index in range(config.layers):
        core = cell(config.width, name=f"recurrent{index}")
        start = optax.tree.cast(core.initial_state(len(x)), x.dtype)
        with mode.module("recurrent"):
            x, _ = hk.dynamic_unroll(core, x, start, time_major=False)
        x = mode.dropout(x, config.dropout, index, Rows.every(x.shape[1]))
        x = mode.tap(f"layer{index}/output", x)
    return x[:, -rows:]
