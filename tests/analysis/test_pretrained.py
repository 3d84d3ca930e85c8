"""The weights that ship with the package."""

import json

import numpy as np
import pytest

import emergent_icl
from emergent_icl import settings
from emergent_icl.cli import launching
from tests import helpers


@pytest.fixture(scope="module")
def run():
    return emergent_icl.pretrained("paper")


def test_they_are_of_the_papers_config_and_small(run):
    changed = settings.differences(emergent_icl.get_config("paper"), run.config)
    assert set(changed) == {"eval_every", "checkpoint_every", "evaluators"}
    assert sum(a.size for module in run.params.values() for a in module.values()) == 831_479
    assert run.step == run.metrics["step"].max() >= 20_000
    (file,) = (helpers.ROOT / "emergent_icl/weights").iterdir()
    assert file.stat().st_size < 4_000_000


def test_they_score_on_omniglot_as_they_did_in_training(run, omniglot_zips):
    flags = ["--workdir=pretrained:paper", "--evaluators=icl", "--json"]
    flags.append(f"--data_path={omniglot_zips}")
    output, _ = helpers.finish(helpers.spawn("evaluate", *flags, env=helpers.OPTIMISED))
    scored, recorded = json.loads(output), run.metrics.iloc[-1]
    assert scored["icl/accuracy"] == pytest.approx(recorded["icl/accuracy"], abs=0.003)
    assert scored["icl/loss"] == pytest.approx(recorded["icl/loss"], rel=1e-3)
    assert scored["icl/accuracy"] > 0.8


def test_their_encoder_can_be_frozen_under_a_new_core(run, omniglot_zips, tmp_path):
    changes = {"init_from": "pretrained:paper", "init_modules": ("encoder",), "steps": 2}
    changes |= {"optimizer.frozen": ("encoder",), "model.core": "rnn", "model.layers": 1}
    changes |= {"data.path": omniglot_zips, "evaluators": ("icl",), "eval_sequences": 4}
    helpers.train(emergent_icl.get_config("small", changes), tmp_path)
    heir = emergent_icl.load(tmp_path)
    encoder = {name: module for name, module in heir.params.items() if name.startswith("encoder")}
    assert sum(a.size for module in encoder.values() for a in module.values()) == 22_176
    np.testing.assert_equal(encoder, {name: run.params[name] for name in encoder})
    assert (heir.origin["path"], heir.origin["step"]) == ("pretrained:paper", run.step)


def test_an_unknown_name_gets_the_choices():
    with pytest.raises(emergent_icl.UserError, match="Choose from: paper"):
        emergent_icl.pretrained("quick")


def test_their_name_is_never_taken_for_a_folder(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert list(emergent_icl.table("pretrained:paper")["step"]) == list(run.metrics["step"])
    job = launching.job_of(
        ["train", "--config=paper", "--workdir=gs://b/r", "--config.init_from=pretrained:paper"]
    )
    assert not job.shipped and "--config.init_from=pretrained:paper" in job.arguments
    grid = ["sweep", *helpers.flags(), "--grid=data.p_bursty=0,1"]
    for command in (["train", *helpers.flags()], grid, ["report"]):
        assert helpers.call(*command, "--workdir=pretrained:paper") == 2
        assert "write ./pretrained:paper" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
