"""Remembers loaded data, for the next stage or run of the same command that would load the same."""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ml_collections import ConfigDict

from emergent_icl.settings import SETTINGS, reading

T = TypeVar("T")

# Any loader may read these without declaring them. They say how much a source must generate.
_ALWAYS_GIVEN = (
    "data.source",
    "data.split_seed",
    "data.exemplars",
    "data.augment",
    "data.separate_exemplars",
    "data.num_classes",
    "data.holdout_classes",
)


class _Entry(NamedTuple):
    load: Callable[[ConfigDict], object]
    given: dict[str, Any]
    loaded: Any


class Memo:
    """Holds the last two things loaded."""

    def __init__(self) -> None:
        self._entries: collections.deque[_Entry] = collections.deque(maxlen=2)
        self._lock = threading.Lock()

    def get(self, load: Callable[[ConfigDict], T], data: ConfigDict) -> T:
        """Calls a loader, unless it has already been called with the same settings.

        Args:
          load: If it declares what it reads with `settings.reads`, it is not given the package's
            other settings, so runs that differ only in those share its result.
          data: The `data` section of a config.

        Returns:
          What the loader returned.
        """
        given = _settings_for(load, data)
        with self._lock:
            for entry in self._entries:
                if entry.load == load and entry.given == given:
                    return entry.loaded
            loaded = load(ConfigDict(given).lock())
            self._entries.append(_Entry(load, given, loaded))
            return loaded


def _settings_for(load: Callable[[ConfigDict], object], data: ConfigDict) -> dict[str, Any]:
    values = data.to_dict()
    if not hasattr(load, "reads"):
        return values
    declared = {*_ALWAYS_GIVEN, *reading.conditions(load.reads)}
    withheld = {key for key, setting in SETTINGS.items() if setting.built_in} - declared
    return {name: value for name, value in values.items() if f"data.{name}" not in withheld}
