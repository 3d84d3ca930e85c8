"""The ResNet's stem, arranged for XLA's CPU back end. It equals the stock version.

The convolution's output, by far the largest array, is made and consumed a chunk of images at a
time, while it is still in the processor's cache.

Shapes: K chunks of n images, P pooled pixels, F filters.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models import cpu_ops, layers
from emergent_icl.models.cpu_layers import apart, divisor, view
from emergent_icl.models.cpu_ops import take
from emergent_icl.models.layers import BatchNorm, wide

_CHUNK_PIXELS = 16 * 21 * 21
_CHUNK_IMAGES = 4  # Large images still come this many at a time: fewer make rows too short.
_STRIP = 24  # Pixels.
_POOL = 3
# A tap beyond the edge reads the nearest pixel. In this order, that pixel's own tap comes first.
_CENTRE, *_AROUND = (4, 1, 3, 5, 7, 0, 2, 6, 8)
_NO_TAP = _POOL * _POOL


def stem(images: jax.Array, weight: jax.Array, norm: BatchNorm, then: jax.Array) -> jax.Array:
    """`layers.stem`, from [N, H, W, C] to [C, H, W, N].

    The convolution is linear, so its output's mean and variance follow from those of the image
    patches. Knowing them first lets the norm fold into the kernel, and ReLU follow the pooling.
    """
    count, height, width, _ = images.shape
    pixels = wide(images)
    gain, shift = norm.affine(lambda: _moments(pixels, weight, norm.mode.average))
    at_once = divisor(count, max(_CHUNK_IMAGES, _CHUNK_PIXELS // (height * width)))
    chunks = pixels.reshape(-1, at_once, *images.shape[1:])
    y = _folded(chunks, weight * gain, shift, then[0, 0])
    return view(y, -1, *_pooled_sides(chunks), count).astype(images.dtype)


def _moments(
    images: jax.Array, weight: jax.Array, average: layers.Average
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and variance of the convolution's output, without computing it.

    The variance is that within the mean image, plus that of the images about the mean image.
    """
    size, _, _, filters = weight.shape
    matrix = weight.transpose(2, 0, 1, 3).reshape(-1, filters)
    typical = average(images.mean(0))
    patches = cpu_ops.patches(typical.transpose(2, 0, 1)[..., None], size, 2)
    mean = patches.mean(1)
    centred = patches - mean[:, None]
    about = average(_patch_products(images - typical, size)) / len(images)
    form = (centred @ centred.T + about) / patches.shape[1]
    return mean @ matrix, jnp.maximum((form @ matrix * matrix).sum(0), 0)


def _patch_products(images: jax.Array, size: int) -> jax.Array:
    """Returns a matrix with the quadratic form of `patches @ patches.T`.

    Two pixels meet in many patches, so it is cheaper to multiply each row of a strip of the images
    by itself and by the rows below, and then add up the pairs of pixels that two taps see.
    """
    count, height, width, channels = images.shape
    columns = cpu_ops.tap_places(width, size, 2)
    nearest = columns.clip(0, width - 1)
    inside = (columns == nearest)[:, None] & (columns == nearest)
    side = min(width, _STRIP)
    stride = _STRIP - size + 1  # Strips overlap, so that each window lies within one.
    strip = nearest[0] // stride
    within = nearest - strip * stride
    pairs = (strip * side + within[:, None]) * side + within  # [taps, taps, windows]
    strips = np.arange(strip[-1] + 1)[:, None, None] * stride + np.arange(side)
    pixels = np.arange(height + size - 1)[:, None] * width + strips.clip(0, width - 1)
    table = jnp.pad(images.reshape(count, -1).T, ((0, (size - 1) * width * channels), (0, 0)))
    x = view(take(view(table, -1, channels * count), pixels), *pixels.shape[:2], -1, count)

    def along(row: jax.Array) -> jax.Array:
        """Gives [lower tap's column, upper tap's column, gap, lower channel, upper channel]."""
        band = jax.lax.dynamic_slice_in_dim(x, row, size, 1)
        products = band.reshape(len(x), -1, count) @ band[:, 0].mT
        products = products.reshape(len(x), size, side, channels, side, channels)
        products = products.transpose(0, 2, 4, 1, 3, 5).reshape(-1, size * channels**2)
        seen = jnp.where(inside[..., None], take(products, pairs).reshape(*pairs.shape, -1), 0)
        return seen.sum(2).reshape(size, size, size, channels, channels)

    sees = (cpu_ops.tap_places(height, size, 2)[..., None] == np.arange(height)).any(1)
    # Rows i and k of the kernel lie a gap apart. Where they differ, they stand for k and i too.
    gaps = np.stack([np.eye(size, k=gap) * (2 if gap else 1) for gap in range(size)])
    counts = np.einsum("ih,gik->ikhg", sees, gaps).astype(x.dtype)
    sums = jnp.einsum("ikhg,hljgba->aijbkl", counts, jax.lax.map(along, jnp.arange(height)))
    return sums.reshape(channels * size * size, -1)


@jax.custom_vjp
def _folded(chunks: Any, weight: Any, shift: Any, then: Any) -> jax.Array:
    """Convolution, max-pool, `shift`, ReLU and `then`, from [K, n, H, W, C] to [C, P * K * n]."""

    def one(images: jax.Array) -> jax.Array:
        pooled, _ = _pool(images, weight, shift)
        return jnp.inner(apart(then.T), view(pooled, -1, len(shift)))

    y = view(jax.lax.map(one, chunks), len(chunks), -1, chunks.shape[1])
    return view(y.swapaxes(0, 1), then.shape[1], -1)


def _forward(chunks: Any, weight: Any, shift: Any, then: Any) -> tuple[jax.Array, Any]:
    """`_folded` when a gradient follows, which needs all that left the ReLU."""

    def write(x: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        pooled, winners = _pool(chunks[index], weight, shift)
        x = jax.lax.dynamic_update_index_in_dim(x, pooled, index, 1, allow_negative_indices=False)
        return x, winners

    x = jnp.zeros((math.prod(_pooled_sides(chunks)), *chunks.shape[:2], len(shift)), chunks.dtype)
    x, winners = jax.lax.scan(write, x, jnp.arange(len(chunks)))
    x = x.reshape(-1, len(shift))
    winners = view(winners, *winners.shape[:2], -1)
    return jnp.inner(apart(then.T), x), (chunks, weight, shift, then, x, winners)


def _pool(images: jax.Array, weight: jax.Array, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns what leaves the ReLU, and the tap of the pool that it came from, as [P, n, F]."""
    border = jax.lax.padtype_to_pads(images.shape[1:3], weight.shape[:2], (2, 2), "SAME")
    padded = jnp.pad(images, ((0, 0), *border, (0, 0)))
    padded = view(padded, *padded.shape)  # Or XLA leaves it to the convolution, which is slower.
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(padded, weight, (2, 2), "VALID", dimension_numbers=layout)
    pixels, _ = cpu_ops.reads(y.shape[1:3], _POOL, 2)

    def largest(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        best, winner = take(y, pixels[_CENTRE], 1), jnp.int32(_CENTRE)
        for tap in _AROUND:
            value = take(y, pixels[tap], 1)
            better = value > best
            best, winner = jnp.where(better, value, best), jnp.where(better, tap, winner)
        return best.swapaxes(0, 1) + shift, winner.swapaxes(0, 1)

    # A loop has one result. With a view of its own, the second one too reads the windows in place.
    shape = (len(images), -1, len(shift))
    pooled, _ = largest(y.reshape(shape))
    best, winner = largest(view(y, *shape))
    return jax.nn.relu(pooled), jnp.where(best > 0, winner, _NO_TAP).astype(jnp.int8)


def _backward(saved: Any, gradient: jax.Array) -> tuple[jax.Array, ...]:
    chunks, weight, shift, then, x, winners = saved
    tables, places = _patch_tables(chunks, len(weight))
    parts = view(gradient, len(gradient), -1, *chunks.shape[:2]).transpose(2, 1, 3, 0)
    back = apart(then.T)

    def add(total: jax.Array, chunk: Any) -> tuple[jax.Array, None]:
        table, part, winner = chunk
        spread = _unpool(part.reshape(-1, len(back)) @ back, winner, places.shape[1:])
        patches = take(view(table, *table.shape), places)
        return total + view(patches, len(places), -1) @ spread, None

    total = jnp.zeros((len(places), weight.shape[-1]), x.dtype)
    total, _ = jax.lax.scan(add, total, (tables, parts, winners))

    def stock(chunks: jax.Array) -> jax.Array:
        images = chunks.reshape(-1, *chunks.shape[2:])
        y = layers.stem(images, weight, lambda y, _: y + shift, then[None, None])
        return y.swapaxes(0, 3).reshape(gradient.shape)

    (of_chunks,) = jax.vjp(stock, chunks)[1](gradient)  # Compiled only if something uses it.
    return of_chunks, total[:-1].reshape(weight.shape), total[-1], apart(gradient @ x).T


_folded.defvjp(_forward, _backward)


def _patch_tables(chunks: jax.Array, size: int) -> tuple[jax.Array, np.ndarray]:
    """Returns each chunk as [rows, n], and the rows that make its patches, [taps * C + 1, H', W'].

    After the pixels come a row of zeros, for the padding, and a row of ones, for the shift.
    """
    count, at_once, height, width, channels = chunks.shape
    ends = jnp.broadcast_to(jnp.arange(2, dtype=chunks.dtype)[:, None], (count, 2, at_once))
    tables = jnp.concatenate([chunks.reshape(count, at_once, -1).swapaxes(1, 2), ends], 1)
    zeros = height * width * channels
    pixels, inside = cpu_ops.reads((height, width), size, 2)
    places = pixels[:, None] * channels + np.arange(channels)[:, None, None]
    places = np.concatenate(np.where(inside[:, None], places, zeros))
    return tables, np.concatenate([places, np.full_like(places[:1], zeros + 1)])


def _unpool(gradient: jax.Array, winner: jax.Array, sides: cpu_ops.Shape) -> jax.Array:
    """Sends each window's gradient, [P * n, F], to its winner among [H' * W' * n, F]."""
    filters = gradient.shape[1]
    gradient = view(gradient, *winner.shape)
    spread: Any = sum(
        jnp.where(take(winner, window) == tap[:, None].astype(np.int8), take(gradient, window), 0)
        for window, tap in cpu_ops.readers(sides, _POOL, 2)
    )
    return view(spread, -1, filters)


def _pooled_sides(chunks: jax.Array) -> cpu_ops.Shape:
    return tuple(math.ceil(side / 4) for side in chunks.shape[2:4])
