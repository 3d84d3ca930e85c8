"""Turns a model's outputs into an evaluator's scores: first on the device, then on the host."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl import settings
from emergent_icl.errors import DivergedError, require
from emergent_icl.tasks import indices, objectives
from emergent_icl.tasks.batch import Batch, Score, Targets
from emergent_icl.tasks.draws import Exam
from emergent_icl.tasks.hooks import View
from emergent_icl.tasks.task import Task

Scores = dict[str, dict[str, Score]]  # By evaluator, then by measure.


class Measured(NamedTuple):
    """What the device computes for some sequences. A `Batch` keeps its order, unlike a dict."""

    measures: Batch  # The task's.
    metrics: Batch  # The user's.
    weights: jax.Array  # Of each prediction.


def task_measures(outputs: jax.Array, targets: Targets, view: View) -> Batch:
    """Returns the task's loss and its other measures, of each sequence or each prediction."""
    subject = f"task={view.config.task}"
    loss = objectives.each(f"{subject}'s loss", objectives.own, outputs, targets, view)
    with indices.checked(f"The measure of {subject}"):
        measures = {"loss": loss, **view.task.measure(outputs, view.batch)}
    for name, value in measures.items():
        total = value.total if isinstance(value, Score) else value
        require(
            jnp.shape(total) in (targets.weights.shape, (len(outputs),)),
            f"The measure {name} needs a value for each sequence or each prediction, not "
            f"shape {list(jnp.shape(total))}.",
        )
        if isinstance(value, Score):
            measures[name] = Score(total, jnp.broadcast_to(value.count, total.shape))
    return Batch(**measures)


def users_metrics(outputs: jax.Array, targets: Targets, view: View) -> Batch:
    """Returns the run's entries of METRICS, of each prediction."""
    metrics = {
        name: objectives.each(f"metrics={name}", function, outputs, targets, view)
        for name, function in settings.components(view.config, "metrics").items()
    }
    return Batch(**metrics)


def reported(task: Task, exam: Exam, measured: Measured) -> dict[str, Score]:
    """Returns what an evaluator reports, as a sum and a count for each sequence."""
    chosen = dict(task.scores(exam.name, exam.batch, vars(measured.measures)))
    require_new_names(vars(measured.metrics), chosen)
    weights = np.asarray(measured.weights)
    everything = chosen | vars(measured.metrics)
    return {name: _by_sequence(value, weights) for name, value in everything.items()}


def require_new_names(metrics: Collection[str], measures: Collection[str]) -> None:
    for name in metrics:
        require(name not in measures, f"The metric {name} exists. Give yours another name.")


def summarize(scores: Scores) -> dict[str, float]:
    """Returns each measure's mean, as `EVALUATOR/MEASURE`."""
    means: dict[str, float] = {}
    for evaluator, measures in scores.items():
        means |= {f"{evaluator}/{name}": score.mean() for name, score in measures.items()}
        loss = means.get(f"{evaluator}/loss", 0)
        if not math.isfinite(loss):  # An argmax of such outputs would still give an accuracy.
            raise DivergedError(f"the loss of evaluator {evaluator} is {loss}")
    return means


def _by_sequence(value: Score | np.ndarray, weights: np.ndarray) -> Score:
    score = value if isinstance(value, Score) else Score(value)
    if np.ndim(score.total) == 1:
        return score
    total = Score.over(np.broadcast_to(score.total, weights.shape), weights).total
    count = Score.over(np.broadcast_to(score.count, weights.shape), abs(weights)).total
    return Score(total, count)
