"""Declarations, users' files, ties, and values as they are typed."""

import sys

import pytest

import emergent_icl
from emergent_icl import settings
from emergent_icl.data.memo import Memo
from emergent_icl.errors import UserError
from emergent_icl.settings import parsing
from emergent_icl.training import configs, sweeps
from emergent_icl.training.sweeping import planning
from tests import helpers

FILE = """
import emergent_icl
import shared

def get_config():
    config = emergent_icl.get_config("quick", {"steps": shared.STEPS})
    config.eval_every = config.get_ref("steps")
    config.optimizer.warmup_steps = config.get_ref("steps") // 2
    config.data.num_classes = 12_800
    return config
"""


def write(folder, steps):
    folder.mkdir()
    (folder / "shared.py").write_text(f"STEPS = {steps}")
    (folder / "tied.py").write_text(FILE)
    return folder / "tied.py"


def test_a_file_imports_its_own_neighbour_and_not_anothers(tmp_path):
    found = [emergent_icl.get_config(write(tmp_path / str(n), n)).steps for n in (4, 6)]
    assert found == [4, 6]


def test_ties_follow_overrides_and_sweep_points_one_way(tmp_path):
    path = write(tmp_path / "a", 4)
    config = helpers.parse("train", f"--config={path}", "--config.steps=9", "--workdir=x").config
    assert (config.eval_every, config.optimizer.warmup_steps) == (9, 4)
    assert emergent_icl.get_config(path, {"eval_every": 2}).steps == 4
    plan = planning.plan("s", sweeps.grid({"steps": [10, 20]}), emergent_icl.get_config(path), 1)
    assert [member.config.eval_every for member in plan.members] == [10, 20]


def test_what_a_file_sets_outranks_a_sweeps_base_even_at_the_recipes_value(tmp_path):
    sweep = sweeps.named(["burstiness"], emergent_icl.get_config("quick"))["burstiness"]
    for name, classes in ((write(tmp_path / "a", 4), 12_800), ("quick", 1_600)):
        plan = planning.plan("s", sweep, emergent_icl.get_config(name), 1)
        assert {member.config.data.num_classes for member in plan.members} == {classes}
        assert plan.members[0].config.optimizer.learning_rate == 1e-3  # The base's.


def test_a_failure_in_a_users_file_names_its_line(tmp_path):
    (tmp_path / "bad.py").write_text("def get_config():\n    return 1 / 0")
    with pytest.raises(UserError, match="bad.py, line 2 failed: ZeroDivisionError"):
        emergent_icl.get_config(tmp_path / "bad.py")


def test_a_declared_setting_is_a_checked_flag_axis_and_line_of_help(capsys):
    emergent_icl.declare("data.lies", 0.0, "Share of lies", minimum=0, maximum=1)
    flags = [*helpers.flags(), "--workdir=unused"]
    assert helpers.parse("train", *flags, "--config.data.lies=1").config.data.lies == 1.0
    assert helpers.call("train", "--help") == 0
    assert "--config.data.lies: Share of lies. Between 0 and 1." in capsys.readouterr().out
    for wrong in ("--config.data.lies=2", "--config.stages=((1,data.lies,2),)"):
        assert helpers.call("train", *flags, wrong) == 2
        assert "data.lies=2.0 must be between 0 and 1" in capsys.readouterr().err
    assert helpers.call("sweep", *flags, "--grid=data.lies=0,0.5", "--list", "--seeds=1") == 0
    assert capsys.readouterr().out.count("lies=0.5") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("data.p_bursty", 0.0), "the setting data.p_bursty exists"),
        (("data", 0.0), "Choose another key"),
        (("steps.more", 0.0), "the setting steps exists"),
        (("a b", 0.0), "a name or section.name"),
        (("mine", None), "must be a bool, int, float, str or tuple"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        emergent_icl.declare(*arguments, "")
    assert all(setting.built_in for setting in settings.SETTINGS.values())


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        (
            "optimizer.decay_modules",
            "(mlp,attention),(encoder,labels)",
            [("mlp", "attention"), ("encoder", "labels")],
        ),
        ("optimizer.decay_modules", "mlp, head", [("mlp",), ("head",)]),
        ("data.burst_pattern", "(3,3),2,[4]", [(3, 3), (2,), (4,)]),
        ("data.mix", "(),((icl,trained,0.1),)", [(), (("icl", "trained", 0.1),)]),
        ("data.path", "a/b.npy,gs://c/d-1", ["a/b.npy", "gs://c/d-1"]),
        ("data.path", "'a,b',1e3", ["a,b", "1e3"]),
        ("data.augment", "true,False", [True, False]),
        ("data.p_bursty", "0,.5,1e-1", [0.0, 0.5, 0.1]),
    ],
)
def test_a_grids_values(key, text, values):
    assert parsing.values_of(key, text) == values


def test_the_last_of_a_repeated_flag_counts():
    patterns = ["--config.data.burst_pattern=2", "--config.data.burst_pattern", "4"]
    switches = ["--noconfig.data.augment", "--config.data.grouped"]
    data = helpers.parse("train", "--config=quick", "--workdir=x", *patterns, *switches).config.data
    assert (data.burst_pattern, data.augment, data.grouped) == ((4,), False, True)


@pytest.mark.parametrize("name", ["a.yaml", "a.yml", "a.toml"])
def test_a_file_of_another_kind_is_told_what_config_takes(tmp_path, name):
    (tmp_path / name).write_text("data:\n  p_bursty: 0.5\n")
    with pytest.raises(UserError, match=r"It takes a \.py file that defines get_config\(\)"):
        emergent_icl.get_config(tmp_path / name)


def test_a_former_default_yields_to_a_choice_even_of_the_present_default():
    former = {"data.icl_labels": "first"}
    assert configs.prepare(helpers.tiny(), former).data.icl_labels == "first"
    chosen = helpers.tiny({"data.icl_labels": "random"})
    assert configs.prepare(chosen, former).data.icl_labels == "random"


def test_a_source_that_declares_its_settings_is_shared_and_sees_no_others():
    emergent_icl.declare("data.lies", 0.0, "Never needs declaring")
    source = settings.reads("data.image_size")(lambda data: data.to_dict())
    memo = Memo()
    first = memo.get(source, helpers.tiny().data)
    assert "noise" not in first
    assert memo.get(source, helpers.tiny({"data.noise": 0.1}).data) is first
    for name, value in {"image_size": 9, "lies": 0.5, "num_classes": 16}.items():
        assert memo.get(source, helpers.tiny({f"data.{name}": value}).data)[name] == value


def test_migrations_are_imported_without_jax():
    script = "import sys, emergent_icl.runs.migrations; print('jax' in sys.modules)"
    output, _ = helpers.finish(helpers.spawn(script, command=[sys.executable, "-c"]))
    assert output.strip() == "False"
