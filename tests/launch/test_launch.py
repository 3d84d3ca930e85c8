import concurrent.futures
import json
import os
import shlex
import signal
import sys
import tarfile
import threading
import time

import numpy as np
import pytest

import emergent_icl
from emergent_icl.launch import bundle, command, supervisor
from tests import helpers
from tests.launch import fake_cloud

PLACE = ["--name=job", "--zone=z", "--project=p"]
TRAIN = ["train", *helpers.flags(), "--workdir=gs://b/run"]


def launch(*flags, job=TRAIN):
    return helpers.call("launch", *PLACE, "--accelerator=v5litepod-4", *flags, "--", *job)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Cloud:
    def __init__(self, root):
        self.root = root

    def lines(self, name):
        path = self.root / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def count(self, verb):
        return sum(verb in call for call in self.lines("calls"))

    def states(self):
        with fake_cloud.resource(self.root) as found:
            return found["states"]

    def set(self, **fields):
        with fake_cloud.resource(self.root) as found:
            found.update(fields)

    def running(self):
        logs = list(self.root.glob("vm*/*/log"))
        return len(logs) == 2 and all("pretending" in log.read_text() for log in logs)

    def end_job(self, status):
        (self.root / "exit.partial").write_text(str(status))
        (self.root / "exit.partial").rename(self.root / "exit")

    def preempt(self):
        with fake_cloud.resource(self.root) as found:
            found.update(states=["SUSPENDING", "SUSPENDED"])
            fake_cloud.end_vms(self.root)

    def during(self, condition, action, run=launch):
        """Launches, and acts from another thread once `condition` holds."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            acting = pool.submit(lambda: (wait_until(condition), action()))
            status = run()
            acting.result()
        return status

    def detach(self):
        assert self.during(lambda: self.running() and self.count("ssh") > 2, interrupt) == 130


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    root = tmp_path / "cloud"
    (root / "bin").mkdir(parents=True)
    for program in ("gcloud", "uv", "worker_python"):
        words = shlex.join([sys.executable, fake_cloud.__file__, program])
        (root / "bin" / program).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (root / "bin" / program).chmod(0o755)
    monkeypatch.setenv("FAKE_CLOUD", str(root))
    monkeypatch.setenv("PATH", f"{root}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(supervisor, "FIRST_PAUSE", 0.02)
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE", 1.0)
    monkeypatch.setattr(command, "_LOOKS_WHILE_STOPPING", 100)
    yield Cloud(root)
    fake_cloud.end_vms(root)


def test_a_real_job_survives_preemption_with_its_shipped_files(cloud, tmp_path, capsys):
    data, file = tmp_path / "it's $(touch pwned) `x`.npy", tmp_path / "my config.py"
    np.save(data, np.random.default_rng(0).normal(size=(60, 5, 4)))
    changes = {**helpers.TINY, "steps": 60, "eval_every": 10, "checkpoint_every": 10}
    changes |= {"data.source": "array", "data.augment": False, "data.path": str(data)}
    changes |= {"optimizer.name": "sgd"}
    file.write_text(
        "import emergent_icl, sys\n"
        "print('code:', emergent_icl.__file__, file=sys.stderr)\n"
        f"def get_config(): return emergent_icl.get_config('quick', {changes!r})\n"
    )
    helpers.train(emergent_icl.get_config(file), tmp_path / "here")
    (cloud.root / "port").write_text(str(helpers.free_port()))
    run = cloud.root / "bucket/b/a; run"

    def preempt():
        cloud.preempt()
        data.unlink()  # The workers have only what was shipped.

    job = ["train", f"--config={file}", "--workdir=gs://b/a; run"]
    status = cloud.during(
        (run / "checkpoints/10").exists, preempt, lambda: launch("--spot", job=job)
    )
    assert status == 0
    assert (cloud.count("create"), cloud.count("--spot"), cloud.states()) == (2, 2, [])
    assert sorted(worker for worker, _ in cloud.lines("starts")) == [0, 0, 1, 1]
    expected = [pytest.approx(row, rel=1e-4) for row in helpers.metrics(tmp_path / "here")]
    assert helpers.metrics(run) == expected
    (log,) = run.glob(".launch/*/*.log")
    assert f"code: {cloud.root}/vm" in log.read_text()
    assert "WAITING_FOR_RESOURCES" in capsys.readouterr().err


def test_a_failure_shows_the_log_and_releases_the_slice(cloud, capsys):
    (cloud.root / "no_install").touch()
    assert launch() == 1
    assert "No solution found" in capsys.readouterr().err
    assert (cloud.count("create"), cloud.states(), cloud.lines("starts")) == (1, [], [])


def test_the_same_command_attaches_again(cloud, capsys):
    cloud.detach()
    assert "keeps running, and costs money" in capsys.readouterr().err
    assert cloud.states() == ["ACTIVE"]
    for flag, text in (("--status", "ACTIVE, running. step 1/2"), ("--logs", "pretending")):
        assert helpers.call("launch", *PLACE, flag) == 0
        assert text in capsys.readouterr().out
    assert launch(job=[*TRAIN, "--config.seed=1"]) == 2
    assert "running another job" in capsys.readouterr().err
    assert launch("--zone=elsewhere") == 2
    assert "belongs to the job --name=job --zone=z" in capsys.readouterr().err
    looks = cloud.count("ssh")
    assert cloud.during(lambda: cloud.count("ssh") > looks, lambda: cloud.end_job(0)) == 0
    assert (cloud.count("create"), len(cloud.lines("starts")), cloud.states()) == (1, 2, [])


@pytest.mark.parametrize(("status", "outcome"), [(0, "finished"), (1, "failed")])
def test_an_unattended_job_releases_its_own_slice(cloud, monkeypatch, capsys, status, outcome):
    monkeypatch.setattr(bundle, "GRACE_SECONDS", 1)
    cloud.detach()
    cloud.end_job(status)
    wait_until(lambda: "DELETING" in cloud.states())
    cloud.set(states=[])
    assert launch("--status") == 0
    assert f"no slice, {outcome}" in capsys.readouterr().out
    assert launch() == status
    assert cloud.count("create") == 1 + status  # Only a failed job is worth another slice.


def test_stop_saves_first_and_ends_an_attached_supervisor(cloud):
    def stop():
        helpers.finish(helpers.spawn("launch", *PLACE, "--stop"))

    assert cloud.during(cloud.running, stop) == 1
    assert (cloud.root / "saved0").exists() and (cloud.root / "saved1").exists()
    assert (cloud.count("create"), cloud.states()) == (1, [])


def test_a_slice_that_someone_deletes_is_not_requested_again(cloud, capsys):
    delete = lambda: cloud.set(states=["SUSPENDING", "DELETING"], initiator="USER")  # noqa: E731
    assert cloud.during(cloud.running, delete) == 1
    assert cloud.count("create") == 1 and "deleted by someone else" in capsys.readouterr().err


def test_a_job_that_the_machine_interrupts_starts_again(cloud):
    def interrupt_then_finish():
        (pid,) = cloud.root.glob("vm1/*/pid")
        os.kill(int(pid.read_text()), signal.SIGTERM)
        wait_until(lambda: cloud.count("create") == 2)
        cloud.end_job(0)

    assert cloud.during(cloud.running, interrupt_then_finish) == 0
    assert cloud.states() == []


@pytest.mark.parametrize(
    ("fault", "message"), [("no_quota", "Quota exceeded"), ("no_ssh", "connect")]
)
def test_a_slice_that_never_gets_its_job_is_released(cloud, capsys, fault, message):
    (cloud.root / fault).touch()
    assert launch() != 0
    assert message in capsys.readouterr().err
    assert (cloud.count("create"), cloud.states()) == (1, [])


def test_an_idle_slice_that_cannot_be_reached_is_released_on_attaching(cloud):
    from emergent_icl.launch import job

    parsed = job.parse(TRAIN)
    mailbox = cloud.root / parsed.mailbox.replace("gs:/", "bucket")
    mailbox.mkdir(parents=True)
    (mailbox / "outcome").write_text("requested")
    (cloud.root / "no_ssh").touch()
    cloud.set(states=["ACTIVE"], node=f"job-eicl-{parsed.digest()[:8]}", initiator="SERVICE")
    assert launch() == 1 and cloud.states() == []


def test_ctrl_c_in_the_queue_cancels_the_request(cloud, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE", 0.3)
    assert cloud.during(lambda: cloud.states()[:1] == ["PROVISIONING"], interrupt) == 130
    assert (cloud.states(), cloud.lines("starts")) == ([], [])


@pytest.mark.parametrize("flags", [(), ("--stop",)])
def test_someone_elses_resource_is_never_deleted(cloud, capsys, flags):
    cloud.set(states=["SUSPENDED"], node="job", initiator="SERVICE")
    assert launch(*flags) == 2
    assert "did not create it" in capsys.readouterr().err
    assert (cloud.count("delete"), cloud.states()) == (0, ["SUSPENDED"])


@pytest.mark.parametrize(
    ("flags", "job", "message"),
    [
        ((), [*TRAIN, "--config.data.p_bursty=2"], "data.p_bursty=2.0"),
        ((), [*TRAIN, "--workdir=runs/a"], "would be lost with the VM"),
        (("--accelerator=v4-32",), TRAIN, "batch_size=8 must be a multiple of the 16 devices"),
        (("--accelerator=v9-8",), TRAIN, "is not a slice"),
        (("--name=a;b",), TRAIN, "--name=a;b must be"),
        ((), ["evaluate", "--workdir=gs://b/r"], "-- train"),
        ((), ["sweep", *TRAIN[1:], "--grid=model.heads=2,3"], "varies model.heads"),
        ((), ["sweep", *TRAIN[1:], "--grid=model.layers=1,0"], "model.layers=0"),
        ((), ["sweep", *TRAIN[1:], "--grid=model.layers=1,2", "--parallel=2"], "--parallel"),
        (
            (),
            ["train", "--config=paper", "--workdir=gs://b", "--config.data.num_classes=1601"],
            "too many",
        ),
    ],
)
def test_refusals_come_before_any_call_to_gcloud(cloud, capsys, flags, job, message):
    assert launch(*flags, job=job) == 2
    assert message in capsys.readouterr().err and not cloud.lines("calls")


def test_a_work_directory_with_another_config_is_refused_before_a_request(cloud, capsys):
    (cloud.root / "bucket/b/run").mkdir(parents=True)
    (cloud.root / "bucket/b/run/config.json").write_text(helpers.tiny({"seed": 5}).to_json())
    assert launch() == 2
    assert "seed: 5 there, 0 here" in capsys.readouterr().err and not cloud.count("create")


def test_a_dry_run_needs_no_gcloud_and_prints_what_a_launch_runs(cloud, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert launch("--dry_run") == 0
    printed = [
        shlex.split(line, comments=True)[1:] for line in capsys.readouterr().out.splitlines()
    ]
    assert not cloud.lines("calls")
    cloud.end_job(0)
    assert launch() == 0
    ran = [call for call in cloud.lines("calls") if call[2] not in ("log", "outcome.partial")]
    assert all(call in printed for call in ran if "scp" not in call)


def test_the_workers_parse_a_sweep_into_the_same_runs(tmp_path, monkeypatch):
    from emergent_icl.launch import gcloud, job

    (tmp_path / "extra.py").write_text("")
    flags = ["--grid=data.burst_pattern=(2,2),(4,4)", "--seeds=2", f"--plugin={tmp_path}/extra.py"]
    here = job.parse(["sweep", *TRAIN[1:], *flags, "--shard=1/2"])
    bundle.write(tmp_path / "bundle.tar.gz", here, gcloud.Place("job", "z", "p"))
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        archive.extractall(tmp_path / "vm", filter="data")
    monkeypatch.chdir(tmp_path / "vm")
    assert len(here.configs) == 2 and job.parse(here.arguments).digest() == here.digest()
    assert (tmp_path / "vm/emergent_icl/configs/sweeps.py").exists()
    assert "jax==" in (tmp_path / "vm/constraints.txt").read_text()
