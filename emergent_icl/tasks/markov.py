"""Markov chains: a new one in each sequence (Edelman et al. 2024), or a pool (Park et al. 2024).

Shapes: N sequences, S tokens in each, K states, P chains in the pool.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data.bank import require_memory
from emergent_icl.data.classes import zipf
from emergent_icl.errors import require
from emergent_icl.settings import declare
from emergent_icl.tasks import streams
from emergent_icl.tasks.streams import Batch, Sequences, divergence
from emergent_icl.tasks.task import Exam, Score

_MAX_VALUES = 2**22  # At a time, while weighing the pool.

declare(
    "data.chains",
    0,
    "`markov` draws each sequence's chain from a pool of this many; 0 for a new one every time",
    minimum=0,
    maximum=1_000_000,
)


def fresh(rng: np.random.Generator, task: "Markov", count: int) -> Sequences:
    return walk(rng, transitions(rng, count, task.size), task.data.length)


def training(rng: np.random.Generator, task: "Markov", count: int) -> Sequences:
    if not task.data.chains:
        return fresh(rng, task, count)
    chosen = rng.choice(len(task.pool), count, p=task.prior)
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
    return np.linalg.solve(np.eye(states) - matrices.swapaxes(1, 2) + 1, np.ones((states, 1)))[
        ..., 0
    ]


def walk(rng: np.random.Generator, matrices: np.ndarray, length: int) -> Sequences:
    """Runs each chain from its stationary distribution."""
    rows, cumulative = np.arange(len(matrices)), matrices.cumsum(2)
    stream = np.empty((length + 1, len(rows)), np.int32)
    bounds = stationary(matrices).cumsum(1)
    for state in stream:
        state[:] = (rng.random((len(rows), 1)) >= bounds[:, :-1]).sum(1)
        bounds = cumulative[rows, state]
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
    states, predictions = pool.shape[-1], []
    log_start = np.log(stationary(pool)).T + log_prior  # [K, P]
    log_steps = np.log(pool).reshape(len(pool), -1).T  # [K * K, P]
    size = max(1, _MAX_VALUES // max(log_steps.shape))
    for rows in np.split(tokens, range(size, len(tokens), size)):
        steps = _counts(rows[:, :-1] * states + rows[:, 1:], states**2)
        log_joint = log_start[rows[:, 0]] + steps @ log_steps
        posterior = np.exp(log_joint - log_joint.max(1, keepdims=True))
        means = (posterior @ pool.reshape(len(pool), -1)).reshape(-1, states, states)
        predictions.append(means[np.arange(len(rows)), rows[:, -1]] / posterior.sum(1)[:, None])
    return np.concatenate(predictions)


class Markov(streams.Stream):
    """Compares the last prediction with the truth, and with that of each reference predictor."""

    def prepare(self) -> int:
        data = self.data
        # A larger pool begins with the chains of a smaller one.
        rng = np.random.default_rng(data.split_seed)
        self.pool = transitions(rng, data.chains, data.vocabulary)
        self.prior = zipf(data.chains, data.zipf_exponent)
        return data.vocabulary

    def describe(self) -> str:
        chains = f"one of {self.data.chains:,} chains" if self.data.chains else "a new chain"
        return f"markov: {self.data.length:,} steps of {chains} of {self.size:,} states"

    def answers(self, name: str, batch: Batch) -> dict[str, np.ndarray]:
        references = counting(batch.labels, self.size)
        if self.data.chains:
            log_prior = -self.data.zipf_exponent * np.log(np.arange(1, len(self.pool) + 1))
            references["pool"] = retrieving(batch.labels, self.pool, log_prior)
        return references

    def constants(self, batch: Batch, answers: Any) -> Mapping[str, Score]:
        return {f"kl@{name}": divergence(batch.truth, np.log(p)) for name, p in answers.items()}

    def scores(self, exam: Exam, measured: Mapping[str, Score]) -> Mapping[str, Score]:
        usual = super().scores(exam, measured)
        if exam.batch.truth is None:  # A user's own sequences.
            return {"loss": usual["loss"]}
        last = measured["last"].total
        distances = {f"distance.{name}": divergence(p, last) for name, p in exam.answers.items()}
        return {"kl": usual["kl"], "loss": usual["loss"], **distances}


def check(config: ConfigDict) -> None:
    data = config.data
    later = any(key == "data.chains" for _, key, _ in config.stages)
    require(
        data.chains or not (data.zipf_exponent or (data.split_seed and not later)),
        f"data.zipf_exponent={data.zipf_exponent} and data.split_seed={data.split_seed} describe a "
        "pool of chains, and data.chains=0 has none. Set data.chains, or leave them unset.",
    )


def _counts(values: np.ndarray, size: int, where: np.ndarray | None = None) -> np.ndarray:
    """Counts each row's values, which are below `size`."""
    flat = (values + size * np.arange(len(values))[:, None]).ravel()
    weights = None if where is None else where.ravel()
    return np.bincount(flat, weights, size * len(values)).reshape(-1, size)


def _require_room(count: int, states: int) -> None:
    remedy = "Lower data.vocabulary, or batch_size, eval_sequences or data.chains."
    require_memory((count, states, states), 16, remedy, f"Drawing {count:,} chains")


MARKOV = streams.task_type(
    training,
    {"fresh": fresh},
    reads=("data.chains", "data.zipf_exponent", "data.split_seed"),
    check=check,
    task=Markov,
)
