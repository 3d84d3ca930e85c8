"""Hooks: functions that see a named activation of the forward pass, and replace it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError, require
from emergent_icl.tasks import indices
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.task import Task

Hook = Callable[..., Any]  # f(x) or f(x, view).
Hooks = Mapping[str, Hook] | Sequence[tuple[str, Hook]]  # By the name of an activation.

# Users add their own here. A run that names one has it in training, evaluation and analysis.
HOOKS: dict[str, Hooks] = {}
settings.offer("hooks", HOOKS)


@dataclasses.dataclass(frozen=True)
class View:
    """What a hook, a loss or a metric can see.

    Attributes:
      task: The run's task.
      step: How many steps are done.
      batch: The sequences of this pass.
      training: Whether this pass is followed by an update.
      params: The parameters.
      activations: Those computed so far, after their hooks.

    Example:
      def silent_at_first(heads, view):
          return jnp.where(view.step < 1_000, 0, heads)
    """

    task: Task
    step: jax.typing.ArrayLike
    batch: Batch
    training: bool
    params: hk.Params
    activations: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def config(self) -> ConfigDict:
        """The settings of the current stage."""
        return self.task.config


def listed(*several: Hooks | None) -> list[tuple[str, Hook]]:
    """Returns (name, function) pairs, in the order in which they act."""
    pairs: list[Any] = []
    for hooks in filter(None, several):
        given = list(hooks.items()) if isinstance(hooks, Mapping) else hooks
        require(
            isinstance(given, list | tuple) and all(map(_is_named_function, given)),
            f"Hooks must map activations' names to functions, not {hooks!r}.",
        )
        pairs += given
    return pairs


def of(config: ConfigDict) -> list[tuple[str, Hook]]:
    """Returns the hooks that a config names."""
    return listed(*settings.components(config, "hooks").values())


def replacement(name: str, function: Hook, x: jax.Array, view: View) -> jax.Array:
    """Calls a hook, and broadcasts its result: one number, or an array with every axis of `x`."""
    x = jnp.asarray(x)
    with indices.checked(f"The hook on {name}"):
        result = call(function, x, optional=view)
    require(result is not None, f"The hook on {name} must return the activation's replacement.")
    result = jnp.asarray(result, x.dtype)
    require(
        result.ndim in (0, x.ndim) and all(a in (1, b) for a, b in zip(result.shape, x.shape)),
        f"The hook on {name} returned shape {list(result.shape)}, not {list(x.shape)}. It needs "
        "every axis, if only with length 1.",
    )
    return jnp.broadcast_to(result, x.shape)


def call(function: Callable[..., Any], *arguments: Any, optional: Any) -> Any:
    """Calls a user's function, with one more argument if it asks for that."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    given = (*arguments, optional) if len(needed) > len(arguments) else arguments
    try:
        signature.bind(*given)
    except TypeError:
        name = getattr(function, "__name__", function)
        count = len(arguments)
        raise UserError(f"{name} {signature} must take {count} or {count + 1} arguments.") from None
    return function(*given)


def _is_named_function(pair: object) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and type(pair[0]) is str and callable(pair[1])
