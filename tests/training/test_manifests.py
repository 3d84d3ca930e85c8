"""What a sweep's manifest holds after several commands. Nothing here trains."""

import json

import pytest

import emergent_icl
from emergent_icl import UserError
from emergent_icl.storage import files
from emergent_icl.training import sweeps
from emergent_icl.training.sweeping import manifests, planning
from tests import helpers


@pytest.fixture
def root(tmp_path):
    return files.as_path(tmp_path)


def command(root, sweep, changes=None, name="s"):
    if isinstance(sweep, list):
        sweep = sweeps.grid({"data.p_bursty": sweep})
    plan = planning.plan_in(root, name, sweep, helpers.tiny(changes), 1, {})
    manifests.add(root, [plan])


def runs(root):
    return manifests.read(root / "sweeps/s.json").members


def labels(root):
    return [run.point.label for run in runs(root)]


def test_earlier_points_keep_their_folders_and_take_the_new_length(root):
    command(root, [0.1, 0.2])
    folders = [run.folder for run in runs(root)]
    stages = ((6, "data.noise", 0.1),)
    command(root, [0.3], {"steps": 9, "checkpoint_every": 3, "stages": stages})
    assert [run.folder for run in runs(root)][:2] == folders
    assert [run.config.data.p_bursty for run in runs(root)] == [0.1, 0.2, 0.3]
    assert {(run.config.steps, run.config.stages) for run in runs(root)} == {(9, stages)}


def test_a_point_that_sets_its_own_length_keeps_it(root):
    command(root, sweeps.Sweep([sweeps.Point("own", {"steps": 6}), sweeps.Point("plain", {})]))
    command(root, [0.3], {"steps": 9})
    assert [run.config.steps for run in runs(root)] == [6, 9, 9]


@pytest.mark.parametrize("is_of_format_3", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"data.noise": 0.2},
        {"evaluators": ("icl",)},
        {"stages": ((3, "data.noise", 0.1),)},
        {"data.lies": 0.5},
    ],
)
def test_a_new_point_must_have_the_common_settings(root, changes, is_of_format_3):
    points = [sweeps.Point("noisy", {"data.noise": 0.1}), sweeps.Point("plain", {})]
    command(root, sweeps.Sweep(points))
    if is_of_format_3:
        fields = json.loads((root / "sweeps/s.json").read_text())
        del fields["common"], fields["dropped"]
        for point in fields["points"]:
            point["config"]["model"]["frozen_encoder"] = False
        (root / "sweeps/s.json").write_text(json.dumps(fields))
    emergent_icl.declare("data.lies", 0.0, "Declared since the sweep began")
    with pytest.raises(UserError, match=f"another config:\n  {next(iter(changes))}"):
        command(root, [0.3], changes)
    command(root, [0.3])
    assert labels(root) == ["noisy", "plain", "0.3"]


def test_a_label_cannot_come_to_mean_other_settings(root):
    command(root, sweeps.Sweep([sweeps.Point("a", {"data.noise": 0.1})]))
    with pytest.raises(UserError, match="data.noise: 0.1 there, 0.2 here"):
        command(root, sweeps.Sweep([sweeps.Point("a", {"data.noise": 0.2})]))


def test_a_dropped_point_keeps_its_files_and_returns_with_its_seeds(root):
    command(root, [0.1, 0.2])
    command(root, [0.2], {"seed": 5})
    before = [run.folder for run in runs(root)]
    trained = root / before[1] / "metrics.jsonl"
    files.write(trained, "rows")
    assert manifests.drop(root, ["0.2"]) == ["0.1"]
    command(root, [0.3])
    assert labels(root) == ["0.1", "0.3"]
    assert trained.read_text() == "rows"
    command(root, [0.2])
    assert [run.folder for run in runs(root)][:3] == before


def test_a_sweep_with_every_point_dropped_is_not_listed(root):
    command(root, [0.1])
    command(root, [0.2], name="t")
    assert manifests.drop(root, ["0.1"], "s") == []
    assert [plan.name for plan in manifests.read_all(root)] == ["t"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["0.3"], ""), "several sweeps.*s, t"),
        ((["0.3"], "../u"), "is unknown"),
        ((["0.3", "0.4"], "s"), "no point '0.4'.*'0.1', '0.2', '0.3'"),
        (([], "s"), "List the points to drop"),
        ((["0.1"], "s"), "A check of sweep s compares '0.1'"),
    ],
)
def test_a_drop_that_cannot_work_changes_nothing(root, arguments, message):
    check = sweeps.Check("icl", "0.2", "0.1")
    command(root, sweeps.grid({"data.p_bursty": [0.1, 0.2, 0.3]}, checks=[check]))
    command(root, [0.5], name="t")
    with pytest.raises(UserError, match=message):
        manifests.drop(root, *arguments)
    assert labels(root) == ["0.1", "0.2", "0.3"]


def test_the_drop_command_needs_no_config(root, capsys):
    command(root, [0.1, 0.2])
    assert helpers.call("drop", f"--workdir={root}") == 2
    assert "'0.1', '0.2'" in capsys.readouterr().err
    assert helpers.call("drop", f"--workdir={root}", "--point=0.2") == 0
    assert labels(root) == ["0.1"]
