"""Refuses a core that lets a prediction see later tokens, which hold its answer."""

import haiku as hk
import jax
import numpy as np

from emergent_icl.errors import require
from emergent_icl.models import network
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.training.checks import inputs
from emergent_icl.training.checks.trial import Trial

_CUTS = 6  # Places after which the tokens are changed.
_TOLERANCE = 1e-4  # A causal core may round differently when later tokens change, as an FFT does.


def require_causal(trial: Trial) -> None:
    """Changes the tokens after a place, and requires the states up to that place to stay."""
    task = trial.model.task
    length, width = trial.model.layout.activations["tokens"]
    for training in (True, False):
        places = task.targets(trial.batches[0], training).places
        positions = np.arange(length)[places]
        early = positions[positions < length - 1]
        if not len(early):  # It predicts only at the last token, and so may mix freely.
            continue

        def core(tokens: jax.Array, training: bool = training, places: slice = places) -> jax.Array:
            return network.core(task.config, Mode(training), tokens, places)

        def states(weights: Weights, tokens: jax.Array) -> jax.Array:
            apply = hk.transform_with_state(core).apply
            return apply(weights.params, weights.norms, jax.random.key(0), tokens)[0]

        compiled = inputs.compile_quickly(states)
        tokens = inputs.noise("tokens", (2, length, width))
        other_tokens = 3 * inputs.noise("other tokens", tokens.shape)
        before = compiled(trial.weights, tokens)
        for cut in np.unique(early[np.linspace(0, len(early) - 1, _CUTS).astype(int)]):
            changed = np.where(np.arange(length)[:, None] > cut, other_tokens, tokens)
            moved = np.abs(compiled(trial.weights, changed) - before)[:, positions <= cut]
            require(
                not moved.max() > _TOLERANCE * np.abs(before).max(),
                f"model.core={task.config.model.core} is not causal: its prediction at token {cut} "
                "or before depends on later tokens, which hold the answer. Mask those out, and "
                "take no statistics over the tokens, as batch norm would.",
            )
