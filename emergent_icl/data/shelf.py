"""Keeps loaded data for the next run that would load the same."""

import collections
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ml_collections import ConfigDict

T = TypeVar("T")


class _Watched(ConfigDict):
    """Notes which settings are read."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self.__dict__.setdefault("_read", {})[key] = value
        return value


class Shelf:
    """Holds the last two things loaded. One is reused if all that its loader read is the same."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[Any, dict, Any]] = collections.deque(maxlen=2)
        self._lock = threading.Lock()

    def get(self, load: Callable[[ConfigDict], T], data: ConfigDict) -> T:
        with self._lock:
            for loader, read, loaded in self._entries:
                if loader is load and all(data[key] == value for key, value in read.items()):
                    return loaded
            watched = _Watched(data.to_dict()).lock()
            read = watched.__dict__["_read"] = {}
            loaded = load(watched)
            self._entries.append((load, read, loaded))
            return loaded
