"""Faster forms of the transformer's attention.

Shapes: B sequences, H heads, R queries, S keys, D width, K width of a head, N = H * B.
"""

import inspect
import math

import jax
import jax.numpy as jnp

from emergent_icl.models import blocks, ops, positions, transformer
from emergent_icl.models.cpu.xla import LANES, outer, row_sums, view
from emergent_icl.models.rows import Rows

Arrays = tuple[jax.Array, ...]

_BANDS = 4  # More would skip more masked scores, and take longer to compile.
_MOST_WEIGHTS = 2**24  # Up to this many of a layer's weights are kept for the gradient.
_ON_TOKENS_ONLY = ("sinusoidal", "learned", "none")  # Schemes that leave keys and scores alone.


def attend_to_tokens(
    layer: transformer.Layer,
    query: jax.Array,
    for_keys: jax.Array,
    for_values: jax.Array,
    rows: Rows,
) -> jax.Array:
    """For a few queries it makes no keys or values, and applies their matrices to the queries."""
    config = layer.config
    batch, heads, count, head_width = query.shape
    is_simple = config.attention == "softmax" and config.positions in _ON_TOKENS_ONLY
    if layer.mode.hook or not is_simple or 2 * heads * count > min(rows.length, blocks.LONG):
        plain = inspect.unwrap(transformer.attend_to_tokens)
        return plain(layer, query, for_keys, for_values, rows)

    # The keys' bias adds the same to each of a query's scores, so it drops out.
    to_key = layer.parameters_of("key")["weight"].reshape(-1, heads, head_width)
    value_layer = layer.parameters_of("value")
    to_value = value_layer["weight"].reshape(-1, heads, head_width)
    # Each head's query becomes one more row of a single head, as wide as the tokens.
    wide_query = jnp.einsum("bhrk,dhk->brhd", query, to_key * heads**0.5)
    wide_query = wide_query.reshape(batch, 1, count * heads, -1)
    wide_rows = Rows(rows.positions.repeat(heads, 1), rows.length)
    mixed = attention(wide_query, for_keys[:, None], for_values[:, None], wide_rows)
    output = jnp.einsum("brhd,dhk->bhrk", mixed.reshape(batch, count, heads, -1), to_value)
    if "bias" in value_layer:
        output += value_layer["bias"].reshape(heads, 1, head_width)
    return output.astype(query.dtype)


def attend_in_blocks(
    attend: blocks.Attend, query: jax.Array, key: jax.Array, value: jax.Array, rows: Rows
) -> jax.Array:
    """Cuts the queries into a few bands, each of which skips the keys that follow it."""
    weights = math.prod(query.shape[:3]) * rows.length
    if not rows.are_last or (rows.count > blocks.LONG and weights > _MOST_WEIGHTS):
        return inspect.unwrap(blocks.attend_in_blocks)(attend, query, key, value, rows)
    size = max(blocks.BLOCK, LANES * math.ceil(rows.count / LANES / _BANDS))
    outputs = []
    for start in range(0, rows.count, size):
        band = query[:, :, start : start + size]
        end = rows.length - rows.count + start + band.shape[2]
        band_rows = Rows.last(band.shape[2], end)
        outputs.append(attend(band, key[:, :, :end], value[:, :, :end], band_rows))
    return jnp.concatenate(outputs, 2)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rows: Rows,
    bias: positions.ScoreBias | None = None,
    linear: bool = False,
    tap: transformer.Transform | None = None,
) -> jax.Array:
    """Normalises the output and not the weights, and has a gradient written by hand."""
    if linear or tap:
        return inspect.unwrap(transformer.attention)(query, key, value, rows, bias, linear, tap)
    batch, heads, count, width = query.shape
    visible = rows.distances() >= 0
    visible = visible[0] if len(visible) == 1 else jnp.tile(visible, (heads, 1, 1))
    added = None
    if bias:
        added = _heads_first(
            jnp.broadcast_to(bias(query, rows), (batch, heads, count, rows.length))
        )
    scaled = _heads_first(query) * width**-0.5
    output = _attention(scaled, _heads_first(key), _heads_first(value), added, visible)
    return output.reshape(heads, batch, count, width).swapaxes(0, 1).astype(value.dtype)


def _heads_first(x: jax.Array) -> jax.Array:
    """Maps [B, H, ...] to [N, ...], in float32 or wider."""
    return ops.at_least_float32(x).swapaxes(0, 1).reshape(-1, *x.shape[2:])


@jax.custom_vjp
def _attention(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, visible: jax.Array
) -> jax.Array:
    return _attention_forward(query, key, value, bias, visible)[0]


def _attention_forward(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, visible: jax.Array
) -> tuple[jax.Array, tuple[Arrays, jax.Array | None]]:
    scores = query @ key.mT
    if bias is not None:
        scores += bias
    scores = view(jnp.where(visible, scores, -1e30))
    powers = view(jnp.exp(scores - view(scores.max(2))[..., None]))
    inverse_total = view(1 / row_sums(powers))[..., None]
    output = (powers @ value) * inverse_total
    return output, ((query, key, value, powers, inverse_total, output), bias)


def _attention_backward(
    saved: tuple[Arrays, jax.Array | None], gradient: jax.Array
) -> tuple[jax.Array | None, ...]:
    (query, key, value, powers, inverse_total, output), bias = saved
    gradient = view(gradient * inverse_total)
    of_scores = view(powers * (gradient @ value.mT - row_sums(gradient * output)[..., None]))
    of_bias = None if bias is None else of_scores
    return of_scores @ key, outer(of_scores, query), outer(powers, gradient), of_bias, None


_attention.defvjp(_attention_forward, _attention_backward)


def relative_scores(query: jax.Array, table: jax.Array, rows: Rows) -> jax.Array:
    """Scores each query against every distance, and then shifts each row into place."""
    if not rows.are_last:
        return inspect.unwrap(positions.relative_scores)(query, table, rows)
    batch, heads, count, _ = query.shape
    # For each head: a spare row, and then the distances from S - 1 down to 0.
    table = jnp.pad(table[: rows.length][::-1], ((1, 0), (0, 0), (0, 0))).swapaxes(0, 1)
    scores = _relative_scores(_heads_first(query), table)
    return scores.reshape(heads, batch, count, rows.length).swapaxes(0, 1)


@jax.custom_vjp
def _relative_scores(query: jax.Array, table: jax.Array) -> jax.Array:
    """Reading rows of some length as rows that are one shorter moves each one place further."""
    count, rows, width = query.shape
    heads, entries, _ = table.shape
    padded = jnp.pad(table, ((0, 0), (0, -entries % LANES), (0, 0)))  # Rows fill whole vectors.
    flat = view(query.reshape(heads, -1, width) @ padded.mT, count, -1)
    return flat[:, rows:].reshape(count, rows, -1)[..., : entries - 1]


def _relative_scores_backward(saved: Arrays, gradient: jax.Array) -> Arrays:
    query, table = saved
    count, rows, width = query.shape
    heads, entries, _ = table.shape
    spare = view(jnp.zeros((count, rows), query.dtype))
    by_distance = view(jnp.hstack([spare, view(gradient, count, -1)]), heads, -1, entries)
    of_query = (by_distance @ table).reshape(query.shape)
    return of_query, outer(by_distance, query.reshape(heads, -1, width))


_relative_scores.defvjp(
    lambda query, table: (_relative_scores(query, table), (query, table)), _relative_scores_backward
)
