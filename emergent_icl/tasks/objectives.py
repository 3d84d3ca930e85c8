"""The loss and users' metrics. Each is a function of every prediction, under the task's mask.

Shapes: B sequences, R predictions in each.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from emergent_icl import settings
from emergent_icl.errors import require
from emergent_icl.tasks import indices
from emergent_icl.tasks.batch import Score, Targets
from emergent_icl.tasks.hooks import View

# Outputs [B, R, ...] and targets [B, R, ...] give a value for each prediction, [B, R].
Objective = Callable[[jax.Array, jax.Array, View], jax.Array]


def own(outputs: jax.Array, targets: jax.Array, view: View) -> jax.Array:
    return view.task.loss(outputs, targets)


LOSSES: dict[str, Objective] = {"task": own}
METRICS: dict[str, Objective] = {}
settings.offer("loss", LOSSES)
settings.offer("metrics", METRICS)


def each(
    name: str, function: Objective, outputs: jax.Array, targets: Targets, view: View
) -> jax.Array:
    """Returns the value of each prediction."""
    with indices.checked(name):
        values = function(outputs, targets.values, view)
    shape = targets.weights.shape
    # Broadcasting [B] against [B, 1] would give a plausible wrong mean.
    require(
        jnp.shape(values) == shape,
        f"{name} must return a value for each target, {list(shape)}, not "
        f"{list(jnp.shape(values))}.",
    )
    return values


def loss(outputs: jax.Array, targets: Targets, view: View) -> Score:
    """Returns the run's loss, summed over each sequence."""
    ((name, function),) = settings.components(view.config, "loss").items()
    values = each(f"loss={name}", function, outputs, targets, view)
    weighted = jnp.where(targets.weights != 0, values * targets.weights, 0)
    return Score(weighted.sum(1), abs(targets.weights).sum(1))
