"""Uses a CPU's cores by making each a JAX device, so that they share a batch as GPUs would.

XLA's own threads gain little on these models, whose operations are each too small to divide.
"""

import contextlib
import os

import jax
import psutil

from emergent_icl.models.cpu.xla import divisor

_LEAST_FLOPS = 2e7  # Of a device's share of a step. With less, waiting for the others costs more.
# Every device also averages and updates all the parameters. That outweighs a share of the batch
# with fewer operations than this for each parameter.
_LEAST_FLOPS_PER_PARAMETER = 150

_is_split = False


def available() -> int:
    """Returns how many cores this process may use."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def split_into_devices() -> None:
    """Makes a device of each core, unless JAX has started or the user has set their number."""
    global _is_split
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0
    is_chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_chosen and not jax.distributed.is_initialized():
        with contextlib.suppress(RuntimeError):  # JAX has started.
            jax.config.update("jax_num_cpu_devices", available())
            _is_split = True


def is_split() -> bool:
    """Whether the CPU's devices are those that `split_into_devices` made."""
    return _is_split


def worth_using(devices: int, batch_size: int, flops: float, parameters: int) -> int:
    """Returns how many of a CPU's devices should share a step of so many `flops`.

    >>> worth_using(16, 32, 1e9, 300_000), worth_using(16, 32, 5e8, 1_000_000)
    (16, 2)
    """
    most = flops / max(_LEAST_FLOPS, _LEAST_FLOPS_PER_PARAMETER * parameters)
    return divisor(batch_size, min(devices, int(most)))
