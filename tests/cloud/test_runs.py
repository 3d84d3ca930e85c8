"""Runs and sweeps on gs://, through the real gcsfs."""

import concurrent.futures
import shutil
import threading

import numpy as np
import pytest

import emergent_icl
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files, locks
from emergent_icl.training import sweeps
from emergent_icl.training.sweeping import manifests, planning, preflight
from tests import helpers
from tests.cloud.emulator import Refusal


def test_train_kill_resume_prune_and_load(bucket, storage, tiny_run, monkeypatch, capsys):
    workdir = bucket / "a [run]*"
    train = ["train", *helpers.flags({"keep_checkpoints": 2}), f"--workdir={workdir}"]
    killed = threading.Event()

    def kill_in_the_second_save(request):
        if b"checkpoint.json" in request.body and "a [run]*/checkpoints/2.npz" in storage.objects:
            process.kill()
            killed.set()
            raise Refusal(503)

    storage.before = kill_in_the_second_save
    process = helpers.spawn(*train, helpers.UNCHECKED)
    helpers.finish(process, -9)
    assert killed.is_set()
    storage.before = lambda request: None
    assert emergent_icl.load(workdir).steps == [2]
    with pytest.raises(locks.Taken), locks.claim(workdir, patient=False):
        pass

    storage.ahead += locks.EXPIRY_SECONDS + 2
    assert helpers.call(*train) == 0
    assert "at step 2" in capsys.readouterr().err
    run = emergent_icl.load(workdir)  # As a notebook that follows the job would.
    assert run.steps == [4, 6]
    assert [path.name for path in files.children(workdir / "checkpoints")] == ["4.npz", "6.npz"]
    assert len(files.children(workdir / "tensorboard")) == 1
    assert (workdir / "metrics.jsonl").read_bytes() == (tiny_run / "metrics.jsonl").read_bytes()
    np.testing.assert_equal(helpers.saved(workdir), helpers.saved(tiny_run))
    assert run.evaluate()["icl/accuracy"] == helpers.metrics(tiny_run)[-1]["icl/accuracy"]

    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.05)
    with locks.claim(workdir, patient=False):
        assert helpers.call(*train, "--config.steps=8") == 2
    assert "Another process is training in gs://bucket/a [run]*" in capsys.readouterr().err


def test_a_run_of_format_1_resumes_in_a_bucket(bucket, tmp_path):
    fixture = helpers.ROOT / "tests/fixtures/format1"
    copy = shutil.copytree(fixture, tmp_path / "run")
    files.copy_tree(files.as_path(fixture), bucket / "run")
    for workdir in (copy, bucket / "run"):
        config = f"--config={workdir}/config.json"
        assert helpers.call("train", config, "--config.steps=6", f"--workdir={workdir}") == 0
    rows = RunDir(bucket / "run").metrics()
    assert [row["step"] for row in rows] == [2, 4, 6] and rows == helpers.metrics(copy)


def test_sweep_and_report(strict_bucket, storage, monkeypatch, capsys):
    monkeypatch.setenv("PJRT_NPROC", "1")  # A sweep sets it, and this undoes that.
    workdir = f"--workdir={strict_bucket}/sweep[1]"
    sweep = ["sweep", *helpers.flags({"steps": 2}), "--grid=data.p_bursty=0,1", "--seeds=1"]
    assert helpers.call(*sweep, workdir, "--parallel=1") == 0
    assert capsys.readouterr().out.count("finished") == 2
    assert helpers.call("report", workdir) == 0
    assert b"p_bursty" in storage.objects["sweep[1]/report/index.html"].content
    assert not [key for key in storage.objects if key.endswith((".lock", files.PARTIAL))]


def test_eight_hosts_start_a_sweep_at_once(strict_bucket, storage):
    plan = planning.plan("s", sweeps.grid({"data.p_bursty": [0.0, 0.5]}), helpers.tiny(), 2)
    barrier = threading.Barrier(8)

    def start(_):
        barrier.wait()
        manifests.add(strict_bucket, [plan])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(start, range(8)))
    assert list(storage.objects) == ["sweeps/s.json"] and "sweeps/.lock" in storage.too_fast
    assert len(manifests.read(strict_bucket / "sweeps/s.json").members) == 4
    storage.requests.clear()
    manifests.add(strict_bucket, [plan])  # A host that comes late, or the sweep's next start.
    assert {request.method for request in storage.requests} == {"GET"}


def test_a_missing_bucket_is_one_line(storage, capsys):
    assert helpers.call("train", *helpers.flags(), "--workdir=gs://absent/run") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("gcloud storage buckets create gs://absent")


@pytest.mark.parametrize("name", ["sweeps/.lock", "RUN/run.json"])
def test_a_folder_that_another_host_is_creating_is_not_foreign(bucket, storage, name):
    plan = planning.plan("s", sweeps.grid({"data.p_bursty": [0.0]}), helpers.tiny(), 1)
    folder, record = plan.members[0].folder, b'{"emergent_icl_format": 2}'
    for moment in range(1, 16):  # The other host writes after this many requests.
        storage.objects.clear()
        storage.requests.clear()
        for key in ("sweeps/.lock", f"{folder}/.lock") if "RUN" in name else ():
            storage.put(key, b"")
        key = name.replace("RUN", folder)
        storage.after = lambda _, n=moment, key=key: (
            len(storage.requests) == n and storage.put(key, record)
        )
        preflight.check_directory(bucket, [plan])
