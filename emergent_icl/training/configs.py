"""Finds a config, and prepares it for a run."""

import dataclasses
import importlib
import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.errors import UserError, naming_users_code, require
from emergent_icl.runs import directory, migrations
from emergent_icl.settings import plugins, reading, stages
from emergent_icl.settings.values import Values
from emergent_icl.storage import files
from emergent_icl.training import (
    optimizer_checks,
    step,  # noqa: F401  Importing it offers the choices of `interventions`.
    unread,
)

_PACKAGE = "emergent_icl.configs"
_NOT_CONFIGS = ("published", "studies", "sweeps")


def shipped() -> list[str]:
    """Returns the names of the configs that come with the package."""
    modules = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return [module.name for module in modules if module.name not in _NOT_CONFIGS]


def get_config(name: str = "quick", changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a shipped config, or the one in a file.

    Args:
      name: A shipped config, a Python file that defines `get_config()`, or a run's config.json.
      changes: Values to replace, by dotted key.

    Returns:
      A config with every setting. Its values can be assigned, but no key can be added.

    >>> get_config("quick", {"data.p_bursty": 0.5}).data.p_bursty
    0.5
    """
    name = os.fspath(name)
    if name in shipped():
        config = _recipe(name)
    elif name.lower().endswith(".json") and files.as_path(name).exists():
        config = _from_json(files.as_path(name))
    elif os.path.isfile(name) and plugins.is_python(name):
        config = _from_python(name)
    else:
        problem = (
            "is not a Python or JSON file"
            if os.path.isfile(name)
            else "is neither a file nor a shipped config"
        )
        raise UserError(
            f"--config={name} {problem}. It takes a .py file that defines get_config(), the "
            f"config.json of a run, or one of: {', '.join(shipped())}."
        )
    settings.require_declared(config)
    return settings.changed(config, changes or {})


def prepare(
    config: Values, former_defaults: Mapping[str, Any] | None = None, is_new: bool = True
) -> ConfigDict:
    """Turns what a user gave into the settings that a run trains with, and checks them.

    Args:
      config: A config, or a mapping with some of the settings.
      former_defaults: Those of the release that began the run. They apply to every setting that
        the user has not chosen.
      is_new: Also refuse a value that nothing reads. Pass False for a run that exists, which goes
        on with what it has, and for one of a sweep, whose points are checked together.

    Returns:
      A new config with a plain value for every setting.

    Raises:
      UserError: The settings cannot work, as far as can be known without the data.

    >>> prepare({"data.protocol": "authors"}).data.num_classes
    1613
    """
    settings.require_declared(config)
    given = settings.changed(config, former_defaults or {}, as_defaults=True)
    resolved = settings.resolved(given)
    check(resolved)
    if is_new:
        require_read([given])
    return resolved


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
    """Raises UserError if any stage of a resolved config cannot work. It reads no data."""
    stages.check(config)
    staged = stages.configs(config)
    for start, stage in staged.items():
        try:
            _check_stage(stage)
        except UserError as error:
            raise UserError(f"The stage at step {start}: {error}" if start else error) from None
    starts = [start for start in staged if start < config.steps]
    for start, end in zip(starts, [*starts[1:], config.steps]):
        optimizer_checks.check_end(staged[start], end)


def require_read(runs: Sequence[ConfigDict]) -> None:
    """Raises UserError if the user chose a value that changes nothing in any of these runs."""
    unread.require_read(runs, _recipe(runs[0].recipe))


def _check_stage(config: ConfigDict) -> None:
    settings.check_ranges(settings.flatten(config))
    with naming_users_code():
        task = tasks.of(config)
        task.check()
    for name in config.evaluators:
        task.require_evaluator(name)
    optimizer_checks.check_values(config)


def _recipe(name: str) -> ConfigDict:
    """A shipped config is a starting point: none of its values is the user's choice."""
    config = importlib.import_module(f"{_PACKAGE}.{name}").get_config()
    return settings.restored(config, chosen_keys=())


def _from_python(path: str) -> Values:
    function = plugins.run_file(path).get("get_config")
    if not callable(function):
        raise UserError(f"{path} must define get_config().")
    with plugins.beside(path):
        config = function()
    require(isinstance(config, dict | ConfigDict), f"{path} must give a config, not {config!r}.")
    return config


def _from_json(path: files.Path) -> Values:
    saved = files.read_json(path)
    require(isinstance(saved, dict), f"{path} must give a config, not {saved!r}.")
    record_path = path.parent / "run.json"
    if not record_path.exists():
        return migrations.values({}, saved)
    record = directory.checked(files.read_json(record_path), record_path, saved)
    values = migrations.values(record, saved)
    # A plugin's setting that the run left at its default does not need the plugin.
    for key, declaration in record.get("settings", {}).items():
        if key not in settings.SETTINGS and values.get(key) == declaration["default"]:
            del values[key]
    settings.require_declared(values)
    # The file lists every setting, also those that the run never read. Those were not chosen.
    never_read = reading.unread(settings.restored(values))
    return settings.restored(values, chosen_keys=values.keys() - never_read.keys())


settings.SETTINGS["recipe"] = dataclasses.replace(settings.SETTINGS["recipe"], choices=shipped())
