import pytest

from emergent_icl import UserError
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
