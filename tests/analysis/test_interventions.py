"""Hooks, scores by sequence, the initial weights and exports, on a loaded run."""

import dataclasses
import zipfile

import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl.analysis import heads
from emergent_icl.errors import UserError
from tests import helpers


@pytest.fixture(scope="module")
def run(tiny_run):
    return emergent_icl.load(tiny_run)


def test_patching_an_activation_carries_another_sequences_answer(run):
    first, second = run.sample("icl", 70), run.sample("iwl", 70)  # More than one call's worth.
    kept = run.activations(first)
    patched = run.logits(second, hooks={"layer0/output": lambda _: kept["layer0/output"]})
    np.testing.assert_allclose(patched, kept["logits"], atol=1e-5)
    assert not np.allclose(patched, run.logits(second), atol=1e-3)


def test_a_hook_on_the_encoders_input_equals_other_items(run):
    shown, pixels = run.sample("icl", 20), run._weights.norms["statistics"]
    hooks = {"encoder/input": lambda x: x.at[:, -1].set(-pixels["mean"] / pixels["std"])}
    blanked = dataclasses.replace(
        shown, items=shown.items * (np.arange(9) < 8)[:, None, None, None]
    )
    np.testing.assert_allclose(run.logits(shown, hooks=hooks), run.logits(blanked), atol=1e-4)
    loss = run.evaluate("icl", hooks=hooks)["icl/loss"]
    assert loss == pytest.approx(run.score(blanked)["loss"].mean(), rel=1e-4)
    assert loss != pytest.approx(run.evaluate("icl")["icl/loss"], rel=1e-3)


def test_the_inputs_of_keys_and_values_are_hooked_apart(run):
    shown, names = run.sample("icl", 20), ["layer1/key", "layer1/value", "layer1/key_input"]
    plain = run.activations(shown, names=[*names, "layer0/output"])
    np.testing.assert_array_equal(plain["layer1/key_input"], plain["layer0/output"])
    moved = run.activations(shown, names=names, hooks={names[2]: lambda x: x[:, ::-1]})
    np.testing.assert_allclose(moved[names[0]], plain[names[0]][:, :, ::-1], atol=1e-5)
    np.testing.assert_allclose(moved[names[1]], plain[names[1]], atol=1e-5)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"layer0/head": lambda x: x}, "no activation 'layer0/head'. Did you mean layer0/heads"),
        ({"final": lambda x: None}, "must return the activation's replacement"),
        ({"final": lambda x: x[..., :3]}, r"returned shape \[20, 17, 3\], not \[20, 17, 8\]"),
        ({"final": 0}, "must map activations' names to functions"),
    ],
)
def test_a_hook_that_would_do_nothing_or_does_not_fit_is_refused(run, hooks, message):
    with pytest.raises(UserError, match=message):
        run.evaluate("icl", hooks=hooks)


def test_scores_by_sequence_average_to_the_metrics_and_carry_ranks(run):
    for name in ("icl", "iwl"):
        table, metrics = run.score(name), run.evaluate(name)
        for column in ("accuracy", "loss", "from_context"):
            assert table[column].mean() == pytest.approx(metrics[f"{name}/{column}"])
        own = run.score(run.sample(name, 20))
        np.testing.assert_allclose(
            own[["accuracy", "loss"]], table[["accuracy", "loss"]], atol=1e-5
        )
        assert table["rank"].isna().all() == (name == "icl")
    assert (table["rank"] == 32 - table["label"]).all()  # Labels run from the rarest upward.
    assert run.plot_ranks("iwl").axes[0].get_xscale() == "log"
    with pytest.raises(UserError, match="none has a rank"):
        run.plot_ranks("icl")


def test_every_route_says_when_queries_are_copies(run, capsys):
    assert "icl/copied_queries" not in run.evaluate("icl")
    assert run.evaluate("icl", exemplars=1)["icl/copied_queries"] == 1
    assert "In 100% of the icl sequences" in capsys.readouterr().err
    for table in (run.score("icl", exemplars=1), run.score(run.sample("icl", 20, exemplars=1))):
        assert table["copied_queries"].all()


def test_step_0_has_the_initial_weights(run):
    expected = helpers.setup(run.config).programs[0].initial_state().weights.params
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), run.at(0).params, expected
    )
    assert run.at(0).evaluate("iwl")["step"] == 0


def test_an_export_is_one_file_of_weights_that_load_opens(run, tiny_run, tmp_path):
    path = tmp_path / "weights.npz"
    assert helpers.call("export", f"--workdir={tiny_run}", "--step=4", f"--output={path}") == 0
    exported = emergent_icl.load(path)
    assert exported.steps == [4] and exported.evaluate() == run.at(4).evaluate()
    assert exported.metrics.equals(run.metrics) and exported.config == run.config
    assert not any("optimizer" in name for name in zipfile.ZipFile(path).namelist())
    path.write_bytes(path.read_bytes()[:-100])
    for mistake in (emergent_icl.load, run.export):  # It may be a user's other file.
        with pytest.raises(UserError, match="not a whole file of weights"):
            mistake(path)


def test_hooks_see_the_same_batch_on_an_evaluator_and_on_its_samples(run):
    hooks = {
        "items": lambda x, view: x * (view.batch.keys[:, :1] % 3 + view.batch.exemplars)[..., None]
    }
    losses = [run.score(what, hooks=hooks)["loss"] for what in ("icl", run.sample("icl", 20))]
    np.testing.assert_allclose(*losses, atol=1e-4)


def test_a_users_own_samples_may_be_bytes_and_must_fit(run):
    shown = run.sample("iwl", 20)
    pixels = np.rint(255 * shown.items).astype(np.uint8)
    own = emergent_icl.Samples(pixels, shown.labels.tolist(), shown.classes)
    np.testing.assert_allclose(run.score(own)["loss"], run.score("iwl")["loss"], atol=1e-4)
    with pytest.raises(UserError, match=r"items of shape \[6, 6, 1\], not \[6, 6\]"):
        run.logits(dataclasses.replace(own, items=pixels[..., 0]))
    with pytest.raises(UserError, match="scored as they are"):
        run.score(own, noise=1.0)


def test_heads_go_by_their_layers_number():
    outputs = {f"layer{n}/heads": np.full((5, 2, 3, 4), n) for n in (1, 3)}
    ((name, hook),) = heads.ablation([(1, 1)], outputs).items()
    assert name == "layer1/heads" and hook(np.zeros((1, 2, 3, 4)))[0, :, 0, 0].tolist() == [0, 1]
