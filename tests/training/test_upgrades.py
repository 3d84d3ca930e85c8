"""What an earlier format began goes on under the same command, with the defaults that it had."""

import json
import shutil

import numpy as np
import pytest

import emergent_icl
from emergent_icl import UserError
from emergent_icl.data import kinds
from emergent_icl.models import positions
from emergent_icl.runs import migrations
from emergent_icl.training import sweeps
from emergent_icl.training.sweeping import planning
from tests import helpers
from tests.tokens import common

FIXTURES = helpers.ROOT / "tests/fixtures"
TEXT = {
    "data.unit": "bare_words",
    "data.vocabulary": 12,
    "data.common_classes": 4,
    "data.length": 8,
}
TEXT |= {"model.layers": 1, "model.tied_head": False, "data.path": FIXTURES / "text2.txt"}
SWEEP = ["sweep", *helpers.flags({"steps": 4}), "--sweep=burstiness", "--seeds=1", "--parallel=1"]


def test_a_text_run_keeps_its_words_its_split_and_its_scores(tmp_path):
    copy, (*_, last) = (
        shutil.copytree(FIXTURES / "text2", tmp_path / "a"),
        helpers.metrics(FIXTURES / "text2"),
    )
    assert emergent_icl.load(copy).evaluate(path=TEXT["data.path"]) == pytest.approx(last, abs=1e-4)
    with pytest.raises(UserError, match="data.holdout_from: 'end' there, 'throughout' here"):
        helpers.train(common.tiny("text", TEXT | {"data.holdout_from": "throughout"}), copy)
    for steps in (6, 8):  # Also once it has been written in the new format.
        config = helpers.train(common.tiny("text", TEXT | {"steps": steps}), copy).config
        assert (config.data.fold_case, config.model.embedding_std) == (True, 0.02)
    assert json.loads((copy / "run.json").read_text())["emergent_icl_format"] == migrations.FORMAT
    assert helpers.metrics(copy)[-1]["train/loss"] == pytest.approx(last["train/loss"], rel=0.1)


def test_a_text_run_goes_on_with_the_files_that_it_read(tmp_path):
    copy = shutil.copytree(FIXTURES / "text2", tmp_path / "run")
    (tmp_path / "books/novels").mkdir(parents=True)
    shutil.copy(TEXT["data.path"], tmp_path / "books/a.txt")
    for name in ("novels/b.txt", "index.csv"):  # Its release skipped these.
        (tmp_path / "books" / name).write_text("some other words")
    last = helpers.metrics(copy)[-1]
    scores = emergent_icl.load(copy).evaluate(path=tmp_path / "books")
    assert scores == pytest.approx(last, abs=1e-4)
    for steps in (6, 8):
        config = common.tiny("text", TEXT | {"steps": steps, "data.path": tmp_path / "books"})
        helpers.train(config, copy)
    assert helpers.metrics(copy)[-1]["step"] == 8


def test_one_of_the_papers_sweeps_keeps_its_points_and_its_test(tmp_path, capsys):
    root = shutil.copytree(FIXTURES / "sweep2", tmp_path / "old")
    for _ in range(2):
        assert helpers.call(*SWEEP, "--shard=0/2", f"--workdir={root}") == 0
        assert capsys.readouterr().out.count("finished") == 2
    configs = [emergent_icl.load(run).config for run in root.glob("runs/*/seed0")]
    assert [config.data.icl_labels for config in configs] == ["first"] * 2
    assert helpers.call("report", f"--workdir={root}") == 0
    assert "Published" not in (root / "report/index.html").read_text()

    assert helpers.call(*SWEEP, "--shard=0/4", "--config.seed=1", f"--workdir={tmp_path}/new") == 0
    table = emergent_icl.table(root, tmp_path / "new").query("`data.p_bursty` == 0")
    assert table["point"].nunique() == 2 and set(table["data.icl_labels"]) == {"first", "random"}


def test_an_export_of_format_2_opens_with_its_statistics_and_its_test():
    export, run = (
        emergent_icl.load(FIXTURES / name) for name in ("format2/initial.npz", "format2")
    )
    assert export.config.data.icl_labels == "first"
    assert export.evaluate() == run.at(0).evaluate() != run.at(0).evaluate(icl_labels="random")


def test_a_setting_that_an_earlier_release_ignored_does_not_stop_its_run(tmp_path):
    copy = shutil.copytree(FIXTURES / "format2", tmp_path / "a")
    saved = json.loads((copy / "config.json").read_text())
    saved["optimizer"]["decay_modules"] = ["mlp"]
    (copy / "config.json").write_text(json.dumps(saved))
    given = migrations.values({}, saved) | {"steps": 6}
    assert helpers.train(emergent_icl.get_config("paper", given), copy).step == 6
    with pytest.raises(UserError, match="does nothing"):
        helpers.train(emergent_icl.get_config("paper", given), tmp_path / "new")


def test_a_model_that_was_edited_since_format_2_is_refused(tmp_path, monkeypatch):
    copy = shutil.copytree(FIXTURES / "format2", tmp_path / "run")
    usual = positions.sinusoids
    monkeypatch.setattr(positions, "sinusoids", lambda *arguments: 2 * usual(*arguments))
    with pytest.raises(UserError, match="its icl/loss at step 4 was"):
        helpers.train(emergent_icl.get_config(copy / "config.json", {"steps": 6}), copy)


def test_a_sweep_of_format_3_keeps_its_evaluators_its_loss_and_its_frozen_encoder(tmp_path):
    """It began with model.frozen_encoder=true, loss=cross_entropy and the default evaluators."""
    root = shutil.copytree(FIXTURES / "sweep3", tmp_path / "old")
    changes = {"optimizer.frozen": "encoder", "model.layers": 1, "model.attention_only": True}
    flags = [flag for flag in helpers.flags(changes) if "evaluators" not in flag]
    grid = ["--grid=data.p_bursty=0.5", "--seeds=1", "--parallel=1", f"--workdir={root}"]
    assert emergent_icl.table(root)["step"].tolist() == [2]
    assert helpers.call("sweep", *flags, *grid, "--config.steps=4") == 0
    (folder,) = root.glob("runs/*/seed0")
    assert helpers.call("train", *flags, "--config.data.p_bursty=0.5", f"--workdir={folder}") == 0
    run = emergent_icl.load(folder)
    assert ["icl_any_labels/accuracy" in row for row in helpers.metrics(folder)] == [True] * 3
    np.testing.assert_equal(run.params["encoder/linear"], run.at(0).params["encoder/linear"])
    assert "icl_any_labels" not in emergent_icl.get_config("quick").evaluators


def test_a_point_keeps_the_folder_name_that_format_3_gave_it():
    former = {"evaluators": migrations.FORMER_EVALUATORS}
    sweep = sweeps.grid({"data.p_bursty": [0.5]})
    config = emergent_icl.get_config("quick")
    old, new = (planning.plan("s", sweep, config, 1, {}, kept) for kept in (former, {}))
    assert old.members[0].folder == "runs/p_bursty=0.5-384498/seed0" != new.members[0].folder


def test_second_names_are_replaced_in_stages_too():
    saved = json.loads((FIXTURES / "format3/config.json").read_text())
    saved["model"]["frozen_encoder"] = True
    saved["stages"] = [
        [2, "optimizer.frozen", ["mlp"]],
        [4, "model.frozen_encoder", False],
        [4, "optimizer.frozen", ["head"]],
        [6, "loss", "cross_entropy"],
    ]
    config = migrations.config({}, saved)
    assert config.optimizer.frozen == ("encoder",) and "frozen_encoder" not in config.model
    assert config.stages == (
        (2, "optimizer.frozen", ("mlp", "encoder")),
        (4, "optimizer.frozen", ("head",)),
        (6, "loss", "task"),
    )


def test_cross_entropy_is_not_replaced_by_the_loss_of_a_users_task():
    saved = json.loads((FIXTURES / "format3/config.json").read_text()) | {"loss": "cross_entropy"}
    assert migrations.config({}, saved).loss == "task"
    assert migrations.config({}, saved | {"task": "mine"}).loss == "cross_entropy"


def test_the_removed_setting_names_its_replacement():
    with pytest.raises(UserError, match="Use optimizer.frozen=encoder"):
        emergent_icl.get_config("quick", {"model.frozen_encoder": True})


def test_an_evaluator_that_was_edited_since_format_2_starts_a_new_curve(tmp_path, monkeypatch):
    copy = shutil.copytree(FIXTURES / "format2", tmp_path / "run")
    monkeypatch.setitem(kinds.KINDS, "icl", kinds.KINDS["icl_any_labels"])
    helpers.train(emergent_icl.get_config(copy / "config.json", {"steps": 6}), copy)
    table = emergent_icl.table(copy).set_index("step")
    assert table["icl_until_4/loss"].dropna().index.tolist() == [2, 4]
    assert table["icl/loss"].dropna().index.tolist() == [6]
    assert table["iwl/loss"].notna().all()


def test_a_run_of_format_3_pools_with_a_new_seed(tmp_path):
    old = shutil.copytree(FIXTURES / "format3", tmp_path / "0")
    helpers.train(emergent_icl.get_config(old / "config.json", {"seed": 1}), tmp_path / "1")
    table = emergent_icl.table(tmp_path)
    assert table["seed"].nunique() == 2 and table["point"].nunique() == 1
