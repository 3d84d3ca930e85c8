"""What a stage does to the parameters, apart from computing their gradient."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from emergent_icl.models.network import Weights
from emergent_icl.runs import sketches
from emergent_icl.runs.identity import Sketches
from emergent_icl.training import optimizer
from emergent_icl.training.checks import inputs
from emergent_icl.training.checks.trial import Trial
from emergent_icl.training.step import State, Trainer

# The norm of each made-up gradient, with its sign. The range brings out clipping and the decay of
# the moments. No running sum comes near 0, where an optimiser that takes signs would jump.
_GRADIENT_NORMS = (30.0, 3.0, 0.3, 0.03, 1.0, -100.0, -10.0, -1.0, -0.1, -0.01, -0.3, -3.0)
_RATE = 0.05  # Large enough for an update to stand clear of the parameters' rounding.
_RATE_STEPS = (1, 1.2, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 7.5, 8, 9)  # In each decade.


def first_weights(trial: Trial) -> Sketches:
    """Sketches the first parameters of seed 0."""
    model = trial.model
    init = inputs.compile_quickly(Trainer(model).init)
    weights = init(np.int32(0), model.example, trial.store).weights
    return {"parameters": sketches.of_arrays(jax.tree.leaves(weights.params))}


def optimiser(trial: Trial) -> Sketches:
    """Sketches how far the optimiser moves the parameters under a few made-up gradients."""
    trainer = Trainer(trial.model)

    def direction(module: str, name: str, like: jax.Array) -> np.ndarray:
        # Magnitudes range widely, which brings out Adam's epsilon.
        magnitudes = np.exp(2 * inputs.noise(f"size of {module}/{name}", like.shape))
        return magnitudes * np.sign(inputs.noise(f"sign of {module}/{name}", like.shape))

    def movement(weights: Weights, directions: hk.Params) -> hk.Params:
        total = jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(directions)))

        def update(state: State, norm: jax.Array) -> tuple[State, None]:
            gradients = jax.tree.map(lambda leaf: leaf * (norm / total), directions)
            params, moments = trainer.update(state, gradients, abs(norm), jnp.float32(_RATE))
            return state._replace(weights=Weights(params, weights.norms), optimizer=moments), None

        state, _ = jax.lax.scan(update, trainer.start(weights), jnp.array(_GRADIENT_NORMS))
        return jax.tree.map(jnp.subtract, state.weights.params, weights.params)

    directions = hk.data_structures.map(direction, trial.weights.params)
    moved = inputs.compile_quickly(movement)(trial.weights, directions)
    return {"movement": sketches.of_array(np.concatenate(jax.tree.leaves(moved), axis=None))}


def interventions(trial: Trial) -> list[tuple[int, Sketches]]:
    """Sketches the parameters after the interventions, in the steps to and from round numbers."""
    if not trial.model.task.config.interventions:
        return [(trial.start, {})]
    intervene = inputs.compile_quickly(Trainer(trial.model).intervene, check_indices=True)
    around = {step + offset for step in inputs.round_steps(trial.end + 1) for offset in (-1, 0)}
    history: list[tuple[int, Sketches]] = []
    for step in sorted({trial.start, *(step for step in around if trial.start < step < trial.end)}):
        params = intervene(trial.weights.params, np.int32(step + 1), np.int32(0))
        history.append((step, {"parameters": sketches.of_arrays(jax.tree.leaves(params))}))
    return history


def rates(trial: Trial) -> dict[str, float]:
    """Returns the learning rate at the stage's first step, its last, and round steps between."""
    between = [step for step in inputs.round_steps(trial.end, _RATE_STEPS) if step > trial.start]
    steps = [trial.start, *between, max(trial.start, trial.end - 1)]
    padded = np.resize(np.array(steps, np.int32), 10 * len(_RATE_STEPS) + 2)  # One shape for all.
    config = trial.model.task.config
    found = inputs.compile_quickly(lambda steps: optimizer.rates(config, steps))(padded)
    return dict(zip(map(str, steps), np.nan_to_num(found).tolist()))
