"""Optax optimisers and learning-rate schedules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.models.layers import MODULES
from emergent_icl.models.network import Network
from emergent_icl.settings import declare

# Each gives a direction. Clipping, weight decay and the learning rate are added around it.
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": optax.scale_by_adam,
    "adabelief": optax.scale_by_belief,
    "adagrad": optax.scale_by_rss,
    "lion": optax.scale_by_lion,
    "momentum": lambda: optax.trace(0.9),
    "rmsprop": optax.scale_by_rms,
    "sgd": optax.identity,
}
# The share of the peak rate after warm-up, from step / warmup_steps. None depends on `steps`, so
# an extended run equals one that was longer from the start.
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "inverse_sqrt": jax.lax.rsqrt,
    "constant": jnp.ones_like,
}

declare(
    "optimizer.name",
    "adam",
    "From Optax. A stage that changes it starts its moments afresh",
    choices=tuple(OPTIMIZERS),
)
declare(
    "optimizer.betas",
    (),
    "The two decay rates of `adam`, `adabelief` or `lion`, in place of Optax's",
    minimum=0,
    maximum=0.99999,
)
declare("optimizer.learning_rate", 3e-4, "The peak", minimum=0)
declare("optimizer.warmup_steps", 4_000, "Linear", minimum=0, maximum=2**31 - 1)
declare(
    "optimizer.schedule",
    "inverse_sqrt",
    "After the warm-up; `inverse_sqrt` is `sqrt(warmup_steps / step)` of the peak, so a short "
    "warm-up decays early",
    choices=tuple(SCHEDULES),
)
declare("optimizer.clip_norm", 0.0, "Of the whole gradient; 0 is off", minimum=0)
declare("optimizer.weight_decay", 0.0, "Decoupled, as in AdamW, on matrices only", minimum=0)
declare(
    "optimizer.decay_modules",
    MODULES,
    "Those that decay. A tied head is `labels`",
    choices=MODULES,
)
declare("optimizer.frozen", (), "Modules whose parameters stay as they are", choices=MODULES)
declare(
    "model.frozen_encoder",
    False,
    "As `encoder` in `optimizer.frozen`. Batch norm's running statistics still move, unless the "
    "encoder comes from `init_from`",
)


class Rate(NamedTuple):
    """Arguments of the compiled step, so that runs which differ only here share one program."""

    peak: Any
    per_warmup_step: Any

    @classmethod
    def of(cls, config: ConfigDict) -> "Rate":
        warmup = np.float32(max(config.optimizer.warmup_steps, 1))
        return cls(np.float32(config.optimizer.learning_rate), np.float32(1) / warmup)


def schedule(name: str, rate: Rate) -> optax.Schedule:
    def at(updates_done: Any) -> jax.Array:
        progress = jnp.asarray(updates_done + 1, float) * rate.per_warmup_step
        return rate.peak * jnp.minimum(progress, SCHEDULES[name](progress))

    return at


def frozen(config: ConfigDict) -> set[str]:
    return {*config.optimizer.frozen, *(["encoder"] if config.model.frozen_encoder else [])}


def restarts(before: ConfigDict, after: ConfigDict) -> bool:
    """Whether a stage starts its moments afresh. A thawed module's would be 0 and overshoot."""
    return before.optimizer.name != after.optimizer.name or bool(frozen(before) - frozen(after))


def members(network: Network, modules: set[str], matrices: bool = False) -> Any:
    """Says for each parameter whether it belongs to one of `modules`."""

    def belongs(path: str, name: str, leaf: Any) -> bool:
        return network.modules[f"{path}/{name}"] in modules and (leaf.ndim > 1 or not matrices)

    return hk.data_structures.map(belongs, network.shapes.params)


def build(network: Network, rate: Rate) -> optax.GradientTransformation:
    optimizer = network.config.optimizer
    direction = OPTIMIZERS[optimizer.name](*optimizer.betas)
    # The names are keys in checkpoints.
    parts = []
    if optimizer.clip_norm:
        parts.append(("clip", optax.clip_by_global_norm(optimizer.clip_norm)))
    parts.append(("direction", direction))
    if optimizer.weight_decay:
        decay = optax.add_decayed_weights(optimizer.weight_decay, _decayed(network))
        parts.append(("decay", decay))
    parts.append(("rate", optax.scale_by_learning_rate(schedule(optimizer.schedule, rate))))
    if modules := frozen(network.config):  # Momentum from an earlier stage would still move them.
        parts.append(("frozen", optax.masked(optax.set_to_zero(), members(network, modules))))
    return optax.named_chain(*parts)


def check(config: ConfigDict) -> None:
    chosen = config.optimizer
    require(chosen.learning_rate, "optimizer.learning_rate=0.0 must be above 0.")
    takes_betas = chosen.name in ("adam", "adabelief", "lion")
    numbers = all(isinstance(beta, int | float) for beta in chosen.betas)
    require(
        not chosen.betas or (takes_betas and numbers and len(chosen.betas) == 2),
        f"optimizer.betas={chosen.betas} must be two numbers, for adam, adabelief or lion.",
    )


def check_modules(network: Network) -> None:
    chosen, present = network.config.optimizer, set(network.modules.values())
    listed = ", ".join(module for module in MODULES if module in present)
    require(
        set(chosen.frozen) <= present and present - frozen(network.config),
        f"optimizer.frozen={chosen.frozen} must name some, but not all, of: {listed}.",
    )
    require(
        not chosen.weight_decay or any(jax.tree.leaves(_decayed(network))),
        f"optimizer.decay_modules={chosen.decay_modules} has no trained matrix in this model, so "
        f"nothing would decay. Its modules are: {listed}.",
    )


def _decayed(network: Network) -> Any:
    config = network.config
    return members(network, set(config.optimizer.decay_modules) - frozen(config), matrices=True)
