import json
import sys

import numpy as np
import pytest

from tests import helpers


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.data.p_bursty=1.5", "data.p_bursty=1.5 must be between 0 and 1"),
        ("--config.data.p_bursty=nan", "data.p_bursty=nan"),
        ("--config.model.heads=3", "model.width=8 must be a multiple of model.heads=3"),
        ("--config.data.p_burst=1", "no setting data.p_burst. Did you mean data.p_bursty?"),
        ("--config.steps=1e3", "steps"),
        ("--config.steps=0", "steps=0 must be between 1 and"),
        ("--workdr=x", "no flag --workdr. Did you mean workdir?"),
        ("--noconfig.data.augmen", "no setting data.augmen. Did you mean data.augment?"),
        ("--config.steps 5 stray", "Unexpected argument stray"),
        ("--config=quik", "neither a file nor a shipped config"),
        ("--config.data.source=omniglot --config.data.path=nowhere", "nowhere does not exist"),
        ("--config.data.path=nowhere", "data.path=nowhere does nothing"),
        ("--config.data.source=mnist", "Choose from: omniglot"),
        ("--config.data.holdout_classes=8", "Raise data.holdout_classes=8"),
        ("--config.data.shots=5", "does not fit in data.context_length=8"),
        ("--config.data.burst_pattern=5,5", "add up to at most"),
        ("--config.evaluators=icl,iwl_holdout", "labels that are never trained"),
        ("--config.data.mix=(('icl','holdout',0.1),)", "data.mix's pool='holdout'"),
        ("--config.data.num_labels=4 --config.data.labels_per_class=2", "Use one"),
        ("--config.model.joined_tokens --config.context_loss=0.5", "reward copying"),
        ("--config.model.core=lstm --config.model.attention_only", "needs model.core=transformer"),
        ("--config.data.exact_repeats --config.data.exemplars=1", "does nothing"),
        ("--config.data.source=symbols", "data.image_size=6 does nothing"),
        (
            "--config.optimizer.weight_decay=1 --config.optimizer.decay_modules=head",
            "nothing would",
        ),
        (
            "--config.data.zipf_exponent=1 --config.data.p_bursty=1 --config.data.bursty_pool=rare",
            "needs training sequences from the zipf pool",
        ),
        ("--coordinator=127.0.0.1:1", "Give all of"),
    ],
)
def test_an_impossible_setting_is_refused_before_training(tmp_path, capsys, flags, message):
    assert helpers.call("train", *helpers.flags(), f"--workdir={tmp_path}/run", *flags.split()) == 2
    errors = capsys.readouterr().err
    assert message in errors and len(errors) < 400
    assert not (tmp_path / "run").exists()


def test_more_classes_than_the_source_has(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).random((6, 5, 6, 6)))
    flags = helpers.flags({"data.source": "array", "data.path": tmp_path / "a.npy"})
    assert helpers.call("train", *flags, f"--workdir={tmp_path}/run") == 2
    assert "data.num_classes=32 is too many" in (errors := capsys.readouterr().err)
    assert "at most 24" in errors


def test_evaluate_prints_a_line_of_the_metrics(tiny_run, capsys):
    assert helpers.call("evaluate", f"--workdir={tiny_run}", "--step=4", "--json") == 0
    assert json.loads(capsys.readouterr().out) == helpers.metrics(tiny_run)[1]


def test_sample_writes_indices_and_pictures(tmp_path):
    for name, count in (("a.npz", 1500), ("a.png", 1)):
        flags = [f"--count={count}", f"--output={tmp_path}/{name}", "--sequences=icl"]
        assert helpers.call("sample", *helpers.flags(), *flags) == 0
    saved = np.load(tmp_path / "a.npz")
    assert {key: saved[key].shape for key in saved} == dict.fromkeys(
        ("classes", "exemplars", "labels"), (1500, 9)
    )
    assert {len(set(labels)) for labels in saved["labels"]} == {2}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_help_needs_no_jax_and_report_no_tensorflow(tmp_path):
    script = (
        "import sys; from emergent_icl import cli; cli.run(['--help']); "
        "print('jax' in sys.modules); cli.run(['train', '--help']); "
        "cli.run(['report', '--workdir=.']); "
        "print('tensorflow' in sys.modules)"
    )
    output, _ = helpers.finish(helpers.spawn(script, command=[sys.executable, "-c"], cwd=tmp_path))
    assert "data.p_bursty" in output and output.split().count("False") == 2


def test_the_demo_shows_both_kinds_of_learning(tmp_path):
    output, _ = helpers.finish(helpers.spawn("demo", cwd=tmp_path, env=helpers.OPTIMISED))
    with_bursts, without, _ = output.splitlines()
    assert "learned to read its context" in with_bursts and "memorised instead" in without
    assert (tmp_path / "runs/demo/curves.png").read_bytes().startswith(b"\x89PNG")
