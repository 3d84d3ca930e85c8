"""Attention heads by (layer, head), in any core that taps them."""

import itertools
import re
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from emergent_icl.errors import require
from emergent_icl.tasks.hooks import Hook, Hooks

Head = tuple[int, int]  # (layer, head), each from 0.


def layers(names: Iterable[str]) -> list[int]:
    """Returns the N of each `layerN/...`. If a core names them otherwise, they count from 0."""
    matches = [re.match(r"layer(\d+)/", name) for name in names]
    numbers = [int(match[1]) for match in matches if match]
    return numbers if len(numbers) == len(matches) else list(range(len(matches)))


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
    masks: dict[str, np.ndarray] = {}  # For each layer's activation, [head, 1, 1].
    for layer, head in _checked(heads, list(names), count, "ablate"):
        name = names[layer]
        mask = masks.setdefault(name, np.zeros((outputs[name].shape[1], 1, 1), bool))
        mask[head] = True
    return {name: _replacing(mask, outputs[name].mean(0)) for name, mask in masks.items()}


def _replacing(mask: np.ndarray, mean: np.ndarray) -> Hook:
    return lambda x: jnp.where(mask, mean, x)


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
