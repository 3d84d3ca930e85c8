"""What all next-token tasks share. To add one, write a sampler and give it to `task_type`.

Shapes: N sequences, S tokens in each, V tokens in the vocabulary.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from emergent_icl.errors import LeftOutError, require
from emergent_icl.models import ends
from emergent_icl.models.layers import Mode
from emergent_icl.settings import If
from emergent_icl.settings.reading import Reads
from emergent_icl.tasks import token_samples
from emergent_icl.tasks.batch import Batch, Targets
from emergent_icl.tasks.measures import ACCURACY, LOSS, Measure
from emergent_icl.tasks.task import Facts, Measured, Reported, Task
from emergent_icl.tasks.token_samples import TokenSamples

_USES_EMBEDDING_STD = If(
    "an untied head and model.initial_std=0",
    lambda config: not config.model.tied_head and not config.model.initial_std,
)


class Sequences(NamedTuple):
    """What a sampler returns.

    Attributes:
      tokens: What the model is shown, [N, S].
      targets: What it should predict at each token, [N, S].
      scored: Which predictions count. It broadcasts to [N, S].
      rank: The frequency rank of each sequence's source, [N], or 0 for none.
      truth: The distribution of each sequence's last target, [N, V], if it is known.

    Example:
      tokens = rng.integers(10, size=(count, 16))
      return Sequences(tokens, targets=np.maximum.accumulate(tokens, axis=1))
    """

    tokens: np.ndarray
    targets: np.ndarray
    scored: np.ndarray | bool = True
    rank: np.ndarray | int = 0
    truth: np.ndarray | None = None

    @classmethod
    def shifted(cls, stream: np.ndarray, **fields: Any) -> "Sequences":
        """Makes each token the target of the token before it.

        Args:
          stream: Tokens [N, S + 1].
          **fields: Any of `scored`, `rank` and `truth`.

        Returns:
          Sequences of S tokens.

        Example:
          >>> Sequences.shifted(np.array([[3, 1, 4]])).targets.tolist()
          [[1, 4]]
        """
        return cls(stream[:, :-1], stream[:, 1:], **fields)


# Takes a generator, the task (for its `data` settings and its `size`) and how many to draw.
Sampler = Callable[[np.random.Generator, Any, int], Sequences]


class Stream(Task):
    """A task of generated tokens, scored by accuracy and loss.

    Attributes:
      samplers: A sampler for `train` and for each evaluator. The evaluator that has the task's
        own name uses that of `train`, unless it is listed.
    """

    reads: Reads = (
        "data.vocabulary",
        "data.length",
        "model.tied_head",
        {"model.embedding_std": _USES_EMBEDDING_STD},
    )
    samplers: ClassVar[Mapping[str, Sampler]]

    @property
    def evaluators(self) -> Collection[str]:  # type: ignore[override]
        return [name for name in self.samplers if name != "train"]

    @property
    def measures(self) -> Mapping[str, Measure]:
        return {"accuracy": ACCURACY, "kl": LOSS}

    @functools.cached_property
    def size(self) -> int:
        """The number of tokens in the vocabulary."""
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
        sampler = self.samplers.get(name, self.samplers["train"])
        try:
            drawn = sampler(rng, self, count)
        except LeftOutError as error:
            raise LeftOutError(f"Evaluator {name} cannot be drawn: {error}.") from None
        self._require_valid(drawn, count)
        return Batch(
            tokens=np.array(drawn.tokens, np.int32),
            targets=np.array(drawn.targets, np.int32),
            scored=np.full((count, self.data.length), drawn.scored, bool),
            rank=np.full(count, drawn.rank, np.int32),
            truth=drawn.truth,
        )

    def embed(self, mode: Mode, batch: Batch) -> jax.Array:
        size = self.recorded["num_labels"]
        std = self.config.model.embedding_std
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

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, jax.Array]:
        measured = {"accuracy": ends.likeliest(outputs) == batch.targets}
        if batch.truth is not None:
            measured["kl"] = divergence(batch.truth, jax.nn.log_softmax(outputs[:, -1]))
        return measured

    def scores(self, name: str, batch: Batch, measured: Measured) -> Reported:
        """Puts the accuracy first, which makes it the measure that summaries lead with."""
        return {"accuracy": measured["accuracy"], **measured}

    def show(self, batch: Batch) -> TokenSamples:
        return TokenSamples(batch, self.recorded.get("names", ()))

    def prompt(self, *given: Any) -> TokenSamples:
        require(len(given) == 1, f"task={self.config.task} has no items. Use next_token.")
        return token_samples.prompt(self.config, self.recorded, given[0])

    def _require_valid(self, drawn: Sequences, count: int) -> None:
        """Checks a sampler's result. JAX would silently clip a token that is out of range."""
        shape = (count, self.data.length)
        whose = f"A sampler of task={self.config.task}"
        require(isinstance(drawn, Sequences), f"{whose} must return streams.Sequences.")
        for array in (np.asarray(drawn.tokens), np.asarray(drawn.targets)):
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


def divergence(p: ArrayLike, log_q: ArrayLike) -> jax.Array:
    """Returns KL(p || q) for each row, in nats.

    >>> round(float(divergence(np.array([[1.0, 0.0]]), np.log([[0.5, 0.5]]))[0]), 3)
    0.693
    """
    log_p = jnp.log(jnp.where(jnp.greater(p, 0), p, 1))  # So that 0 log 0 is 0.
    return jnp.sum(p * (log_p - log_q), axis=1)


def task_type(
    train: Sampler,
    evaluators: Mapping[str, Sampler] | None = None,
    *,
    task: type[Stream] = Stream,
) -> type[Stream]:
    """Makes a next-token task from samplers.

    Args:
      train: Draws training sequences, and by default the evaluator that has the task's name.
      evaluators: Further samplers, by name.
      task: A subclass, to load data, check settings or report other measures.

    Returns:
      A class to enter in `tasks.TASKS`.

    Example:
      >>> def uniform(rng, task, count):
      ...     return Sequences.shifted(rng.integers(task.size, size=(count, task.data.length + 1)))
      >>> issubclass(task_type(uniform), Stream)
      True
    """
    return type("Own", (task,), {"samplers": {**(evaluators or {}), "train": train}})
