"""The middle of every model, and the encoders of items. A task supplies the two ends.

Shapes: B sequences, T items in each, S tokens, D width.
"""

import dataclasses
import functools
from collections.abc import Callable

import haiku as hk
import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import require
from emergent_icl.models import ops
from emergent_icl.models.layers import LayerNorm, Linear, Mode
from emergent_icl.models.recurrent import recurrent
from emergent_icl.models.resnet import resnet
from emergent_icl.models.rows import Rows
from emergent_icl.models.state_space import state_space
from emergent_icl.models.transformer import transformer
from emergent_icl.settings import If

ENCODER = "encoder/"  # Begins the name of each of the encoder's activations.

_OF_ATTENTION = settings.reads(
    "model.heads", "model.positions", "model.attention", "model.attention_only", "model.norms"
)
# Only the transformer uses positions, but any core may be told that it has none.
_NO_POSITIONS = {
    "model.positions": If("model.core=transformer", lambda config: config.model.positions == "none")
}


def linear(config: ConfigDict, mode: Mode, items: jax.Array) -> jax.Array:
    """Encodes items [M, ...] with one linear map."""
    flat = items.reshape(len(items), -1)
    init = hk.initializers.RandomNormal(flat.shape[1] ** -0.5)
    return Linear(config.width, init, "linear")(flat)


# An encoder maps items [M, ...] to [M, D]. A core maps tokens [B, S, D] to the last `rows` states.
ENCODERS: dict[str, Callable[[ConfigDict, Mode, jax.Array], jax.Array]] = {
    "resnet": resnet,
    "linear": linear,
}
TAP_ONLY_WHEN_ASKED = (resnet, linear)  # These name an activation only if it is in `mode.wanted`.
CORES: dict[str, Callable[[ConfigDict, Mode, jax.Array, int], jax.Array]] = {
    "transformer": _OF_ATTENTION(transformer),
    "lstm": settings.reads(_NO_POSITIONS)(functools.partial(recurrent, hk.LSTM)),
    "gru": settings.reads(_NO_POSITIONS)(functools.partial(recurrent, hk.GRU)),
    "rnn": settings.reads(_NO_POSITIONS)(functools.partial(recurrent, hk.VanillaRNN)),
    "state_space": settings.reads("model.heads", _NO_POSITIONS)(state_space),
}
settings.offer("model.encoder", ENCODERS)
settings.offer("model.core", CORES)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """All that prediction needs."""

    params: hk.Params
    norms: hk.State  # Haiku's state: batch norm's running statistics, and those of the pixels.


def core(config: ConfigDict, mode: Mode, tokens: jax.Array, places: slice | jax.Array) -> jax.Array:
    """Maps tokens [B, S, D] to their final states at `places`: a slice, or positions [B, R]."""
    batch, length, width = tokens.shape
    (function,) = settings.components(config, "model.core").values()
    wanted = Rows(np.arange(length)[places][None] if isinstance(places, slice) else places, length)

    if mode.hook:  # It sees every token.
        computed = Rows.every(length)
    elif function is transformer:  # The one core that can compute any rows.
        computed = wanted
    elif isinstance(places, slice):
        computed = Rows.last(length - int(wanted.positions.min()), length)
    else:
        computed = Rows.every(length)

    with mode.module("attention"):
        rows = computed if function is transformer else computed.count
        states = function(config.model, mode, mode.tap("tokens", tokens), rows)
    expected = (batch, computed.count, width)
    require(
        states.shape == expected,
        f"model.core={config.model.core} must return the last `rows` states, {list(expected)}, "
        f"not {list(states.shape)}.",
    )
    if config.model.norms:
        with mode.module("head"):
            states = LayerNorm("final_norm")(states)
    states = mode.tap("final", states)
    if computed is wanted:
        return states
    # `states` holds only the last `computed.count` tokens, so shift the positions to index it.
    return Rows(wanted.positions - (length - computed.count), computed.count).pick(states)


def encode(config: ConfigDict, mode: Mode, items: jax.Array) -> jax.Array:
    """Maps items [B, T, ...] to [B, T, D]. An encoder sees a flat list, and a hook the grid."""
    grid = items.shape[:2]

    def hook(name: str, x: jax.Array) -> jax.Array:
        return mode.tap(ENCODER + name, x.reshape(*grid, *x.shape[1:])).reshape(x.shape)

    inside = dataclasses.replace(
        mode,
        training=mode.training and not mode.fixed_norms,
        hook=hook if mode.hook else None,
        wanted=[name.removeprefix(ENCODER) for name in mode.wanted if name.startswith(ENCODER)],
    )
    flat = items.reshape(-1, *items.shape[2:])
    if "input" in inside.wanted:
        flat = inside.tap("input", flat)
    (function,) = settings.components(config, "model.encoder").values()
    with mode.module("encoder"), hk.name_scope("encoder"):
        return function(config.model, inside, narrow(config, flat)).reshape(*grid, -1)


def narrow(config: ConfigDict, x: jax.Array) -> jax.Array:
    """Casts to the precision in which the model computes. Integers become floats."""
    if config.model.dtype == "bfloat16":
        return x.astype("bfloat16")
    return ops.at_least_float32(x)
