"""Next-token tasks: all that they share. One of your own is a sampler, given to `task_type`.

Shapes: N sequences, S tokens in each, V tokens in the vocabulary.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from emergent_icl.data.dataset import Statistics
from emergent_icl.data.shelf import Shelf
from emergent_icl.errors import LeftOutError, choose, require
from emergent_icl.models.network import Inputs, Network
from emergent_icl.settings import declare
from emergent_icl.tasks.task import Exam, Facts, Score, Targets, TaskType

declare(
    "data.vocabulary",
    256,
    "How many tokens a next-token task has: the states of `markov`, and the most for `text`",
    minimum=2,
    maximum=1_000_000,
    may_change="never",
)
declare("data.length", 64, "Tokens that a next-token model is shown", minimum=2, maximum=65_536)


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


class Batch(NamedTuple):
    """`Sequences` in full. The tokens are called `labels`, as rows of the label table."""

    labels: np.ndarray
    targets: np.ndarray
    scored: np.ndarray
    rank: np.ndarray
    truth: Any
    keys: np.ndarray

    @classmethod
    def of(cls, rng: np.random.Generator, drawn: Sequences) -> "Batch":
        tokens, targets = (np.array(array, np.int32) for array in drawn[:2])
        scored = np.full(tokens.shape, drawn.scored, bool)
        rank = np.full(len(tokens), drawn.rank, np.int32)
        truth = None if drawn.truth is None else np.array(drawn.truth, np.float32)
        keys = rng.integers(2**32, size=(len(tokens), 2), dtype=np.uint32)
        return cls(tokens, targets, scored, rank, truth, keys)


# Takes a generator, the task (for its `data` settings and its `size`) and how many to draw.
Sampler = Callable[[np.random.Generator, Any, int], Sequences]


@dataclasses.dataclass
class Stream:
    """A `Task` of generated tokens, scored by accuracy and loss. `markov` and `text` extend it.

    Attributes:
      samplers: That of `train`, and each evaluator's.
      data: The `data` settings.
      size: Of the vocabulary.
    """

    config: ConfigDict
    shelf: Shelf
    samplers: Mapping[str, Sampler]

    def __post_init__(self) -> None:
        self.data = self.config.data
        self.size = self.prepare()
        self.network = network(self.config, {"num_labels": self.size})
        self.store: Any = ()
        self.signature: Hashable = self.size

    def prepare(self) -> int:
        """Reads or makes what the samplers draw from. Returns the size of the vocabulary."""
        return self.data.vocabulary

    @property
    def fingerprint(self) -> str:
        described = f"{self.config.task} {self.size} {self.data.split_seed}"
        return hashlib.sha256(described.encode()).hexdigest()

    def facts(self) -> Facts:
        return {"fingerprint": self.fingerprint, "num_labels": self.size, "path": ""}

    def statistics(self) -> Statistics:
        return Statistics(np.zeros((), np.float32), np.ones((), np.float32))

    def describe(self) -> str:
        return f"{self.config.task}: {self.data.length:,} tokens from {self.size:,}"

    def sample(self, rng: np.random.Generator, count: int) -> Batch:
        return self._draw(rng, self.samplers["train"], count)

    def exam(self, rng: np.random.Generator, name: str, count: int) -> Exam:
        try:
            batch = self._draw(rng, _evaluator(self.samplers, self.config, name), count)
        except LeftOutError as error:
            raise LeftOutError(f"Evaluator {name} cannot be drawn: {error}.") from None
        require(batch.scored.any(), f"Evaluator {name} scores none of its predictions.")
        answers = self.answers(name, batch)
        return Exam(name, batch, answers, self.chance(name), self.constants(batch, answers))

    def answers(self, name: str, batch: Batch) -> Any:
        return None

    def chance(self, name: str) -> float | None:
        return None

    def constants(self, batch: Batch, answers: Any) -> Mapping[str, Score]:
        """Scores reference predictors, as `MEASURE@NAME`."""
        return {}

    def require_taught(self, name: str, stages: Sequence[Any]) -> None:
        pass

    def require_heir(self, config: ConfigDict, facts: Facts, same_labels: bool) -> None:
        pass  # Nothing is held out, and the tokens are numbers.

    def columns(self, batch: Batch) -> Mapping[str, np.ndarray]:
        return {"rank": np.where(batch.rank > 0, batch.rank, np.nan)}

    def distinct_items(self, batch: Batch) -> None:
        return None

    def scores(self, exam: Exam, measured: Mapping[str, Score]) -> Mapping[str, Score]:
        scores = {name: over(measured[name].total, exam.batch.scored) for name in _PER_TOKEN}
        if exam.batch.truth is not None:
            scores["kl"] = divergence(exam.batch.truth, measured["last"].total)
        return scores

    def present(self, store: Any, statistics: Statistics, showings: Any) -> jax.Array:
        raise NotImplementedError("A token stream has no items.")

    def inputs(self, store: Any, statistics: Statistics, batch: Batch) -> Inputs:
        return Inputs(batch.labels)

    def targets(self, batch: Batch, training: bool) -> Targets:
        return Targets(batch.targets, jnp.asarray(batch.scored, jnp.float32))

    def measure(self, logits: jax.Array, batch: Batch, answers: Any) -> Mapping[str, Score]:
        """Keeps each prediction's result, for `scores` to sum in whichever ways it likes."""
        measured = {
            "accuracy": logits.argmax(-1) == batch.targets,
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets),
        }
        if batch.truth is not None:
            measured["last"] = jax.nn.log_softmax(logits[:, -1])
        return {name: Score(values, None) for name, values in measured.items()}

    def _draw(self, rng: np.random.Generator, sampler: Sampler, count: int) -> Batch:
        """Checks what it draws, since JAX would take a token that is too large as the last."""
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
        return Batch.of(rng, drawn)


_PER_TOKEN = ("accuracy", "loss")


def over(values: np.ndarray, where: np.ndarray) -> Score:
    """Sums values [N, S] over the chosen predictions."""
    return Score(np.sum(values, 1, np.float64, where=where), where.sum(1))


def divergence(p: np.ndarray, log_q: np.ndarray) -> Score:
    """KL(p || q) for each row, in nats.

    >>> round(divergence(np.array([[1.0, 0.0]]), np.log([[0.5, 0.5]])).mean(), 3)
    0.693
    """
    log_p = np.log(np.where(p > 0, p, 1), dtype=np.float64)
    return Score(np.sum(p * (log_p - log_q), axis=1))


def network(config: ConfigDict, facts: Facts) -> Network:
    example = Inputs(jax.ShapeDtypeStruct((1, config.data.length), jnp.int32))
    return Network(config, example, lambda items, labels: labels, 1, facts["num_labels"])


def task_type(
    train: Sampler,
    evaluators: Mapping[str, Sampler] | None = None,
    *,
    reads: Collection[str] = (),
    check: Callable[[ConfigDict], None] = lambda config: None,
    task: type[Stream] = Stream,
) -> TaskType:
    """Makes an entry of `TASKS`.

    Args:
      train: Draws training sequences, and by default the evaluator that has the task's name.
      evaluators: Further samplers, by name.
      reads: The package's settings that it reads, beside `data.vocabulary` and `data.length`.
      check: Refuses settings that cannot work.
      task: A subclass, to load data or to report other measures.
    """
    samplers = {**(evaluators or {}), "train": train}

    def check_all(config: ConfigDict) -> None:
        for name in config.evaluators:
            _evaluator(samplers, config, name)
        check(config)

    load = functools.partial(task, samplers=samplers)
    return TaskType(load, network, check_all, ("data.vocabulary", "data.length", *reads))


def _evaluator(samplers: Mapping[str, Sampler], config: ConfigDict, name: str) -> Sampler:
    known = {config.task: samplers["train"], **samplers}
    del known["train"]
    return choose(known, name, "evaluators", f" Those are the evaluators of task={config.task}.")
