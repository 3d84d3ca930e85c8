"""The one forward pass, for training, evaluation and analysis alike: embed, core, read out.

Shapes: B sequences, S tokens in each, R predictions, D width.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import chex
import haiku as hk
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from emergent_icl.data import presentation
from emergent_icl.errors import choose, require, requiring, suggestion
from emergent_icl.models import network
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import ENCODER, Weights
from emergent_icl.settings.catalog.model import MODULES
from emergent_icl.tasks import draws, hooks, objectives
from emergent_icl.tasks.batch import LAST, Batch, Score, Targets
from emergent_icl.tasks.hooks import Hooks, View
from emergent_icl.tasks.task import Task

Store = Any  # Any tree of arrays: what `Task.store` returns.


class Pass(NamedTuple):
    """The result of a forward pass. `norms` are the running statistics after it."""

    outputs: jax.Array  # [B, R, ...]
    targets: Targets
    view: View
    norms: hk.State


class Layout(NamedTuple):
    """What initialising a model shows of it.

    Attributes:
      shapes: The shape and type of each weight.
      modules: Which of MODULES each parameter, by its path, belongs to.
      activations: The shape of each, for one sequence.
    """

    shapes: Weights
    modules: dict[str, str]
    activations: dict[str, tuple[int, ...]]

    def sizes(self) -> dict[str, int]:
        """Returns how many numbers each activation is, for one sequence."""
        return {name: math.prod(shape) for name, shape in self.activations.items()}

    def parameters(self) -> int:
        return hk.data_structures.tree_size(self.shapes.params)


@dataclasses.dataclass
class Model:
    """A task's whole model, as pure functions of the weights."""

    task: Task

    def __call__(
        self,
        weights: Weights,
        batch: Batch,
        step: ArrayLike,
        mode: Mode,
        extra: Hooks | None = None,
        record: bool = False,
        targets: Targets | None = None,
    ) -> Pass:
        """Runs the forward pass.

        Args:
          weights: The parameters and running statistics.
          batch: The sequences.
          step: How many steps are done, which hooks can see.
          mode: How the pass runs.
          extra: Hooks that act after the run's own.
          record: Keep every activation in the result's view. Any hook does that too.
          targets: Where to predict, in place of the task's own targets.
        """
        batch = _as_wide_as(weights.params, batch)
        view = View(self.task, step, batch, mode.training, weights.params)
        named_hooks = hooks.listed(hooks.of(self.task.config), extra)

        def apply_hooks(name: str, x: jax.Array) -> jax.Array:
            for hooked_name, function in named_hooks:
                if hooked_name == name:
                    x = hooks.replacement(name, function, x, view)
            view.activations[name] = x
            return x

        if named_hooks or record:
            wanted = [name for name, _ in named_hooks]
            mode = dataclasses.replace(mode, hook=apply_hooks, wanted=wanted)
        if targets is None:
            targets = self.task.targets(batch, mode.training)
        key = presentation.subkey(batch.keys[0], presentation.HAIKU)
        apply = hk.transform_with_state(self._forward).apply
        outputs, norms = apply(weights.params, weights.norms, key, mode, batch, targets)
        for name in mode.wanted:
            hint = suggestion(name, view.activations)
            require(name in view.activations, f"This model has no activation {name!r}.{hint}")
        return Pass(outputs, targets, view, norms)

    def loss(
        self,
        weights: Weights,
        batch: Batch,
        step: ArrayLike,
        mode: Mode,
        extra: Hooks | None = None,
        targets: Targets | None = None,
    ) -> tuple[Score, hk.State]:
        """Returns the run's loss on each sequence, and batch norm's new statistics."""
        record = self.task.config.loss != "task"  # An entry of LOSSES may look at activations.
        result = self(weights, batch, step, mode, extra, record, targets)
        return objectives.loss(result.outputs, result.targets, result.view), result.norms

    def init(self, key: jax.Array, batch: Batch, mode: Mode) -> Weights:
        """Draws the first weights. It takes a training pass, so every layer makes its state."""
        mode = dataclasses.replace(mode, training=True)
        targets = self.task.targets(batch, training=True)
        init = hk.transform_with_state(lambda: self._forward(mode, batch, targets)).init
        return Weights(*init(key))

    def encode(self, weights: Weights, store: Store, items: Batch) -> jax.Array:
        """Encodes the items of `Task.distinct`, as the start of an evaluation's pass."""
        apply = hk.transform_with_state(self.task.encode).apply
        return apply(weights.params, weights.norms, jax.random.key(0), Mode(store=store), items)[0]

    def needs_encoder_pass(self, names: Iterable[str] = ()) -> bool:
        """Whether a hook, a metric or one of `names` may use an activation of the encoder.

        If none does, evaluation can encode each item once, ahead of the rest of the model.
        """
        config = self.task.config
        names = [*names, *(name for name, _ in hooks.of(config))]
        if any(name.startswith(ENCODER) for name in names):
            return True
        is_quiet = network.ENCODERS.get(config.model.encoder) in network.TAP_ONLY_WHEN_ASKED
        return bool(names or config.metrics) and not is_quiet

    @functools.cached_property
    def example(self) -> Batch:
        """One training sequence."""
        return draws.probe(self.task, "train", 1)

    @functools.cached_property
    def store(self) -> Store:
        return self.task.store()

    @functools.cached_property
    def layout(self) -> Layout:
        modules: dict[str, str] = {}
        activations = {}

        def note(name: str, x: jax.Array) -> jax.Array:
            activations[name] = x.shape[1:]
            return x

        def init(batch: Batch, store: Store) -> Weights:
            mode = Mode(hook=note, wanted=[f"{ENCODER}input"], modules=modules, store=store)
            return self.init(jax.random.key(0), batch, mode)

        shapes = jax.eval_shape(init, self.example, self.store)
        for module in modules.values():
            choose(dict.fromkeys(MODULES), module, "mode.module")
        return Layout(shapes, modules, activations)

    def _forward(self, mode: Mode, batch: Batch, targets: Targets) -> jax.Array:
        task, config = self.task, self.task.config
        with mode.module("encoder"):
            tokens = task.embed(mode, batch)
        with requiring(
            f"The embed of task={config.task} must return [sequence, token, model.width], not "
            f"{list(jnp.shape(tokens))}."
        ):
            chex.assert_shape(tokens, (len(batch), None, config.model.width))
        states = network.core(config, mode, tokens, targets.places)
        require(
            states.shape[:2] == targets.weights.shape,
            f"task={config.task} predicts at {states.shape[1]} tokens, and has targets for "
            f"{targets.weights.shape[-1]}. Their shape must be [sequence, prediction, ...], with a "
            "prediction for each of its `places`.",
        )
        with mode.module("head"):
            outputs = task.read_out(mode, states)
        if not mode.hook:
            return outputs
        if task.targets(batch, training=False).places == LAST:
            # Hooks see the query's logits alone, also when training predicts at other tokens.
            return jnp.asarray(outputs).at[:, -1].set(mode.tap("logits", outputs[:, -1]))
        return mode.tap("logits", outputs)


def _as_wide_as(params: hk.Params, batch: Batch) -> Batch:
    """Makes a batch's floats float64 if the parameters are, so that the whole pass is."""
    if not any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(params)):
        return batch
    return jax.tree.map(lambda x: x.astype(jnp.float64) if x.dtype.kind == "f" else x, batch)
