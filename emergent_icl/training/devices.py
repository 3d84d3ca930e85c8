"""Everything that knows there is more than one device or host."""

import contextlib
import ipaddress
import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from emergent_icl.errors import UserError, require

T = TypeVar("T")
_AXIS = "devices"


def join_cluster(coordinator: str = "", processes: int = 0, process: int = -1) -> None:
    """Connects to the other hosts: those given, or else those that Cloud TPU or Slurm reports."""
    jax.config.update("jax_enable_preemption_service", False)  # The training loop handles SIGTERM.
    if not coordinator and not processes and process < 0:
        try:
            jax.distributed.initialize()
        except ValueError:
            raise UserError(
                "--distributed found no Cloud TPU or Slurm cluster. Give --coordinator=HOST:PORT, "
                "--num_processes and --process_id."
            ) from None
        return
    host, _, port = coordinator.rpartition(":")
    require(
        host and port.isdigit() and 0 <= process < processes,
        "Give all of --coordinator=HOST:PORT, --num_processes=N and --process_id=0..N-1.",
    )
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if _is_loopback(host) else None,
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def divide_cpu(configs: Sequence[ConfigDict]) -> None:
    """Makes several devices of the CPU for the ResNet, many of whose operations use one core.

    It acts only before JAX's first computation, and leaves a count that the user has set.
    """
    resnets = all(config.model.encoder == "resnet" for config in configs)
    chosen = jax.config.values["jax_num_cpu_devices"] > 0
    if resnets and not chosen and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        most = 4 if (cores or 1) >= 4 else min(cores or 1, 2)
        count = math.gcd(most, *(config.batch_size for config in configs))
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def is_lead() -> bool:
    """Whether this is the one host that touches the work directory."""
    return jax.process_index() == 0


def average(tree: T) -> T:
    """Averages over all devices, inside a function from `parallel`."""
    return jax.lax.pmean(tree, _AXIS) if jax.device_count() > 1 else tree


def parallel(function: Callable[[Any, Any, Any], Any], update: bool = False) -> Callable[..., Any]:
    """Compiles `function(state, constants, share)` to run on every device.

    `share` comes from `split`; the other two are the same everywhere. An `update` returns the new
    state, in the old one's memory. Any other function returns rows, to be passed to `gather`.
    """
    return jax.pmap(
        function,
        _AXIS,
        in_axes=(None, None, 0),
        out_axes=None if update else 0,
        donate_argnums=(0,) if update else (),
    )


def replicate(tree: T) -> T:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))


def replicate_constant(tree: T) -> T:
    """`replicate` for arrays that never change. CPU devices share one copy, if JAX aligned it."""
    on_cpu = jax.default_backend() == "cpu"
    return replicate(jax.device_get(jax.device_put(tree)) if on_cpu else tree)


def split(tree: T, axis: int = 0) -> T:
    """Deals this host's rows, which lie along `axis`, to its devices."""
    count = jax.local_device_count()
    return jax.tree.map(lambda array: np.stack(np.split(array, count, axis)), tree)


def host_rows(tree: T) -> T:
    """Takes this host's part of rows that every host has."""
    return jax.tree.map(lambda a: np.split(a, jax.process_count())[jax.process_index()], tree)


def gather(tree: Any) -> Any:
    """Joins the rows from every device of every host: the inverse of `split(host_rows(...))`."""
    rows = jax.tree.map(lambda array: np.concatenate(np.asarray(array)), tree)
    return rows if jax.process_count() == 1 else multihost_utils.process_allgather(rows, tiled=True)


def largest(*values: int) -> list[int]:
    """Returns the maximum of each value over the hosts."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def from_lead(tree: T) -> T:
    """Gives every host the lead's arrays."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def on_lead(function: Callable[[], T]) -> T:
    """Calls `function` on the lead. Every host gets its result, through JSON, or its failure."""
    if jax.process_count() == 1:
        return function()
    reply: dict[str, Any] = {}
    failure = None
    if is_lead():
        try:
            reply["result"] = function()
        except Exception as error:  # Whatever it is, the other hosts must not be left waiting.
            reply, failure = {"error": str(error), "mistake": isinstance(error, UserError)}, error
    message = np.frombuffer(json.dumps(reply).encode(), np.uint8)
    # A power of two, since each new length compiles a new broadcast.
    (size,) = largest(max(4096, 1 << len(message).bit_length()))
    padded = np.pad(message, (0, size - len(message)), constant_values=ord(" "))
    reply = json.loads(np.asarray(from_lead(padded), np.uint8).tobytes())
    if "error" in reply:
        raise failure or (UserError if reply["mistake"] else OSError)(reply["error"])
    return reply["result"]
