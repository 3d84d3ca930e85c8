"""Finds configs, and checks them."""

import dataclasses
import importlib
import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.errors import UserError, naming_users_code, require
from emergent_icl.runs import directory
from emergent_icl.settings import plugins, reading, stages
from emergent_icl.storage import files
from emergent_icl.training import optimizer, step  # noqa: F401  It offers the interventions.

_PACKAGE = "emergent_icl.configs"
_NOT_CONFIGS = ("published", "studies", "sweeps")


def shipped() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return [module.name for module in modules if module.name not in _NOT_CONFIGS]


def get_config(name: str = "quick", changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a shipped config or a file's, with `changes` such as `{"data.p_bursty": 0.5}`.

    A file is either Python that defines `get_config()` or the `config.json` of a run.
    """
    name = os.fspath(name)
    if name in shipped():
        config = _recipe(name)
    elif name.lower().endswith(".json") and files.as_path(name).exists():
        config = _of_json(files.as_path(name))
    elif os.path.isfile(name):
        function = plugins.run_file(name).get("get_config")
        require(callable(function), f"{name} must define get_config().")
        with plugins.beside(name):
            config = function()  # type: ignore[misc]
    else:
        raise UserError(f"--config={name} is neither a file nor one of: {', '.join(shipped())}.")
    require(isinstance(config, dict | ConfigDict), f"{name} must give a config, not {config!r}.")
    return settings.changed(settings.complete(config), changes or {})


def load_plugin(name: str) -> None:
    """Runs a user's file, or a shipped config that adds to the mappings."""
    if name in shipped():
        importlib.import_module(f"{_PACKAGE}.{name}")
    else:
        plugins.run_file(name)


def load(plugin_files: Sequence[str], name: str | None) -> ConfigDict | None:
    """Runs a command's plugins and then reads its config, either of which may add to mappings."""
    for plugin in plugin_files:
        load_plugin(plugin)
    return None if name is None else get_config(name)


def check(config: ConfigDict) -> None:
    """Refuses settings that cannot work, as far as that needs no data."""
    stages.check(config)
    for start, staged in stages.configs(config).items():
        try:
            settings.check_ranges(settings.flatten(staged))
            with naming_users_code():
                task = tasks.of(staged)
                task.check()
            for name in staged.evaluators:
                task.require_evaluator(name)
            optimizer.check(staged)
        except UserError as error:
            raise UserError(f"The stage at step {start}: {error}" if start else error) from None
    for end in [*(start for start, _, _ in config.stages if start < config.steps), config.steps]:
        optimizer.check_end(stages.config_at(config, end), end)


def unread(runs: Sequence[ConfigDict]) -> dict[str, str]:
    """Returns the settings that no stage of any of these runs reads, with what each would need."""
    staged = [one for config in runs for one in stages.configs(config).values()]
    each = [reading.unread(config, optimizer.observed(config)) for config in staged]
    return {key: need for key, need in each[0].items() if all(key in other for other in each)}


def require_read(runs: Sequence[ConfigDict]) -> None:
    """Refuses a value that changes nothing, unless it is the default or the recipe's own."""
    whole = [settings.resolved(config) for config in runs]
    needs, recipe = unread(whole), settings.flatten(_recipe(runs[0].recipe))
    given = [(key, value, needs) for c in runs for key, value in _chosen(c).items()]
    if any(config.stages for config in whole):  # Evaluators keep the data that a run began with.
        later = unread([settings.changed(config, {"evaluators": ()}) for config in whole])
        given += [(key, value, later) for config in whole for _, key, value in config.stages]
    for key, value, idle in given:
        if key in idle and value not in (recipe[key], settings.SETTINGS[key].default):
            raise UserError(f"{key}={value} does nothing: it needs {idle[key]}. Leave it unset.")


def _chosen(config: ConfigDict) -> dict[str, Any]:
    values = settings.flatten(config)
    return {key: values[key] for key in sorted(settings.chosen(config))}


def _recipe(name: str) -> ConfigDict:
    return settings.unchosen(importlib.import_module(f"{_PACKAGE}.{name}").get_config())


def _of_json(path: files.Path) -> Any:
    """Reads a config.json. A run's needs no plugin for settings that it left at their defaults."""
    values, record_path = files.read_json(path), path.parent / "run.json"
    if not isinstance(values, dict) or not record_path.exists():
        return values
    record = directory.checked(files.read_json(record_path), record_path, values)
    own = {key: setting["default"] for key, setting in record.get("settings", {}).items()}
    values = settings.flatten(values) | record.get("kept", {})
    values = {k: v for k, v in values.items() if k in settings.SETTINGS or own.get(k) != v}
    config = settings.complete(values)
    return settings.unchosen(config, reading.unread(config))


settings.SETTINGS["recipe"] = dataclasses.replace(settings.SETTINGS["recipe"], choices=shipped())
