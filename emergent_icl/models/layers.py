"""Layers that keep float32 parameters and statistics whatever precision they compute in."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl.models import ops
from emergent_icl.models.rows import Rows

_DECAY = 0.9  # Of batch norm's running statistics.

Hook = Callable[[str, jax.Array], jax.Array]  # Sees a named activation, and may replace it.
Initializer = hk.initializers.Initializer


def unchanged(x: jax.Array) -> jax.Array:
    return x


@dataclasses.dataclass(frozen=True)
class Mode:
    """How one forward pass runs.

    Attributes:
      training: Whether an update follows. Batch norm then uses the statistics of this batch.
      average: Averages over the devices that share the batch.
      dropout_keys: One key per sequence. Without them there is no dropout.
      hook: Is called on every named activation.
      fixed_norms: The encoder runs as in evaluation, even in a training pass.
      wanted: The activations asked for by name. Costly ones exist only if they are.
      modules: While initialising, is filled with the module of each parameter's path.
      store: The task's arrays that stay on the device.

    Example:
      def embed(self, mode, batch):
          return mode.tap("values", ends.linear_in(self.config, batch.values))
    """

    training: bool = False
    average: ops.Average = unchanged
    dropout_keys: jax.Array | None = None
    hook: Hook | None = None
    fixed_norms: bool = False
    wanted: Collection[str] = ()
    modules: dict[str, str] | None = None
    store: Any = None

    def tap(self, name: str, x: jax.Array) -> jax.Array:
        """Names an activation, so that hooks and metrics can see it and `run.patch` can set it.

        Args:
          name: The activation's.
          x: Its value, with a row for each sequence.

        Returns:
          `x`, or what a hook has put in its place. Go on with this result.

        Example:
          gate = mode.tap("gate", jax.nn.sigmoid(x))
        """
        return self.hook(name, x) if self.hook else x

    def module(self, name: str) -> contextlib.AbstractContextManager:
        """Groups parameters, for settings such as `optimizer.module_rates` that name a module.

        Args:
          name: A module, such as `encoder` or `head`. Of nested contexts, the innermost counts.

        Returns:
          A context. The parameters that are made inside it belong to that module.

        Example:
          with mode.module("encoder"):
              tokens = hk.Linear(width)(batch.values)
        """
        modules = self.modules
        if modules is None:
            return contextlib.nullcontext()

        def create(
            next_creator: Callable[..., jax.Array],
            shape: Sequence[int],
            dtype: Any,
            init: Initializer,
            context: hk.GetterContext,
        ) -> jax.Array:
            modules[context.full_name] = name
            return next_creator(shape, dtype, init)

        return hk.custom_creator(create)

    def dropout(self, x: jax.Array, rate: float, site: int, rows: Rows) -> jax.Array:
        """Applies dropout to `x`, which is those `rows` of [B, S, D].

        A token's mask is the same whichever other rows are computed. `site` numbers the uses of
        dropout in a model.
        """
        if self.dropout_keys is None or not rate:
            return x
        mask = ops.dropout_mask(self.dropout_keys, site, 1 - rate, (rows.length, x.shape[-1]))
        return jnp.where(rows.pick(mask), x / (1 - rate), 0)


def compute_dtype(x: jax.Array, parameter: jax.Array) -> jnp.dtype:
    """Returns bfloat16 for an input of that type, and otherwise the wider type of the two."""
    if x.dtype == jnp.bfloat16:
        return x.dtype
    return jnp.result_type(x, parameter)


@dataclasses.dataclass
class Linear(hk.Module):
    width: int
    init: Initializer | None = None
    name: str | None = None
    bias: bool = True

    def __call__(self, x: jax.Array) -> jax.Array:
        init = self.init or hk.initializers.VarianceScaling(1.0, "fan_in")
        weight = hk.get_parameter("weight", (x.shape[-1], self.width), init=init)
        dtype = compute_dtype(x, weight)
        y = ops.matmul(x.reshape(-1, x.shape[-1]).astype(dtype), weight.astype(dtype))
        if self.bias:
            y += hk.get_parameter("bias", (self.width,), init=jnp.zeros).astype(dtype)
        return y.reshape(*x.shape[:-1], self.width)


def initializer(config: ConfigDict, default: Initializer, factor: float = 1.0) -> Initializer:
    """Returns `default`, or if `model.initial_std` is set, a normal of `factor` times that."""
    if config.initial_std:
        return hk.initializers.RandomNormal(factor * config.initial_std)
    return default


def dense(config: ConfigDict, width: int, name: str, to_residual: bool = False) -> Linear:
    """Returns a linear map under the model's settings.

    With `to_residual`, `model.initial_std` is divided by sqrt(2 * layers), as in GPT-2.
    """
    factor = (2 * config.layers) ** -0.5 if to_residual else 1.0
    init = initializer(config, hk.initializers.VarianceScaling(1.0, "fan_in"), factor)
    return Linear(width, init, name, config.biases)


class LayerNorm(hk.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = hk.get_parameter("scale", x.shape[-1:], init=jnp.ones)
        offset = hk.get_parameter("offset", x.shape[-1:], init=jnp.zeros)
        rows = ops.at_least_float32(x).reshape(-1, len(scale))
        y = ops.multiply(ops.standardize(rows, centre=True), scale)
        return (y.reshape(x.shape) + offset).astype(compute_dtype(x, scale))


@dataclasses.dataclass
class BatchNorm(hk.Module):
    """Batch norm of [N, H, W, C] over the whole batch, with debiased running statistics."""

    channels: int
    mode: Mode
    name: str | None = None
    zero_scale: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = ops.at_least_float32(x)
        gain, shift = self.gain_and_shift(lambda: ops.channel_moments(wide, self.mode.average))
        return ops.scale_and_shift(wide, gain, shift).astype(x.dtype)

    @hk.name_like("__call__")
    def gain_and_shift(
        self, batch_moments: Callable[[], tuple[jax.Array, jax.Array]]
    ) -> tuple[jax.Array, jax.Array]:
        """Returns what the norm does to each channel. Only training calls `batch_moments`."""
        shape = (self.channels,)
        scale = hk.get_parameter("scale", shape, init=jnp.zeros if self.zero_scale else jnp.ones)
        offset = hk.get_parameter("offset", shape, init=jnp.zeros)
        running = hk.get_state("moments", (2, *shape), scale.dtype, init=jnp.zeros)
        weight = hk.get_state("weight", (), scale.dtype, init=jnp.zeros)  # 1 - decay ** updates.
        if self.mode.training:
            mean, variance = batch_moments()
            hk.set_state("moments", _DECAY * running + (1 - _DECAY) * jnp.stack([mean, variance]))
            hk.set_state("weight", _DECAY * weight + (1 - _DECAY))
        else:
            mean, variance = running / jnp.where(weight > 0, weight, 1)
            variance = jnp.where(weight > 0, variance, 1)  # Before the first step.
        gain = scale * jax.lax.rsqrt(variance + ops.EPSILON)
        return gain, offset - mean * gain
