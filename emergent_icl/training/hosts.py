"""Messages between the hosts that train one run together."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from emergent_icl.errors import UserError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The hosts of a run. With several, all must make the same calls in the same order."""

    count: int = 1

    @property
    def index(self) -> int:
        """Which of them this is."""
        return jax.process_index() if self.count > 1 else 0

    @property
    def is_lead(self) -> bool:
        """Whether this is the one host that touches the run's directory."""
        return self.index == 0

    def own_rows(self, tree: T, axis: int = 0) -> T:
        """Takes this host's part of rows that every host has."""
        return jax.tree.map(lambda array: np.split(array, self.count, axis)[self.index], tree)

    def all_rows(self, tree: T) -> T:
        """Joins every host's rows."""
        return tree if self.count == 1 else multihost_utils.process_allgather(tree, tiled=True)

    def largest(self, value: int) -> int:
        """Returns the maximum of the hosts' values."""
        return int(self.all_rows(np.array([value], np.int32)).max())

    def from_lead(self, tree: T) -> T:
        """Gives every host the lead's arrays."""
        return tree if self.count == 1 else multihost_utils.broadcast_one_to_all(tree)

    def on_lead(self, function: Callable[[], T]) -> T:
        """Calls `function` on the lead. Each host gets its result, through JSON, or its failure."""
        if self.count == 1:
            return function()
        reply: dict[str, Any] = {}
        failure = None
        if self.is_lead:
            try:
                reply["result"] = function()
            except Exception as error:  # Whatever it is, the other hosts must not be left waiting.
                reply = {"error": str(error), "is_user_error": isinstance(error, UserError)}
                failure = error
        message = np.frombuffer(json.dumps(reply).encode(), np.uint8)
        # Pad to a power of two, since each new length compiles a new broadcast.
        size = self.largest(max(4096, 1 << len(message).bit_length()))
        padded = np.pad(message, (0, size - len(message)), constant_values=ord(" "))
        reply = json.loads(np.asarray(self.from_lead(padded), np.uint8).tobytes())
        if "error" in reply:
            raise failure or (UserError if reply["is_user_error"] else OSError)(reply["error"])
        return reply["result"]
