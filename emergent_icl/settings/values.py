"""Makes, changes and compares configs.

A config is a locked ConfigDict with a value for every setting. It also remembers which values the
user chose, and which are tied to others by `get_ref`. `training.configs.prepare` turns it into the
plain, checked values that a run trains with.
"""

import copy
import json
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict, FieldReference

from emergent_icl.errors import UserError, require, suggestion
from emergent_icl.settings.declarations import NEEDS_PLUGIN, SETTINGS

Values: TypeAlias = ConfigDict | Mapping[str, Any]  # Nested, or with dotted keys.

_ADVICE = {"model.frozen_encoder": " Use optimizer.frozen=encoder."}


class Config(ConfigDict):
    """Remembers which keys were assigned, so that a choice differs from an equal default."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        object.__setattr__(self, "_assigned", set())
        super().__init__(*arguments, **options)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._assigned.add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "_assigned", set(state["_assigned"]))

    def get_ref(self, key: str) -> FieldReference:
        """Returns a one-way tie: changing the setting that holds it leaves `key` as it is."""
        assigned = set(self._assigned)
        reference = super().get_ref(key).identity()
        object.__setattr__(self, "_assigned", assigned)
        return reference


def defaults() -> ConfigDict:
    """Returns a config with every setting at its default, which is the paper's value.

    >>> defaults().data.p_bursty
    0.9
    """
    return restored({})


def restored(values: Values, chosen_keys: Collection[str] | None = None) -> ConfigDict:
    """Makes a config from values, with defaults for the settings that they lack.

    Args:
      values: A config, or the content of a config.json. Ties are copied. Keys that nobody has
        declared are copied too, so that a saved run opens without its plugin.
      chosen_keys: The keys that count as the user's choice. By default, `chosen(values)`.

    Returns:
      A new, locked config.

    >>> restored({"data": {"mix": [["icl", "trained", 0.1]]}}).data.mix
    (('icl', 'trained', 0.1),)
    """
    if chosen_keys is None:
        chosen_keys = chosen(values)
    given = {key: value for key, value, _ in _leaves(values)}
    ties = {key: value for key, value in given.items() if isinstance(value, FieldReference)}
    every = {key: setting.default for key, setting in SETTINGS.items()}
    every |= {key: _typed(key, value) for key, value in given.items() if key not in ties}
    every |= copy.deepcopy(ties)  # In one call, so that the copies refer to each other.

    config = Config()
    sections = {"": config}
    for key, value in every.items():
        path, _, name = key.rpartition(".")
        if path not in sections:
            sections[path] = _new_section(config, path, key)
        section = sections[path]
        if name in section:
            raise UserError(f"{key} is a section of settings, and cannot be {value!r}.")
        section[name] = value
        if key not in chosen_keys:
            section._assigned.discard(name)
    return config.lock()


def changed(config: Values, changes: Mapping[str, Any], as_defaults: bool = False) -> ConfigDict:
    """Copies a config, with some settings replaced. Settings that are tied to those follow.

    Args:
      config: It is left as it is.
      changes: New values, by dotted key.
      as_defaults: Replace only the values that the user has not chosen, and do not count the new
        ones as chosen.

    Returns:
      A new, locked config.

    >>> changed(defaults(), {"data.p_bursty": 0}).data.p_bursty
    0.0
    """
    result = restored(config)
    for key, value in changes.items():
        require_setting(key)
        path, _, name = key.rpartition(".")
        section = result[path] if path else result
        if as_defaults and name in section._assigned:
            continue
        section[name] = _typed(key, value)
        if as_defaults:
            section._assigned.discard(name)
    return result


def resolved(config: ConfigDict) -> ConfigDict:
    """Computes the settings that depend on others.

    Args:
      config: It may have ties, and settings that were declared with `follows`.

    Returns:
      A config of plain values, as a run saves it.

    >>> resolved(changed(defaults(), {"data.protocol": "authors"})).data.num_classes
    1613
    """
    values = flatten(config)
    chosen_keys = chosen(config)
    for key, setting in SETTINGS.items():
        if setting.follows and key in values and key not in chosen_keys:
            values[key] = setting.follows(config)
    return restored(values)


def chosen(values: Values) -> set[str]:
    """Returns the keys that a file, a flag or `changed` has set, whatever their values.

    >>> chosen(changed(defaults(), {"seed": 0}))
    {'seed'}
    """
    return {key for key, _, is_assigned in _leaves(values) if is_assigned}


def has_ties(config: ConfigDict) -> bool:
    """Whether any setting is tied to another by `get_ref`."""
    return any(isinstance(value, FieldReference) for _, value, _ in _leaves(config))


def require_setting(key: str) -> None:
    """Raises UserError unless a setting with this dotted key has been declared."""
    if key not in SETTINGS:
        hint = _ADVICE.get(key) or suggestion(key, SETTINGS) or f" {NEEDS_PLUGIN}"
        raise UserError(f"There is no setting {key}.{hint}")


def require_declared(values: Values) -> None:
    """Raises UserError unless every key of `values` is a declared setting."""
    for key, _, _ in _leaves(values):
        require_setting(key)


def flatten(values: Values) -> dict[str, Any]:
    """Returns the present values of a config, by dotted key.

    >>> flatten({"seed": 1, "data": {"noise": 0.1}})
    {'seed': 1, 'data.noise': 0.1}
    """
    return {
        key: value.get() if isinstance(value, FieldReference) else value
        for key, value, _ in _leaves(values)
    }


def differences(old: Values, new: Values) -> dict[str, tuple[Any, Any]]:
    """Returns the (old, new) values that differ, by key. A key that one side lacks is None there.

    >>> differences({"seed": 1, "steps": 5}, {"seed": 2, "steps": 5})
    {'seed': (1, 2)}
    """
    before = flatten(old)
    after = flatten(new)
    keys = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    return {key: (before.get(key), after.get(key)) for key in keys}


_SCALARS = (bool, int, float, str)


def _leaves(values: Values, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Yields each dotted key, its value or tie, and whether it was assigned."""
    if isinstance(values, ConfigDict):
        items = values.items(preserve_field_references=True)
    else:
        items = values.items()
    assigned = values._assigned if isinstance(values, Config) else values
    for name, value in items:
        # The first test is only for speed: isinstance is slow for abstract classes.
        if type(value) not in _SCALARS and isinstance(value, ConfigDict | Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value, name in assigned


def _new_section(config: Config, path: str, key: str) -> Config:
    section = config
    for name in path.split("."):
        if name not in section:
            section[name] = Config()
        section = section[name]
        require(isinstance(section, Config), f"There is no setting {key}.")
    return section


def _typed(key: str, value: Any) -> Any:
    """Returns a value as it would be read back from a config.json, in its setting's type."""
    try:
        plain = _plain(value)
    except TypeError:
        raise UserError(f"{key}={value!r} must be a number, text or a tuple of those.") from None
    if key not in SETTINGS:
        return plain
    kind = type(SETTINGS[key].default)
    if kind is float and type(plain) is int:
        return float(plain)
    if type(plain) is not kind:
        raise UserError(f"{key}={value!r} must be of type {kind.__name__}.")
    return plain


def _plain(value: Any) -> Any:
    """Turns lists and arrays into tuples, NumPy's numbers into Python's, and paths into text."""
    if value is None or type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return json.loads(json.dumps(value))
