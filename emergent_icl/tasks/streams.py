"""Next-token tasks: all that they share. One of your own is a sampler, given to `task_type`.

Shapes: N sequences, S tokens in each, V tokens in the vocabulary.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.errors import LeftOutError, require
from emergent_icl.models import ends
from emergent_icl.models.layers import Mode
from emergent_icl.settings import If
from emergent_icl.settings.reading import Reads
from emergent_icl.tasks import token_samples
from emergent_icl.tasks.batch import Batch, Targets
from emergent_icl.tasks.task import Facts, Task
from emergent_icl.tasks.token_samples import TokenSamples

_OWN_SCALE = If(
    "an untied head and model.initial_std=0",
    lambda config: not config.model.tied_head and not config.model.initial_std,
)


class Sequences(NamedTuple):
    """What a sampler returns."""

    tokens: Any  # [N, S]: what the model is shown.
    targets: Any  # [N, S]: what it should predict at each.
    scored: Any = True  # Broadcasts to [N, S]: the predictions that count.
    rank: Any = 0  # [N]: from 1, of whatever the sequence was drawn from; 0 if it has none.
    truth: Any = None  # [N, V]: the distribution of the last target, where that is known.

    @classmethod
    def shifted(cls, stream: np.ndarray, **fields: Any) -> "Sequences":
        """Makes each token of [N, S + 1] the target of the one before."""
        return cls(stream[:, :-1], stream[:, 1:], **fields)


# Takes a generator, the task (for its `data` settings and its `size`) and how many to draw.
Sampler = Callable[[np.random.Generator, Any, int], Sequences]


class Stream(Task):
    """A task of generated tokens, scored by accuracy and loss.

    Attributes:
      samplers: That of `train`, which the evaluator of the task's name has too, and the others'.
    """

    reads: Reads = (
        *("data.vocabulary", "data.length", "model.tied_head"),
        {"model.embedding_std": _OWN_SCALE},
    )
    samplers: ClassVar[Mapping[str, Sampler]]

    @property
    def evaluators(self) -> Collection[str]:  # type: ignore[override]
        return [name for name in self.samplers if name != "train"]

    @functools.cached_property
    def size(self) -> int:
        """Of the vocabulary."""
        return self.data.vocabulary

    def facts(self) -> Facts:
        name = self.config.task
        described = f"{name} {self.size} {self.data.split_seed}"
        return {
            **super().facts(),
            "summary": f"{name}: {self.data.length:,} tokens from {self.size:,}",
            "fingerprint": hashlib.sha256(described.encode()).hexdigest(),
            "num_labels": self.size,
        }

    def sample(self, rng: np.random.Generator, name: str, count: int) -> Batch:
        try:
            drawn = self._checked(self.samplers.get(name, self.samplers["train"]), rng, count)
        except LeftOutError as error:
            raise LeftOutError(f"Evaluator {name} cannot be drawn: {error}.") from None
        tokens, targets = (np.array(array, np.int32) for array in drawn[:2])
        scored = np.full(tokens.shape, drawn.scored, bool)
        rank = np.full(count, drawn.rank, np.int32)
        return Batch(tokens=tokens, targets=targets, scored=scored, rank=rank, truth=drawn.truth)

    def embed(self, mode: Mode, batch: Batch) -> jax.Array:
        size, std = self.recorded["num_labels"], self.config.model.embedding_std
        return ends.labels_in(self.config, mode, batch.tokens, size, std)

    def read_out(self, mode: Mode, states: jax.Array) -> jax.Array:
        return ends.labels_out(self.config, states, self.recorded["num_labels"])

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return ends.cross_entropy(outputs, targets)

    def targets(self, batch: Batch, training: bool) -> Targets:
        return Targets(batch.targets, jnp.asarray(batch.scored, jnp.float32))

    def references(self, name: str, batch: Batch) -> Mapping[str, np.ndarray]:
        require(batch.scored.any(), f"Evaluator {name} scores none of its predictions.")
        return {"rank": np.where(batch.rank > 0, batch.rank, np.nan)}

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, Any]:
        measured = {"accuracy": ends.likeliest(outputs) == batch.targets}
        if batch.truth is not None:
            measured["kl"] = divergence(batch.truth, jax.nn.log_softmax(outputs[:, -1]))
        return measured

    def scores(self, name: str, batch: Batch, measured: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"accuracy": measured["accuracy"], **measured}

    def show(self, batch: Batch) -> TokenSamples:
        return TokenSamples(batch, self.recorded.get("names", ()))

    def prompt(self, *given: Any) -> TokenSamples:
        require(len(given) == 1, f"task={self.config.task} has no items. Use next_token.")
        return token_samples.prompt(self.config, self.recorded, given[0])

    def _checked(self, sampler: Sampler, rng: np.random.Generator, count: int) -> Sequences:
        """JAX would take a token that is too large as the last."""
        drawn, shape = sampler(rng, self, count), (count, self.data.length)
        whose = f"A sampler of task={self.config.task}"
        require(isinstance(drawn, Sequences), f"{whose} must return streams.Sequences.")
        for array in map(np.asarray, drawn[:2]):
            require(
                array.shape == shape and array.dtype.kind in "iu",
                f"{whose} gave {array.dtype} of shape {list(array.shape)}. Tokens and targets "
                f"must be integers of shape [count, data.length], here {list(shape)}.",
            )
            require(
                array.min() >= 0 and array.max() < self.size,
                f"{whose} gave tokens from {array.min()} to {array.max()}. They must be from 0 to "
                f"{self.size - 1}, or data.vocabulary must be larger.",
            )
        mask = np.asarray(drawn.scored)
        require(
            mask.dtype == bool and mask.shape in ((), shape, shape[1:], (1, shape[1]), (count, 1)),
            f"{whose} gave `scored` as {mask.dtype} {list(mask.shape)}. It must be booleans that "
            f"broadcast to {list(shape)}.",
        )
        if drawn.truth is not None:
            truth = np.asarray(drawn.truth)
            require(
                truth.shape == (count, self.size) and np.allclose(truth.sum(1), 1, atol=1e-4),
                f"{whose} must give `truth` as probabilities of shape {[count, self.size]}.",
            )
        return drawn


def divergence(p: Any, log_q: Any) -> jax.Array:
    """KL(p || q) for each row, in nats.

    >>> round(float(divergence(np.array([[1.0, 0.0]]), np.log([[0.5, 0.5]]))[0]), 3)
    0.693
    """
    return jnp.sum(p * (jnp.log(jnp.where(p > 0, p, 1)) - log_q), axis=1)


def task_type(
    train: Sampler,
    evaluators: Mapping[str, Sampler] | None = None,
    *,
    task: type[Stream] = Stream,
) -> type[Stream]:
    """Makes an entry of `TASKS`.

    Args:
      train: Draws training sequences, and by default the evaluator that has the task's name.
      evaluators: Further samplers, by name.
      task: A subclass, to load data, check settings or report other measures.
    """
    return type("Own", (task,), {"samplers": {**(evaluators or {}), "train": train}})
