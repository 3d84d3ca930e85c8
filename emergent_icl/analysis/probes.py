"""Runs a saved model on given sequences, and collects its activations."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from emergent_icl.errors import require
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Inputs, Network, Weights
from emergent_icl.tasks import hooks
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.training.evaluation import in_chunks, items_per_call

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
    def __init__(self, network: Network) -> None:
        self.network = network
        self._compiled = jax.jit(self._collect, static_argnums=4)
        self._encode = jax.jit(network.encode)

    def __call__(
        self, weights: Weights, step: int, shown: Any, choice: Choice, extra: Hooks | None
    ) -> dict[str, np.ndarray]:
        """Hooks see all the sequences at once, and run uncompiled, so they may be any Python."""
        inputs, batch = shown.inputs, shown.batch
        config, size = self.network.config, self.network.num_labels
        require(
            inputs.labels.min() >= 0 and inputs.labels.max() < size,
            f"The labels or tokens that the model is shown must be from 0 to {size - 1}.",
        )
        named = (*choice.names, *(extra or ()))
        everything = choice == Choice() and not extra  # With whatever a user's encoder taps.
        if not (inputs.items is None or everything or hooks.reach_encoder(config, named)):
            inputs = Inputs(inputs.labels, encoded=self._encoded(weights, inputs.items))
        if not extra:
            chunks = _chunks((inputs, batch), at_most(_SEQUENCES_PER_CALL, self.network))
            parts = [self._compiled(weights, step, *chunk, choice) for chunk in chunks]
            return dict(jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))
        found = self._collect(weights, step, inputs, batch, choice, extra)
        return {name: np.array(x) for name, x in found.items()}

    def _collect(
        self,
        weights: Weights,
        step: Any,
        inputs: Inputs,
        batch: Any,
        choice: Choice,
        extra: Hooks | None = None,
    ) -> dict[str, jax.Array]:
        view = hooks.View(self.network.config, step, batch, False, weights.params)
        every = self.network.example.items is None
        if choice.names == ("logits",) and not extra:
            logits, _ = hooks.forward(self.network, weights, inputs, view, Mode(), every)
            return {"logits": logits if every else logits[:, 0]}
        # Some activations exist only if a hook names them.
        layer = dict.fromkeys(choice.names, _unchanged) | dict(extra or {})
        hooks.forward(self.network, weights, inputs, view, Mode(), every, layer, record=True)
        kept = ((n, x.astype("float32")) for n, x in view.activations.items() if choice.keeps(n))
        return collections.OrderedDict(kept)  # JAX would sort a plain one: layer10 before layer2.

    def _encoded(self, weights: Weights, items: np.ndarray) -> np.ndarray:
        """Encodes each distinct item once."""
        flat = items.reshape(-1, *items.shape[2:])
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault(item.tobytes(), place) for place, item in enumerate(flat)]
        distinct, places = np.unique(firsts, return_inverse=True)
        size = items_per_call(self.network, len(distinct))
        encoded = in_chunks(lambda rows: self._encode(weights, flat[rows]), distinct, size)
        return encoded[places].reshape(*items.shape[:2], -1)


def _unchanged(x: jax.Array) -> jax.Array:
    return x


def at_most(count: int, network: Network) -> int:
    """Lowers a number of long sequences, since attention grows with the square of their length."""
    return max(1, min(count, _MAX_ATTENTION // network.example.labels.shape[1] ** 2))


def _chunks(rows: Any, size: int) -> Sequence[Any]:
    starts = range(0, len(jax.tree.leaves(rows)[0]), size)
    return [jax.tree.map(lambda a, s=s: a[s : s + size], rows) for s in starts]
