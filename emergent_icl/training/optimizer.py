"""Optax optimisers and learning-rate schedules, and what is done to each module's updates."""

import contextlib
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import require
from emergent_icl.models.network import Weights
from emergent_icl.settings import reading
from emergent_icl.settings.catalog.model import CORE_MODULES, MODULES
from emergent_icl.tasks import hooks
from emergent_icl.tasks.forward import Layout

Optimizer = Callable[..., optax.GradientTransformation]  # f(config, rate) or f(..., modules).
Direction = Callable[[ConfigDict, Any], optax.GradientTransformation]
_BETAS = "optimizer.betas"


def _around(direction: Direction, *reads: str) -> Optimizer:
    """Adds clipping, weight decay and the learning rate to a direction."""

    @settings.reads(
        "optimizer.clip_norm", "optimizer.weight_decay", "optimizer.decay_modules", *reads
    )
    def whole(config: ConfigDict, rate: optax.Schedule, modules: Any) -> Any:
        chosen, parts = config.optimizer, []  # Their names are keys in checkpoints.
        if chosen.clip_norm:
            parts.append(("clip", optax.clip_by_global_norm(chosen.clip_norm)))
        parts.append(("direction", direction(chosen, modules)))
        if chosen.weight_decay:
            mask = _matrices(modules, chosen.decay_modules)
            parts.append(("decay", optax.add_decayed_weights(chosen.weight_decay, mask)))
        return optax.named_chain(*parts, ("rate", optax.scale_by_learning_rate(rate)))

    return whole


def _muon(chosen: ConfigDict, modules: Any) -> optax.GradientTransformation:
    """Muon on the core's linear maps, with steps as large as Adam's, and Adam on the rest."""

    def label(path: str, name: str, leaf: Any) -> str:
        is_map = leaf.ndim == 2 and not name.endswith(("embeddings", "kernel"))
        return "muon" if is_map and modules[path][name] in CORE_MODULES else "adam"

    parts = {
        "muon": optax.contrib.muon(-1.0, consistent_rms=0.2),  # At that rate, a direction.
        "adam": optax.scale_by_adam(*chosen.betas),
    }
    return optax.partition(parts, lambda params: hk.data_structures.map(label, params))


OPTIMIZERS: dict[str, Optimizer] = {
    "adam": _around(lambda chosen, _: optax.scale_by_adam(*chosen.betas), _BETAS),
    "adabelief": _around(lambda chosen, _: optax.scale_by_belief(*chosen.betas), _BETAS),
    "adagrad": _around(lambda *_: optax.scale_by_rss()),
    "lion": _around(lambda chosen, _: optax.scale_by_lion(*chosen.betas), _BETAS),
    "momentum": _around(lambda *_: optax.trace(0.9)),
    "muon": _around(_muon, _BETAS),
    "rmsprop": _around(lambda *_: optax.scale_by_rms()),
    "sgd": _around(lambda *_: optax.identity()),
}


def _warmed_up(share: Callable[[ConfigDict, Any, Any], Any], *reads: str) -> Any:
    """Makes a schedule of `share(config.optimizer, updates done, step / warmup_steps)`."""

    @settings.reads("optimizer.learning_rate", "optimizer.warmup_steps", *reads)
    def schedule(config: ConfigDict) -> optax.Schedule:
        chosen = config.optimizer

        def at(done: Any) -> jax.Array:
            warmth = (done + 1) * (1 / np.float32(max(chosen.warmup_steps, 1)))
            return chosen.learning_rate * jnp.minimum(warmth, share(chosen, done, warmth))

        return at

    return schedule


def _decaying(shape: Callable[[Any], Any], stable: float = 0.0) -> Any:
    """Makes a schedule that falls as `shape` of what is left, from 1 to 0, of its decay."""

    def share(chosen: ConfigDict, done: Any, _: Any) -> Any:
        start, end = max(chosen.warmup_steps, stable * chosen.decay_steps), chosen.decay_steps
        require(
            end > start,
            f"optimizer.schedule={chosen.schedule} needs optimizer.decay_steps above "
            f"optimizer.warmup_steps={chosen.warmup_steps}. It is usually equal to steps.",
        )
        return shape(jnp.clip((end - done) / (end - start), 0, 1))

    return _warmed_up(share, "optimizer.decay_steps")


_DECAYING = {
    "cosine": _decaying(lambda left: (1 - jnp.cos(jnp.pi * left)) / 2),
    "linear": _decaying(lambda left: left),
    "warmup_stable_decay": _decaying(lambda left: left, stable=0.8),
}
# None depends on `steps`, so an extended run equals one that was longer from the start.
SCHEDULES: dict[str, Callable[[ConfigDict], optax.Schedule]] = {
    "inverse_sqrt": _warmed_up(lambda _, done, warmth: jax.lax.rsqrt(warmth)),
    "constant": _warmed_up(lambda *_: 1.0),
    **_DECAYING,
}
settings.offer("optimizer.name", OPTIMIZERS)
settings.offer("optimizer.schedule", SCHEDULES)


def rates(config: ConfigDict, updates_done: jax.Array) -> jax.Array:
    schedule = hooks.call(SCHEDULES[config.optimizer.schedule], config, optional=None)
    whose = f"SCHEDULES[{config.optimizer.schedule!r}]"
    require(callable(schedule), f"{whose} must return a function of the step, not {schedule!r}.")
    values = jax.vmap(lambda done: jnp.asarray(schedule(done), jnp.float32))(updates_done)
    require(values.shape == updates_done.shape, f"The schedule of {whose} must give one number.")
    return values


def build(config: ConfigDict, layout: Layout, rate: Any) -> optax.GradientTransformationExtraArgs:
    """The optimiser's schedule gives the `rate` of the run's step, whatever it counts itself."""
    name, modules = config.optimizer.name, _modules(layout)
    made = hooks.call(OPTIMIZERS[name], config, lambda _: rate, optional=modules)
    made = made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made
    require(
        isinstance(made, optax.GradientTransformation),
        f"OPTIMIZERS[{name!r}] must return an Optax transformation, not {made!r}.",
    )
    return optax.with_extra_args_support(made)


def factors(config: ConfigDict, layout: Layout) -> Any:
    """Returns what each parameter's update is multiplied by."""
    by_module = dict(config.optimizer.module_rates) | dict.fromkeys(frozen(config), 0)
    return jax.tree.map(lambda module: by_module.get(module, 1), _modules(layout))


def frozen(config: ConfigDict) -> set[str]:
    return {*config.optimizer.frozen, *(["encoder"] if config.model.frozen_encoder else [])}


def restarts(before: ConfigDict, after: ConfigDict) -> bool:
    """Whether a stage starts its moments afresh. A thawed module's would be 0 and overshoot."""
    return before.optimizer.name != after.optimizer.name or bool(frozen(before) - frozen(after))


def observed(config: ConfigDict) -> dict[str, reading.Reads]:
    """Returns what a user's optimiser and schedule read, which they need not declare."""
    found: dict[str, reading.Reads] = {}
    shapes: Any = {"layer0/mlp_in": {"weight": jax.ShapeDtypeStruct((2, 2), jnp.float32)}}
    layout = Layout(Weights(shapes, {}), {"layer0/mlp_in/weight": "mlp"}, {})

    def update(watched: ConfigDict, params: Any) -> Any:
        made = build(watched, layout, 0.0)
        return made.update(params, made.init(params), params, value=0.0)

    uses = {"optimizer.name": update, "optimizer.schedule": lambda c, _: rates(c, jnp.arange(1))}
    for key, use in uses.items():
        (function,) = settings.components(config, key).values()
        if not hasattr(function, "reads"):
            section, names = reading.watched(config.optimizer)
            watched = ConfigDict(config.to_dict() | {"optimizer": section})
            with contextlib.suppress(Exception):  # It may need the real model's parameters.
                jax.eval_shape(lambda params: use(watched, params), shapes)  # noqa: B023
                found[key] = tuple(f"optimizer.{name}" for name in names)
    return found


def check(config: ConfigDict) -> None:
    chosen = config.optimizer
    require(chosen.learning_rate, "optimizer.learning_rate=0.0 must be above 0.")
    require(
        len(chosen.betas) in (0, 2) and all(isinstance(beta, int | float) for beta in chosen.betas),
        f"optimizer.betas={chosen.betas} must be two numbers.",
    )
    for pair in chosen.module_rates:
        shaped = isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], int | float)
        require(
            shaped and pair[0] in MODULES and 0 < pair[1] < np.inf,
            f"optimizer.module_rates={chosen.module_rates} must hold (module, factor) pairs with "
            f"factors above 0, such as ((labels, 0.1),). The modules are: {', '.join(MODULES)}.",
        )


def check_end(config: ConfigDict, end: int) -> None:
    """Refuses a stage that goes on, up to step `end`, after its schedule has reached 0."""
    chosen = config.optimizer
    require(
        chosen.schedule not in _DECAYING or end <= chosen.decay_steps,
        f"The rate is 0 after optimizer.decay_steps={chosen.decay_steps}, so nothing would be "
        f"learned from there to step {end}. For a new run, raise decay_steps too. To extend one, "
        f"set stages=(({chosen.decay_steps}, optimizer.decay_steps, {end}),).",
    )


def check_modules(config: ConfigDict, layout: Layout) -> None:
    chosen, present = config.optimizer, set(layout.modules.values())
    listed, trained = ", ".join(m for m in MODULES if m in present), present - frozen(config)
    require(
        set(chosen.frozen) <= present and trained,
        f"optimizer.frozen={chosen.frozen} must name some, but not all, of: {listed}.",
    )
    rated = [module for module, _ in chosen.module_rates]
    require(
        set(rated) <= present and len(set(rated)) == len(rated),
        f"optimizer.module_rates={chosen.module_rates} must name different ones of: {listed}.",
    )
    decayed = _matrices(_modules(layout), trained & set(chosen.decay_modules))(layout.shapes.params)
    require(
        not chosen.weight_decay or any(jax.tree.leaves(decayed)),
        f"optimizer.decay_modules={chosen.decay_modules} has no trained matrix in this model, so "
        f"nothing would decay. Its modules are: {listed}.",
    )


def _modules(layout: Layout) -> Any:
    """Returns a tree like the parameters, of the names of their modules."""
    params = layout.shapes.params
    return hk.data_structures.map(lambda path, name, _: layout.modules[f"{path}/{name}"], params)


def _matrices(modules: Any, among: Any) -> Callable[[Any], Any]:
    return lambda params: jax.tree.map(lambda m, p: m in among and p.ndim > 1, modules, params)
