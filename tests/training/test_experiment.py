"""The run directory, resuming, and the refusals that protect a run."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import emergent_icl
from emergent_icl.errors import DivergedError, Stopped, UserError
from emergent_icl.runs import checkpoints
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files, locks
from emergent_icl.training import evaluation
from tests import helpers
from tests.helpers import tiny, train


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_directory(tiny_run):
    rows = helpers.metrics(tiny_run)
    assert [row["step"] for row in rows] == RunDir.at(tiny_run).saved_steps() == [2, 4, 6]
    scores = {f"{n}/{k}" for n in ("icl", "iwl") for k in ("accuracy", "loss", "from_context")}
    assert set(rows[0]) == {"step", "train/loss", "icl/open_accuracy", *scores}
    assert emergent_icl.get_config(tiny_run / "config.json").to_dict() == tiny().to_dict()
    record = json.loads((tiny_run / "run.json").read_text())
    assert record["emergent_icl_format"] == 4 and "dm-haiku" in record["environments"][0]
    assert (tiny_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(tiny_run / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["train/loss"])) for row in rows
    ]


def test_raising_steps_extends_a_run_to_what_a_longer_one_gives(tiny_run, tmp_path):
    train(tiny({"steps": 4}), tmp_path)
    train(tiny(), tmp_path)
    helpers.assert_same_run(tmp_path, tiny_run)


def test_evaluating_less_often_changes_no_weight_and_averages_the_loss(tiny_run, tmp_path):
    train(tiny({"eval_every": 4, "checkpoint_every": 1, "keep_checkpoints": 2}), tmp_path)
    np.testing.assert_equal(helpers.saved(tmp_path), helpers.saved(tiny_run))
    first, second, third = (row["train/loss"] for row in helpers.metrics(tiny_run))
    losses = {row["step"]: row["train/loss"] for row in helpers.metrics(tmp_path)}
    assert losses == pytest.approx({4: (first + second) / 2, 6: third})
    assert RunDir.at(tmp_path).saved_steps() == [5, 6]


def test_the_loop_takes_any_iterator_of_blocks_and_the_seed_matters(tiny_run, tmp_path):
    for seed in (0, 1):
        experiment = emergent_icl.Experiment(tiny({"seed": seed}), tmp_path / str(seed), False)
        experiment.run(experiment.blocks)
    helpers.assert_same_run(tmp_path / "0", tiny_run)
    assert helpers.metrics(tmp_path / "1") != helpers.metrics(tiny_run)


def test_a_signal_during_an_evaluation_saves_and_loses_no_line(tiny_run, tmp_path, monkeypatch):
    score = evaluation.Scorer.start

    def interrupted(scorer, weights, step, *arguments):
        if step:
            os.kill(os.getpid(), signal.SIGINT)
        return score(scorer, weights, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="saved at step 2"):
        patch.setattr(evaluation.Scorer, "start", interrupted)
        train(tiny(), tmp_path)
    assert helpers.metrics(tmp_path) == []
    train(tiny(), tmp_path)
    helpers.assert_same_run(tmp_path, tiny_run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"data.p_bursty": 0.5, "seed": 1},
            "data.p_bursty: 0.9 there, 0.5 here\n  seed: 0 there, 1 here",
        ),
        ({"steps": 4}, "has reached step 6"),
    ],
)
def test_resuming_under_another_config_is_refused(copy, changes, message):
    before = snapshot(copy)
    with pytest.raises(UserError, match=message):
        train(tiny(changes), copy)
    assert snapshot(copy).items() >= before.items() - {(copy / ".lock", b"")}


def test_other_data_at_the_same_path_is_refused_and_moved_data_is_not(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(60, 5, 4))
    np.save(tmp_path / "a.npy", vectors)
    changes = {"data.source": "array", "data.path": tmp_path / "a.npy", "data.augment": False}
    train(tiny(changes | {"steps": 2}), tmp_path / "run")
    np.save(tmp_path / "b.npy", vectors)
    np.save(tmp_path / "a.npy", vectors[::-1])
    with pytest.raises(UserError, match="is not what .* was trained on"):
        train(tiny(changes), tmp_path / "run")
    with pytest.raises(UserError, match="is not what .* was trained on"):
        emergent_icl.load(tmp_path / "run").evaluate()
    run = emergent_icl.load(tmp_path / "run")
    run.sample(path=tmp_path / "b.npy")
    with pytest.raises(UserError, match="does not exist"):
        run.sample(path=tmp_path / "typo.npy")
    moved = run.evaluate()
    assert moved == helpers.metrics(tmp_path / "run")[-1]


def test_a_live_run_directory_is_refused(copy):
    with (
        locks.claim(files.as_path(copy), False),
        pytest.raises(UserError, match="Another process is training"),
    ):
        train(tiny({"steps": 8}), copy)


@pytest.mark.parametrize("name", ["thesis.tex", "config.json", "run.json", "checkpoints/1/a"])
def test_a_directory_that_holds_other_files_is_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError):
        train(tiny(), tmp_path)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_falls_back_and_says_so(tiny_run, copy, capsys, damage):
    path = copy / "checkpoints/6.npz"
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    content[40::50] ^= 1
    path.write_bytes(content[: 10 if damage == "truncated" else None].tobytes())
    assert emergent_icl.load(copy).step == 4
    capsys.readouterr()
    train(tiny(), copy)
    assert "6.npz is damaged" in capsys.readouterr().err
    helpers.assert_same_run(copy, tiny_run)


def test_a_read_that_fails_is_not_damage(copy, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(checkpoints, "_read", offline)
    with pytest.raises(ConnectionError):
        train(tiny({"steps": 8}), copy)
    assert sorted(os.listdir(copy / "checkpoints")) == ["2.npz", "4.npz", "6.npz"]


def test_a_signal_during_the_last_save_is_not_lost(copy, monkeypatch):
    monkeypatch.setattr(checkpoints, "prune", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Stopped, match="saved at step 8"):
        train(tiny({"steps": 8}), copy)


def test_a_torn_metrics_file_is_rebuilt(tiny_run, copy):
    (copy / "metrics.jsonl").write_text('{"step": 2, "tr')
    train(tiny(), copy)
    helpers.assert_same_run(copy, tiny_run)


def test_a_non_finite_loss_stops_the_run_at_its_last_good_checkpoint(tmp_path):
    wild = {"optimizer.name": "sgd", "optimizer.learning_rate": 1e3, "optimizer.weight_decay": 1.0}
    with pytest.raises(DivergedError, match="last good checkpoint is at step"):
        train(tiny(wild | {"steps": 100}), tmp_path)
    assert all(np.isfinite(array).all() for array in helpers.saved(tmp_path).values())
    assert all(np.isfinite(list(row.values())).all() for row in helpers.metrics(tmp_path))
    assert RunDir.at(tmp_path).state(100) == "diverged"


def test_in_context_learning_emerges_on_real_omniglot(omniglot_tfds, tmp_path):
    flags = ["--config=quick", "--config.steps=4000", "--config.evaluators=icl,iwl"]
    env = {"TFDS_DATA_DIR": omniglot_tfds, **helpers.OPTIMISED}
    flags += [f"--workdir={tmp_path}", helpers.UNCHECKED]
    helpers.finish(helpers.spawn("train", *flags, env=env))
    rows = helpers.metrics(tmp_path)
    assert rows[0]["icl/accuracy"] < 0.6 and rows[-1]["icl/accuracy"] > 0.75
    assert rows[-1]["iwl/accuracy"] < 0.05


def test_all_stages_train_and_evaluate_on_one_copy_of_the_items():
    setup = helpers.setup(helpers.tiny({"stages": ((2, "data.noise", 0.5),)}))
    users = [user for stage in setup.programs.values() for user in (stage, stage.scorer)]
    placed = [setup.resources.stores.place(user.model.store, user.devices) for user in users]
    assert all(store["items"] is placed[0]["items"] for store in placed)
    assert [float(store["noise"][0]) for store in placed] == [0, 0, 0.5, 0]
