"""Scores a model on the evaluators' fixed sequences.

Shapes: N sequences, T items in each, D width, V labels, A right answers.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.data import kinds
from emergent_icl.data.presentation import Presenter, Showings, Store
from emergent_icl.data.sequences import Batch, Task
from emergent_icl.errors import DivergedError
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Network, Weights
from emergent_icl.training import devices

# Per device and call.
_MAX_ITEM_VALUES = 2**21
_MAX_SEQUENCES = 250

Patches = Mapping[str, tuple[Any, Any]]  # Activation name -> (where to replace it, with what).


class Guesses(NamedTuple):
    open: Any  # [N]: the best of all labels.
    closed: Any  # [N]: the best of the context's labels.
    loss: Any  # [N]: minus the log probability, among all labels, of the right answers together.


def right_answers(task: Task, name: str, batch: Batch) -> np.ndarray:
    """Returns [N, A] labels, padded by repeating one."""
    choices = np.arange(task.data.labels_per_class, dtype=np.int32)
    if kinds.evaluator(name)[0].any_own_label:
        return task.classes.label[batch.classes[:, -1:]].astype(np.int32) + choices
    return batch.labels[:, -1:] + 0 * choices


def guess(logits: jax.Array, context_labels: jax.Array, answers: jax.Array) -> Guesses:
    in_context = jnp.take_along_axis(logits, context_labels, 1).argmax(1, keepdims=True)
    first_time = jnp.diff(answers, prepend=-1) != 0
    right = jax.nn.logsumexp(jnp.take_along_axis(logits, answers, 1), 1, where=first_time)
    closed = jnp.take_along_axis(context_labels, in_context, 1)[:, 0]
    return Guesses(logits.argmax(1), closed, jax.nn.logsumexp(logits, 1) - right)


def summarize(name: str, batch: Batch, answers: np.ndarray, guesses: Guesses) -> dict[str, float]:
    def among(guessed: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(np.any(guessed[:, None] == labels, axis=1)))

    loss = float(np.mean(np.asarray(guesses.loss), dtype=np.float64))
    if not math.isfinite(loss):  # The argmax of NaNs would score a plausible 0.5.
        raise DivergedError(f"the loss of evaluator {name} is {loss}")
    closed = kinds.evaluator(name)[0].closed
    metrics = {
        "accuracy": among(guesses.closed if closed else guesses.open, answers),
        "loss": loss,
        "from_context": among(guesses.open, batch.labels[:, :-1]),
    }
    if closed:
        metrics["open_accuracy"] = among(guesses.open, answers)
    return {f"{name}/{key}": value for key, value in metrics.items()}


@dataclasses.dataclass
class Evaluation:
    """Embeds each distinct item once, then runs the core on every sequence, across all devices."""

    network: Network
    presenter: Presenter
    task: Task
    sets: Mapping[str, Batch]

    def __post_init__(self) -> None:
        self._embed = devices.parallel(self._embed_share)
        self._guess = devices.parallel(self._guess_share)
        if not self.sets:
            return
        everything = Batch(*map(np.concatenate, zip(*self.sets.values())))
        showings = Showings.of(everything)
        identity = np.arange(len(showings.classes))
        if not self.presenter.is_random:
            identity = showings.classes * self.task.classes.size.max() + showings.exemplars
        _, first, inverse = np.unique(identity, return_index=True, return_inverse=True)
        self._showings = Showings(*(array[first] for array in showings))
        ends = np.cumsum([len(batch.classes) for batch in self.sets.values()])
        rows = np.split(inverse.reshape(everything.classes.shape), ends[:-1])
        self._rows = dict(zip(self.sets, rows))

    def __call__(
        self,
        weights: Weights,
        store: Store,
        patches: Patches | None = None,
        between_calls: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, embedded in self.embed(weights, store, between_calls).items():
            batch = self.sets[name]
            answers = right_answers(self.task, name, batch)
            guesses = _in_chunks(
                lambda share: self._guess(weights, dict(patches or {}), share),
                (embedded, batch.labels[:, :-1], answers),
                _MAX_SEQUENCES,
                between_calls,
            )
            metrics |= summarize(name, batch, answers, guesses)
        return metrics

    def embed(
        self, weights: Weights, store: Store, between_calls: Callable[[], None] = lambda: None
    ) -> dict[str, np.ndarray]:
        """Returns each evaluator's items as [N, T, D]."""
        if not self.sets:
            return {}
        limit = max(1, _MAX_ITEM_VALUES // max(256, math.prod(self.network.item_shape)))
        embedded = _in_chunks(
            lambda share: self._embed(weights, store, share), self._showings, limit, between_calls
        )
        return {name: embedded[rows] for name, rows in self._rows.items()}

    def _embed_share(self, weights: Weights, store: Store, showings: Showings) -> jax.Array:
        items = self.presenter(store, weights.statistics, showings)
        return self.network.encode(weights, items, Mode())[0]

    def _guess_share(self, weights: Weights, patches: Patches, share: Any) -> Guesses:
        embedded, context_labels, answers = share

        def patch(name: str, x: jax.Array) -> jax.Array:
            if name not in patches:
                return x
            where, replacement = patches[name]
            return jnp.where(where, replacement, x).astype(x.dtype)

        mode = Mode(hook=patch if patches else None)
        logits = self.network.logits(weights, embedded, context_labels, mode)
        return guess(logits, context_labels, answers)


def _in_chunks(
    function: Callable[[Any], Any], rows: Any, limit: int, between_calls: Callable[[], None]
) -> Any:
    """Maps a parallel function over rows in chunks of one size, and drops the padding."""
    count, ways = len(jax.tree.leaves(rows)[0]), jax.device_count()
    chunks = math.ceil(count / (limit * ways))
    size = math.ceil(count / (chunks * ways)) * ways
    results = []
    for indices in np.minimum(np.arange(chunks * size), count - 1).reshape(chunks, size):
        between_calls()
        mine = devices.host_rows(indices)
        share = devices.split(jax.tree.map(lambda array, mine=mine: array[mine], rows))
        results.append(devices.gather(function(share)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
