"""Runs a saved model on given sequences, and collects its activations."""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np

from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.tasks import hooks
from emergent_icl.tasks.batch import LAST, Batch, joined
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.training.evaluation import Scorer, chunks

_SEQUENCES_PER_CALL = 64
_MAX_ATTENTION = 2**22  # Pairs of tokens that one head weighs in a call.


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which activations to keep: those named, or else those whose names end in `suffix`."""

    names: tuple[str, ...] = ()
    suffix: str = ""

    def keeps(self, name: str) -> bool:
        return name in self.names if self.names else name.endswith(self.suffix)


class Probe:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.model = scorer.model
        self._compiled = jax.jit(self._collect, static_argnums=3)

    def __call__(
        self, weights: Weights, step: int, batch: Batch, choice: Choice, extra: Hooks | None
    ) -> dict[str, np.ndarray]:
        """Hooks see all the sequences at once, and run uncompiled, so they may be any Python."""
        pairs = hooks.listed(extra)
        if pairs or choice != Choice():  # Everything includes whatever a user's encoder taps.
            (batch,) = self.scorer.encoded(weights, [batch], [*choice.names, *dict(pairs)])
        if pairs:
            return dict(joined([self._collect(weights, step, batch, choice, pairs)]))
        length = max(array.shape[1] for array in jax.tree.leaves(batch) if array.ndim > 1)
        parts = chunks(batch, at_most(_SEQUENCES_PER_CALL, length))
        return dict(joined([self._compiled(weights, step, part, choice) for part in parts]))

    def _collect(
        self, weights: Weights, step: Any, batch: Batch, choice: Choice, extra: Hooks = ()
    ) -> dict[str, jax.Array]:
        if choice.names == ("logits",) and not extra:
            outputs, targets, _, _ = self.model(weights, batch, step, Mode())
            return {"logits": outputs[:, 0] if targets.places == LAST else outputs}
        # Some activations exist only if a hook names them.
        named = hooks.listed(dict.fromkeys(choice.names, lambda x: x), extra)
        found = self.model(weights, batch, step, Mode(), named, record=True).view.activations
        kept = ((name, x.astype("float32")) for name, x in found.items() if choice.keeps(name))
        return collections.OrderedDict(kept)  # JAX would sort a plain one: layer10 before layer2.


def at_most(count: int, length: int) -> int:
    """Lowers a number of long sequences, since attention grows with the square of their length."""
    return max(1, min(count, _MAX_ATTENTION // length**2))
