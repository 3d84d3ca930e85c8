"""Every release must open and resume the runs in tests/fixtures. Never rewrite one."""

import shutil

import chex
import pytest

import emergent_icl
from emergent_icl.runs import checkpoints, directory
from emergent_icl.storage import files
from tests import helpers

FIXTURES = helpers.ROOT / "tests/fixtures"


def test_the_current_format_has_a_fixture():
    assert (FIXTURES / f"format{directory.FORMAT}/run.json").exists()


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format*")), ids=lambda path: path.name)
def test_an_old_run_opens_scores_and_resumes_as_it_did(fixture, tmp_path):
    copy, written = shutil.copytree(fixture, tmp_path / "run"), helpers.metrics(fixture)
    expected = [pytest.approx(row, rel=1e-3) for row in written]
    run = emergent_icl.load(copy)
    assert run.steps == [2, 4] and run.evaluate() == expected[-1]
    initial = helpers.setup(run.config).stage(1).initial_state().weights
    chex.assert_trees_all_close(run.at(0).params, initial.params, atol=1e-6)
    assert run.plot_curves().axes
    files.remove(checkpoints.paths(directory.RunDir.at(copy).checkpoints)[4])
    helpers.train(emergent_icl.get_config(copy / "config.json", {"steps": 6}), copy)
    resumed = helpers.metrics(copy)
    assert resumed[:2] == expected and [row["step"] for row in resumed] == [2, 4, 6]
