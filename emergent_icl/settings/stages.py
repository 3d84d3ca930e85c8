"""Stages: settings that change during a run."""

from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.settings import values
from emergent_icl.settings.declarations import SETTINGS


def check(config: ConfigDict) -> None:
    """Raises UserError unless `config.stages` is well formed, and changes only what it may."""
    seen = set()
    for stage in config.stages:
        is_triple = isinstance(stage, tuple) and len(stage) == 3
        require(
            is_triple and type(stage[0]) is int and stage[0] > 0 and isinstance(stage[1], str),
            f"stages={config.stages} must hold (step, key, value) triples with steps from 1, such "
            "as ((4000, 'data.p_bursty', 0.0),).",
        )
        step, key, _ = stage
        values.require_setting(key)
        require(SETTINGS[key].may_change == "in stages", f"A stage cannot change {key}.")
        require((step, key) not in seen, f"stages sets {key} twice at step {step}.")
        seen.add((step, key))


def config_at(config: ConfigDict, step: int, examining: bool = False) -> ConfigDict:
    """Applies the stages that have begun by a step.

    Args:
      config: The settings of a run.
      step: The number of a step, counted from 1.
      examining: Give the settings for evaluation, which follows changes to the model and its
        hooks, and keeps the data settings that the run began with.

    Returns:
      A new config.

    >>> config = values.restored({"stages": ((10, "data.noise", 0.5),)})
    >>> config_at(config, 10).data.noise, config_at(config, 11).data.noise
    (0.0, 0.5)
    """
    staged = values.flatten(config)
    for start, key, value in sorted(config.stages, key=lambda stage: stage[0]):
        is_ignored = examining and key.startswith(("data.", "optimizer."))
        if start < step and not is_ignored:
            staged[key] = value
    return values.restored(staged)


def configs(config: ConfigDict) -> dict[int, ConfigDict]:
    """Returns the settings of each stage, by the number of steps that are done when it begins."""
    starts = sorted({0, *(start for start, _, _ in config.stages)})
    return {start: config_at(config, start + 1) for start in starts}


def start_of(config: ConfigDict, step: int) -> int:
    """Returns how many steps were done when the stage began that takes step number `step`.

    >>> config = values.restored({"stages": ((10, "data.noise", 0.5),)})
    >>> start_of(config, 10), start_of(config, 11)
    (0, 10)
    """
    return max((start for start, _, _ in config["stages"] if start < step), default=0)
