"""The loss and users' metrics. Each is a function of every prediction, under the task's mask.

Shapes: B sequences, R predictions in each, V labels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from emergent_icl.errors import choose, require
from emergent_icl.settings import declare
from emergent_icl.settings.declarations import NEEDS_PLUGIN
from emergent_icl.tasks.hooks import View
from emergent_icl.tasks.task import Score, Targets

# Logits [B, R, V] and target labels [B, R] give a value for each prediction, [B, R].
Objective = Callable[[jax.Array, jax.Array, View], jax.Array]


def cross_entropy(logits: jax.Array, targets: jax.Array, view: View) -> jax.Array:
    del view
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets)


LOSSES: dict[str, Objective] = {"cross_entropy": cross_entropy}
METRICS: dict[str, Objective] = {}

declare("loss", "cross_entropy", "The entry of `LOSSES` that training lowers", choices=LOSSES)
declare(
    "metrics",
    (),
    "Entries of `METRICS` that every evaluator also reports",
    choices=METRICS,
    may_change="never",
)


def loss(logits: jax.Array, targets: Targets, view: View) -> Score:
    return _masked(LOSSES, "loss", view.config.loss, logits, targets, view)


def metrics(logits: jax.Array, targets: Targets, view: View) -> dict[str, Score]:
    names = view.config.metrics
    return {name: _masked(METRICS, "metrics", name, logits, targets, view) for name in names}


def _masked(
    options: dict[str, Objective],
    setting: str,
    name: str,
    logits: jax.Array,
    targets: Targets,
    view: View,
) -> Score:
    values = choose(options, name, setting, f" {NEEDS_PLUGIN}")(logits, targets.labels, view)
    # Broadcasting [B] against [B, 1] would give a plausible wrong mean.
    require(
        jnp.shape(values) == targets.labels.shape,
        f"{setting}={name} must return a value for each target, {list(targets.labels.shape)}, "
        f"not {list(jnp.shape(values))}.",
    )
    weighted = jnp.where(targets.weights > 0, values * targets.weights, 0)
    return Score(weighted.sum(1), targets.weights.sum(1))
