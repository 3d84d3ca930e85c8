"""The whole model: an encoder for items, a table for labels, a core and a head.

Shapes: B sequences, T items in each, D width, V labels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl.data.dataset import Dataset, Statistics
from emergent_icl.errors import require
from emergent_icl.models.layers import LayerNorm, Linear, Mode, wide
from emergent_icl.models.recurrent import recurrent
from emergent_icl.models.resnet import resnet
from emergent_icl.models.transformer import transformer


def linear(config: ConfigDict, mode: Mode, items: jax.Array) -> jax.Array:
    del mode
    flat = items.reshape(len(items), -1)
    init = hk.initializers.RandomNormal(flat.shape[1] ** -0.5)
    return Linear(config.width, init, name="linear")(flat)


# An encoder maps items [M, ...] to [M, D]. A core maps tokens [B, S, D] to the last `rows` states.
ENCODERS: dict[str, Callable[[ConfigDict, Mode, jax.Array], jax.Array]] = {
    "resnet": resnet,
    "linear": linear,
}
CORES: dict[str, Callable[[ConfigDict, Mode, jax.Array, int], jax.Array]] = {
    "transformer": transformer,
    "lstm": functools.partial(recurrent, hk.LSTM),
    "gru": functools.partial(recurrent, hk.GRU),
    "rnn": functools.partial(recurrent, hk.VanillaRNN),
}


@dataclasses.dataclass(frozen=True)
class Weights:
    """All that prediction needs."""

    params: hk.Params
    norms: hk.State  # Batch norm's running statistics.
    statistics: Statistics


jax.tree_util.register_dataclass(Weights)


@dataclasses.dataclass(frozen=True)
class Network:
    """Pure functions of the weights. The fields after `config` are sizes set by the data."""

    config: ConfigDict
    item_shape: tuple[int, ...]
    num_labels: int
    num_symbols: int = 0

    @classmethod
    def of(cls, config: ConfigDict, dataset: Dataset) -> "Network":
        bank = dataset.bank
        require(
            bank.form == "images" or config.model.encoder != "resnet",
            f"data.source={config.data.source} gives {bank.form}, not images. "
            "Set model.encoder=linear.",
        )
        symbols = int(bank.items.max()) + 1 if bank.form == "symbols" else 0
        return cls(config, bank.items.shape[1:], dataset.task.classes.num_labels, symbols)

    def init(self, key: jax.Array, statistics: Statistics) -> Weights:
        def forward() -> jax.Array:
            length = self.config.data.context_length + 1
            items = jnp.zeros((length, *self.item_shape), "i4" if self.num_symbols else "f4")
            embedded = self._encode(statistics, items, Mode())
            return self._logits(embedded[None], jnp.zeros((1, length - 1), jnp.int32), Mode())

        params, norms = hk.transform_with_state(forward).init(key)
        return Weights(params, norms, statistics)

    def encode(self, weights: Weights, items: jax.Array, mode: Mode) -> tuple[jax.Array, hk.State]:
        """Embeds items [M, ...] as [M, D], and returns batch norm's new statistics."""
        apply = hk.transform_with_state(self._encode).apply
        return apply(weights.params, weights.norms, None, weights.statistics, items, mode)

    def logits(
        self,
        weights: Weights,
        embedded: jax.Array,
        context_labels: Any,
        mode: Mode,
        every_item: bool = False,
    ) -> jax.Array:
        """Maps items [B, T, D] and the context's labels [B, T - 1] to the query's logits [B, V].

        With `every_item` it gives the logits at each item's position, [B, T, V].
        """
        apply = hk.transform(self._logits).apply
        return apply(weights.params, None, embedded, context_labels, mode, every_item)

    def _encode(self, statistics: Statistics, items: jax.Array, mode: Mode) -> jax.Array:
        model = self.config.model
        with hk.name_scope("encoder"):
            if self.num_symbols:  # The linear map of a one-hot vector.
                table = hk.get_parameter(
                    "embedding",
                    (self.num_symbols, model.width),
                    init=hk.initializers.RandomNormal(),
                )
                embedded = self._narrow(table[items])
            else:
                if self.config.data.standardize:
                    items = (items - statistics.mean) / statistics.std
                embedded = ENCODERS[model.encoder](model, mode, self._narrow(items))
        return jax.lax.stop_gradient(embedded) if model.frozen_encoder else embedded

    def _logits(
        self, embedded: jax.Array, context_labels: jax.Array, mode: Mode, every_item: bool = False
    ) -> jax.Array:
        model = self.config.model
        batch, length, width = embedded.shape
        chex.assert_shape(context_labels, (batch, length - 1))
        inits = hk.initializers
        init = inits.RandomNormal() if model.tied_head else inits.TruncatedNormal(0.02)
        with hk.name_scope("labels"):
            table = hk.get_parameter("embedding", (self.num_labels, width), init=init)
        labels = jnp.asarray(table)[context_labels].astype(embedded.dtype)
        labels = jnp.pad(labels, ((0, 0), (0, 1), (0, 0)))  # The query has none.
        if model.joined_tokens:
            tokens = embedded + labels
        else:
            tokens = jnp.stack([embedded, labels], axis=2).reshape(batch, -1, width)[:, :-1]

        # The query's row is all that the last layer owes, unless someone looks at the others.
        rows = tokens.shape[1] if every_item or mode.hook else 1
        states = CORES[model.core](model, mode, mode.tap("tokens", tokens), rows)
        states = mode.tap("final", LayerNorm(name="final_norm")(states))
        states = states[:, :: 1 if model.joined_tokens else 2] if every_item else states[:, -1]
        if not model.tied_head:
            return wide(Linear(self.num_labels, name="head")(states))
        with hk.name_scope("head"):
            bias = hk.get_parameter("bias", (self.num_labels,), init=jnp.zeros)
        return wide(states / math.sqrt(width) @ table.astype(states.dtype).T) + bias

    def _narrow(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.bfloat16) if self.config.model.dtype == "bfloat16" else x
