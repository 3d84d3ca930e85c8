"""What a command may add to a sweep's directory, and what it is refused."""

import json
import shutil

import numpy as np
import pytest

from emergent_icl import settings
from emergent_icl.analysis.report import studies
from emergent_icl.data import sources
from emergent_icl.storage import files, locks
from emergent_icl.training import sweeps
from emergent_icl.training.sweeping import manifests
from tests import helpers

CHEAP = {"steps": 2, "evaluators": ("iwl",)}


def sweep(root, *flags, changes=None, status=0):
    own = ["--seeds=1", "--parallel=1", f"--workdir={root}", *flags]
    assert helpers.call("sweep", *helpers.flags(CHEAP | (changes or {})), *own) == status


def listed(root):
    (plan,) = manifests.read_all(files.as_path(root))
    return [(member.point.label, member.seed) for member in plan.members]


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*.json*")}


@pytest.fixture(scope="module")
def _swept(tmp_path_factory):
    root = tmp_path_factory.mktemp("swept") / "sweep[1]"
    sweep(root, "--grid=data.p_bursty=0.9")
    return root


@pytest.fixture
def root(_swept, tmp_path):
    return shutil.copytree(_swept, tmp_path / "sweep[1]")


def test_a_later_command_adds_points_and_seeds(root):
    for stray in ("notes.txt", "other.json", "._p_bursty.json"):
        (root / "sweeps" / stray).write_text("[1]")
    sweep(root, "--grid=data.p_bursty=0.5")
    sweep(root, "--grid=data.p_bursty=0.9", "--config.seed=7")
    assert listed(root) == [("0.9", 0), ("0.9", 7), ("0.5", 0)]


def test_a_new_point_under_other_shared_settings_is_refused(root, capsys):
    before = snapshot(root)
    sweep(root, "--grid=data.p_bursty=0.5", "--config.data.noise=0.1", status=2)
    assert "data.noise: 0.0 there, 0.1 here" in capsys.readouterr().err
    assert snapshot(root) == before


def test_repeating_a_sweep_without_its_checkpoints_trains_and_erases_nothing(root, capsys):
    (folder,) = root.glob("runs/*/*/checkpoints")
    shutil.rmtree(folder)
    before = snapshot(root)
    sweep(root, "--grid=data.p_bursty=0.9")
    assert capsys.readouterr().out.startswith("finished")
    assert snapshot(root) == before and not folder.exists()


def test_a_run_that_another_process_holds_does_not_stop_the_rest(root, capsys):
    (first,) = root.glob("runs/*/seed0")
    with locks.claim(files.as_path(first.with_name("seed1")), False):
        sweep(root, "--grid=data.p_bursty=0.9", "--seeds=3")
    output, errors = capsys.readouterr()
    assert [line.split()[0] for line in output.splitlines()] == ["finished", "new", "finished"]
    assert "Another process is training" in errors


def test_runs_on_other_data_never_join_a_sweep(tmp_path, capsys):
    vectors = np.random.default_rng(0).normal(size=(2, 60, 5, 4))
    for name, array in zip(("a", "b", "moved"), (*vectors, vectors[0])):
        np.save(tmp_path / f"{name}.npy", array)

    def on(name, *flags, status):
        data = {"data.source": "array", "data.path": tmp_path / name, "data.augment": False}
        sweep(tmp_path / "s", *flags, changes=data, status=status)

    on("a.npy", "--grid=data.p_bursty=0.9", status=0)
    before = snapshot(tmp_path / "s")
    shutil.copy(tmp_path / "b.npy", tmp_path / "a.npy")
    for name, *flags in (
        ("b.npy", "--grid=data.p_bursty=0.9"),
        ("b.npy", "--grid=data.p_bursty=0.9", "--config.seed=1"),
        ("a.npy", "--grid=data.p_bursty=0.5"),
    ):
        on(name, *flags, status=2)
        assert "was trained on: its fingerprint is" in capsys.readouterr().err
    assert snapshot(tmp_path / "s") == before
    on("moved.npy", "--grid=data.p_bursty=0.9", status=0)


@pytest.mark.checked
def test_a_finished_sweep_is_refused_once_its_plugin_draws_other_sequences(tmp_path, capsys):
    flags = [f"--plugin={tmp_path}/own.py", "--grid=data.mix=((own,trained,0.5),)"]
    for kind, status in (("iwl", 0), ("iwl  ", 0), ("ciwl", 2)):
        text = f"from emergent_icl.data.kinds import *\nKINDS['own'] = Kind({kind})"
        (tmp_path / "own.py").write_text(text)
        sweep(tmp_path / "s", *flags, status=status)
    assert "its training sequences changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--grid=data.p_bursty=0,0.9 --config.data.mix=((iwl,trained,1),)", "data.p_bursty"),
        ("--grid=model.heads=1,2 --config.model.core=gru", "model.heads"),
        ("--grid=optimizer.decay_modules=mlp,labels", "optimizer.decay_modules"),
        ("--grid=data.noise=0,0.1 --grid=keep_checkpoints=1,2", "keep_checkpoints"),
        ("--grid=stages=(),((2,data.p_bursty,0),)", "stages"),
        ("--grid=data.p_bursty=0.9,0.9001", ""),
        ("--grid=model.heads=1,2", ""),
        ("--grid=optimizer.weight_decay=0,1 --grid=optimizer.decay_modules=mlp,labels", ""),
        ("--grid=data.noise=0.1,0.2 --grid=optimizer.learning_rate=0.1,0.2", ""),
    ],
)
def test_an_axis_is_refused_only_if_it_changes_nothing(tmp_path, monkeypatch, capsys, flags, idle):
    monkeypatch.setattr("emergent_icl.training.sweeping.dispatch.Dispatch.run", lambda *_: None)
    changes = {key: value for key, value in helpers.TINY.items() if key != "model.heads"} | CHEAP
    given = [f"--config.{key}={value}" for key, value in changes.items()]
    command = ["sweep", "--config=quick", *given, "--parallel=1", f"--workdir={tmp_path}/s"]
    assert helpers.call(*command, *flags.split()) == (2 if idle else 0)
    assert (f"varies {idle}, which changes nothing" in capsys.readouterr().err) == bool(idle)
    assert (tmp_path / "s").exists() != bool(idle)


def test_points_that_differ_in_data_or_rate_share_a_bank(tmp_path, monkeypatch):
    banks, glyphs = [], helpers.setup(helpers.tiny()).model.task.dataset.bank
    source = settings.reads("data.image_size")(lambda data: banks.append(1) or glyphs)
    monkeypatch.setitem(sources.SOURCES, "glyphs", source)
    grid = ["--grid=data.noise=0.1,0.2", "--grid=optimizer.learning_rate=0.1,0.2"]
    sweep(tmp_path / "s", *grid)
    assert len(banks) == 1
    last = max(tmp_path.glob("s/runs/*/seed0"))
    alone = json.loads((last / "config.json").read_text())
    assert (alone["data"]["noise"], alone["optimizer"]["learning_rate"]) == (0.2, 0.2)
    helpers.train(alone, tmp_path / "alone")
    helpers.assert_same_run(last, tmp_path / "alone")


def test_ties_and_the_order_of_flags_do_not_split_a_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr("emergent_icl.training.sweeping.dispatch.Dispatch.run", lambda *_: None)
    (tmp_path / "tied.py").write_text(
        f"import emergent_icl\ndef get_config():\n"
        f"    config = emergent_icl.get_config('quick', {helpers.TINY!r})\n"
        "    config.eval_every = config.get_ref('steps')\n    return config"
    )
    command = ["sweep", f"--config={tmp_path}/tied.py", "--parallel=1", f"--workdir={tmp_path}/s"]
    for grid in (("steps=2", "data.noise=0.1"), ("data.noise=0.1", "steps=4")):
        assert helpers.call(*command, "--seeds=1", *(f"--grid={axis}" for axis in grid)) == 0
    assert listed(tmp_path / "s") == [("2, 0.1", 0), ("4, 0.1", 0)]


def test_the_report_shows_runs_that_no_sweep_lists_and_counts_a_copy_once(root, tiny_run, capsys):
    for name in ("mine", "mine (copy)"):
        shutil.copytree(tiny_run, root / name)
    found = [(study.name, len(study.runs)) for study in studies.collect(root)]
    assert found == [("p_bursty", 1), ("runs.unlisted", 1)]
    assert "mine (copy) repeats mine" in capsys.readouterr().err


def test_a_renamed_point_keeps_its_runs(root):
    sweeps.SWEEPS["p_bursty"] = sweeps.Sweep([sweeps.Point("usual", {"data.p_bursty": 0.9})])
    sweep(root, "--sweep=p_bursty")
    assert listed(root) == [("usual", 0)]
