"""Joins the hosts of a Cloud TPU slice, a Slurm job or a cluster that is given by hand."""

import glob
import ipaddress
import os
import re
from collections.abc import Mapping

import jax

from emergent_icl.errors import UserError, require


def join(coordinator: str = "", processes: int = 0, process: int = -1) -> None:
    """Connects to the other hosts: those given, or else those that Cloud TPU or Slurm reports."""
    jax.config.update("jax_enable_preemption_service", False)  # The training loop handles SIGTERM.
    gpus = slurm_gpus(os.environ)
    if not coordinator and not processes and process < 0:
        try:
            jax.distributed.initialize(local_device_ids=gpus)
        except ValueError:
            raise UserError(
                "--distributed found no Cloud TPU or Slurm cluster. Start it with srun, or give "
                "--coordinator=HOST:PORT, --num_processes and --process_id."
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
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if _is_loopback(host) else None,
    )


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's share of the GPUs that it sees, or None if Slurm has no say.

    JAX alone takes the one numbered SLURM_LOCALID, which leaves the others idle or does not exist.
    """
    if "SLURM_STEP_TASKS_PER_NODE" not in environment or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    visible = _visible_gpus(environment)
    on_node = max(visible, int(environment.get("SLURM_GPUS_ON_NODE", 0)))
    asked = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # [TYPE:]COUNT
    if not visible or on_node == 1 or asked == str(visible):
        return list(range(visible))
    per_node = _tasks_per_node(environment["SLURM_STEP_TASKS_PER_NODE"])
    tasks = per_node[int(environment["SLURM_NODEID"])]
    share = on_node // tasks
    require(
        share * tasks == on_node and visible in (share, on_node),
        f"Slurm put {tasks} tasks, which see {visible} GPUs each, on a node with {on_node}: some "
        "would be idle or shared. Use --ntasks-per-node=1, or a task for each GPU.",
    )
    first = 0 if visible == share else share * int(environment["SLURM_LOCALID"])
    return list(range(first, first + share))


def _visible_gpus(environment: Mapping[str, str]) -> int:
    listed = environment.get("CUDA_VISIBLE_DEVICES", environment.get("ROCR_VISIBLE_DEVICES"))
    if listed is not None:
        return len(listed.split(",")) if listed else 0
    # With --gpu-bind=none, or on a cluster that does not schedule its GPUs.
    return int(environment.get("SLURM_GPUS_ON_NODE", len(glob.glob("/dev/nvidia[0-9]*"))))


def _tasks_per_node(text: str) -> list[int]:
    """Expands Slurm's notation.

    >>> _tasks_per_node("2(x3),1")
    [2, 2, 2, 1]
    """
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
