"""Runs a saved model on given sequences, and collects its activations."""

import collections
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from emergent_icl.errors import naming_users_code
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.tasks import hooks, indices
from emergent_icl.tasks.batch import LAST, Batch, joined
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.training.checks.inputs import compile_quickly
from emergent_icl.training.evaluation import Scorer, chunks

_SEQUENCES_PER_CALL = 64
_MAX_ATTENTION = 2**22  # The most pairs of tokens that one head weighs in a call.


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which activations to keep: those named, or else those whose names end in `suffix`."""

    names: tuple[str, ...] = ()
    suffix: str = ""

    def keeps(self, name: str) -> bool:
        return name in self.names if self.names else name.endswith(self.suffix)


EVERYTHING = Choice()
LOGITS = Choice(("logits",))


class Probe:
    """A model whose activations can be read."""

    def __init__(self, scorer: Scorer, jit: Callable[[Callable], Callable]) -> None:
        self.scorer = scorer
        self.model = scorer.model
        self._compiled = functools.cache(lambda choice: jit(functools.partial(self._pass, choice)))
        self._checked_pass = compile_quickly(self._pass_with_checks, check_indices=True)

    def collect(
        self, weights: Weights, step: int, batch: Batch, choice: Choice, extra: Hooks | None
    ) -> dict[str, np.ndarray]:
        """Returns the chosen activations of a batch, by name.

        Any `extra` hooks see all the sequences at once, and run uncompiled.
        """
        named_hooks = hooks.listed(extra)
        # To keep everything is also to keep what a user's encoder taps, so it must then run.
        if named_hooks or choice != EVERYTHING:
            (batch,) = self.scorer.encoded(weights, [batch], [*choice.names, *dict(named_hooks)])
        if named_hooks:
            return dict(joined([self._pass(choice, weights, step, batch, named_hooks)]))
        length = max(array.shape[1] for array in jax.tree.leaves(batch) if array.ndim > 1)
        parts = chunks(batch, at_most(_SEQUENCES_PER_CALL, length))
        compiled = self._compiled(choice)
        return dict(joined([compiled(weights, np.int32(step), part) for part in parts]))

    def require_indices_in_range(self, weights: Weights, step: int, batch: Batch) -> None:
        """Raises UserError if the model or its loss would index out of range on a batch."""
        with naming_users_code(), jax.core.eval_context():
            self._checked_pass(weights, np.int32(step), batch)

    def _pass_with_checks(self, weights: Weights, step: ArrayLike, batch: Batch) -> jax.Array:
        with indices.checked("On these sequences, the task"):
            outputs, targets, _, _ = self.model(weights, batch, step, Mode())
            return self.model.task.loss(outputs, targets.values)

    def _pass(
        self, choice: Choice, weights: Weights, step: ArrayLike, batch: Batch, extra: Hooks = ()
    ) -> dict[str, jax.Array]:
        if choice == LOGITS and not extra:
            outputs, targets, _, _ = self.model(weights, batch, step, Mode())
            return {"logits": outputs[:, 0] if targets.places == LAST else outputs}
        # Some activations exist only if a hook names them.
        named = hooks.listed(dict.fromkeys(choice.names, lambda x: x), extra)
        found = self.model(weights, batch, step, Mode(), named, record=True).view.activations
        kept = ((name, x.astype("float32")) for name, x in found.items() if choice.keeps(name))
        return collections.OrderedDict(kept)  # JAX would sort a plain dict: layer10 before layer2.


def at_most(count: int, length: int) -> int:
    """Lowers a number of long sequences, since attention grows with the square of their length."""
    return max(1, min(count, _MAX_ATTENTION // length**2))
