"""Keeps loaded data for the next run that would load the same."""

import collections
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ml_collections import ConfigDict

T = TypeVar("T")


class _Watched(ConfigDict):
    """Notes which settings are read. Any use but a look-up, such as a copy, reads them all."""

    def __getitem__(self, key: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        state.get("_read", set()).add(key)
        return state["_fields"][key]

    def __getattribute__(self, name: str) -> Any:
        if name in ("_fields", "__dict__", "__reduce_ex__"):
            state = object.__getattribute__(self, "__dict__")
            state.get("_read", set()).update(state.get("_fields", ()))
        return object.__getattribute__(self, name)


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
            keys: set[str] = set()
            object.__setattr__(watched, "_read", keys)
            loaded = load(watched)
            self._entries.append((load, {key: data[key] for key in keys if key in data}, loaded))
            return loaded
