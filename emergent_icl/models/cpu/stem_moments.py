"""The statistics of the stem's convolution, found from the images before convolving them."""

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models import ops
from emergent_icl.models.cpu import convolution
from emergent_icl.models.cpu.convolution import take
from emergent_icl.models.cpu.xla import view

_STRIP = 24  # The width of a strip of the images, in pixels.


def stem_moments(
    images: jax.Array, weight: jax.Array, average: ops.Average
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and variance of the convolution's output, without computing it.

    The variance is that within the mean image, plus that of the images about the mean image.
    """
    size, _, _, filters = weight.shape
    matrix = weight.transpose(2, 0, 1, 3).reshape(-1, filters)
    typical = average(images.mean(0))
    patches = convolution.patches(typical.transpose(2, 0, 1)[..., None], size, 2)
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
    columns = convolution.tap_places(width, size, 2)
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
        """Sums the products of one row of pixels with itself and with the rows below it.

        The axes are the lower tap's column, the upper tap's column, the gap between their rows,
        the lower tap's channel and the upper tap's channel.
        """
        band = jax.lax.dynamic_slice_in_dim(x, row, size, 1)
        products = band.reshape(len(x), -1, count) @ band[:, 0].mT
        products = products.reshape(len(x), size, side, channels, side, channels)
        products = products.transpose(0, 2, 4, 1, 3, 5).reshape(-1, size * channels**2)
        seen = jnp.where(inside[..., None], take(products, pairs).reshape(*pairs.shape, -1), 0)
        return seen.sum(2).reshape(size, size, size, channels, channels)

    sees = (convolution.tap_places(height, size, 2)[..., None] == np.arange(height)).any(1)
    # The form is symmetric, so each pair of different kernel rows is computed once and doubled.
    gaps = np.stack([np.eye(size, k=gap) * (2 if gap else 1) for gap in range(size)])
    counts = np.einsum("ih,gik->ikhg", sees, gaps).astype(x.dtype)
    sums = jnp.einsum("ikhg,hljgba->aijbkl", counts, jax.lax.map(along, jnp.arange(height)))
    return sums.reshape(channels * size * size, -1)
