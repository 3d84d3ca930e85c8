"""Hooks: functions that see a named activation of the forward pass, and replace it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl.errors import choose, require, suggestion
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import ENCODER, ENCODERS, Inputs, Network, Weights, linear
from emergent_icl.models.resnet import resnet
from emergent_icl.settings import declare
from emergent_icl.settings.declarations import NEEDS_PLUGIN

Hooks = Mapping[str, Callable[..., Any]]  # Activation name -> f(x) or f(x, view).

# Users add their own here. A run that names one has it in training, evaluation and analysis.
HOOKS: dict[str, Hooks] = {}

declare("hooks", (), "Entries of `HOOKS` that replace activations throughout", choices=HOOKS)


@dataclasses.dataclass(frozen=True)
class View:
    """What a hook, a loss or a metric can see.

    Attributes:
      config: The settings of the current stage.
      step: How many steps are done.
      batch: The sequences on this device: `classes`, `exemplars`, `labels` and random `keys`.
      training: Whether this pass is followed by an update.
      activations: Those computed so far, after their hooks.
    """

    config: ConfigDict
    step: Any
    batch: Any
    training: bool
    params: hk.Params
    activations: dict[str, jax.Array] = dataclasses.field(default_factory=dict)


def of(config: ConfigDict) -> list[Hooks]:
    return [choose(HOOKS, name, "hooks", f" {NEEDS_PLUGIN}") for name in config.hooks]


def reach_encoder(config: ConfigDict, more: Iterable[str] = ()) -> bool:
    """Whether someone may look inside the encoder, which then cannot be run ahead of the rest."""
    names = [*more, *(name for hooks in of(config) for name in hooks)]
    if ENCODERS.get(config.model.encoder) not in (linear, resnet):  # A user's may tap unasked.
        return bool(names or config.metrics)
    return any(name.startswith(ENCODER) for name in names)


def forward(
    network: Network,
    weights: Weights,
    inputs: Inputs,
    view: View,
    mode: Mode,
    every: bool = False,
    extra: Hooks | None = None,
    record: bool = False,
) -> tuple[jax.Array, hk.State]:
    """Calls the network under the run's hooks, then `extra`. Either, or `record`, fills `view`."""
    layers = [*of(view.config), extra or {}]
    for hooks in layers:
        require(
            isinstance(hooks, Mapping) and all(map(callable, hooks.values())),
            f"Hooks must map activations' names to functions, not {hooks!r}.",
        )
    wanted = [name for hooks in layers for name in hooks]

    def hook(name: str, x: jax.Array) -> jax.Array:
        for function in (hooks[name] for hooks in layers if name in hooks):
            x = _replacement(name, function, x, view)
        view.activations[name] = x
        return x

    if not wanted and not record:
        return network(weights, inputs, mode, every)
    logits, norms = network(
        weights, inputs, dataclasses.replace(mode, hook=hook, wanted=wanted), every
    )
    if network.example.items is None:
        logits = hook("logits", logits)
    else:  # The query's, whether or not the context is predicted too.
        logits = jnp.asarray(logits).at[:, -1].set(hook("logits", logits[:, -1]))
    for name in wanted:
        hint = suggestion(name, view.activations)
        require(name in view.activations, f"This model has no activation {name!r}.{hint}")
    return logits, norms


def _replacement(name: str, function: Callable[..., Any], x: jax.Array, view: View) -> jax.Array:
    x = jnp.asarray(x)
    result = function(x, view) if _takes_view(function) else function(x)
    require(result is not None, f"The hook on {name} must return the activation's replacement.")
    result = jnp.asarray(result, x.dtype)
    fits = all(new in (1, old) for new, old in zip(result.shape[::-1], x.shape[::-1]))
    require(
        fits and result.ndim <= x.ndim,
        f"The hook on {name} returned shape {list(result.shape)}, not {list(x.shape)}.",
    )
    return jnp.broadcast_to(result, x.shape)


def _takes_view(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(needed) > 1
