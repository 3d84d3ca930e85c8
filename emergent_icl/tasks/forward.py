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

from emergent_icl.data import presentation
from emergent_icl.errors import choose, require, requiring, suggestion
from emergent_icl.models import ends, network
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import ENCODER, Weights
from emergent_icl.settings.catalog.model import MODULES
from emergent_icl.tasks import draws, hooks, objectives
from emergent_icl.tasks.batch import LAST, Batch, Score, Targets
from emergent_icl.tasks.hooks import Hooks, View
from emergent_icl.tasks.pairs.task import Pairs
from emergent_icl.tasks.streams import Stream
from emergent_icl.tasks.task import Task

PLAIN = "tpu"  # A platform that gets XLA's own operations, which have derivatives of every order.


class Pass(NamedTuple):
    outputs: jax.Array  # [B, R, ...]
    targets: Targets
    view: View
    norms: hk.State


class Layout(NamedTuple):
    """What initialising a model shows of it.

    Attributes:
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
    """Pure functions of the weights."""

    task: Task

    def __call__(
        self,
        weights: Weights,
        batch: Batch,
        step: Any,
        mode: Mode,
        extra: Hooks | None = None,
        record: bool = False,
    ) -> Pass:
        """Runs under the run's hooks, then `extra`. Either, or `record`, fills the view."""
        view = View(self.task, step, batch, mode.training, weights.params)
        pairs = hooks.listed(hooks.of(self.task.config), extra)

        def hook(name: str, x: jax.Array) -> jax.Array:
            for function in [function for at, function in pairs if at == name]:
                x = hooks.replacement(name, function, x, view)
            view.activations[name] = x
            return x

        if pairs or record:
            mode = dataclasses.replace(mode, hook=hook, wanted=[name for name, _ in pairs])
        targets = self.task.targets(batch, mode.training)
        key = presentation.subkey(batch.keys[0], presentation.HAIKU)
        apply = hk.transform_with_state(self._forward).apply
        outputs, norms = apply(weights.params, weights.norms, key, mode, batch, targets)
        for name in mode.wanted:
            hint = suggestion(name, view.activations)
            require(name in view.activations, f"This model has no activation {name!r}.{hint}")
        return Pass(outputs, targets, view, norms)

    def loss(
        self, weights: Weights, batch: Batch, step: Any, mode: Mode, extra: Hooks | None = None
    ) -> tuple[Score, hk.State]:
        """Returns the run's loss on each sequence, and batch norm's new statistics."""
        record = not objectives.is_shipped(self.task.config.loss)  # It may look at activations.
        done = self(weights, batch, step, mode, extra, record)
        return objectives.loss(done.outputs, done.targets, done.view), done.norms

    def init(self, key: jax.Array, batch: Batch, mode: Mode) -> Weights:
        """It takes a training pass, in which every layer makes its state."""
        mode = dataclasses.replace(mode, training=True, platform=PLAIN)
        targets = self.task.targets(batch, training=True)
        init = hk.transform_with_state(lambda: self._forward(mode, batch, targets)).init
        return Weights(*init(key))

    def encode(self, weights: Weights, store: Any, items: Batch) -> jax.Array:
        """The start of an evaluation's pass, for the items of `Task.distinct`."""
        apply = hk.transform_with_state(self.task.encode).apply
        return apply(weights.params, weights.norms, jax.random.key(0), Mode(store=store), items)[0]

    def summed_loss(self, weights: Weights, batch: Batch, mode: Mode, targets: Targets) -> Any:
        """The weighted loss of a separable model at `targets`, in the way that suits a CPU."""
        task = self.task

        def loss() -> jax.Array:
            states = network.core(task.config, mode, task.embed(mode, batch), targets.places)
            if isinstance(task, Stream | Pairs):
                return ends.labels_loss(task.config, states, targets.values, targets.weights)
            return (task.loss(task.read_out(mode, states), targets.values) * targets.weights).sum()

        return hk.transform_with_state(loss).apply(weights.params, weights.norms, None)[0]

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether each prediction's loss is known to ignore the other sequences and predictions.

        Batch norm does not, and a user's layer, hook or loss might not. Any sampler will do.
        """
        task, config = self.task, self.task.config
        core, encoder = network.CORES[config.model.core], network.ENCODERS[config.model.encoder]
        functions = task.embed, task.encode, task.read_out, task.loss, core, encoder
        homes = [getattr(getattr(f, "func", f), "__globals__", {}) for f in functions]
        return (
            all(home.get("__name__", "").startswith("emergent_icl.") for home in homes)
            and objectives.is_shipped(config.loss)
            and not config.hooks
            and not any("moments" in state for state in self.layout.shapes.norms.values())
        )

    def looks_inside_encoder(self, more: Iterable[str] = ()) -> bool:
        """If someone may, the encoder cannot be run ahead of the rest."""
        config = self.task.config
        names = [*more, *(name for name, _ in hooks.of(config))]
        if network.ENCODERS.get(config.model.encoder) not in (network.linear, network.resnet):
            return bool(names or config.metrics)  # A user's may tap unasked.
        return any(name.startswith(ENCODER) for name in names)

    @functools.cached_property
    def example(self) -> Batch:
        """One training sequence."""
        return draws.probe(self.task, "train", 1)

    @functools.cached_property
    def store(self) -> Any:
        return self.task.store()

    @functools.cached_property
    def layout(self) -> Layout:
        modules: dict[str, str] = {}
        activations = {}

        def note(name: str, x: jax.Array) -> jax.Array:
            activations[name] = x.shape[1:]
            return x

        def init(batch: Batch, store: Any) -> Weights:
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
        if task.targets(batch, training=False).places == LAST:  # The query's, in training too.
            return jnp.asarray(outputs).at[:, -1].set(mode.tap("logits", outputs[:, -1]))
        return mode.tap("logits", outputs)
