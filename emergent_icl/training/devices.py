"""The devices that a run is given, and how work is spread over them."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from emergent_icl.training import cores
from emergent_icl.training.hosts import Hosts

T = TypeVar("T")
Tree = Any  # Of arrays.

_AXIS = "devices"
# pmap keeps every program, with its data, until JAX's caches are cleared. On a CPU, those of some
# thirty runs use up a process's memory maps, and it crashes. A program in use is loaded again.
_MOST_PMAPS = 24
_pmaps = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Peers:
    """The devices that share a batch, as seen by one of them inside a compiled function."""

    count: int

    def average(self, tree: T) -> T:
        if self.count == 1:
            return tree
        values, unflatten = ravel_pytree(tree)  # So that one all-reduce covers every array.
        return unflatten(jax.lax.pmean(values, _AXIS))

    def gather(self, rows: T) -> T:
        """Joins the rows of all the devices."""
        if self.count == 1:
            return rows
        return jax.lax.all_gather(rows, _AXIS, tiled=True)


ALONE = Peers(1)


@dataclasses.dataclass(frozen=True)
class Devices:
    """This host's devices of a run. Each of its other hosts, if any, has as many.

    Attributes:
      local: The devices.
      hosts: The hosts that train together.
      are_cores: They are the cores of one CPU, of which a run may use fewer than all.
    """

    local: tuple[jax.Device, ...]
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    are_cores: bool = False

    @classmethod
    def everything(cls, every_host: bool = True) -> "Devices":
        """Returns every device of this host, and by default of the others."""
        cores.split_into_devices()
        local = tuple(jax.local_devices())
        are_cores = cores.is_split() and local[0].platform == "cpu"
        return cls(local, Hosts(jax.process_count() if every_host else 1), are_cores)

    @classmethod
    def each(cls) -> list["Devices"]:
        """Returns this host's devices, each on its own. A CPU counts as one."""
        local = jax.local_devices()
        if cores.is_split() and local[0].platform == "cpu":
            local = local[:1]
        return [cls((device,)) for device in local]

    def first(self, count: int) -> "Devices":
        """Returns so many of this host's devices, without the other hosts."""
        return Devices(self.local[:count], are_cores=self.are_cores)

    @property
    def count(self) -> int:
        return len(self.local) * self.hosts.count

    @property
    def platform(self) -> str:
        return self.local[0].platform

    @property
    def peers(self) -> Peers:
        return Peers(self.count)

    def describe(self) -> dict[str, str | int]:
        kind = self.local[0].device_kind
        return {"devices": f"{self.count} x {kind}", "hosts": self.hosts.count}

    def parallel(
        self, function: Callable[[Tree, Tree, Tree], Tree], returns_rows: bool
    ) -> Callable[[Tree, Tree, Tree], Tree]:
        """Compiles `function(state, constants, share)` to run on every device.

        `share` comes from `split`, and the other two are the same on every device. So is the
        result, unless the function `returns_rows` of its share.
        """
        if self.count == 1:
            return self._on_one_device(function, returns_rows)
        if next(_pmaps) % _MOST_PMAPS == 0:
            jax.clear_caches()
        return jax.pmap(
            function,
            _AXIS,
            in_axes=(None, None, 0),
            out_axes=0 if returns_rows else None,
            devices=self.local if self.hosts.count == 1 else None,
        )

    def replicate(self, tree: T) -> T:
        """Puts a copy on each of this host's devices."""
        return jax.device_put(tree, self._on_each)

    def split(self, tree: T, axis: int = 0) -> T:
        """Deals this host's rows, which lie along `axis`, to its devices."""
        return jax.tree.map(lambda array: np.stack(np.split(array, len(self.local), axis)), tree)

    def map_rows(
        self,
        function: Callable[[Tree], Tree],
        rows: Tree,
        size: int,
        between_calls: Callable[[], None],
    ) -> Callable[[], Tree]:
        """Starts a function from `parallel` on rows that every host has.

        A device gets `size` consecutive rows at a time, however many devices there are. An
        accelerator is given all its calls at once, and works while the caller does other things.

        Returns:
          A function that waits for the results, and joins them.
        """
        count = len(jax.tree.leaves(rows)[0])
        calls = math.ceil(count / (size * self.count))
        padded = np.minimum(np.arange(calls * size * self.count), count - 1)
        results: list[Tree] = []
        for index in self.hosts.own_rows(padded).reshape(calls, len(self.local), size):
            if not results or self.platform == "cpu":
                jax.block_until_ready(results[-1:])
                between_calls()
            results.append(function(jax.tree.map(lambda array, at=index: array[at], rows)))

        def wait() -> Tree:
            by_call = jax.device_get(results)
            own = jax.tree.map(lambda *parts: np.concatenate(np.concatenate(parts)), *by_call)
            return jax.tree.map(lambda array: array[:count], self.hosts.all_rows(own))

        return wait

    @property
    def _on_each(self) -> jax.NamedSharding:
        return jax.NamedSharding(jax.sharding.Mesh(np.array(self.local), (_AXIS,)), jax.P())

    def _on_one_device(
        self, function: Callable[[Tree, Tree, Tree], Tree], returns_rows: bool
    ) -> Callable[[Tree, Tree, Tree], Tree]:
        """Does what pmap would. That would also look for other hosts, and keep the program."""

        def call(state: Tree, constants: Tree, share: Tree) -> Tree:
            result = function(state, constants, jax.tree.map(lambda array: array[0], share))
            return jax.tree.map(lambda array: array[None], result) if returns_rows else result

        return jax.jit(call, in_shardings=self._on_each, out_shardings=self._on_each)


class Stores:
    """Puts tasks' stores on devices. An array that several tasks have goes there once."""

    def __init__(self) -> None:
        # By the array's id, which stays its own because the array is held too.
        self._placed: dict[tuple[int, Devices], tuple[np.ndarray, Tree]] = {}

    def place(self, store: T, devices: Devices) -> T:
        def place_array(array: np.ndarray) -> jax.Array:
            key = (id(array), devices)
            if key not in self._placed:
                aligned = array
                if devices.platform == "cpu":  # Its devices share an array that JAX has aligned.
                    aligned = jax.device_get(jax.device_put(array, devices.local[0]))
                self._placed[key] = (array, devices.replicate(aligned))
            return self._placed[key][1]

        return jax.tree.map(place_array, store)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that the host or a device has run out of memory."""
    is_from_xla = isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
    return is_from_xla or isinstance(error, MemoryError)
