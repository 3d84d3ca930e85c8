"""Real processes that are killed, signalled or out of disk."""

import os
import signal
import sys
import time

import pytest

from emergent_icl.runs.directory import RunDir
from tests import helpers

LONG = {"steps": 400, "eval_every": 30, "checkpoint_every": 70, "data.noise": 0.1}
LONG |= {"stages": ((150, "data.p_bursty", 0.5), (150, "optimizer.learning_rate", 1e-3))}


@pytest.fixture
def uninterrupted(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    helpers.finish(start(workdir))
    return workdir


def start(workdir, **options):
    flags = [*helpers.flags(LONG), f"--workdir={workdir}", helpers.UNCHECKED]
    return helpers.spawn("train", *flags, env=helpers.OPTIMISED, **options)


def test_kill_and_sigterm_change_nothing(uninterrupted, tmp_path):
    def is_saving():
        names = os.listdir(tmp_path / "checkpoints") if (tmp_path / "checkpoints").exists() else []
        return "70.npz" in names and len(names) > 1

    def has_evaluated(step):
        return f'"step": {step},' in (tmp_path / "metrics.jsonl").read_text()

    moments = [
        (is_saving, signal.SIGKILL),
        (lambda: has_evaluated(180), signal.SIGKILL),  # With metrics ahead of the checkpoints.
        (lambda: has_evaluated(240), signal.SIGTERM),
    ]
    for is_time, number in moments:
        process = start(tmp_path)
        while not is_time() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(number)
        _, errors = helpers.finish(process, 143 if number == signal.SIGTERM else -9)
    assert f"Stopped and saved at step {RunDir.at(tmp_path).saved_steps()[-1]}" in errors
    helpers.finish(start(tmp_path))
    helpers.assert_same_run(tmp_path, uninterrupted)
    assert not list(tmp_path.glob("checkpoints/*.partial"))
    assert len(os.listdir(tmp_path / "tensorboard")) == 1


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(tiny_run, tmp_path):
    helpers.train(helpers.tiny({"steps": 4}), tmp_path)
    # A limit on file size, set as the save begins, fails a write part-way as a full disk does.
    script = (
        "import resource, sys; from emergent_icl import cli; "
        "from emergent_icl.runs import checkpoints as c; save = c.save; "
        "c.save = lambda *a: (resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)), save(*a)); "
        "cli.main()"
    )
    flags, command = [*helpers.flags(), f"--workdir={tmp_path}"], [sys.executable, "-c", script]
    _, errors = helpers.finish(
        helpers.spawn("train", *flags, helpers.UNCHECKED, command=command), 1
    )
    assert "Earlier checkpoints are whole" in errors and "Traceback" not in errors
    assert RunDir.at(tmp_path).saved_steps() == [2, 4]
    helpers.train(helpers.tiny(), tmp_path)
    helpers.assert_same_run(tmp_path, tiny_run)
