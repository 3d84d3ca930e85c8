"""Runs a model on the checks' fixed inputs, with the plain operations unless told otherwise."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from emergent_icl.models import ops
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.runs import sketches
from emergent_icl.runs.identity import Sketches
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.forward import Model, Store
from emergent_icl.training.checks import inputs
from emergent_icl.training.devices import Peers
from emergent_icl.training.step import Trainer

T = TypeVar("T")
SEQUENCES = 4  # In each of a trial's two batches.


class Result(NamedTuple):
    """What a training pass gives."""

    losses: np.ndarray  # Of each sequence.
    loss: np.ndarray
    gradients: hk.Params
    norms: hk.State


def forward_pass(
    model: Model, shapes: Weights, example: Batch, forms: ops.Forms
) -> Callable[[int], np.ndarray]:
    """Returns a function from a step to the model's outputs on `example`. It needs no data."""

    def outputs(weights: Weights, batch: Batch, step: ArrayLike) -> jax.Array:
        with ops.using(forms):
            return model(weights, batch, step, Mode()).outputs

    compiled = inputs.compile_quickly(outputs, check_indices=bool(model.task.config.hooks))
    weights = inputs.fixed_weights(shapes)
    return lambda step: np.asarray(compiled(weights, example, np.int32(step)))


@dataclasses.dataclass
class Trial:
    """One stage's training pass.

    Attributes:
      model: The stage's model.
      store: Its task's store, on the device.
      start: The step at which the stage begins.
      end: The step at which it ends.
    """

    model: Model
    store: Store
    start: int
    end: int

    def __post_init__(self) -> None:
        self.weights = inputs.fixed_weights(self.model.layout.shapes)
        drawn = draws.probe(self.model.task, "train", 2 * SEQUENCES)
        self.batches = (drawn.rows(slice(SEQUENCES)), drawn.rows(slice(SEQUENCES, None)))
        self.uses_average = False  # Whether a layer takes statistics over the batch, once traced.
        self._pass = inputs.compile_quickly(self._traced_pass, self._sees_step)

    @property
    def steps(self) -> list[int]:
        """The steps at which the pass is checked."""
        if not self._sees_step:
            return [self.start]
        return [self.start, *(step for step in inputs.round_steps(self.end) if step > self.start)]

    def plain(self, batch: Batch, step: int, fixed_statistics: bool = False) -> Result:
        """Takes a pass. With `fixed_statistics`, batch norm uses constants and not the batch."""
        return self._pass(self.weights, batch, np.int32(step), self.store, fixed_statistics)

    def sketches(self, step: int) -> dict[str, Sketches]:
        """Returns what a run records of the pass, by the name of the part."""
        results = [self.plain(batch, step) for batch in self.batches]
        losses = np.concatenate([result.losses for result in results])
        found: dict[str, Sketches] = {"loss": {"losses": sketches.of_array(losses)}}
        statistics = [leaf.astype(float) for leaf in jax.tree.leaves(results[0].norms)]
        found["running statistics"] = {"statistics": sketches.of_arrays(statistics)}
        for part, in_encoder in (("gradient", False), ("encoder's gradient", True)):
            found[part] = {
                f"batch {index}": sketches.of_arrays(self.leaves(result.gradients, in_encoder))
                for index, result in enumerate(results)
            }
        return found

    def leaves(self, params: hk.Params, in_encoder: bool) -> Sequence[jax.Array]:
        """Returns the arrays of the encoder, or those of the rest of the model."""
        modules = self.model.layout.modules
        return [
            array
            for module, name, array in hk.data_structures.traverse(params)
            if (modules[f"{module}/{name}"] == "encoder") == in_encoder
        ]

    @functools.cached_property
    def _sees_step(self) -> bool:
        """Only hooks and entries of LOSSES are given the step."""
        config = self.model.task.config
        return bool(config.hooks) or config.loss != "task"

    def _traced_pass(
        self, weights: Weights, batch: Batch, step: jax.Array, store: Store, fixed: jax.Array
    ) -> Result:
        def replace_statistics(statistics: jax.Array) -> jax.Array:
            self.uses_average = True
            return jnp.where(fixed, 0.25, statistics)

        trainer = Trainer(self.model, peers=_OneDevice(1, replace_statistics))

        def loss(params: hk.Params) -> tuple[jax.Array, tuple[jax.Array, hk.State]]:
            losses, norms = trainer.losses(Weights(params, weights.norms), batch, step, store)
            return losses.total.sum() / jnp.maximum(losses.count.sum(), 1e-9), (losses.total, norms)

        if self._sees_step:  # Indices are checked only outside a gradient.
            loss(weights.params)
        (value, (losses, norms)), gradients = jax.value_and_grad(loss, has_aux=True)(weights.params)
        return Result(losses, value, gradients, norms)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _OneDevice(Peers):
    """Has a function of its own in place of the average over devices."""

    function: Callable

    def average(self, tree: T) -> T:
        return self.function(tree)
