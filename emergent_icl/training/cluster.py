"""Joins this host to the others of a Cloud TPU slice, a Slurm job or a cluster given by flags."""

import glob
import os
import re
from collections.abc import Mapping

import jax

from emergent_icl.errors import UserError, require

_JOIN_SECONDS = 1800  # One host may take far longer than another to install.
# With these variables, one host of a slice uses its four chips without waiting for the others.
_OWN_TPU = {
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "CLOUD_TPU_TASK_ID": "0",
}


def join(coordinator: str = "", processes: int = 0, process: int = -1) -> bool:
    """Joins a JAX cluster. Without arguments, JAX detects it from the environment.

    Args:
      coordinator: HOST:PORT of process 0.
      processes: How many the cluster has.
      process: Which of them this is, from 0.

    Returns:
      Whether this is process 0.
    """
    jax.config.update("jax_enable_preemption_service", False)  # The training loop handles SIGTERM.
    # Hosts with GPUs autotune a program together. If one found the program in its cache, the
    # others would wait for it forever.
    jax.config.update("jax_enable_compilation_cache", False)
    is_given = bool(coordinator or processes or process >= 0)
    host, _, port = coordinator.rpartition(":")
    require(
        not is_given or (host and port.isdigit() and 0 <= process < processes),
        "Give all of --coordinator=HOST:PORT, --num_processes=N and --process_id=0..N-1.",
    )
    is_loopback = re.fullmatch(r"localhost|127(\.\d+){3}|\[::1\]", host)
    gpus = slurm_gpus(os.environ)
    try:
        jax.distributed.initialize(
            coordinator or None,
            processes or None,
            process if is_given else None,
            local_device_ids=gpus,
            cluster_detection_method="deactivate" if is_given else None,
            initialization_timeout=_JOIN_SECONDS,
            coordinator_bind_address=coordinator if is_loopback else None,
        )
    except ValueError:
        raise UserError(
            "--distributed found no Cloud TPU, Slurm or Open MPI 4 cluster. Start it with srun, or "
            "give --coordinator=HOST:PORT, --num_processes and --process_id."
        ) from None
    return jax.process_index() == 0


def stand_alone() -> None:
    """Uses this process's accelerators without a cluster, so that it survives losing a host."""
    if len(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")) == 4:
        os.environ.update(_OWN_TPU)
    gpus = os.environ.get("JAX_LOCAL_DEVICE_IDS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK")
    if not gpus:
        gpus = ",".join(map(str, slurm_gpus(os.environ) or ()))
    if gpus:
        jax.config.update("jax_cuda_visible_devices", gpus)
        jax.config.update("jax_rocm_visible_devices", gpus)


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's share of the GPUs that it sees, or None outside a Slurm step.

    By default JAX takes only GPU number SLURM_LOCALID. That leaves a task's other GPUs idle, and
    fails if the task sees no GPU of that number.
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
