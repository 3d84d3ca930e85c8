"""`emergent-icl status`, on copies of the fixtures."""

import json
import os
import re
import shutil
import sys
import time

from emergent_icl.analysis import status
from emergent_icl.storage import files
from tests import helpers
from tests.cloud.fixtures import bucket, storage  # noqa: F401

FIXTURES = helpers.ROOT / "tests/fixtures"


def copy(folder, config=None, record=None):
    shutil.copytree(FIXTURES / "format3", folder)
    for name, changes in (("config.json", config), ("run.json", record)):
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | (changes or {})))


def test_every_state_with_the_settings_that_differ(tmp_path, capsys):
    copy(tmp_path / "a", {"own": "x"})  # The setting of a plugin that is not loaded.
    copy(tmp_path / "b", {"own": "y\n", "steps": 9})
    copy(tmp_path / "c", {"steps": 9}, {"starts": [{"ended": "2027-01-01T00:00:00+00:00"}]})
    copy(tmp_path / "d", {"steps": 9}, {"diverged_by_step": 5})
    copy(tmp_path / "e")
    (tmp_path / "e/config.json").write_text("{")
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 3.5 * 3600,) * 2)
    assert helpers.call("status", f"--workdir={tmp_path}") == 0
    output, errors = capsys.readouterr()
    names = ["train/loss", "icl/accuracy", "iwl/accuracy"]
    scores = [f"{helpers.metrics(tmp_path / 'a')[-1][name]:.3f}" for name in names]
    assert [re.split(r"  +", line.strip()) for line in output.splitlines()] == [
        ["own", "state", "step", *names, "last wrote", "run"],
        ["x", "finished", "4/4", *scores, "3 h ago", "a"],
        ['"y\\n"', "started", "4/9", *scores, "3 h ago", "b"],
        ["stopped", "4/9", *scores, "3 h ago", "c"],
        ["diverged", "4/9", *scores, "3 h ago", "d"],
        ["unreadable", "e"],
    ]
    assert "e/config.json is not valid JSON" in errors


def test_a_sweep_in_a_bucket_lists_the_runs_that_have_not_begun(bucket):  # noqa: F811
    files.copy_tree(files.as_path(FIXTURES / "sweep1"), bucket / "sweep")
    files.remove(bucket / "sweep/runs/base-5ca9e3/seed1")
    found = status.read(bucket / "sweep")
    assert [run.state for run in found] == ["finished", "new", "finished", "finished"]
    assert found[1].folder == "runs/base-5ca9e3/seed1" and found[1].values["seed"] == 1
    assert status.table(found).split()[:3] == ["data.p_bursty", "seed", "state"]

    path = bucket / "sweep/sweeps/p_bursty.json"
    manifest = files.read_json(path)
    files.write_json(path, manifest | {"dropped": [point["label"] for point in manifest["points"]]})
    assert [run.state for run in status.read(bucket / "sweep")] == ["dropped"] * 3


def test_a_folder_without_runs_is_an_error(tmp_path, capsys):
    assert helpers.call("status", f"--workdir={tmp_path}/absent") == 2
    assert "has no runs: it does not exist" in capsys.readouterr().err


def test_it_reads_every_format_without_the_heavy_libraries():
    script = (
        "import sys; from emergent_icl import cli; cli.run(['status', '--workdir', sys.argv[1]]); "
        "print({'jax', 'pandas', 'matplotlib', 'tensorflow'} & set(sys.modules))"
    )
    output, _ = helpers.finish(helpers.spawn(FIXTURES, command=[sys.executable, "-c", script]))
    assert output.count(" finished ") == len(list(FIXTURES.rglob("run.json")))
    assert output.endswith("set()\n")
