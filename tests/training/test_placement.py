"""One sweep on worker processes, on 8 devices, and on 2 hosts through a preemption."""

import collections
import signal
import time

import pytest

from emergent_icl.runs.directory import RunDir
from tests import helpers

# Notes each evaluation with its device and process, and can hold a run until it is preempted.
SPY = """
import os, time, emergent_icl

def note(row, experiment):
    (device,) = experiment.state.step.devices()
    with open("trained.log", "a") as log:
        print(*experiment.directory.path.parts[-2:], row["step"], device.id, os.getpid(), file=log)
    while os.path.exists(f"hold{row['step']}"):
        time.sleep(0.05)

emergent_icl.CALLBACKS["note"] = note
"""
# A batch that does not divide among the devices, and a head large enough for threads to split.
CHANGES = {"batch_size": 6, "evaluators": ("iwl",), "data.labels_per_class": 400, "model.layers": 1}
CHANGES |= {"checkpoint_every": 4}
RUNS, EVALUATIONS = 4, 3


def start(folder, *flags, **env):
    (folder / "spy.py").write_text(SPY)
    own = ["--plugin=spy.py", "--grid=data.p_bursty=0,0.9", "--seeds=2", "--workdir=s", *flags]
    own.append(helpers.UNCHECKED)
    env |= helpers.OPTIMISED
    return helpers.spawn("sweep", *helpers.flags(CHANGES), *own, cwd=folder, env=env)


def trained(folder):
    path = folder / "trained.log"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def assert_same_sweep(folder, reference, rounding=0.0):
    """Simulated devices share a pool of threads, whose sums round otherwise than one thread's."""
    runs = sorted(reference.glob("s/runs/*/seed*"))
    for run, other in zip(runs, sorted(folder.glob("s/runs/*/seed*")), strict=True):
        if rounding:
            assert helpers.metrics(other) == [
                pytest.approx(r, rounding) for r in helpers.metrics(run)
            ]
        else:
            helpers.assert_same_run(run, other)
    times = collections.Counter(tuple(line[:3]) for line in trained(folder))
    assert len(runs) == RUNS and list(times.values()) == [1] * RUNS * EVALUATIONS


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    assert "leaked" not in helpers.finish(start(folder, "--parallel=2"))[1]
    assert len({line[4] for line in trained(folder)}) == 2
    return folder


def start_hosts(folder, step, *flags, **env):
    """Returns two hosts, once each holds a run at that step's evaluation."""
    (folder / f"hold{step}").touch()
    hosts = [start(folder, "--distributed", "--parallel=1", *flags, **env) for _ in range(2)]
    while len(trained(folder)) < step and all(host.poll() is None for host in hosts):
        time.sleep(0.05)
    assert len({line[4] for line in trained(folder)}) == 2, helpers.finish(hosts[0])
    return hosts


@pytest.mark.xdist_group("placement")
def test_the_first_host_is_lost_and_the_other_finishes_its_runs(reference, tmp_path):
    hosts = start_hosts(tmp_path, 4)
    hosts[0].send_signal(signal.SIGKILL)
    helpers.finish(hosts[0], -signal.SIGKILL)
    (tmp_path / "hold4").unlink()
    helpers.finish(hosts[1])
    assert_same_sweep(tmp_path, reference)


@pytest.mark.xdist_group("placement")
def test_two_hosts_of_devices_are_preempted_and_eight_devices_finish(reference, tmp_path):
    hosts = start_hosts(tmp_path, 2, "--config.checkpoint_every=6", JAX_NUM_CPU_DEVICES="2")
    for host in hosts:
        host.send_signal(signal.SIGTERM)
    (tmp_path / "hold2").unlink()
    for host in hosts:
        helpers.finish(host, 143)
    saved = [RunDir.at(run).saved_steps() for run in tmp_path.glob("s/runs/*/seed*")]
    assert saved == [[4], [4]]  # The steps after an evaluation are under way during its callback.
    helpers.finish(start(tmp_path, JAX_NUM_CPU_DEVICES="8"))
    assert_same_sweep(tmp_path, reference, rounding=1e-5)
    later = trained(tmp_path)[2:]
    assert len({line[3] for line in later}) == len({tuple(line[:2]) for line in later}) >= 2
