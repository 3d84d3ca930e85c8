"""In-context linear regression (Garg et al. 2022), over a pool of tasks (Raventós et al. 2023).

A sequence has its own weights w, and points x with y = w . x + noise. The last point is the query.
Shapes: N sequences, T points in each, K dimensions, P tasks in the pool.
"""

import functools
from collections.abc import Mapping

import jax
import numpy as np

from emergent_icl.data.classes import log_zipf, zipf
from emergent_icl.errors import require
from emergent_icl.models import ends
from emergent_icl.models.layers import Mode
from emergent_icl.settings import If
from emergent_icl.storage.memory import require_memory
from emergent_icl.tasks import own_arrays
from emergent_icl.tasks.batch import LAST, Batch, Targets
from emergent_icl.tasks.measures import LOSS, Measure
from emergent_icl.tasks.shown import Shown
from emergent_icl.tasks.task import Task

_POOLED = If("data.tasks above 0", lambda config: config.data.tasks)
_PREDICTORS = ("ridge", "pool")
_LEAST_VARIANCE = 1e-9  # Data without noise gets this, at which both predictors reach their limits.
_MAX_RIDGE_VALUES = 2**20  # The size of the largest temporary array in `ridge`.
_MAX_VALUES = 2**15  # The same in `posterior`, which is fastest while its arrays stay in cache.
_MAX_POOL_WORK = 4 * 10**10  # Of N * T * P. That much takes `posterior` a few minutes.


def ridge(x: np.ndarray, y: np.ndarray, variance: float) -> np.ndarray:
    """Predicts each y from the points before it. On new tasks no predictor does better.

    Args:
      x: Points [N, T, K].
      y: Their values [N, T].
      variance: The variance of the noise.

    Returns:
      Predictions [N, T].

    Example:
      >>> ridge(np.array([[[1.0], [2.0]]]), np.array([[3.0, 0.0]]), 0.5).tolist()
      [[0.0, 4.0]]
    """
    count, points, dimensions = x.shape
    # The two forms give the same result. For a sequence, one costs T**3 and the other T * K**3.
    if points**2 < dimensions**3:
        predict = _ridge_by_kernel
        side = points
    else:
        predict = _ridge_by_weights
        side = dimensions
    chunk_size = max(1, _MAX_RIDGE_VALUES // (side * max(points, dimensions)))
    predictions = np.empty(y.shape)
    for start in range(0, count, chunk_size):
        rows = slice(start, start + chunk_size)
        predictions[rows] = predict(x[rows].astype(np.float64), y[rows], variance)
    return predictions


def _ridge_by_weights(x: np.ndarray, y: np.ndarray, variance: float) -> np.ndarray:
    """Solves for the weights again after each point."""
    count, points, dimensions = x.shape
    gram = np.tile(variance * np.eye(dimensions), (count, 1, 1))
    moment = np.zeros((count, dimensions))
    predictions = np.empty(y.shape)
    for place in range(points):
        point = x[:, place]
        weights = np.linalg.solve(gram, moment[..., None])[..., 0]
        predictions[:, place] = (weights * point).sum(1)
        gram += point[:, :, None] * point[:, None]
        moment += y[:, place, None] * point
    return predictions


def _ridge_by_kernel(x: np.ndarray, y: np.ndarray, variance: float) -> np.ndarray:
    """Uses the covariance of the values, L L'.

    With y = L z, the z are independent, and the first t values fix the first t of them. So the mean
    of each value, given those before it, is the part of L z that lies below the diagonal of L.
    """
    covariance = x @ x.swapaxes(1, 2) + variance * np.eye(x.shape[1])
    factor = np.linalg.cholesky(covariance)
    z = np.linalg.solve(factor, y[..., None])
    return (np.tril(factor, -1) @ z)[..., 0]


def posterior(
    x: np.ndarray, y: np.ndarray, variance: float, pool: np.ndarray, log_prior: np.ndarray
) -> np.ndarray:
    """Predicts each y by the posterior mean over a pool of tasks, given the points before it.

    Args:
      x: Points [N, T, K].
      y: Their values [N, T].
      variance: The variance of the noise.
      pool: The weights of each task, [P, K].
      log_prior: The log probability of each task, up to a constant, [P].

    Returns:
      Predictions [N, T].

    Example:
      >>> pool = np.array([[1.0], [-1.0]])
      >>> posterior(np.ones((1, 2, 1)), np.ones((1, 2)), 0.01, pool, np.zeros(2)).round(3).tolist()
      [[0.0, 1.0]]
    """
    # Each task is a column (w, 1). Its product with a row (x, -y) is the task's error there. Its
    # product with the tasks' odds is the weighted sum of w, followed by the sum of the odds.
    tasks = np.vstack([pool.T, np.ones(len(pool))])
    tasks_float32 = tasks.astype(np.float32)
    chunk_size = max(1, _MAX_VALUES // max(len(pool), x[0].size))
    predictions = np.empty(y.shape)
    for start in range(0, len(x), chunk_size):
        rows = slice(start, start + chunk_size)
        points = x[rows].astype(np.float64)
        scaled = np.dstack([points, -y[rows]]) / np.sqrt(2 * variance)
        sums = np.empty(scaled.shape)
        log_joint = log_prior[None]
        for place in range(y.shape[1]):
            log_odds = (log_joint - log_joint.max(1, keepdims=True)).astype(np.float32)
            odds = np.exp(log_odds.clip(-60, 0))  # Smaller odds would be slow, subnormal numbers.
            sums[:, place] = odds @ tasks_float32.T
            log_joint = log_joint - np.square(scaled[:, place] @ tasks)
        predictions[rows] = (sums[..., :-1] * points).sum(2) / sums[..., -1]
    return predictions


class Regression(Task):
    """Predicts at every x. If each token holds both x and y, it predicts only at the query."""

    reads = (
        "data.tasks",
        "data.dimensions",
        "data.context_length",
        "data.noise",
        "model.joined_tokens",
        {"data.zipf_exponent": _POOLED, "data.split_seed": _POOLED},
    )
    evaluators = ("fresh",)

    @property
    def places(self) -> slice:  # type: ignore[override]
        return LAST if self.config.model.joined_tokens else slice(None, None, 2)

    @property
    def measures(self) -> Mapping[str, Measure]:
        declared = {"loss": LOSS, "query_loss": LOSS}
        for name in _PREDICTORS:
            declared[f"loss@{name}"] = Measure(reference_for="loss", label=name)
            declared[f"distance.{name}"] = Measure(better="lower", family="distance", label=name)
        return declared

    @functools.cached_property
    def pool(self) -> np.ndarray:
        """The training tasks, [P, K]. A larger pool begins with the tasks of a smaller one."""
        shape = (self.data.tasks, self.data.dimensions)
        remedy = "Lower data.tasks, or set it to 0 for a new task in each sequence."
        require_memory(shape, 10, remedy, f"A pool of data.tasks={self.data.tasks}")
        return np.random.default_rng(self.data.split_seed).normal(size=shape)

    @functools.cached_property
    def _pool_cdf(self) -> np.ndarray:
        """The cumulative probability of the pool's tasks."""
        cdf = zipf(len(self.pool), self.data.zipf_exponent).cumsum()
        return cdf / cdf[-1]

    def sample(self, rng: np.random.Generator, name: str, count: int) -> Batch:
        data = self.data
        if data.tasks and name != "fresh":
            chosen = self._pool_cdf.searchsorted(rng.random(count), side="right")
            weights = self.pool[chosen]
            rank = chosen + 1.0
        else:
            weights = rng.normal(size=(count, data.dimensions))
            rank = np.full(count, np.nan)
        x = rng.normal(size=(count, data.context_length + 1, data.dimensions))
        y = np.einsum("ntk,nk->nt", x, weights) + rng.normal(0, data.noise, x.shape[:2])
        return Batch(x=x, y=y, rank=rank)

    def prompt(self, *given: object) -> Shown:
        shown = super().prompt(*given)
        batch = own_arrays.checked(shown.batch, ("x", "y"))
        require(
            batch.y.ndim == 2 and batch.y.size,
            f"`y` must have shape [sequence, point], not {list(batch.y.shape)}.",
        )
        shape = (*batch.y.shape, self.data.dimensions)
        own_arrays.require_shape("x", batch.x, shape, "sequence, point, dimension")
        own_arrays.require_finite("x", batch.x)
        own_arrays.require_finite("y", batch.y)
        return shown

    def targets(self, batch: Batch, training: bool) -> Targets:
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
        data = self.data
        most = _MAX_POOL_WORK // batch.y.size
        require(
            data.tasks <= most,
            f"data.tasks={data.tasks} is too many for the `pool` predictor, which weighs every "
            f"task at each point of {len(batch):,} sequences. Use at most {most:,}, or 0 for a new "
            "task in each sequence, or lower eval_sequences.",
        )
        variance = max(data.noise**2, _LEAST_VARIANCE)
        predictions = {"ridge": ridge(batch.x, batch.y, variance)}
        if data.tasks:
            log_prior = log_zipf(data.tasks, data.zipf_exponent)
            predictions["pool"] = posterior(batch.x, batch.y, variance, self.pool, log_prior)
        return predictions

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, jax.Array]:
        y = self.targets(batch, training=False).values
        measured = {"query_loss": self.loss(outputs, y)[:, -1]}
        for name in _PREDICTORS:
            if name in batch:
                reference = getattr(batch, name)[:, -y.shape[1] :]
                measured[f"loss@{name}"] = self.loss(reference, y)
                measured[f"distance.{name}"] = self.loss(outputs, reference)
        return measured
