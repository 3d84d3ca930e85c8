"""A faster form of the ResNet's stem.

The convolution's output, by far the largest array, is made and consumed a chunk of images at a
time, while it is still in the processor's cache.

Shapes: K chunks of n images, P pooled pixels, F filters.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models import ops, resnet
from emergent_icl.models.cpu import convolution
from emergent_icl.models.cpu.convolution import swap_layout, take
from emergent_icl.models.cpu.stem_moments import stem_moments
from emergent_icl.models.cpu.xla import barrier, divisor, view
from emergent_icl.models.layers import BatchNorm

Arrays = tuple[jax.Array, ...]

_CHUNK_PIXELS = 16 * 21 * 21
_CHUNK_IMAGES = 4  # Large images still come this many at a time: fewer make rows too short.
_POOL = 3
# The pool's nine taps. One outside the image reads the nearest pixel, and so ties with the tap that
# lies on that pixel. In this order the inside tap comes first, and wins.
_CENTRE, *_AROUND = (4, 1, 3, 5, 7, 0, 2, 6, 8)
_NO_TAP = _POOL * _POOL


def stem(
    images: jax.Array, stem_kernel: jax.Array, norm: BatchNorm, next_kernels: Sequence[jax.Array]
) -> list[jax.Array]:
    """Folds the norm into the kernel, and pools before the ReLU.

    The convolution is linear, so its output's mean and variance follow from those of the image
    patches, and can be known before it is computed.
    """
    count, height, width, _ = images.shape
    pixels = ops.at_least_float32(images)
    gain, shift = norm.gain_and_shift(lambda: stem_moments(pixels, stem_kernel, norm.mode.average))
    at_once = divisor(count, max(_CHUNK_IMAGES, _CHUNK_PIXELS // (height * width)))
    chunks = pixels.reshape(-1, at_once, *images.shape[1:])
    after = jnp.concatenate(next_kernels, -1)[0, 0]
    y = _folded(chunks, stem_kernel * gain, shift, after)
    y = view(y, -1, *_pooled_sides(chunks), count).astype(images.dtype)
    ends = np.cumsum([kernel.shape[-1] for kernel in next_kernels])
    return [swap_layout(part) for part in jnp.split(y, ends[:-1])]


@jax.custom_vjp
def _folded(chunks: jax.Array, weight: jax.Array, shift: jax.Array, after: jax.Array) -> jax.Array:
    """Convolution, max-pool, `shift`, ReLU and the matrix `after`.

    It maps [K, n, H, W, C] to [C, P * K * n].
    """

    def one(images: jax.Array) -> jax.Array:
        pooled, _ = _pool(images, weight, shift)
        return jnp.inner(barrier(after.T), view(pooled, -1, len(shift)))

    y = view(jax.lax.map(one, chunks), len(chunks), -1, chunks.shape[1])
    return view(y.swapaxes(0, 1), after.shape[1], -1)


def _forward(
    chunks: jax.Array, weight: jax.Array, shift: jax.Array, after: jax.Array
) -> tuple[jax.Array, Arrays]:
    """As `_folded`, and keeps the ReLU's output and the pool's winners for the gradient."""

    def write(x: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        pooled, winners = _pool(chunks[index], weight, shift)
        x = jax.lax.dynamic_update_index_in_dim(x, pooled, index, 1, allow_negative_indices=False)
        return x, winners

    x = jnp.zeros((math.prod(_pooled_sides(chunks)), *chunks.shape[:2], len(shift)), chunks.dtype)
    x, winners = jax.lax.scan(write, x, jnp.arange(len(chunks)))
    x = x.reshape(-1, len(shift))
    winners = view(winners, *winners.shape[:2], -1)
    return jnp.inner(barrier(after.T), x), (chunks, weight, shift, after, x, winners)


def _pool(images: jax.Array, weight: jax.Array, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns what leaves the ReLU, and the tap of the pool that it came from, as [P, n, F]."""
    border = jax.lax.padtype_to_pads(images.shape[1:3], weight.shape[:2], (2, 2), "SAME")
    padded = jnp.pad(images, ((0, 0), *border, (0, 0)))
    padded = view(padded, *padded.shape)  # Or XLA leaves it to the convolution, which is slower.
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(padded, weight, (2, 2), "VALID", dimension_numbers=layout)
    pixels, _ = convolution.reads(y.shape[1:3], _POOL, 2)

    def largest(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        best = take(y, pixels[_CENTRE], 1)
        winner = jnp.int32(_CENTRE)
        for tap in _AROUND:
            value = take(y, pixels[tap], 1)
            better = value > best
            best = jnp.where(better, value, best)
            winner = jnp.where(better, tap, winner)
        return best.swapaxes(0, 1) + shift, winner.swapaxes(0, 1)

    # XLA gives a fused loop only one output, so the maxima and their taps come from two loops. The
    # view keeps XLA from merging the two, which would copy out every window.
    shape = (len(images), -1, len(shift))
    pooled, _ = largest(y.reshape(shape))
    best, winner = largest(view(y, *shape))
    return jax.nn.relu(pooled), jnp.where(best > 0, winner, _NO_TAP).astype(jnp.int8)


def _backward(saved: Arrays, gradient: jax.Array) -> tuple[jax.Array, ...]:
    chunks, weight, shift, after, x, winners = saved
    tables, places = _patch_tables(chunks, len(weight))
    parts = view(gradient, len(gradient), -1, *chunks.shape[:2]).transpose(2, 1, 3, 0)
    back = barrier(after.T)

    def add(total: jax.Array, chunk: Arrays) -> tuple[jax.Array, None]:
        table, part, winner = chunk
        spread = _unpool(part.reshape(-1, len(back)) @ back, winner, places.shape[1:])
        patches = take(view(table, *table.shape), places)
        return total + view(patches, len(places), -1) @ spread, None

    total = jnp.zeros((len(places), weight.shape[-1]), x.dtype)
    total, _ = jax.lax.scan(add, total, (tables, parts, winners))

    def plain(chunks: jax.Array) -> jax.Array:
        images = chunks.reshape(-1, *chunks.shape[2:])
        with ops.using({}):
            (y,) = resnet.stem(images, weight, lambda y: y + shift, [after[None, None]])
        return swap_layout(y).reshape(gradient.shape)

    (of_chunks,) = jax.vjp(plain, chunks)[1](gradient)  # Compiled only if something uses it.
    return of_chunks, total[:-1].reshape(weight.shape), total[-1], barrier(gradient @ x).T


_folded.defvjp(_forward, _backward)


def _patch_tables(chunks: jax.Array, size: int) -> tuple[jax.Array, np.ndarray]:
    """Returns each chunk as [rows, n], and the rows that make its patches, [taps * C + 1, H', W'].

    After the pixels come a row of zeros, for the padding, and a row of ones, for the shift.
    """
    count, at_once, height, width, channels = chunks.shape
    ends = jnp.broadcast_to(jnp.arange(2, dtype=chunks.dtype)[:, None], (count, 2, at_once))
    tables = jnp.concatenate([chunks.reshape(count, at_once, -1).swapaxes(1, 2), ends], 1)
    zeros = height * width * channels
    pixels, inside = convolution.reads((height, width), size, 2)
    places = pixels[:, None] * channels + np.arange(channels)[:, None, None]
    places = np.concatenate(np.where(inside[:, None], places, zeros))
    return tables, np.concatenate([places, np.full_like(places[:1], zeros + 1)])


def _unpool(gradient: jax.Array, winner: jax.Array, sides: convolution.Shape) -> jax.Array:
    """Sends each window's gradient, [P * n, F], to its winner among [H' * W' * n, F]."""
    filters = gradient.shape[1]
    gradient = view(gradient, *winner.shape)
    terms = [
        jnp.where(take(winner, window) == tap[:, None].astype(np.int8), take(gradient, window), 0)
        for window, tap in convolution.readers(sides, _POOL, 2)
    ]
    return view(functools.reduce(jnp.add, terms), -1, filters)


def _pooled_sides(chunks: jax.Array) -> convolution.Shape:
    return tuple(math.ceil(side / 4) for side in chunks.shape[2:4])
