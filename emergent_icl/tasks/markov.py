"""Markov chains: a new one in each sequence (Edelman et al. 2024), or a pool (Park et al. 2024).

Shapes: N sequences, S tokens in each, K states, P chains in the pool.
"""

import functools
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.data.classes import log_zipf, zipf
from emergent_icl.settings import If
from emergent_icl.storage.memory import require_memory
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.measures import LOSS, Measure
from emergent_icl.tasks.streams import Sequences, Stream, divergence
from emergent_icl.tasks.task import Facts, Measured, Reported

_POOLED = If("data.chains above 0", lambda config: config.data.chains)
_PREDICTORS = ("uniform", "unigram", "bigram", "pool")
_MAX_VALUES = 2**22  # The size of the largest temporary array in `retrieving`.


def fresh(rng: np.random.Generator, task: "Markov", count: int) -> Sequences:
    """Draws a new chain for each sequence."""
    return walk(rng, transitions(rng, count, task.size), task.data.length)


def training(rng: np.random.Generator, task: "Markov", count: int) -> Sequences:
    """Takes each sequence's chain from the pool, or draws a new one if there is no pool."""
    if not task.data.chains:
        return fresh(rng, task, count)
    chosen = rng.choice(len(task.pool), count, p=zipf(len(task.pool), task.data.zipf_exponent))
    _require_room(count, task.size)
    return walk(rng, task.pool[chosen], task.data.length)._replace(rank=chosen + 1)


def transitions(rng: np.random.Generator, count: int, states: int) -> np.ndarray:
    """Draws [count, K, K] matrices whose rows are uniform on the simplex."""
    _require_room(count, states)
    return rng.dirichlet(np.ones(states), (count, states))


def stationary(matrices: np.ndarray) -> np.ndarray:
    """Solves p M = p, with p summing to 1, for each matrix.

    >>> stationary(np.array([[[0.9, 0.1], [0.3, 0.7]]])).round(2).tolist()
    [[0.75, 0.25]]
    """
    states = matrices.shape[-1]
    system = np.eye(states) - matrices.swapaxes(1, 2) + 1
    return np.linalg.solve(system, np.ones((states, 1)))[..., 0]


def walk(rng: np.random.Generator, matrices: np.ndarray, length: int) -> Sequences:
    """Runs each chain from its stationary distribution."""
    count = len(matrices)
    rows = np.arange(count)
    cumulative = matrices.cumsum(2)
    stream = np.empty((length + 1, count), np.int32)
    cdf = stationary(matrices).cumsum(1)  # Of each chain's next state.
    for place in range(length + 1):
        stream[place] = (rng.random((count, 1)) >= cdf[:, :-1]).sum(1)
        cdf = cumulative[rows, stream[place]]
    return Sequences.shifted(stream.T, truth=matrices[rows, stream[-2]])


def counting(tokens: np.ndarray, states: int) -> dict[str, np.ndarray]:
    """Predicts the next token, [N, K], from nothing and from add-one counts of the context.

    >>> {k: p[0].tolist() for k, p in counting(np.array([[0, 0, 0, 1, 1, 0]]), 2).items()}
    {'uniform': [0.5, 0.5], 'unigram': [0.625, 0.375], 'bigram': [0.6, 0.4]}
    """
    counts = {
        "uniform": np.zeros((len(tokens), states)),
        "unigram": _counts(tokens, states),
        "bigram": _counts(tokens[:, 1:], states, tokens[:, :-1] == tokens[:, -1:]),
    }
    return {name: (c + 1) / (c + 1).sum(1, keepdims=True) for name, c in counts.items()}


def retrieving(tokens: np.ndarray, pool: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    """Predicts the next token, [N, K], by the posterior mean over the pool [P, K, K]."""
    states = pool.shape[-1]
    flat_pool = pool.reshape(len(pool), -1)  # [P, K * K]
    log_start = np.log(stationary(pool)).T + log_prior  # [K, P]
    log_transitions = np.log(flat_pool).T  # [K * K, P]
    chunk_size = max(1, _MAX_VALUES // max(log_transitions.shape))
    predictions = []
    for chunk in np.split(tokens, range(chunk_size, len(tokens), chunk_size)):
        transition_counts = _counts(chunk[:, :-1] * states + chunk[:, 1:], states**2)
        log_joint = log_start[chunk[:, 0]] + transition_counts @ log_transitions
        odds = np.exp(log_joint - log_joint.max(1, keepdims=True))  # [N, P]
        weighted_sum = (odds @ flat_pool).reshape(-1, states, states)
        from_last_state = weighted_sum[np.arange(len(chunk)), chunk[:, -1]]
        predictions.append(from_last_state / odds.sum(1)[:, None])
    return np.concatenate(predictions)


class Markov(Stream):
    """Compares the last prediction with the truth, and with that of each reference predictor."""

    reads = (
        *Stream.reads,
        "data.chains",
        {"data.zipf_exponent": _POOLED, "data.split_seed": _POOLED},
    )
    samplers: ClassVar = {"train": training, "fresh": fresh}

    @property
    def measures(self) -> Mapping[str, Measure]:
        declared = {"kl": LOSS, "loss": LOSS}
        for name in _PREDICTORS:
            declared[f"distance.{name}"] = Measure(better="lower", family="distance", label=name)
            declared[f"kl@{name}"] = Measure(reference_for="kl", label=name)
        return declared

    @functools.cached_property
    def pool(self) -> np.ndarray:
        """The training chains, [P, K, K]. A larger pool begins with the chains of a smaller one."""
        rng = np.random.default_rng(self.data.split_seed)
        return transitions(rng, self.data.chains, self.size)

    def facts(self) -> Facts:
        chains = f"one of {self.data.chains:,} chains" if self.data.chains else "a new chain"
        summary = f"markov: {self.data.length:,} steps of {chains} of {self.size:,} states"
        return {**super().facts(), "summary": summary}

    def references(self, name: str, batch: Batch) -> Mapping[str, np.ndarray]:
        predictors = counting(batch.tokens, self.size)
        if self.data.chains:
            log_prior = log_zipf(len(self.pool), self.data.zipf_exponent)
            predictors["pool"] = retrieving(batch.tokens, self.pool, log_prior)
        return {**super().references(name, batch), **predictors}

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, jax.Array]:
        if batch.truth is None:  # The chain behind a user's own sequences is not known.
            return {}
        log_predicted = jax.nn.log_softmax(outputs[:, -1])
        measured = {"kl": divergence(batch.truth, log_predicted)}
        for name in _PREDICTORS:
            if name in batch:
                reference = getattr(batch, name)
                measured[f"distance.{name}"] = divergence(reference, log_predicted)
                measured[f"kl@{name}"] = divergence(batch.truth, jnp.log(reference))
        return measured

    def scores(self, name: str, batch: Batch, measured: Measured) -> Reported:
        """Puts `kl` first, which makes it the measure that summaries lead with."""
        return {"kl": measured["kl"], **measured} if "kl" in measured else measured


def _counts(values: np.ndarray, size: int, where: np.ndarray | None = None) -> np.ndarray:
    """Returns [N, size]: how often each row holds each value, at the places that `where` marks."""
    flat = (values + size * np.arange(len(values))[:, None]).ravel()
    weights = None if where is None else where.ravel()
    return np.bincount(flat, weights, size * len(values)).reshape(-1, size)


def _require_room(count: int, states: int) -> None:
    remedy = "Lower data.vocabulary, or batch_size, eval_sequences or data.chains."
    require_memory((count, states, states), 16, remedy, f"Drawing {count:,} chains")
