"""The devices that a run is given, and all that it does because there may be several."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from emergent_icl.errors import UserError
from emergent_icl.settings import reading

T = TypeVar("T")
_AXIS = "devices"
_divided = False  # Whether the CPU's devices are of our making, and not the user's.
# pmap keeps every program, with its data, until JAX's caches are cleared. On a CPU, those of some
# thirty runs use up a process's memory maps, and it crashes. A program in use is loaded again.
_MOST_PROGRAMS = 24
_programs = itertools.count(1)


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Devices:
    """This host's devices of a run. Each of its other hosts, if any, has as many."""

    local: tuple[Any, ...]
    hosts: int = 1

    @classmethod
    def everything(cls, config: ConfigDict, every_host: bool = True) -> "Devices":
        """Returns every device of this host, and by default of the others.

        Many of the ResNet's operations use one core, so a CPU is made into several devices for
        it, unless JAX has already started or the user has set their number.
        """
        global _divided
        chosen = jax.config.values["jax_num_cpu_devices"] > 0
        chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
        if not chosen and not jax.distributed.is_initialized():
            with contextlib.suppress(RuntimeError):
                jax.config.update("jax_num_cpu_devices", 4 if cores() >= 4 else min(cores(), 2))
                _divided = True
        local = jax.local_devices()
        if _divided and local[0].platform == "cpu":
            is_resnet = config.model.encoder == "resnet" and "model.encoder" not in reading.unread(
                config
            )
            local = local[: math.gcd(len(local), config.batch_size) if is_resnet else 1]
        return cls(tuple(local), jax.process_count() if every_host else 1)

    @classmethod
    def each(cls) -> list["Devices"]:
        """Returns this host's devices, each on its own."""
        local = jax.local_devices()
        whole_cpu = _divided and local[0].platform == "cpu"
        return [cls((device,)) for device in (local[:1] if whole_cpu else local)]

    @property
    def count(self) -> int:
        return len(self.local) * self.hosts

    @property
    def platform(self) -> str:
        return self.local[0].platform

    @property
    def host(self) -> int:
        return jax.process_index() if self.hosts > 1 else 0

    @property
    def is_lead(self) -> bool:
        """Whether this is the one host that touches the run's directory."""
        return self.host == 0

    def describe(self) -> dict[str, Any]:
        return {"devices": f"{self.count} x {self.local[0].device_kind}", "hosts": self.hosts}

    def average(self, tree: T) -> T:
        """Averages over the devices, inside a function from `parallel`."""
        if self.count == 1:
            return tree
        values, unflatten = ravel_pytree(tree)  # Each array on its own would be a meeting of all.
        return unflatten(jax.lax.pmean(values, _AXIS))

    def parallel(self, function: Callable[[Any, Any, Any], Any], update: bool = False) -> Any:
        """Compiles `function(state, constants, share)` to run on every device.

        `share` comes from `split`; the other two are the same everywhere. An `update` returns the
        new state, in the old one's memory. Any other function returns rows, for `map_rows`.
        """
        if self.count == 1 and jax.process_count() > 1:
            # pmap would look for the other hosts' devices.
            return _on_one_device(function, update, self.local[0])
        if next(_programs) % _MOST_PROGRAMS == 0:
            jax.clear_caches()
        return jax.pmap(
            function,
            _AXIS,
            in_axes=(None, None, 0),
            out_axes=None if update else 0,
            donate_argnums=(0,) if update else (),
            devices=self.local if self.hosts == 1 else None,
        )

    def replicate(self, tree: T) -> T:
        mesh = jax.sharding.Mesh(np.array(self.local), (_AXIS,))
        return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))

    def split(self, tree: T, axis: int = 0) -> T:
        """Deals this host's rows, which lie along `axis`, to its devices."""
        return jax.tree.map(lambda array: np.stack(np.split(array, len(self.local), axis)), tree)

    def host_rows(self, tree: T, axis: int = 0) -> T:
        """Takes this host's part of rows that every host has."""
        return jax.tree.map(lambda array: np.split(array, self.hosts, axis)[self.host], tree)

    def map_rows(
        self,
        function: Callable[[Any], Any],
        rows: Any,
        most: int,
        between_calls: Callable[[], None],
        exactly: bool = False,
    ) -> Any:
        """Calls a function from `parallel` on rows that every host has, and joins its results.

        Each device gets at `most`, or `exactly`, so many in a call. Accelerators are given all
        their calls at once, and waited for once.
        """
        count = len(jax.tree.leaves(rows)[0])
        calls = math.ceil(count / (most * self.count))
        size = most if exactly else math.ceil(count / (calls * self.count))
        padded = np.minimum(np.arange(calls * size * self.count), count - 1)
        results: list[Any] = []
        for index in self.host_rows(padded).reshape(calls, len(self.local), size):
            if not results or self.platform == "cpu":
                jax.block_until_ready(results[-1:])
                between_calls()
            results.append(function(jax.tree.map(lambda array, at=index: array[at], rows)))
        own = jax.tree.map(
            lambda *parts: np.concatenate(np.concatenate(parts)), *jax.device_get(results)
        )
        if self.hosts > 1:
            own = multihost_utils.process_allgather(own, tiled=True)
        return jax.tree.map(lambda array: array[:count], own)

    def largest(self, value: int) -> int:
        """Returns the maximum over the hosts."""
        if self.hosts == 1:
            return value
        return int(multihost_utils.process_allgather(np.array([value], np.int32)).max())

    def from_lead(self, tree: T) -> T:
        """Gives every host the lead's arrays."""
        return tree if self.hosts == 1 else multihost_utils.broadcast_one_to_all(tree)

    def on_lead(self, function: Callable[[], T]) -> T:
        """Calls `function` on the lead. Each host gets its result, through JSON, or its failure."""
        if self.hosts == 1:
            return function()
        reply: dict[str, Any] = {}
        failure = None
        if self.is_lead:
            try:
                reply["result"] = function()
            except Exception as error:  # Whatever it is, the other hosts must not be left waiting.
                reply = {"error": str(error), "mistake": isinstance(error, UserError)}
                failure = error
        message = np.frombuffer(json.dumps(reply).encode(), np.uint8)
        # A power of two, since each new length compiles a new broadcast.
        size = self.largest(max(4096, 1 << len(message).bit_length()))
        padded = np.pad(message, (0, size - len(message)), constant_values=ord(" "))
        reply = json.loads(np.asarray(self.from_lead(padded), np.uint8).tobytes())
        if "error" in reply:
            raise failure or (UserError if reply["mistake"] else OSError)(reply["error"])
        return reply["result"]


class Stores:
    """Puts tasks' stores on the devices. An array that several have goes there once."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._placed: dict[int, tuple[Any, Any]] = {}  # Holding an array keeps its id its own.

    def __call__(self, store: T) -> T:
        return jax.tree.map(self._place, store)

    def _place(self, array: Any) -> Any:
        if id(array) not in self._placed:
            aligned = array
            if self._devices.platform == "cpu":  # Its devices share one copy, once that is aligned.
                aligned = jax.device_get(jax.device_put(array, self._devices.local[0]))
            self._placed[id(array)] = array, self._devices.replicate(aligned)
        return self._placed[id(array)][1]


def _on_one_device(function: Callable[[Any, Any, Any], Any], update: bool, device: Any) -> Any:
    def call(state: Any, constants: Any, share: Any) -> Any:
        result = function(state, constants, jax.tree.map(lambda array: array[0], share))
        return result if update else jax.tree.map(lambda array: array[None], result)

    here = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), (_AXIS,)), jax.P())
    return jax.jit(call, in_shardings=here, out_shardings=here, donate_argnums=0 if update else ())
