"""Attention heads by (layer, head), in any core that taps them."""

import itertools
import re
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from emergent_icl.errors import require
from emergent_icl.tasks.hooks import Hooks

Head = tuple[int, int]  # (layer, head), each from 0.


def layers(names: Iterable[str]) -> list[int]:
    """Returns the N of each `layerN/...`, or for other names their places."""
    found = [re.match(r"layer(\d+)/", name) for name in names]
    return [int(match[1]) if match and all(found) else place for place, match in enumerate(found)]


def patterns(
    attention: np.ndarray, numbers: list[int], heads: Iterable[Head] | None
) -> dict[str, np.ndarray]:
    """Splits one sequence's attention [L, H, S, S] by "layer.head": of `heads`, or else of all."""
    count = attention.shape[1]
    every = itertools.product(numbers, range(count))
    chosen = _checked(every if heads is None else heads, numbers, count, "heads")
    require(chosen, "heads is empty. Leave it out for all of them.")
    return {f"{layer}.{head}": attention[numbers.index(layer), head] for layer, head in chosen}


def ablation(heads: Iterable[Head], outputs: Mapping[str, np.ndarray]) -> Hooks:
    """Returns hooks that put, in place of each head's output, its mean in `outputs`."""
    names = dict(zip(layers(outputs), outputs))
    count = min(output.shape[1] for output in outputs.values())
    chosen: dict[str, np.ndarray] = {}
    for head in _checked(heads, list(names), count, "ablate"):
        name = names[head[0]]
        chosen.setdefault(name, np.zeros((outputs[name].shape[1], 1, 1), bool))[head[1]] = True
    means = {name: outputs[name].mean(0) for name in chosen}
    return {
        name: lambda x, where=where, mean=means[name]: jnp.where(where, mean, x)
        for name, where in chosen.items()
    }


def _checked(heads: Iterable[Head], numbers: list[int], count: int, argument: str) -> list[Head]:
    given = list(heads)
    for head in given:
        require(
            np.shape(head) == (2,)
            and np.asarray(head).dtype.kind in "iu"
            and head[0] in numbers
            and 0 <= head[1] < count,
            f"{argument} takes (layer, head) pairs up to ({max(numbers)}, {count - 1}), of layers "
            f"that have attention, not {head!r}.",
        )
    return given
