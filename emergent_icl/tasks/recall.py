"""Multi-query associative recall (Arora et al. 2023), with the data properties of Chan et al.

Token 0 is filler, the rest of the vocabulary's lower half are keys, and its upper half are values.
A key's number is its frequency rank. A fixed key always has its own value in training, so it can
be memorised. A free key has a new value in each sequence.

Shapes: N sequences, S tokens in each, P pairs.
"""

import functools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data.classes import Pool, zipf
from emergent_icl.data.memo import Memo
from emergent_icl.data.sequences import per_class
from emergent_icl.errors import LeftOutError, require
from emergent_icl.settings import If
from emergent_icl.tasks.batch import Batch, Targets
from emergent_icl.tasks.streams import Sequences, Stream
from emergent_icl.tasks.task import Facts

_PLACE_EXPONENT = 0.99  # Queries fall at distances from the pairs that follow this power law.


def training(rng: np.random.Generator, task: "Recall", count: int) -> Sequences:
    """A bursty sequence asks for its own keys. Any other draws its queries independently."""
    shown = _zipfian(rng, task, count)
    others = _zipfian(rng, task, count)
    bursty = rng.random((count, 1)) < task.data.p_bursty
    keys = np.hstack([shown, np.where(bursty, rng.permuted(shown, axis=1), others)])
    values = np.where(task.is_fixed[keys], task.own_value[keys], _values(rng, task, keys))
    return _lay_out(rng, task, keys, values)


def icl(rng: np.random.Generator, task: "Recall", count: int, fixed: bool = False) -> Sequences:
    """Asks for keys of the context, with new values. For `fixed` keys those contradict training."""
    shown = _uniform(rng, task, count, task.data.pairs, fixed)
    keys = np.hstack([shown, rng.permuted(shown, axis=1)])
    return _lay_out(rng, task, keys, _values(rng, task, keys))


def iwl(rng: np.random.Generator, task: "Recall", count: int, top: int | None = None) -> Sequences:
    """Asks for fixed keys that the context does not show, so that only the weights can answer."""
    keys = _uniform(rng, task, count, 2 * task.data.pairs, fixed=True, top=top)
    return _lay_out(rng, task, keys, task.own_value[keys])


def ciwl(rng: np.random.Generator, task: "Recall", count: int) -> Sequences:
    """As `iwl`, with the right values in the context under other keys (Singh et al. 2025)."""
    keys = _uniform(rng, task, count, 2 * task.data.pairs, fixed=True)
    values = task.own_value[keys[:, task.data.pairs :]]
    return _lay_out(rng, task, keys, np.hstack([rng.permuted(values, axis=1), values]))


def _uniform(
    rng: np.random.Generator,
    task: "Recall",
    count: int,
    each: int,
    fixed: bool,
    top: int | None = None,
) -> np.ndarray:
    """Draws [N, each] different keys, from the `top` commonest fixed keys, or free keys."""
    keys = np.flatnonzero(task.is_fixed[1:] == fixed)[:top] + 1
    kind = "fixed" if fixed else "free"
    if len(keys) < each:
        raise LeftOutError(f"it needs {each} {kind} keys, and has {len(keys)} to choose from")
    return Pool(kind, keys).distinct(rng, count, each)


def _zipfian(rng: np.random.Generator, task: "Recall", count: int) -> np.ndarray:
    """Draws [N, P] different keys, in an order that says nothing of their ranks."""
    keys = np.arange(1, task.size // 2)
    exponent = task.data.zipf_exponent
    pool = Pool("zipf", keys, zipf(len(keys), exponent).cumsum() if exponent else None)
    return rng.permuted(pool.distinct(rng, count, task.data.pairs), axis=1)


def _values(rng: np.random.Generator, task: "Recall", keys: np.ndarray) -> np.ndarray:
    """Draws new values for keys [N, 2P]. A key that recurs in a sequence keeps its value."""
    pool = Pool("value", np.arange(task.size // 2, task.size))
    return per_class(pool.distinct(rng, *keys.shape), keys)


def _lay_out(
    rng: np.random.Generator, task: "Recall", keys: np.ndarray, values: np.ndarray
) -> Sequences:
    """Writes keys and values [N, 2P] out as tokens.

    The first P pairs open the sequence. The other keys are queries, scattered among the filler. A
    query's value is its target and is never shown, so that no answer follows by elimination.
    """
    count = len(keys)
    pairs = task.data.pairs
    length = task.data.length
    # A slot is two tokens. Sorting exponentials over weights draws slots without replacement.
    weights = zipf(length // 2 - pairs, _PLACE_EXPONENT)
    query_slots = np.argsort(rng.exponential(size=(count, len(weights))) / weights)[:, :pairs]
    context_slots = np.broadcast_to(np.arange(pairs), query_slots.shape)
    places = 2 * np.hstack([context_slots, pairs + query_slots])
    tokens = np.zeros((count, length), np.int32)
    np.put_along_axis(tokens, places, keys, 1)
    tokens[:, 1 : 2 * pairs : 2] = values[:, :pairs]
    targets = np.zeros((count, length), np.int32)
    np.put_along_axis(targets, places, values, 1)
    is_query = (targets > 0) & (np.arange(length) >= 2 * pairs)
    return Sequences(tokens, targets, is_query)


class Recall(Stream):
    """Key-value pairs, and then queries for the values of keys.

    Attributes:
      own_value: By key, the value that the key has if it is fixed.
      is_fixed: By key, whether it is fixed.
    """

    reads = (
        *Stream.reads,
        "data.pairs",
        "data.fixed_share",
        "data.p_bursty",
        "data.zipf_exponent",
        "context_loss",
        {"data.split_seed": If("data.fixed_share above 0", lambda config: config.data.fixed_share)},
    )
    samplers: ClassVar = {
        "train": training,
        "icl": icl,
        "flip": functools.partial(icl, fixed=True),
        "iwl": iwl,
        "ciwl": ciwl,
        "iwl_top10": functools.partial(iwl, top=10),
    }

    def __init__(self, config: ConfigDict, memo: Memo | None = None) -> None:
        super().__init__(config, memo)
        rng = np.random.default_rng(self.data.split_seed)
        keys = self.size // 2 - 1
        self.own_value = rng.permutation(np.arange(self.size // 2, self.size))
        is_fixed = rng.permutation(keys) < round(self.data.fixed_share * keys)
        self.is_fixed = np.append(False, is_fixed)  # Token 0 is the filler.

    def facts(self) -> Facts:
        summary = (
            f"recall: {self.data.pairs:,} pairs in {self.data.length:,} tokens, from "
            f"{len(self.is_fixed) - 1:,} keys of which {self.is_fixed.sum():,} are fixed"
        )
        return {**super().facts(), "summary": summary}

    def chance(self, name: str, batch: Batch) -> float | None:
        """A guess is among the context's values, or among those of the keys that it lacks."""
        pairs = self.data.pairs
        fixed = int(self.is_fixed.sum())
        choices = {
            "icl": pairs,
            "flip": pairs,
            "ciwl": pairs,
            "iwl": fixed - pairs,
            "iwl_top10": min(10, fixed) - pairs,
        }
        return 1 / choices[name] if name in choices else None

    def targets(self, batch: Batch, training: bool) -> Targets:
        share = self.config.context_loss if training else 0.0
        is_key = batch.targets > 0
        return Targets(batch.targets, jnp.where(batch.scored, 1 - share, share * is_key))

    def check(self) -> None:
        data = self.data
        for key in ("length", "vocabulary"):
            require(
                data[key] >= 4 * data.pairs,
                f"data.pairs={data.pairs} needs data.{key} of {4 * data.pairs} or more, not "
                f"{data[key]}.",
            )
        # The chance that one draw gives a new key, when the commonest keys are already taken.
        left = zipf(data.vocabulary // 2 - 1, data.zipf_exponent)[data.pairs - 1 :].sum()
        require(
            left > 1e-3,
            f"data.zipf_exponent={data.zipf_exponent} is too steep to give data.pairs={data.pairs} "
            "different keys. Lower one of them.",
        )
