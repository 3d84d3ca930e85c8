import os
from unittest import mock

import pytest

from emergent_icl import UserError
from emergent_icl.storage import files, memory
from emergent_icl.training import cluster


def task(tasks, number, visible, node=0, **others):
    variables = {
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(number),
        "CUDA_VISIBLE_DEVICES": visible,
        **others,
    }
    return {name: value for name, value in variables.items() if value is not None}


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (task("1(x2)", 0, "0,1,2,3", node=1), [0, 1, 2, 3]),
        (task("4(x2)", 2, "4,5,6,7"), [2]),
        (task("4(x2),2", 1, "0,1,2,3", node=2), [2, 3]),
        (task("4", 3, "3", SLURM_GPUS_PER_TASK="1"), [0]),
        (task("2", 1, "0,1", SLURM_GPUS_PER_TASK="a100:2"), [0, 1]),
        (task("2", 1, None, SLURM_GPUS_ON_NODE="4"), [2, 3]),  # --gpu-bind=none
        (task("2", 1, "2,3", SLURM_GPUS_ON_NODE="4"), [0, 1]),
        (task("2", 1, ""), []),
        (task("2", 1, "0,1", JAX_LOCAL_DEVICE_IDS="0"), None),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(environment, gpus):
    assert cluster.slurm_gpus(environment) == gpus


@pytest.mark.parametrize(("tasks", "visible"), [("3", "0,1,2,3"), ("2", "0")])
def test_a_layout_that_leaves_a_gpu_idle_is_refused(tasks, visible):
    with pytest.raises(UserError, match="on a node with 4: some would be idle"):
        cluster.slurm_gpus(task(tasks, 0, visible, SLURM_GPUS_ON_NODE="4"))


@pytest.fixture
def jax(monkeypatch):
    """Stands in for JAX, on a host with an empty environment."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cluster, "jax", mock.Mock())
    return cluster.jax


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (task("2", 1, "0,1,2,3"), "2,3"),
        (task("2", 1, "0,1,2,3", JAX_LOCAL_DEVICE_IDS="1"), "1"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3"}, "3"),
        ({}, None),
    ],
)
def test_a_sweeps_host_takes_its_gpus_and_joins_nothing(jax, environment, gpus):
    os.environ.update(environment)
    cluster.stand_alone()
    options = dict(call.args for call in jax.config.update.call_args_list)
    assert options.get("jax_cuda_visible_devices") == gpus and not jax.distributed.mock_calls


@pytest.mark.parametrize(("chips", "bounds"), [(0, None), (1, None), (4, "1,1,1"), (8, None)])
def test_a_sweeps_host_on_a_slice_is_a_tpu_of_its_own(jax, monkeypatch, chips, bounds):
    monkeypatch.setattr(cluster.glob, "glob", lambda pattern: [""] * chips * ("vfio" in pattern))
    cluster.stand_alone()
    assert os.environ.get("TPU_PROCESS_BOUNDS") == bounds


def test_hosts_that_join_wait_long_for_each_other_and_all_compile(jax):
    cluster.join("127.0.0.1:1", 2, 1)
    assert jax.distributed.initialize.call_args.kwargs["initialization_timeout"] >= 1800
    jax.config.update.assert_any_call("jax_enable_compilation_cache", False)


@pytest.mark.parametrize(
    "tree",
    [
        {  # Slurm: the job has the limit, and its task has none.
            "proc/self/cgroup": "0::/job/task\n",
            "sys/fs/cgroup/job/task/memory.max": "max\n",
            "sys/fs/cgroup/job/task/memory.stat": "anon 100\nfile 0\n",
            "sys/fs/cgroup/job/memory.max": "9000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 2000\nfile 6000\n",
        },
        {  # A container under version 1, whose own group is mounted as the root.
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_cache 6000\ntotal_rss 2000\n",
        },
    ],
)
def test_free_memory_is_what_the_cgroup_leaves_and_its_file_cache_is_free(tmp_path, tree):
    assert memory.free_bytes(str(tmp_path)) > 10**6
    for name, text in tree.items():
        files.write(files.as_path(tmp_path / name), text)
    assert memory.free_bytes(str(tmp_path)) == 7000
