"""The paper's image encoder: a small bottleneck ResNet."""

import dataclasses

import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl.models.layers import BatchNorm, Linear, Mode, wide

CHANNELS = (16, 32, 32, 64)
STRIDES = (1, 2, 2, 2)
STEM_CHANNELS = 64
BOTTLENECK = 4


def kernel(name: str, size: int, inputs: int, outputs: int) -> jax.Array:
    init = hk.initializers.TruncatedNormal((size * size * inputs) ** -0.5)
    with hk.name_scope(name):
        return hk.get_parameter("weight", (size, size, inputs, outputs), init=init)


def convolve(x: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, weight.astype(x.dtype), (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def resnet(config: ConfigDict, mode: Mode, x: jax.Array) -> jax.Array:
    with hk.name_scope("stem"):
        x = convolve(x, kernel("conv", 7, x.shape[-1], STEM_CHANNELS), 2)
        x = jax.nn.relu(BatchNorm(STEM_CHANNELS, mode, "norm")(x))
        x = hk.max_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    return x.mean((1, 2))
