"""Builds a run's Optax optimiser, and says how much of its update each module takes."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError, naming_users_code, require, requiring
from emergent_icl.settings.catalog.model import CORE_MODULES
from emergent_icl.tasks import hooks
from emergent_icl.tasks.forward import Layout
from emergent_icl.training import optimizer_checks
from emergent_icl.training.schedules import SCHEDULES

Modules = Mapping[str, Mapping[str, str]]  # Like the parameters, with each one's module.
Optimizer = Callable[..., optax.GradientTransformation]  # f(config, rate) or f(..., modules).
# Turns gradients into the direction of a step. It takes `config.optimizer`.
_Direction = Callable[[ConfigDict, Modules], optax.GradientTransformation]
_BETAS = "optimizer.betas"

check_modules = optimizer_checks.check_modules


def _optimizer(direction: _Direction, *reads: str) -> Optimizer:
    """Adds clipping, weight decay and the learning rate to a direction."""

    @settings.reads(
        "optimizer.schedule",
        "optimizer.clip_norm",
        "optimizer.weight_decay",
        "optimizer.decay_modules",
        *reads,
    )
    def make(
        config: ConfigDict, rate: optax.Schedule, modules: Modules
    ) -> optax.GradientTransformation:
        options = config.optimizer
        parts = []  # The parts' names are keys in checkpoints.
        if options.clip_norm:
            parts.append(("clip", optax.clip_by_global_norm(options.clip_norm)))
        parts.append(("direction", direction(options, modules)))
        if options.weight_decay:
            mask = _matrices_of(modules, options.decay_modules)
            parts.append(("decay", optax.add_decayed_weights(options.weight_decay, mask)))
        parts.append(("rate", optax.scale_by_learning_rate(rate)))
        return optax.named_chain(*parts)

    return make


def _matrices_of(modules: Modules, names: Collection[str]) -> Callable[[hk.Params], chex.ArrayTree]:
    """Returns an Optax mask that selects the matrices of the named modules."""

    def is_selected(module: str, parameter: jax.Array) -> bool:
        return module in names and parameter.ndim > 1

    return lambda params: jax.tree.map(is_selected, modules, params)


def _muon(options: ConfigDict, modules: Modules) -> optax.GradientTransformation:
    """Muon on the core's linear maps, with steps as large as Adam's, and Adam on the rest."""

    def label(path: str, name: str, parameter: jax.Array) -> str:
        is_linear_map = parameter.ndim == 2 and not name.endswith(("embeddings", "kernel"))
        return "muon" if is_linear_map and modules[path][name] in CORE_MODULES else "adam"

    parts = {
        # A rate of -1 cancels Muon's own sign, which leaves the direction alone.
        "muon": optax.contrib.muon(-1.0, consistent_rms=0.2),
        "adam": optax.scale_by_adam(*options.betas),
    }
    return optax.partition(parts, lambda params: hk.data_structures.map(label, params))


OPTIMIZERS: dict[str, Optimizer] = {
    "adam": _optimizer(lambda options, _: optax.scale_by_adam(*options.betas), _BETAS),
    "adabelief": _optimizer(lambda options, _: optax.scale_by_belief(*options.betas), _BETAS),
    "adagrad": _optimizer(lambda *_: optax.scale_by_rss()),
    "lion": _optimizer(lambda options, _: optax.scale_by_lion(*options.betas), _BETAS),
    "momentum": _optimizer(lambda *_: optax.trace(0.9)),
    "muon": _optimizer(_muon, _BETAS),
    "rmsprop": _optimizer(lambda *_: optax.scale_by_rms()),
    "sgd": _optimizer(lambda *_: optax.identity()),
}
settings.offer("optimizer.name", OPTIMIZERS)


def rates(config: ConfigDict, updates_done: jax.Array) -> jax.Array:
    """Evaluates a run's schedule.

    Args:
      config: The settings of one stage.
      updates_done: For each step, how many came before it.

    Returns:
      The learning rate of each step, in float32.
    """
    name = config.optimizer.schedule
    schedule = hooks.call(SCHEDULES[name], config, optional=None)
    require(
        callable(schedule),
        f"SCHEDULES[{name!r}] must return a function of the step, not {schedule!r}.",
    )
    values = jax.vmap(lambda done: jnp.asarray(schedule(done), jnp.float32))(updates_done)
    require(
        values.shape == updates_done.shape,
        f"The schedule of SCHEDULES[{name!r}] must give one number.",
    )
    return values


def build(
    config: ConfigDict, layout: Layout, rate: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """Builds the optimiser for one step.

    Args:
      config: The settings of one stage.
      layout: The model's parameters and their modules.
      rate: The learning rate of this step. The optimiser gets it whatever count it keeps itself.

    Returns:
      A transformation to call as `init(params)` and `update(gradients, state, params, value=loss)`.
      Its state holds only numeric arrays, whose types an update keeps. Both calls raise UserError
      if the optimiser cannot work that way.
    """
    return for_modules(config, _modules(layout), rate)


def for_modules(
    config: ConfigDict, modules: Modules, rate: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """As `build`, given only the name of each parameter's module."""
    entry = f"OPTIMIZERS[{config.optimizer.name!r}]"
    make = OPTIMIZERS[config.optimizer.name]
    made = hooks.call(make, config, lambda count: rate, optional=modules)
    if isinstance(made, optax.MultiSteps):
        made = made.gradient_transformation()
    require(
        isinstance(made, optax.GradientTransformation),
        f"{entry} must return an Optax transformation, not {made!r}.",
    )
    inner = optax.with_extra_args_support(made)
    cannot_update = (
        f"{entry} cannot update from the batch's gradients, the parameters and the loss's `value`, "
        "which is all that it gets. That rules out line searches, Hessians, gradients by example, "
        "SAM's opaque_mode and lookahead"
    )

    def init(params: optax.Params) -> optax.OptState:
        with _reported_as(f"{entry} cannot start from this model's parameters"):
            return jax.tree.map(_stored, inner.init(params))

    def update(
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        value: ArrayLike | None = None,
    ) -> tuple[optax.Updates, optax.OptState]:
        with _reported_as(cannot_update):
            live = _with_keys(state, lambda: inner.init(params))
            try:
                updates, live = inner.update(gradients, live, params, value=value)
            except TypeError:  # SAM claims to accept extra arguments, but rejects `value`.
                updates, live = inner.update(gradients, live, params)
            with requiring(f"{cannot_update}. Its updates are not shaped like the parameters."):
                chex.assert_trees_all_equal_shapes(updates, gradients)
            return updates, jax.tree.map(_stored_like, state, live)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def factors(config: ConfigDict, layout: Layout) -> Mapping[str, Mapping[str, float]]:
    """Returns a tree like the parameters, of the factor that multiplies each one's update."""
    by_module = dict(config.optimizer.module_rates) | dict.fromkeys(frozen(config), 0)
    return jax.tree.map(lambda module: by_module.get(module, 1), _modules(layout))


def frozen(config: ConfigDict) -> set[str]:
    """Returns the names of the modules that do not train."""
    return set(config.optimizer.frozen)


def restarts(before: ConfigDict, after: ConfigDict) -> bool:
    """Whether the optimiser's state starts afresh between two stages.

    It must when a module thaws: its moments would be 0, and its first steps far too large.
    """
    thawed = frozen(before) - frozen(after)
    return before.optimizer.name != after.optimizer.name or bool(thawed)


def _modules(layout: Layout) -> Modules:
    params = layout.shapes.params
    return hk.data_structures.map(lambda path, name, _: layout.modules[f"{path}/{name}"], params)


@contextlib.contextmanager
def _reported_as(problem: str) -> Iterator[None]:
    """Turns a failure inside Optax into a UserError that begins with `problem`."""
    try:
        with naming_users_code():
            yield
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, AssertionError) as error:
        raise UserError(f"{problem}. {type(error).__name__}: {error}") from error


def _stored(leaf: ArrayLike) -> jax.Array:
    """A checkpoint holds only numbers, so a noisy optimiser's random key is stored as its data."""
    array = jnp.asarray(leaf)
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _stored_like(old: jax.Array, new: ArrayLike) -> jax.Array:
    """The compiled loop of steps needs each array of the state to keep its type."""
    return _stored(new).astype(old.dtype)


def _with_keys(state: optax.OptState, init: Callable[[], optax.OptState]) -> optax.OptState:
    """Undoes `_stored`, wherever a fresh state has a random key."""
    if all(leaf.dtype != jnp.uint32 for leaf in jax.tree.leaves(state)):
        return state

    def restore(fresh: jax.ShapeDtypeStruct, leaf: jax.Array) -> jax.Array:
        is_key = jnp.issubdtype(fresh.dtype, jax.dtypes.prng_key)
        return jax.random.wrap_key_data(leaf) if is_key else leaf

    return jax.tree.map(restore, jax.eval_shape(init), state)
