"""The checks' fixed inputs. They are the same under every version of NumPy and JAX."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.models.network import Weights
from emergent_icl.tasks import draws, indices
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.task import Task

_NOISE = 65_537  # A prime, so that no array's rows repeat.
_EXAMPLE_VALUES = 256  # The most that a record holds of each array of its example.
_ROUND_NUMBERS = (1, 1.5, 2, 3, 5, 7.5)
_UNOPTIMISED: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Its older code generator compiles three times as fast.
    _UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False
_SAME_FOR_EVERY_SEED = {
    "seed": 0,
    "init_seed": -1,
    "train_seed": -1,
    "eval_seed": -1,
    "model.dtype": "float32",  # The rounding of bfloat16 would hide an edit.
}


def checked_config(config: ConfigDict) -> ConfigDict:
    """Returns the settings under which a run's code is checked."""
    return settings.changed(config, _SAME_FOR_EVERY_SEED)


@contextlib.contextmanager
def fixed_flags(device: jax.Device) -> Iterator[None]:
    """Sets, for this thread, each of JAX's flags that would change a result."""
    with (
        jax.core.eval_context(),  # A user may be tracing a function that first needs a check.
        jax.default_device(device),
        jax.default_matmul_precision("highest"),
        jax.enable_x64(False),
        jax.threefry_partitionable(True),
        jax.default_prng_impl("threefry2x32"),
        jax.debug_nans(False),
    ):
        yield


def compile_quickly(
    function: Callable[..., Any], check_indices: bool = False
) -> Callable[..., Any]:
    """Compiles, without optimising, a function that runs only a few times. It returns NumPy."""
    jit = indices.jit_with_checks if check_indices else jax.jit
    compiled = jit(function, compiler_options=_UNOPTIMISED)

    return lambda *arguments: jax.device_get(compiled(*arguments))


def noise(name: str, shape: Sequence[int]) -> np.ndarray:
    """Returns standard normal numbers that depend only on a name and a shape."""
    return np.resize(np.roll(_normal_numbers(), zlib.crc32(name.encode()) % _NOISE), shape)


def fixed_weights(shapes: Weights) -> Weights:
    """Returns weights of these shapes under which every part of a model affects its output.

    A model's own first weights would not do, since some branches start at zero.
    """

    def parameter(module: str, name: str, like: jax.Array) -> Any:
        values = noise(f"{module}/{name}", like.shape)
        if len(like.shape) > 1:
            return values / math.sqrt(math.prod(like.shape[:-1]))
        # A batch norm's offset makes up for its positive mean, which would turn every ReLU off.
        has_statistics = any(owner.startswith(module) for owner in shapes.norms)
        return 0.1 * values + (name == "scale") + 0.7 * (name == "offset" and has_statistics)

    def statistic(module: str, name: str, like: jax.Array) -> Any:
        if not like.shape or like.dtype.kind != "f":
            return np.ones(like.shape, like.dtype)
        return 0.5 + 0.05 * noise(f"{module}/{name}", like.shape)  # A variance must be positive.

    params = hk.data_structures.map(parameter, shapes.params)
    return Weights(params, hk.data_structures.map(statistic, shapes.norms))


def round_steps(end: int, leading: Sequence[float] = _ROUND_NUMBERS) -> list[int]:
    """Returns the steps before `end` at which code that depends on the step is checked.

    >>> round_steps(40)
    [0, 1, 2, 3, 5, 7, 10, 15, 20, 30]
    """
    steps = {int(number * 10**power) for number in leading for power in range(10)}
    return [0, *sorted(step for step in steps if step < end)]


def describe_example(task: Task) -> dict[str, Any]:
    """Describes two sequences in a little JSON, so that a model can be checked without data."""
    batch = jax.device_get(task.show(draws.probe(task, "train", 2)).batch)
    described: dict[str, Any] = {}
    for name, array in vars(batch).items():
        described[name] = None
        if array is not None:
            picked = np.linspace(0, array.size - 1, min(array.size, _EXAMPLE_VALUES)).round()
            values = np.nan_to_num(np.ravel(array)[picked.astype(int)]).tolist()
            described[name] = {"shape": array.shape, "dtype": str(array.dtype), "values": values}
    return described


def example(described: Mapping[str, Any]) -> Batch:
    """Returns sequences of the described shapes, which repeat the values that were kept."""
    arrays = {
        name: array and np.resize(np.array(array["values"], array["dtype"]), array["shape"])
        for name, array in described.items()
    }
    return Batch(**arrays)


@functools.cache
def _normal_numbers() -> np.ndarray:
    # NumPy promises never to change the streams of RandomState, unlike those of Generator.
    return np.random.RandomState(0).standard_normal(_NOISE).astype(np.float32)
