"""Scores a model on the evaluators' fixed sequences."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from emergent_icl.errors import DivergedError, require
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Inputs, Network, Weights
from emergent_icl.tasks import hooks, objectives
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.tasks.task import Exam, Score, Task
from emergent_icl.training.devices import Devices

# Per device and call.
_MAX_VALUES = 2**21
_MAX_ITEMS = 1_024
_MAX_SEQUENCES = 250
MAX_HOOKED_SEQUENCES = 4_096

Scores = dict[str, dict[str, Score]]  # By evaluator, then by measure.


@dataclasses.dataclass
class Scorer:
    """The compiled half of an evaluation, under the model and hooks of `task`."""

    task: Task
    devices: Devices

    def __post_init__(self) -> None:
        self.encode = self.devices.parallel(self._encode)
        self.measure = self.devices.parallel(self.measure_share)

    def _encode(self, weights: Weights, store: Any, showings: Any) -> jax.Array:
        items = self.task.present(store, weights.statistics, showings)
        return self.task.network.encode(weights, items)

    def measure_share(
        self, weights: Weights, constants: Any, share: Any, extra: Hooks | None = None
    ) -> tuple[Mapping[str, Score], Mapping[str, Score]]:
        """Returns the task's measures, and the user's metrics."""
        task, (store, step), (batch, answers, inputs) = self.task, constants, share
        if inputs is None:
            inputs = task.inputs(store, weights.statistics, batch)
        view = hooks.View(task.config, step, batch, False, weights.params)
        targets = task.targets(batch, training=False)
        every, record = targets.labels.shape[1] > 1, bool(task.config.metrics)
        logits, _ = hooks.forward(task.network, weights, inputs, view, Mode(), every, extra, record)
        return task.measure(logits, batch, answers), objectives.metrics(logits, targets, view)


@dataclasses.dataclass
class Evaluation:
    """Encodes each distinct item once, then runs the core on every sequence, on all devices."""

    task: Task
    exams: Sequence[Exam]

    def __call__(
        self,
        scorer: Scorer,
        weights: Weights,
        store: Any,
        step: int,
        extra: Hooks | None = None,
        between_calls: Callable[[], None] = lambda: None,
    ) -> Scores:
        """`extra` hooks run uncompiled, so that they may be any Python and cost no compilation."""
        devices, constants = scorer.devices, (store, np.int32(step))
        shown = [exam.inputs for exam in self.exams]
        limit, items = self._sequences_per_call, self.task.network.example.items
        if self._distinct and not hooks.reach_encoder(scorer.task.config, extra or {}):
            shown = self._encoded(scorer, weights, store, between_calls)
        elif items is not None:
            limit = max(1, min(limit, _MAX_VALUES // items.size))

        def measure(rows: Any) -> Any:
            between_calls()
            if extra:
                return jax.device_get(scorer.measure_share(weights, constants, rows, extra))
            share = devices.split(devices.host_rows(rows))
            return devices.gather(scorer.measure(weights, constants, share))

        scores, most_hooked = {}, 8 * limit if items is None else MAX_HOOKED_SEQUENCES
        for exam, inputs in zip(self.exams, shown):
            count = len(exam.batch.keys)
            most, ways = (most_hooked, 1) if extra else (limit, devices.count)
            size = math.ceil(count / (math.ceil(count / (most * ways)) * ways)) * ways
            measured, own = in_chunks(measure, (exam.batch, exam.answers, inputs), size)
            reported = {**self.task.scores(exam, measured), **exam.constants}
            for name in own:
                require(name not in reported, f"The metric {name} exists. Give yours another name.")
            scores[exam.name] = reported | own
        return scores

    @functools.cached_property
    def _distinct(self) -> tuple[Any, np.ndarray] | None:
        has_items = self.task.network.example.items is not None
        if not self.exams or self.exams[0].inputs is not None or not has_items:
            return None
        batches = (exam.batch for exam in self.exams)
        return self.task.distinct_items(jax.tree.map(lambda *a: np.concatenate(a), *batches))

    def _encoded(
        self, scorer: Scorer, weights: Weights, store: Any, between_calls: Callable[[], None]
    ) -> list[Inputs | None]:
        assert self._distinct is not None
        (showings, places), devices = self._distinct, scorer.devices

        def encode(rows: Any) -> np.ndarray:
            between_calls()
            share = devices.split(devices.host_rows(rows))
            return devices.gather(scorer.encode(weights, store, share))

        size = items_per_call(self.task.network, int(places.max()) + 1)
        encoded = in_chunks(encode, showings, size * devices.count)
        ends = np.cumsum([len(exam.batch.keys) for exam in self.exams])
        return [
            Inputs(exam.batch.labels[:, :-1], encoded=encoded[rows])
            for exam, rows in zip(self.exams, np.split(places, ends[:-1]))
        ]

    @functools.cached_property
    def _sequences_per_call(self) -> int:
        """Bounds the largest array: the logits, or a layer's attention."""
        network, exams = self.task.network, self.exams
        if not exams:
            return 1
        one = jax.tree.map(lambda array: array[:1], exams[0].batch)
        predictions = self.task.targets(one, training=False).labels.shape[1]
        attention = network.config.model.heads * network.length**2
        largest = max(predictions * network.num_labels, attention)
        return min(_MAX_SEQUENCES, max(1, 4 * _MAX_VALUES // largest))


def summarize(scores: Scores) -> dict[str, float]:
    """Returns each measure's mean, as `EVALUATOR/MEASURE`."""
    for name, measures in scores.items():
        loss = measures["loss"].mean()
        if not math.isfinite(loss):  # The argmax of NaNs would score 0.5.
            raise DivergedError(f"the loss of evaluator {name} is {loss}")
    return {
        f"{name}/{measure}": score.mean()
        for name, measures in scores.items()
        for measure, score in measures.items()
    }


def items_per_call(network: Network, count: int) -> int:
    """How many to encode at once. It does not follow the exact count, so as to compile seldom."""
    values = math.prod(network.example.items.shape[2:])
    return min(_MAX_ITEMS, max(1, _MAX_VALUES // values), 1 << (count - 1).bit_length())


def in_chunks(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """Maps a function over rows in chunks of one size, and drops the padding."""
    count = len(jax.tree.leaves(rows)[0])
    chunks = np.minimum(np.arange(math.ceil(count / size) * size), count - 1).reshape(-1, size)
    results = [function(jax.tree.map(lambda array, i=i: array[i], rows)) for i in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
