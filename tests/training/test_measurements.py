"""Results measured afterwards, and the record of each start, on invented weights and rows."""

import concurrent.futures
import json
import math
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import emergent_icl
from emergent_icl.errors import UserError
from emergent_icl.runs import checkpoints, measurements, starts
from emergent_icl.runs.directory import RunDir
from emergent_icl.runs.measurements import Writer
from emergent_icl.runs.recorder import Recorder
from emergent_icl.storage import files, locks
from tests import helpers
from tests.cloud.fixtures import bucket, storage  # noqa: F401

WEIGHTS = {"weights/params/a/b": np.ones(2)}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(Recorder, "_draw_curves", lambda self: None)


def record(run, facts, steps, until=None, check_claim=lambda: None):
    """Makes the calls that training does, saving and evaluating every second step."""
    recorder = Recorder(run, helpers.tiny({"steps": steps}), check_claim)
    latest = checkpoints.load_latest(run.checkpoints)
    if run.exists():
        recorder.rewind(latest)
    recorder.begin(facts, {}, None if latest else WEIGHTS, {})
    for step in range(latest.step + 2 if latest else 2, (until or steps) + 1, 2):
        recorder.write(step, {"step": step, "icl/accuracy": step / 10}, WEIGHTS)
    return recorder


@pytest.fixture
def facts(tiny_run):
    return {key: value for key, value in RunDir.at(tiny_run).record().items() if key != "starts"}


@pytest.fixture
def run(tmp_path, facts):
    run = RunDir.at(tmp_path / "run")
    record(run, facts, 4).close()
    return run


def curve(run, name):
    return {row["step"]: row[name] for row in run.metrics() if name in row}


def measure(run, definition, name, by_step, **options):
    writer = Writer(run.path, definition, **options)
    for step, value in by_step.items():
        writer.add(step, {name: value})


@pytest.mark.parametrize("remote", [False, True])
def test_results_outlive_an_extension_and_pruning_but_not_a_rewind(
    remote, request, tmp_path, facts
):
    run = RunDir.at(request.getfixturevalue("bucket") if remote else tmp_path)
    record(run, facts, 4).close()
    with locks.claim(run.path, patient=False):  # As while it trains.
        measure(run, "v1", "norm", {0: 1, 2: 2, 4: 3})
    record(run, facts, 8).close()
    checkpoints.prune(run.checkpoints, keep=2)
    measure(run, "v1", "norm", {6: 4, 8: 5})
    assert run.metrics()[:2] == [
        {"step": 0, "norm": 1},
        {"step": 2, "icl/accuracy": 0.2, "norm": 2},
    ]
    assert [list(row) for row in run.training_metrics()] == [["step", "icl/accuracy"]] * 4
    assert curve(run, "norm") == {0: 1, 2: 2, 4: 3, 6: 4, 8: 5}

    overtaken = Writer(run.path, "v1")
    files.write(run.checkpoints / "8.npz", b"damaged")
    record(run, facts, 8).close()
    assert curve(run, "norm") == {0: 1, 2: 2, 4: 3, 6: 4}
    assert Writer(run.path, "v1").steps == {0, 2, 4, 6}
    with pytest.raises(UserError, match="restarted before step 8"):
        overtaken.add(8, {"norm": 5})


def test_one_curve_never_joins_two_definitions(run):
    measure(run, {"shots": (4,)}, "score", {2: 1, 4: 2})
    assert Writer(run.path, {"shots": [4]}).steps == {2, 4}
    assert Writer(run.path, {"shots": [1]}).steps == set()
    with pytest.raises(UserError, match=r"another definition.*\[4\].* there.*\[1\].* here"):
        measure(run, {"shots": [1]}, "score", {2: 9})
    assert curve(run, "score") == {2: 1, 4: 2}

    measure(run, {"shots": [1]}, "score", {2: 9}, replace=True)
    assert curve(run, "score") == {2: 9}
    assert measurements.definitions(run.path, run.record()) == {"score": {"shots": [1]}}
    assert Writer(run.path, {"shots": [4]}).steps == set()


def test_writers_at_once_lose_nothing_and_do_not_mix(run):
    writers = [Writer(run.path, index) for index in range(4)]

    def write(index):
        for step in (0, 2, 4):
            writers[index].add(step, {f"own{index}": step, "shared": index})

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert all(curve(run, f"own{index}") == {0: 0, 2: 2, 4: 4} for index in range(4))
    winner = measurements.definitions(run.path, run.record())["shared"]
    assert curve(run, "shared") == dict.fromkeys((0, 2, 4), winner)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"fine": 1, "icl/accuracy": 1}, "Training records 'icl/accuracy'"),
        ({"step": 1}, "Training records 'step'"),
        (None, "numbers by name"),
        ({}, "numbers by name"),
        (np.ones(2), "numbers by name"),
        ({1: 1}, "name must be text"),
        *(({"a": v}, "one real number") for v in ("1", np.str_(1), None, np.ones(1), 1j, [1])),
    ],
)
def test_bad_results_are_refused_and_nothing_is_written(run, values, message):
    with pytest.raises(UserError, match=message):
        Writer(run.path, "v1").add(2, values)
    assert not (run.path / "measured").exists()


def test_any_real_scalar_is_kept_and_a_torn_line_is_not(run):
    values = {"a": jnp.bfloat16(2), "b": np.int64(3), "c": True, "d": math.inf}
    Writer(run.path, "v1").add(np.int64(2), values)
    (path,) = files.children(run.path / "measured")
    files.append(path, '{"step": 4, "trained')
    measure(run, "v1", "a", {4: 5})
    assert run.metrics()[0].items() >= {"a": 2, "b": 3, "c": 1, "d": math.inf}.items()
    assert curve(run, "a") == {2: 2, 4: 5}


def test_a_result_does_not_finish_a_run(run, facts):
    record(run, facts, 6, until=4).write(6, None, WEIGHTS)
    measure(run, "v1", "norm", {6: 1})
    assert run.state(6) == "started" and run.metrics()[-1]["step"] == 4
    record(run, facts, 6).write(6, {"step": 6, "icl/accuracy": 1}, None)
    assert curve(run, "norm") == {6: 1}


def test_an_older_run_is_measured_without_being_changed(tmp_path):
    run = RunDir.at(shutil.copytree(helpers.ROOT / "tests/fixtures/format2", tmp_path / "run"))
    before = (run.path / "run.json").read_bytes()
    measure(run, "v1", "norm", {2: 1, 4: 2})
    assert emergent_icl.load(run.path).metrics["norm"].tolist() == [1, 2]
    assert (run.path / "run.json").read_bytes() == before


def test_each_start_is_recorded_and_no_export_has_it(run, facts, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["study.py", "--key=private"])
    record(run, facts, 8, until=6)  # Killed.
    first, second = run.record()["starts"]
    assert (first["from_step"], second["from_step"]) == (0, 4)
    assert first["started"] <= first["ended"] and "ended" not in second
    assert second["command"] == ["study.py", "--key=private"]
    assert helpers.call("export", f"--workdir={run.path}", f"--output={tmp_path}/a.npz") == 0
    for path in (tmp_path / "a.npz", run.initial):
        assert "starts" not in json.loads(np.load(path)["run.json"].tobytes())
    assert helpers.call("export", f"--workdir={run.path}", f"--output={run.checkpoints}/8.npz") == 2


def test_a_command_that_trains_no_step_leaves_the_record(run, facts):
    record(run, facts, 8, until=6).close()
    before = (run.path / "run.json").read_bytes()
    record(run, facts | {"chances": {}}, 6).close()
    assert (run.path / "run.json").read_bytes() == before
    assert run.config().steps == 6


def test_a_writer_that_lost_its_claim_leaves_the_record(run, facts):
    def taken():
        raise locks.Taken(run.path)

    loser = record(run, facts, 8, until=4, check_claim=taken)
    record(run, facts, 8).close()
    loser.close()
    assert len(run.record()["starts"]) == 3


def test_the_commit_is_that_of_the_working_directory(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "commit" not in starts.new(0)
    git("init", "-q")
    assert "commit" not in starts.new(0)
    (tmp_path / "study.py").write_text("a = 1")
    git("add", "study.py")
    git("commit", "-qm", "Add a study")
    (tmp_path / "untracked").write_text("")
    start = starts.new(0)
    assert start["commit"] == git("rev-parse", "HEAD") and not start["uncommitted_changes"]
    (tmp_path / "study.py").write_text("a = 22")
    assert starts.new(0)["uncommitted_changes"]
    monkeypatch.setenv("PATH", "")
    assert "commit" not in starts.new(0)
