"""What loaded runs can share: their data, the results of their checks, and compiled programs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import jax

from emergent_icl.analysis import digests
from emergent_icl.data.memo import Memo
from emergent_icl.training import traces
from emergent_icl.training.devices import Devices, Stores, Tree

T = TypeVar("T")
Function = Callable[..., Tree]

_MOST_KEPT = 32


class Cache:
    """Keeps the values that were used most recently."""

    def __init__(self) -> None:
        self._values: dict[Hashable, object] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """Returns the value of a key, which `build` makes if there is none."""
        value = self._values.pop(key) if key in self._values else build()
        self._values[key] = value
        if len(self._values) > _MOST_KEPT:
            del self._values[next(iter(self._values))]
        return cast(T, value)


class Shared:
    """Held by one loaded run, or by all the runs of one measurement.

    Attributes:
      is_measurement: Whether several runs hold it. They then share compiled programs.
      memo: The data that was loaded last.
      checks: The results of checks, which do not depend on a run's seed.
      stores: Returns the device's copies of the data that has a fingerprint.
      messages: What has been logged.
    """

    def __init__(self, is_measurement: bool) -> None:
        self.is_measurement = is_measurement
        self.memo = Memo()
        self.checks = Cache()
        self.stores: Callable[[str], Stores] = functools.lru_cache(1)(lambda _: Stores())
        self.messages: set[str] = set()
        self._programs = Cache()

    @functools.cached_property
    def devices(self) -> Devices:
        """This host's devices, whose `parallel` shares programs as `jit` does."""
        plain = Devices.everything(every_host=False)
        if not self.is_measurement:
            return plain
        return _SharingDevices(plain.local, plain.hosts, plain.are_cores, self._programs)

    def jit(self, function: Function) -> Function:
        """As `jax.jit`, but functions that trace to the same operations are compiled only once."""
        if not self.is_measurement:
            return jax.jit(function)
        return _sharing(function, jax.jit, "jit", self._programs, lambda arguments: arguments)


@dataclasses.dataclass(frozen=True)
class _SharingDevices(Devices):
    programs: Cache = dataclasses.field(default_factory=Cache, compare=False)

    def parallel(self, function: Function, returns_rows: bool) -> Function:
        def on_one_device(arguments: Tree) -> Tree:
            state, constants, shares = arguments
            return state, constants, jax.tree.map(lambda array: array[0], shares)

        compile = functools.partial(super().parallel, returns_rows=returns_rows)
        return _sharing(function, compile, ("parallel", returns_rows), self.programs, on_one_device)


def _sharing(
    function: Function,
    compile: Callable[[Function], Function],
    kind: Hashable,
    programs: Cache,
    as_traced: Callable[[Tree], Tree],
) -> Function:
    """Returns `compile(function)`, using another function's program if that is the same.

    Every function is traced, so whatever it reads while tracing, such as a seed, is compared.

    Args:
      function: What to compile.
      compile: How, such as `jax.jit`.
      kind: Names `compile`.
      programs: The programs of all the functions.
      as_traced: Maps the arguments of a call to those that `function` is given.
    """

    def prepare(arguments: Tree) -> Function:
        structures = []

        def flat_function(*given: Tree) -> list[jax.Array]:
            leaves, structure = jax.tree.flatten(function(*given))
            structures.append(structure)
            return leaves

        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), as_traced(arguments)
        )
        trace = traces.Trace.of(flat_function, *shapes)
        numbers = tuple(map(digests.as_bytes, trace.numbers))
        # The trace is kept too, since its signature names callbacks by their ids.
        key = (kind, trace.signature, numbers)
        program, _ = programs.get(key, lambda: (compile(flat_function), trace))
        return lambda *given: jax.tree.unflatten(structures[0], program(*given))

    prepared = Cache()

    def call(*arguments: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        flags = (jax.enable_x64.value, jax.default_matmul_precision.value)
        return prepared.get((structure, types, flags), lambda: prepare(arguments))(*arguments)

    return call
