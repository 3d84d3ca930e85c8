"""Optax optimisers and learning-rate schedules."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

# Each gives a direction. Clipping, weight decay and the learning rate are added around it.
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "adam": optax.scale_by_adam,
    "adabelief": optax.scale_by_belief,
    "adagrad": optax.scale_by_rss,
    "lion": optax.scale_by_lion,
    "momentum": lambda: optax.trace(0.9),
    "rmsprop": optax.scale_by_rms,
    "sgd": optax.identity,
}
# The share of the peak rate after warm-up, from step / warmup_steps. None depends on `steps`, so
# an extended run equals one that was longer from the start.
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "inverse_sqrt": jax.lax.rsqrt,
    "constant": jnp.ones_like,
}
MODULES = ("encoder", "labels", "attention", "mlp", "recurrent", "head")


def schedule(config: ConfigDict) -> optax.Schedule:
    def rate(updates_done: Any) -> jax.Array:
        progress = jnp.asarray(updates_done + 1, float) / max(config.warmup_steps, 1)
        return config.learning_rate * jnp.minimum(progress, SCHEDULES[config.schedule](progress))

    return rate


def build(config: ConfigDict) -> optax.GradientTransformation:
    optimizer = config.optimizer
    decayed = set(optimizer.decay_modules) - ({"encoder"} if config.model.frozen_encoder else set())

    def mask(params: hk.Params) -> Any:
        return hk.data_structures.map(
            lambda module, _, value: value.ndim > 1 and module_of(module) in decayed, params
        )

    # The names are keys in checkpoints.
    stages = []
    if optimizer.clip_norm:
        stages.append(("clip", optax.clip_by_global_norm(optimizer.clip_norm)))
    stages.append(("direction", OPTIMIZERS[optimizer.name]()))
    if optimizer.weight_decay:
        stages.append(("decay", optax.add_decayed_weights(optimizer.weight_decay, mask)))
    return optax.named_chain(*stages, ("rate", optax.scale_by_learning_rate(schedule(optimizer))))


def module_of(path: str) -> str:
    """Says which of MODULES a Haiku module belongs to. Learned positions count as attention."""
    for module in ("encoder", "labels", "head", "recurrent"):
        if path.startswith(module):
            return module
    return "mlp" if "mlp" in path else "attention"
