"""A faster form of the residual groups' convolution.

The groups have as few as 4 channels, too few to fill a vector register, so activations lie as
[C, H, W, N], with the images innermost. Windows are read, and their gradients returned, by
gathering whole rows: XLA's pads and scatters are slow.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models.cpu.xla import barrier, view

Shape = tuple[int, ...]


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves by one matrix product. The kernel's sides must be odd."""
    return swap_layout(_convolve(swap_layout(images), kernel.astype(images.dtype), stride))


def swap_layout(x: jax.Array) -> jax.Array:
    """Turns the model's [N, H, W, C] into [C, H, W, N], or back.

    One form's swap and the next form's cancel when they are compiled, so nothing is moved.
    """
    return x.swapaxes(0, 3)


def take(x: jax.Array, places: np.ndarray, axis: int = 0) -> jax.Array:
    """Gathers along `axis` at the flattened `places`, which must be in bounds."""
    index = (slice(None),) * axis + (places.ravel(),)
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def tap_places(length: int, size: int, stride: int) -> np.ndarray:
    """Returns where each tap of each SAME window lies along one axis, as [taps, windows].

    >>> tap_places(5, 3, 2).tolist()
    [[-1, 1, 3], [0, 2, 4], [1, 3, 5]]
    """
    ((before, _),) = jax.lax.padtype_to_pads((length,), (size,), (stride,), "SAME")
    return np.arange(size)[:, None] + np.arange(0, length, stride) - before


def reads(sides: Shape, size: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixel that each tap of each window reads, and whether it is inside the image.

    Both are [taps, H', W']. A tap outside the image gets the nearest pixel.
    """
    height, width = sides
    rows = tap_places(height, size, stride)[:, None, :, None]
    columns = tap_places(width, size, stride)[None, :, None, :]
    pixels = np.ravel_multi_index((rows, columns), sides, mode="clip")
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return np.concatenate(pixels), np.concatenate(inside)


def readers(sides: Shape, size: int, stride: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Inverts `reads`, in as many rounds as windows can share a pixel.

    Each round gives, for every pixel, one window that reads it and the tap by which it does, or
    a tap of -1 if there is no further window.
    """
    pixels, inside = reads(sides, size, stride)
    taps = np.arange(size * size).reshape(size, size)
    for i, j in itertools.product(range(0, size, stride), repeat=2):
        window = np.zeros(math.prod(sides), int)
        tap = np.full(math.prod(sides), -1)
        for one in taps[i : i + stride, j : j + stride].flat:  # No two of these share a pixel.
            read = pixels[one][inside[one]]
            window[read] = np.flatnonzero(inside[one])
            tap[read] = one
        yield window, tap


def patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Returns what each tap of a SAME kernel sees of [C, H, W, N], as [C * taps, H' * W' * N]."""
    channels, height, width, count = x.shape
    if size > 1 or stride > 1:
        pixels, inside = reads((height, width), size, stride)
        places = np.arange(channels)[:, None] * height * width + pixels.ravel()
        x = _take_or_zero(view(x, -1, count), places, np.tile(inside.ravel(), channels))
    return view(x, channels * size * size, -1)


def _unpatch(gradient: jax.Array, shape: Shape, size: int, stride: int) -> jax.Array:
    """The transpose of `patches`: each pixel gathers from the taps that saw it."""
    channels, height, width, count = shape
    rows = view(gradient, -1, count)
    windows = gradient.shape[1] // count
    first_tap = np.arange(channels)[:, None] * size * size
    terms = [
        _take_or_zero(rows, (first_tap + tap) * windows + window, np.tile(tap >= 0, channels))
        for window, tap in readers((height, width), size, stride)
    ]
    return view(functools.reduce(jnp.add, terms), *shape)


def _take_or_zero(rows: jax.Array, places: np.ndarray, wanted: np.ndarray) -> jax.Array:
    return jnp.where(wanted[:, None], take(rows, places.clip(0)), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    _, height, width, count = x.shape
    size, _, _, outputs = weight.shape
    matrix = barrier(weight.transpose(3, 2, 0, 1).reshape(outputs, -1))
    y = matrix @ patches(x, size, stride)
    return view(y, outputs, math.ceil(height / stride), math.ceil(width / stride), count)


def _convolve_backward(
    stride: int, saved: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    size, _, inputs, outputs = weight.shape
    if stride == 1:  # The gradient's patches serve both results, so those of x need not be kept.
        seen = patches(gradient, size, 1)
        of_weight = barrier(jnp.inner(seen, view(x, inputs, -1))).reshape(
            outputs, size, size, inputs
        )
        matrix = barrier(weight[::-1, ::-1].transpose(2, 3, 0, 1).reshape(inputs, -1))
        return view(matrix @ seen, *x.shape), of_weight.transpose(1, 2, 3, 0)[::-1, ::-1]
    gradient = view(gradient, outputs, -1)
    of_weight = barrier(jnp.inner(patches(x, size, stride), gradient))
    matrix = barrier(weight.transpose(2, 0, 1, 3).reshape(-1, outputs))
    of_x = _unpatch(matrix @ gradient, x.shape, size, stride)
    return of_x, of_weight.reshape(inputs, size, size, outputs).transpose(1, 2, 0, 3)


_convolve.defvjp(lambda x, w, stride: (_convolve(x, w, stride), (x, w)), _convolve_backward)
