"""Refuses values that would change nothing, because no part of the run reads them.

Most components declare what they read. An optimiser or a schedule need not: it is tried on a toy
model, with one setting at a time replaced by an object that cannot be used. If it still works, it
does not read that setting.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError
from emergent_icl.settings import reading, stages
from emergent_icl.training import optimizer, optimizer_checks

_SCHEDULE = "optimizer.schedule"
_OF_THE_RATE = (
    _SCHEDULE,
    "optimizer.learning_rate",
    "optimizer.warmup_steps",
    "optimizer.decay_steps",
)
_TOY_PARAMS = {"layer0/mlp_in": {"weight": jax.ShapeDtypeStruct((2, 2), jnp.float32)}}
_TOY_MODULES = {"layer0/mlp_in": {"weight": "mlp"}}


def require_read(runs: Sequence[ConfigDict], recipe: ConfigDict) -> None:
    """Raises UserError if the user chose a value that none of these runs reads.

    Args:
      runs: One run's config, or those of a sweep's points, with their record of what was chosen.
      recipe: The shipped config that they build on. Its values, and the defaults, always pass.
    """
    resolved = [settings.resolved(config) for config in runs]
    chosen = []
    for config in runs:
        chosen += [(key, config[key]) for key in sorted(settings.chosen(config))]
    _require_read(chosen, resolved, recipe)

    staged = [(key, value) for config in resolved for _, key, value in config.stages]
    if staged:  # Evaluators keep the data that a run began with, so they read no stage's value.
        training_only = [settings.changed(config, {"evaluators": ()}) for config in resolved]
        _require_read(staged, training_only, recipe)
    optimizer_checks.check_rated_modules_train(resolved)


def among(keys: Collection[str], runs: Sequence[ConfigDict]) -> dict[str, str]:
    """Finds which of some settings no stage of any of these runs reads.

    Args:
      keys: The settings in question.
      runs: Resolved configs.

    Returns:
      For each unread key, the text that completes "It needs ...".
    """
    found = dict.fromkeys(keys, "")
    for config in runs:
        for stage in stages.configs(config).values():
            needs = _unread_in_stage(stage, found)
            found = {key: need or needs[key] for key, need in found.items() if key in needs}
            if not found:
                return {}
    return found


def _require_read(
    choices: Sequence[tuple[str, Any]], runs: Sequence[ConfigDict], recipe: ConfigDict
) -> None:
    unusual = {
        key: value
        for key, value in choices
        if value not in (recipe[key], settings.SETTINGS[key].default)
    }
    for key, need in among(unusual, runs).items():
        raise UserError(f"{key}={unusual[key]} does nothing: it needs {need}. Leave it unset.")


def _unread_in_stage(config: ConfigDict, keys: Collection[str]) -> dict[str, str]:
    in_question = [key for key in keys if key.startswith("optimizer.")]
    if not in_question:
        return reading.unread(config)
    (make_optimizer,) = settings.components(config, "optimizer.name").values()
    (make_schedule,) = settings.components(config, _SCHEDULE).values()

    of_optimizer = getattr(make_optimizer, "reads", None)
    if of_optimizer is None:
        # The optimiser cannot read the schedule by its name, only through `rate`.
        of_optimizer = _tested(_try_optimizer, config, set(in_question) - {_SCHEDULE})
    uses_rate = _SCHEDULE in of_optimizer or _fails(_try_optimizer, config, _Unusable())
    tested = {"optimizer.name": (*of_optimizer, _SCHEDULE) if uses_rate else of_optimizer}
    if not hasattr(make_schedule, "reads"):
        tested[_SCHEDULE] = _tested(_try_schedule, config, in_question)

    needs = reading.unread(config, tested)
    if not uses_rate:
        need = f"OPTIMIZERS[{config.optimizer.name!r}] to use the `rate` that it is given"
        needs |= {key: need for key in _OF_THE_RATE if key in needs}
    return needs


class _Unusable:
    """Stands in for a value. Arithmetic on it fails by itself, and comparisons are made to."""

    def _fail(self, *arguments: object) -> NoReturn:
        raise TypeError("This value was used.")

    __bool__ = __eq__ = __ne__ = _fail
    __hash__ = object.__hash__


def _tested(
    attempt: Callable[[ConfigDict], None], config: ConfigDict, keys: Collection[str]
) -> reading.Reads:
    """Returns the optimiser's keys without which `attempt` fails."""
    read = []
    for key in keys:
        values = config.to_dict()
        values["optimizer"][key.removeprefix("optimizer.")] = _Unusable()
        if _fails(attempt, ConfigDict(values)):
            read.append(key)
    return tuple(read)


def _fails(attempt: Callable[..., None], *arguments: object) -> bool:
    """Code that fails for another reason, such as the toy model, counts as reading everything."""
    try:
        attempt(*arguments)
    except Exception:
        return True
    return False


def _try_optimizer(config: ConfigDict, rate: float = 0.0) -> None:
    def step(params: dict[str, dict[str, jax.Array]]) -> object:
        built = optimizer.for_modules(config, _TOY_MODULES, rate)
        return built.update(params, built.init(params), params, value=jnp.float32(1))

    jax.eval_shape(step, _TOY_PARAMS)


def _try_schedule(config: ConfigDict) -> None:
    jax.eval_shape(lambda: optimizer.rates(config, jnp.arange(1)))
