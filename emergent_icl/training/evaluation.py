"""Runs a model on the evaluators' fixed sequences."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from emergent_icl.models import ops
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import ENCODER, Weights
from emergent_icl.tasks import hooks
from emergent_icl.tasks.batch import Batch, joined
from emergent_icl.tasks.draws import Exam
from emergent_icl.tasks.forward import Model, Store
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.training import scoring
from emergent_icl.training.devices import Devices, Stores
from emergent_icl.training.scoring import Measured, Scores

# What a device takes in one call. No limit depends on the platform or the number of devices, so
# neither does the score of a model or a metric that looks across its batch.
_MOST_VALUES = 2**21  # Of the largest activation.
_MOST_ITEMS = 512
_MOST_SEQUENCES = 125
_MOST_HOOKED_SEQUENCES = 4_096


def _nothing() -> None:
    pass


@dataclasses.dataclass
class Scorer:
    """Encodes each distinct item once, then runs the core on every sequence, on all devices.

    Attributes:
      model: What is scored.
      devices: Where.
      stores: Keeps the task's store on those.
      forms: The faster forms of operations that hold for the model.
    """

    model: Model
    devices: Devices
    stores: Stores
    forms: ops.Forms

    def __post_init__(self) -> None:
        self._encode_on_devices = self.devices.parallel(self._encode, returns_rows=True)
        self._measure_on_devices = self.devices.parallel(self._measure, returns_rows=True)

    def start(
        self,
        weights: Weights,
        step: int,
        exams: Sequence[Exam],
        between_calls: Callable[[], None] = _nothing,
    ) -> Callable[[], Scores]:
        """Starts an evaluation on the devices, and returns a function that waits for its scores."""
        if not exams:
            return dict
        weights = self.devices.replicate(weights)
        constants = (self.stores.place(self.model.store, self.devices), np.int32(step))
        measure = functools.partial(self._measure_on_devices, weights, constants)
        pending = []
        for batch in self.encoded(weights, [exam.batch for exam in exams], (), between_calls):
            most = min(self._sequences_within(_MOST_VALUES, batch), _MOST_SEQUENCES)
            size = math.ceil(len(batch) / math.ceil(len(batch) / most))
            pending.append(self.devices.map_rows(measure, batch, size, between_calls))

        def wait() -> Scores:
            return {
                exam.name: scoring.reported(self.model.task, exam, measured())
                for exam, measured in zip(exams, pending)
            }

        return wait

    def with_hooks(
        self, weights: Weights, step: int, exams: Sequence[Exam], extra: Hooks
    ) -> Scores:
        """Scores under further hooks. They run uncompiled, so they may be any Python."""
        constants = (self.stores.place(self.model.store, self.devices.first(1)), np.int32(step))
        names = [name for name, _ in hooks.listed(extra)]
        scores = {}
        for exam, batch in zip(exams, self.encoded(weights, [e.batch for e in exams], names)):
            size = min(self._sequences_within(32 * _MOST_VALUES, batch), _MOST_HOOKED_SEQUENCES)
            parts = [self._measure(weights, constants, part, extra) for part in chunks(batch, size)]
            scores[exam.name] = scoring.reported(self.model.task, exam, joined(parts))
        return scores

    def encoded(
        self,
        weights: Weights,
        batches: Sequence[Batch],
        names: Iterable[str],
        between_calls: Callable[[], None] = _nothing,
    ) -> Sequence[Batch]:
        """Adds their items' encodings to batches, unless one of `names` is inside the encoder."""
        if not batches or self.model.needs_encoder_pass(names):
            return batches
        distinct = self.model.task.distinct(batches)
        if distinct is None:
            return batches
        store = None
        if "items" not in distinct.items:
            store = self.stores.place(self.model.store, self.devices)
        encode = functools.partial(self._encode_on_devices, weights, store)
        power_of_two = 1 << (len(distinct.items) - 1).bit_length()  # Each size is compiled anew.
        size = min(power_of_two, _MOST_ITEMS, max(1, _MOST_VALUES // distinct.values))
        table = self.devices.map_rows(encode, distinct.items, size, between_calls)()[:, 0]
        places = np.split(distinct.places, np.cumsum([len(batch) for batch in batches])[:-1])
        return [batch.replace(encoded=table[at]) for batch, at in zip(batches, places)]

    def _encode(self, weights: Weights, store: Store, items: Batch) -> jax.Array:
        with ops.using(self.forms):
            return self.model.encode(weights, store, items)

    def _measure(
        self,
        weights: Weights,
        constants: tuple[Store, ArrayLike],
        batch: Batch,
        extra: Hooks | None = None,
    ) -> Measured:
        store, step = constants
        record = bool(self.model.task.config.metrics)  # A user's metric may read activations.
        with ops.using(self.forms):
            outputs, targets, view, _ = self.model(
                weights, batch, step, Mode(store=store), extra, record
            )
            measures = scoring.task_measures(outputs, targets, view)
        return Measured(measures, scoring.users_metrics(outputs, targets, view), targets.weights)

    def _sequences_within(self, values: int, batch: Batch) -> int:
        """Returns how many sequences keep the largest activation within so many values."""
        sizes = self.model.layout.sizes()
        pixels = sizes.pop(f"{ENCODER}input", 0)
        in_encoder = 0 if "encoded" in batch else 4 * pixels
        return max(1, values // max(in_encoder, *sizes.values()))


def chunks(batch: Batch, size: int) -> list[Batch]:
    """Cuts a batch into parts of at most `size` sequences."""
    return [batch.rows(slice(start, start + size)) for start in range(0, len(batch), size)]
