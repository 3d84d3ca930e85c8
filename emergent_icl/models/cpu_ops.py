"""The ResNet's operations, arranged for XLA's CPU back end. Each equals its stock version.

The residual groups have as few as 4 channels, too few to fill a vector register, so activations
lie as [C, H, W, N], with the images innermost. The stem's output, by far the largest array, is
made and consumed a few images at a time, while it is still in the processor's cache.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from emergent_icl.models.layers import BatchNorm, wide

_CHUNK_PIXELS = 2 * 105 * 105
_STEM = 7  # The side of the stem's kernel.
# Stops XLA from fusing an array into its readers, where it would be gathered element by element.
_materialize = jax.lax.optimization_barrier


def convolve(x: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    """A SAME convolution of [C, H, W, N], as one matrix product."""
    size, _, _, outputs = weight.shape
    patches = jnp.concatenate(_windows(x, size, stride, 0))
    y = weight.reshape(-1, outputs).T.astype(x.dtype) @ patches.reshape(len(patches), -1)
    return y.reshape(outputs, *patches.shape[1:])


def stem(images: jax.Array, weight: jax.Array, norm: BatchNorm, then: jax.Array) -> jax.Array:
    """`resnet._stem`, from [N, H, W, C] to [C, H, W, N]. It gives no gradient to the images.

    The convolution is linear, so its output's mean and variance follow from those of the image
    patches. Knowing them first lets the norm fold into the kernel, and ReLU follow the pooling.
    """
    count, height, width, _ = images.shape
    at_once = math.gcd(count, max(1, _CHUNK_PIXELS // (height * width)))
    chunks = wide(images).reshape(-1, at_once, *images.shape[1:])

    def moments() -> tuple[jax.Array, jax.Array]:
        centre = norm.mode.average(chunks.mean())  # Keeps the covariance from cancelling.

        def patch_moments(chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
            patches = _patches(chunk) - centre
            return patches.mean(1), patches @ patches.T / patches.shape[1]

        mean, product = (norm.mode.average(m.mean(0)) for m in jax.lax.map(patch_moments, chunks))
        matrix = weight.reshape(len(mean), -1)
        variance = ((product - jnp.outer(mean, mean)) @ matrix * matrix).sum(0)
        return (mean + centre) @ matrix, jnp.maximum(variance, 0)

    gain, shift = norm.affine(moments)
    folded = weight * gain
    y = jax.lax.map(lambda chunk: _pool_chunk(chunk, folded, shift, then[0, 0]), chunks)
    return y.reshape(count, *y.shape[2:]).transpose(3, 1, 2, 0).astype(images.dtype)


@jax.custom_vjp
def _pool_chunk(images: Any, weight: Any, shift: Any, then: Any) -> jax.Array:
    return _forward(images, weight, shift, then)[0]


def _forward(images: Any, weight: Any, shift: Any, then: Any) -> tuple[jax.Array, Any]:
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(images, weight, (2, 2), "SAME", dimension_numbers=layout)
    windows = _windows(y, 3, 2, -jnp.inf)
    best = functools.reduce(jnp.maximum, windows)
    winner = jnp.zeros(best.shape, jnp.int32)  # 4 * row + column, within the 3x3 window.
    for index in range(1, 9):
        winner = jnp.where(windows[index] == best, 4 * (index // 3) + index % 3, winner)
    x = jax.nn.relu(best + shift)
    return x @ then, (images, weight, then, x, winner.astype(jnp.int8))


def _backward(saved: Any, gradient: jax.Array) -> tuple[None, jax.Array, jax.Array, jax.Array]:
    images, weight, then, x, winner = saved
    pooled = jnp.where(x > 0, gradient @ then.T, 0)
    spread = _unpool(pooled, winner, *(_halved(side) for side in images.shape[1:3]))
    of_weight = _patches(images) @ spread.reshape(-1, x.shape[-1])
    of_then = jnp.einsum("nhwi,nhwo->io", x, gradient)
    return None, of_weight.reshape(weight.shape), pooled.sum((0, 1, 2)), of_then


_pool_chunk.defvjp(_forward, _backward)


def _unpool(gradient: jax.Array, winner: jax.Array, height: int, width: int) -> jax.Array:
    """Sends each window's gradient to its winner, by gathering: XLA's scatter is slow.

    Each 2x2 cell of the padded input lies in four windows: the one that starts there, and those
    that start a cell above, a cell to the left, or both.
    """
    border = ((0, 0), (1, 1), (1, 1), (0, 0))
    gradient, winner = (jnp.pad(a, border)[:, :, None, :, None] for a in (gradient, winner))
    place = jnp.array([[0, 1], [4, 5]], jnp.int8).reshape(2, 1, 2, 1)
    here, before = slice(1, None), slice(-1)
    cells = sum(
        jnp.where(winner[:, i, :, j] == place + down + right, gradient[:, i, :, j], 0)
        for i, down in ((here, 0), (before, 8))
        for j, right in ((here, 0), (before, 2))
    )
    count, tall, _, broad, _, channels = jnp.shape(cells)
    top, left = _padding(height, 3, 2)[0], _padding(width, 3, 2)[0]
    padded = _materialize(cells).reshape(count, 2 * tall, 2 * broad, channels)
    return padded[:, top : top + height, left : left + width]


def _patches(images: jax.Array) -> jax.Array:
    """Returns what the stem's kernel sees, as [7 * 7 * C, outputs]."""
    count, height, width, channels = images.shape
    tall, broad, margin = _halved(height), _halved(width), _STEM // 2
    top, left = _padding(height, _STEM, 2)[0], _padding(width, _STEM, 2)[0]
    bottom, right = 2 * (tall + margin) - height - top, 2 * (broad + margin) - width - left
    padded = jnp.pad(images, ((0, 0), (top, bottom), (left, right), (0, 0)))
    # Parting even from odd rows and columns turns 49 strided reads into contiguous ones.
    phases = padded.reshape(count, tall + margin, 2, broad + margin, 2, channels)
    phases = _materialize(phases.transpose(2, 4, 5, 0, 1, 3))
    offsets = [(i, j) for i in range(_STEM) for j in range(_STEM)]
    taps = [phases[i % 2, j % 2, :, :, i // 2 :, j // 2 :][..., :tall, :broad] for i, j in offsets]
    return jnp.stack(taps).reshape(len(offsets) * channels, -1)


def _windows(x: jax.Array, size: int, stride: int, fill: float) -> list[jax.Array]:
    """Returns, for each place in a SAME window over axes 1 and 2, the values it passes over."""
    first, height, width, last = x.shape
    border = ((0, 0), _padding(height, size, stride), _padding(width, size, stride), (0, 0))
    x = jnp.pad(x, border, constant_values=fill)
    tall, broad = x.shape[1] - size + 1, x.shape[2] - size + 1
    return [
        jax.lax.slice(x, (0, i, j, 0), (first, i + tall, j + broad, last), (1, stride, stride, 1))
        for i in range(size)
        for j in range(size)
    ]


def _padding(length: int, size: int, stride: int) -> tuple[int, int]:
    return jax.lax.padtype_to_pads((length,), (size,), (stride,), "SAME")[0]


def _halved(length: int) -> int:
    return (length + 1) // 2
