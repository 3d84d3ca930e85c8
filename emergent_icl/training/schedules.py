"""Learning-rate schedules."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import require

MakeSchedule = Callable[[ConfigDict], optax.Schedule]
# Gives the share of the peak rate after the warm-up. It takes `config.optimizer`, the number of
# updates done, and the step over `warmup_steps`.
_Share = Callable[[ConfigDict, jax.Array, jax.Array], jax.Array | float]


def _with_warmup(share: _Share, *reads: str) -> MakeSchedule:
    """Makes a schedule that rises linearly until it meets `share`."""

    @settings.reads("optimizer.learning_rate", "optimizer.warmup_steps", *reads)
    def make(config: ConfigDict) -> optax.Schedule:
        options = config.optimizer

        def schedule(done: jax.Array) -> jax.Array:
            ramp = (done + 1) * (1 / np.float32(max(options.warmup_steps, 1)))
            return options.learning_rate * jnp.minimum(ramp, share(options, done, ramp))

        return schedule  # type: ignore[return-value]

    return make


def _decaying(shape: Callable[[jax.Array], jax.Array], stable: float = 0.0) -> MakeSchedule:
    """Makes a schedule that reaches 0 at `optimizer.decay_steps`.

    Args:
      shape: Maps the part of the decay that is left, from 1 to 0, to a share of the peak rate.
      stable: The part of `decay_steps` before the decay begins.
    """

    def share(options: ConfigDict, done: jax.Array, ramp: jax.Array) -> jax.Array:
        end = options.decay_steps
        start = max(options.warmup_steps, stable * end)
        require(
            end > start,
            f"optimizer.schedule={options.schedule} needs optimizer.decay_steps above "
            f"optimizer.warmup_steps={options.warmup_steps}. It is usually equal to steps.",
        )
        return shape(jnp.clip((end - done) / (end - start), 0, 1))

    return _with_warmup(share, "optimizer.decay_steps")


DECAYING = {
    "cosine": _decaying(lambda left: (1 - jnp.cos(jnp.pi * left)) / 2),
    "linear": _decaying(lambda left: left),
    "warmup_stable_decay": _decaying(lambda left: left, stable=0.8),
}
# None depends on `steps`, so an extended run equals one that was longer from the start.
SCHEDULES: dict[str, MakeSchedule] = {
    "inverse_sqrt": _with_warmup(lambda options, done, ramp: jax.lax.rsqrt(ramp)),
    "constant": _with_warmup(lambda options, done, ramp: 1.0),
    **DECAYING,
}
settings.offer("optimizer.schedule", SCHEDULES)
