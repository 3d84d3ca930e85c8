"""In-context linear regression (Garg et al. 2022), over a pool of tasks (Raventós et al. 2023).

A sequence has its own weights w, and points x with y = w . x + noise. The last point is the query.
Shapes: N sequences, T points in each, K dimensions, P tasks in the pool.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from emergent_icl.data.classes import log_zipf, zipf
from emergent_icl.models import ends
from emergent_icl.models.layers import Mode
from emergent_icl.settings import If
from emergent_icl.tasks.batch import LAST, Batch
from emergent_icl.tasks.task import Task

_POOLED = If("data.tasks above 0", lambda config: config.data.tasks)
_LEAST_VARIANCE = 1e-9  # Without noise, both predictors are their limits.
_MAX_VALUES = 2**15  # At a time, while weighing the pool, so that they stay in cache.


def ridge(x: np.ndarray, y: np.ndarray, variance: float) -> np.ndarray:
    """Predicts each y, [N, T], from the points before it. On new tasks nothing does better.

    >>> ridge(np.array([[[1.0], [2.0]]]), np.array([[3.0, 0.0]]), 0.5).tolist()
    [[0.0, 4.0]]
    """
    gram = np.tile(variance * np.eye(x.shape[-1]), (len(x), 1, 1))
    moment, predictions = np.zeros(x[:, 0].shape), []
    for point, value in zip(x.swapaxes(0, 1), y.T):
        weights = np.linalg.solve(gram, moment[..., None])[..., 0]
        predictions.append((weights * point).sum(1))
        gram += point[:, :, None] * point[:, None]
        moment += value[:, None] * point
    return np.stack(predictions, axis=1)


def posterior(
    x: np.ndarray, y: np.ndarray, variance: float, pool: np.ndarray, log_prior: np.ndarray
) -> np.ndarray:
    """Predicts each y by the posterior mean over the pool [P, K], given the points before it."""
    size, sums = max(1, _MAX_VALUES // len(pool)), np.empty((*y.shape, pool.shape[1] + 1))
    # With these columns, one product gives each task's error, and another the sum of the odds.
    points = np.dstack([x, -y]) / np.sqrt(2 * variance)
    tasks = np.vstack([pool.T, np.ones(len(pool))])
    narrow = tasks.astype(np.float32)
    for start in range(0, len(x), size):
        rows, log_joint = slice(start, start + size), log_prior[None]
        for place in range(y.shape[1]):
            log_odds = (log_joint - log_joint.max(1, keepdims=True)).astype(np.float32)
            sums[rows, place] = np.exp(log_odds.clip(-60, 0)) @ narrow.T
            log_joint = log_joint - np.square(points[rows, place] @ tasks)
    return (sums[..., :-1] * x).sum(2) / sums[..., -1]


class Regression(Task):
    """Predicts at every x. With joined tokens, which hold their own y, only at the query."""

    reads = (
        *("data.tasks", "data.dimensions", "data.context_length", "data.noise"),
        "model.joined_tokens",
        {"data.zipf_exponent": _POOLED, "data.split_seed": _POOLED},
    )
    evaluators = ("fresh",)

    @property
    def places(self) -> slice:  # type: ignore[override]
        return LAST if self.config.model.joined_tokens else slice(None, None, 2)

    @functools.cached_property
    def pool(self) -> np.ndarray:
        """A larger pool begins with the tasks of a smaller one."""
        rng = np.random.default_rng(self.data.split_seed)
        return rng.normal(size=(self.data.tasks, self.data.dimensions))

    def sample(self, rng: np.random.Generator, name: str, count: int) -> Batch:
        data = self.data
        if data.tasks and name != "fresh":
            chosen = rng.choice(data.tasks, count, p=zipf(data.tasks, data.zipf_exponent))
            weights, rank = self.pool[chosen], chosen + 1.0
        else:
            weights, rank = rng.normal(size=(count, data.dimensions)), np.full(count, np.nan)
        x = rng.normal(size=(count, data.context_length + 1, data.dimensions))
        y = np.einsum("ntk,nk->nt", x, weights) + rng.normal(0, data.noise, x.shape[:2])
        return Batch(x=x, y=y, rank=rank)

    def targets(self, batch: Batch, training: bool) -> Any:
        y = batch.y[:, -1:] if self.places == LAST else batch.y
        return super().targets(batch.replace(targets=y), training)

    def embed(self, mode: Mode, batch: Batch) -> jax.Array:
        x = ends.linear_in(self.config, batch.x, "x")
        y = ends.linear_in(self.config, batch.y[:, :-1, None], "y")
        return ends.interleave(x, y, self.config.model.joined_tokens)

    def read_out(self, mode: Mode, states: jax.Array) -> jax.Array:
        return ends.linear_out(self.config, states, 1)[..., 0]

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return (outputs - targets) ** 2

    def references(self, name: str, batch: Batch) -> Mapping[str, np.ndarray]:
        data, x = self.data, batch.x.astype(np.float64)
        variance = max(data.noise**2, _LEAST_VARIANCE)
        found = {"ridge": ridge(x, batch.y, variance)}
        if data.tasks:
            log_prior = log_zipf(data.tasks, data.zipf_exponent)
            found["pool"] = posterior(x, batch.y, variance, self.pool, log_prior)
        return found

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, Any]:
        y = self.targets(batch, training=False).values
        found = {"query_loss": self.loss(outputs, y)[:, -1]}
        for name in ("ridge", "pool"):
            if name in batch:
                reference = getattr(batch, name)[:, -y.shape[1] :]
                found[f"loss@{name}"] = self.loss(reference, y)
                found[f"distance.{name}"] = self.loss(outputs, reference)
        return found
