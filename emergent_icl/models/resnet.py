"""The paper's image encoder: a small bottleneck ResNet. Activations are [N, H, W, C]."""

from collections.abc import Callable, Sequence

import haiku as hk
import jax
from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.models import ops
from emergent_icl.models.layers import BatchNorm, Mode

BOTTLENECK = 4  # A block's inner convolution has this many times fewer channels.
_STEM_CHANNELS = 64
_CHANNELS = (16, 32, 32)  # Of each group. A fourth has the model's width, 64 in the paper.
_STRIDES = (1, 2, 2, 2)


def resnet(config: ConfigDict, mode: Mode, images: jax.Array) -> jax.Array:
    """Maps images [N, H, W, C] to [N, width]."""
    require(
        config.width >= BOTTLENECK,
        f"model.width={config.width} is too narrow for the ResNet's bottleneck. Use 4 or more.",
    )
    with hk.name_scope("stem"):
        stem_kernel = kernel("conv", 7, images.shape[-1], _STEM_CHANNELS)
        stem_norm = BatchNorm(_STEM_CHANNELS, mode, "norm")

    x = images
    inputs = _STEM_CHANNELS
    for group, (channels, stride) in enumerate(zip((*_CHANNELS, config.width), _STRIDES)):
        with hk.name_scope(f"group{group}"):
            with hk.name_scope("block0"):  # It changes the shape, so its shortcut is a convolution.
                squeeze = kernel("conv0", 1, inputs, channels // BOTTLENECK)
                project = kernel("shortcut_conv", 1, inputs, channels)
                if group == 0:
                    squeezed, shortcut = stem(images, stem_kernel, stem_norm, [squeeze, project])
                else:
                    squeezed = ops.convolve(x, squeeze, 1)
                    shortcut = ops.convolve(x, project, stride)
                shortcut = BatchNorm(channels, mode, "shortcut_norm")(shortcut)
                x = jax.nn.relu(shortcut + residual(mode, squeezed, channels, stride))
            with hk.name_scope("block1"):
                squeeze = kernel("conv0", 1, channels, channels // BOTTLENECK)
                x = jax.nn.relu(x + residual(mode, ops.convolve(x, squeeze, 1), channels, 1))
        if f"group{group}" in mode.wanted:
            x = mode.tap(f"group{group}", x)
        inputs = channels
    return ops.at_least_float32(x).mean((1, 2)).astype(x.dtype)


@ops.replaceable
def stem(
    images: jax.Array,
    stem_kernel: jax.Array,
    norm: Callable[[jax.Array], jax.Array],
    next_kernels: Sequence[jax.Array],
) -> list[jax.Array]:
    """Convolution, batch norm, ReLU and max-pool, and then each of `next_kernels` separately.

    Those 1x1 convolutions belong to the first block. They are applied here so that a faster form
    need not hold the stem's output, which is the largest array of the model.
    """
    x = ops.max_pool(jax.nn.relu(norm(ops.convolve(images, stem_kernel, 2))))
    return [ops.convolve(x, next_kernel, 1) for next_kernel in next_kernels]


def residual(mode: Mode, squeezed: jax.Array, channels: int, stride: int) -> jax.Array:
    """The branch of a bottleneck block, from after its first 1x1 convolution."""
    narrow = squeezed.shape[-1]
    x = jax.nn.relu(BatchNorm(narrow, mode, "norm0")(squeezed))
    x = ops.convolve(x, kernel("conv1", 3, narrow, narrow), stride)
    x = jax.nn.relu(BatchNorm(narrow, mode, "norm1")(x))
    x = ops.convolve(x, kernel("conv2", 1, narrow, channels), 1)
    return BatchNorm(channels, mode, "norm2", zero_scale=True)(x)


def kernel(name: str, side: int, inputs: int, outputs: int) -> jax.Array:
    init = hk.initializers.TruncatedNormal((side * side * inputs) ** -0.5)
    with hk.name_scope(name):
        return hk.get_parameter("weight", (side, side, inputs, outputs), init=init)
