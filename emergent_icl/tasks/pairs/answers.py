"""How the answer to a query is scored, and what guessing would score.

Shapes: N sequences, C context pairs, V labels, A right answers.
"""

import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.data import kinds
from emergent_icl.data.sequences import Sampler
from emergent_icl.models import ends
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.measures import ACCURACY, COPIES, DETAIL, Measure
from emergent_icl.tasks.task import Measured

MEASURES = {
    "accuracy": ACCURACY,
    "open_accuracy": Measure(better="higher", main=False),
    "loss": Measure(better="lower", main=False),
    "from_context": DETAIL,
    COPIES: DETAIL,
}


def right(sampler: Sampler, name: str, batch: Batch) -> np.ndarray:
    """Returns the right labels of each query, [N, A]. A single right label is repeated A times."""
    choices = np.arange(sampler.data.labels_per_class, dtype=np.int32)
    if name and kinds.evaluator(name)[0].any_own_label:
        return sampler.classes.label[batch.classes[:, -1:]].astype(np.int32) + choices
    return np.repeat(batch.labels[:, -1:], len(choices), axis=1)


def measure(logits: jax.Array, context: jax.Array, answers: jax.Array) -> dict[str, jax.Array]:
    """Scores the query's logits [N, V], given the context's labels [N, C] and answers [N, A]."""
    best = ends.likeliest(logits)[:, None]
    best_place = jnp.take_along_axis(logits, context, 1).argmax(1, keepdims=True)
    best_in_context = jnp.take_along_axis(context, best_place, 1)
    is_distinct = jnp.diff(answers, prepend=-1) != 0  # A repeated answer must count only once.
    of_answers = jax.nn.logsumexp(jnp.take_along_axis(logits, answers, 1), 1, where=is_distinct)
    return {
        "closed_accuracy": (best_in_context == answers).any(1),
        "open_accuracy": (best == answers).any(1),
        "from_context": (best == context).any(1),
        "loss": jax.nn.logsumexp(logits, 1) - of_answers,
    }


def reported(name: str, measured: Measured) -> dict[str, np.ndarray]:
    """Returns the measures that an evaluator reports.

    A closed evaluator's accuracy is among the context's labels, and any other's among all labels.
    """
    if not name:  # A user's own sequences have no evaluator, so both accuracies are reported.
        return {"accuracy": measured["open_accuracy"], **measured}
    closed = kinds.evaluator(name)[0].closed
    scores = {
        "accuracy": measured["closed_accuracy" if closed else "open_accuracy"],
        "loss": measured["loss"],
        "from_context": measured["from_context"],
    }
    if closed:
        scores["open_accuracy"] = measured["open_accuracy"]
    return scores


def chance(sampler: Sampler, name: str, batch: Batch) -> float:
    """Returns the accuracy of the better guess: a label from the context, or one fixed label."""
    kind, pool_name = kinds.evaluator(name)
    context = batch.labels[:, :-1]
    is_right = context[:, :, None] == batch.answers[:, None]  # [N, C, A]
    if kind.closed:  # The guess is uniform over the context's distinct labels.
        distinct = 1 + np.count_nonzero(np.diff(np.sort(context, axis=1), axis=1), axis=1)
        return _or_copying(float(np.mean(is_right.any((1, 2)) / distinct)), is_right)
    pool = sampler.classes.pools[pool_name]
    if pool.cumulative is None and kind.own_labels:  # Every class of the pool is equally likely.
        fixed = np.bincount(sampler.classes.label[pool.members]).max() / len(pool.members)
        if not kind.any_own_label:
            fixed /= sampler.data.labels_per_class
    else:  # Only the sampled sequences show how often each answer comes.
        fixed = np.bincount(batch.answers[:, 0]).max() / len(batch.labels)
    return _or_copying(float(fixed), is_right)


def _or_copying(accuracy: float, is_right: np.ndarray) -> float:
    """Returns `accuracy`, or that of copying a random context label if that is clearly higher."""
    copying = is_right.any(2).mean(1)
    noise = 3 * copying.std() / np.sqrt(len(copying))
    if copying.mean() > accuracy + noise:
        accuracy = float(copying.mean())
    return round(accuracy, 12)


def columns(sampler: Sampler, batch: Batch) -> dict[str, np.ndarray]:
    """Describes each query, for the table of `Run.score`."""
    query = batch.classes[:, -1]
    return {
        "class": query,
        "rank": sampler.classes.ranks(query),
        "label": batch.labels[:, -1],
        "shown": (batch.classes[:, :-1] == query[:, None]).sum(1) * (query >= 0),
    }
