"""From flags to a job, and one job that really trains."""

import shlex
import sys
import tarfile

import numpy as np
import pytest

import emergent_icl
from emergent_icl.cli import launching
from emergent_icl.launch import bundle, supervisor
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files
from tests import helpers
from tests.launch import driving

PLACE = ["--name=job", "--zone=z", "--project=p"]
TRAIN = ["train", *helpers.flags(), "--workdir=gs://bucket/run"]
SWEEP = ["sweep", *TRAIN[1:], "--grid=data.p_bursty=0,1"]


def launch(*flags, job=TRAIN):
    return helpers.call("launch", *PLACE, "--accelerator=v5litepod-4", *flags, "--", *job)


def test_a_real_job_trains_on_two_workers_from_its_shipped_files(
    cloud, tmp_path, monkeypatch, capsys
):
    here = tmp_path / "my study"
    here.mkdir()
    data = here / "it's $(touch pwned) `x`.npy"
    np.save(data, np.random.default_rng(0).normal(size=(60, 5, 4)))
    changes = {key: value for key, value in helpers.TINY.items() if key != "data.image_size"}
    changes |= {"data.source": "array", "data.augment": False, "data.path": str(data)}
    changes |= {"optimizer.name": "sgd"}
    helpers.train(emergent_icl.get_config("quick", changes | {"seed": 1}), here / "parent")
    changes["init_from"] = str(here / "parent")
    (here / "chosen_changes.py").write_text(f"CHANGES = {changes!r}")
    (here / "config.py").write_text(
        "import emergent_icl, sys, chosen_changes\n"
        "print('code:', emergent_icl.__file__, file=sys.stderr)\n"
        "def get_config(): return emergent_icl.get_config('quick', chosen_changes.CHANGES)\n"
    )
    helpers.train(emergent_icl.get_config(here / "config.py"), tmp_path / "alone")
    monkeypatch.setattr(bundle, "TICK_SECONDS", 3)
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE", 2)
    cloud.worker_environment = {"REAL_PYTHON": sys.executable, "PORT": str(helpers.free_port())}
    job = ["train", f"--config={here}/config.py", f"--workdir={driving.WORKDIR}"]

    def hide_the_originals():
        here.rename(tmp_path / "moved")

    assert driving.attached(lambda: cloud.created, hide_the_originals, lambda: launch(job=job)) == 0
    expected = [pytest.approx(row, rel=1e-4) for row in helpers.metrics(tmp_path / "alone")]
    assert RunDir.at(driving.WORKDIR).metrics() == expected
    assert (len(cloud.created), cloud.resource) == (1, None)
    (tmp_path / "moved").rename(here)
    capsys.readouterr()
    assert launch("--logs", job=job) == 0
    shown = capsys.readouterr().out
    assert "no slice, finished. step 6/6" in shown and f"code: {cloud.root}/slice1" in shown
    assert launch(job=job) == 0 and len(cloud.created) == 1  # A finished job gets no slice.


@pytest.mark.parametrize(
    ("flags", "job", "message"),
    [
        ((), [*TRAIN, "--config.data.p_bursty=2"], "data.p_bursty=2.0"),
        ((), [*TRAIN, "--workdir=runs/a"], "would be lost with the VM"),
        ((), [*TRAIN, "--workdir=gs://bucket/a[1]"], "reads as a pattern"),
        ((), [*TRAIN, "--config.init_from=nowhere"], "init_from=nowhere does not exist"),
        ((), [*TRAIN, "--process_id=0"], "--process_id has no place"),
        (("--accelerator=v4-32",), TRAIN, "batch_size=8 must be a multiple of the 16 devices"),
        (("--accelerator=v4-32",), [*SWEEP, "--spread"], "a multiple of the 16 devices"),
        (("--accelerator=v9-8",), TRAIN, "is not a slice"),
        (("--accelerator=tpu7x-8",), TRAIN, "does not offer TPU7x"),
        (("--accelerator=v4-4",), TRAIN, "is not a slice"),
        (("--name=a;b",), TRAIN, "--name=a;b must be"),
        (("--stall_minutes=0",), TRAIN, "--stall_minutes=0 must be"),
        (("--max_hours=nan",), TRAIN, "--max_hours=nan must be"),
        (("--spot", "--reserved"), TRAIN, "Give one of --spot"),
        (("--flex_start",), TRAIN, "--flex_start needs --max_hours"),
        (("--stop", "--logs"), TRAIN, "Give one of"),
        ((), ["evaluate", "--workdir=gs://b/r"], "-- train"),
        ((), [*SWEEP, "--grid=model.layers=1,0"], "model.layers=0"),
        ((), [*SWEEP, "--grid=init_from=a,b"], "A sweep over init_from needs gs:// paths"),
        ((), ["train", "--config=paper", TRAIN[-1], "--config.data.num_classes=1601"], "too many"),
    ],
)
def test_refusals_need_no_cloud(monkeypatch, storage, capsys, flags, job, message):
    monkeypatch.setenv("PATH", "")
    assert launch(*flags, job=job) == 2
    assert message in capsys.readouterr().err and not storage.requests


@pytest.mark.parametrize(("job", "message"), [(TRAIN, "seed: 1 there, 0 here"), (SWEEP, "in use")])
def test_a_work_directory_in_other_use_is_refused_before_a_request(
    cloud, bucket, capsys, job, message
):
    files.write_json(bucket / "run/config.json", helpers.tiny({"seed": 1}).to_dict())
    files.copy_tree(
        files.as_path(helpers.ROOT / "tests/fixtures/format2/run.json"), bucket / "run/run.json"
    )
    assert launch(job=job) == 2
    assert message in capsys.readouterr().err and not cloud.created


def test_a_dry_run_needs_no_cloud_and_a_sweeps_batch_need_not_divide(monkeypatch, storage, capsys):
    monkeypatch.setenv("PATH", "")
    network = ["--network=n", "--subnetwork=s", "--internal_ips"]
    for flags, passed in [
        (["--spot"], {"--spot", "--accelerator-type=v4-32"}),
        (
            ["--reserved", *network],
            {"--reserved", "--network=n", "--subnetwork=s", "--internal-ips"},
        ),
        (["--flex_start", "--max_hours=1.5"], {"alpha", "--max-run-duration=5400s"}),
    ]:
        assert launch("--dry_run", "--accelerator=v4-32", *flags, job=SWEEP) == 0
        lines = [shlex.split(line, comments=True) for line in capsys.readouterr().out.splitlines()]
        (create,) = (words for words in lines if "create" in words)
        assert passed <= set(create) and not storage.requests


def test_the_workers_parse_a_sweep_into_the_same_runs(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    (tmp_path / "extra.py").write_text("def later():\n    import parts.lazy\n")
    (tmp_path / "parts/lazy.py").write_text("from deeper import x")
    for name in ("deeper.py", "private.py"):
        (tmp_path / name).write_text("")
    flags = ["--grid=data.burst_pattern=(2,2),(4,4)", "--seeds=2", f"--plugin={tmp_path}/extra.py"]
    flags += ["--config.stages=(4, data.p_bursty, 0.5),", "--config.data.augment=false"]
    here = launching.job_of(["sweep", *TRAIN[1:], *flags, "--shard=1/2", "--spread"])
    assert set(here.shipped) == {f"files/0/{name}.py" for name in ("extra", "parts/lazy", "deeper")}
    bundle.write(tmp_path / "bundle.tar.gz", here)
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        archive.extractall(tmp_path / "vm", filter="data")
    monkeypatch.chdir(tmp_path / "vm")
    there = launching.job_of(list(here.arguments))
    assert len(here.configs) == 2 and (there.digest, there.spread) == (here.digest, True)
    assert (tmp_path / "vm/emergent_icl/configs/sweeps.py").exists()
