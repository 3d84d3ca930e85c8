"""Scores a model on the evaluators' fixed sequences."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl import settings
from emergent_icl.errors import DivergedError, require
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import ENCODER, Weights
from emergent_icl.tasks import hooks, objectives
from emergent_icl.tasks.batch import Batch, Score, joined
from emergent_icl.tasks.draws import Exam
from emergent_icl.tasks.forward import Model
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.training.devices import Devices, Stores

# Per device and call.
_MAX_VALUES = 2**21
_MAX_ITEMS = 1_024
_MAX_SEQUENCES = 250
_MAX_HOOKED_SEQUENCES = 4_096

Scores = dict[str, dict[str, Score]]  # By evaluator, then by measure.


@dataclasses.dataclass
class Scorer:
    """Encodes each distinct item once, then runs the core on every sequence, on all devices."""

    model: Model
    devices: Devices
    stores: Stores

    def __post_init__(self) -> None:
        self._encode = self.devices.parallel(self.model.encode)
        self._measure = self.devices.parallel(self.measure)

    def __call__(
        self,
        weights: Weights,
        step: int,
        exams: Sequence[Exam],
        extra: Hooks | None = None,
        between_calls: Callable[[], None] = lambda: None,
    ) -> Scores:
        """`extra` hooks run uncompiled, so that they may be any Python and cost no compilation."""
        constants = self.stores(self.model.store), np.int32(step)
        names = [name for name, _ in hooks.listed(extra)]
        batches = self.encoded(weights, [exam.batch for exam in exams], names, between_calls)
        scores = {}
        for exam, batch in zip(exams, batches):
            if extra:
                size = min(self._sequences_per_call(batch, 32), _MAX_HOOKED_SEQUENCES)
                parts = [self.measure(weights, constants, b, extra) for b in chunks(batch, size)]
                measured = joined(parts)
            else:
                # A CPU maps larger scratch memory anew at each call, which takes as long again.
                allowance = 1 if self.devices.platform == "cpu" else 4
                size = min(self._sequences_per_call(batch, allowance), _MAX_SEQUENCES)
                call = functools.partial(self._measure, weights, constants)
                measured = self.devices.map_rows(call, batch, size, between_calls)
            scores[exam.name] = self.scores(exam, *measured)
        return scores

    def measure(
        self,
        weights: Weights,
        constants: Any,
        batch: Batch,
        extra: Hooks | None = None,
        platform: str = "",
    ) -> tuple[Any, Any, jax.Array]:
        """Returns the task's measures, the user's metrics, and the weight of each prediction."""
        task, (store, step) = self.model.task, constants
        metrics = settings.components(task.config, "metrics")
        mode = Mode(platform=platform or self.devices.platform, store=store)
        outputs, targets, view, _ = self.model(weights, batch, step, mode, extra, bool(metrics))
        loss = objectives.each(
            f"task={task.config.task}'s loss", objectives.own, outputs, targets, view
        )
        measured = {"loss": loss, **task.measure(outputs, batch)}
        for name, value in measured.items():
            total = value.total if isinstance(value, Score) else value
            require(
                jnp.shape(total) in (targets.weights.shape, (len(batch),)),
                f"The measure {name} needs a value for each sequence or each prediction, not "
                f"shape {list(jnp.shape(total))}.",
            )
            if isinstance(value, Score):
                measured[name] = Score(total, jnp.broadcast_to(value.count, total.shape))
        own = {
            name: objectives.each(f"metrics={name}", function, outputs, targets, view)
            for name, function in metrics.items()
        }
        return Batch(**measured), Batch(**own), targets.weights  # A dict would lose its order.

    def encoded(
        self,
        weights: Weights,
        batches: Sequence[Batch],
        names: Iterable[str],
        between_calls: Callable[[], None] = lambda: None,
    ) -> Sequence[Batch]:
        """Adds their items' encodings to batches, unless an activation inside that is needed."""
        if not batches or self.model.looks_inside_encoder(names):
            return batches
        distinct = self.model.task.distinct(batches)
        if distinct is None:
            return batches
        size = min(_MAX_ITEMS, max(1, _MAX_VALUES // distinct.values))
        padded = 1 << (len(distinct.items) - 1).bit_length()  # Few sizes, so as to compile seldom.
        store = None if "items" in distinct.items else self.stores(self.model.store)
        call = functools.partial(self._encode, weights, store)
        size = min(size, math.ceil(padded / self.devices.count))
        table = self.devices.map_rows(call, distinct.items, size, between_calls, exactly=True)[:, 0]
        places = np.split(distinct.places, np.cumsum([len(batch) for batch in batches])[:-1])
        return [batch.replace(encoded=table[at]) for batch, at in zip(batches, places)]

    def _sequences_per_call(self, batch: Batch, allowance: int) -> int:
        """Bounds the largest activation."""
        sizes = self.model.layout.sizes()
        sizes[f"{ENCODER}input"] = 0 if "encoded" in batch else 4 * sizes.get(f"{ENCODER}input", 0)
        return max(1, allowance * _MAX_VALUES // max(sizes.values()))

    def scores(
        self, exam: Exam, measured: Batch, own: Batch, weights: np.ndarray
    ) -> dict[str, Score]:
        reported = dict(self.model.task.scores(exam.name, exam.batch, vars(measured)))
        for name in vars(own):
            require(name not in reported, f"The metric {name} exists. Give yours another name.")
        return {name: _score(value, weights) for name, value in (reported | vars(own)).items()}


def summarize(scores: Scores) -> dict[str, float]:
    """Returns each measure's mean, as `EVALUATOR/MEASURE`."""
    for name, measures in scores.items():
        if "loss" in measures and not math.isfinite(loss := measures["loss"].mean()):
            # Its argmax would still score.
            raise DivergedError(f"the loss of evaluator {name} is {loss}")
    return {
        f"{name}/{measure}": score.mean()
        for name, measures in scores.items()
        for measure, score in measures.items()
    }


def chunks(batch: Batch, size: int) -> list[Batch]:
    return [batch.rows(slice(start, start + size)) for start in range(0, len(batch), size)]


def _score(value: Any, weights: np.ndarray) -> Score:
    score = value if isinstance(value, Score) else Score(value)
    if np.ndim(score.total) == 1:
        return score
    total, count = (
        Score.over(np.broadcast_to(part, weights.shape), weights).total for part in score
    )
    return Score(total, count)
