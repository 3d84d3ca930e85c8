"""Gradients, patching and attribution on a loaded run."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import emergent_icl
from emergent_icl import UserError
from tests import helpers
from tests.tokens import common


@pytest.fixture(scope="module", params=["pairs", "tokens"])
def run(request, tiny_run, tmp_path_factory):
    if request.param == "pairs":
        return emergent_icl.load(tiny_run)
    config = common.tiny("recall", {"model.heads": 2, "evaluators": ("icl", "recall")})
    return common.train(config, tmp_path_factory.mktemp("recall"))


@pytest.fixture(scope="module")
def pair(run):
    return run.sample("icl", 6), run.sample(run.config.evaluators[1], 6)


def mean(values, shown):
    """A token task counts the predictions that it scores."""
    return values[shown.batch.scored].mean() if "scored" in shown.batch else values.mean()


def test_attributions_sum_to_the_logit_and_match_a_head_taken_out(run, pair):
    shown = pair[0]
    logits, batch = run.logits(shown), shown.batch
    if "scored" in batch:
        right = np.take_along_axis(logits, batch.targets[..., None], -1)[batch.scored]
    else:
        right = logits[np.arange(6), batch.labels[:, -1]]
    table = run.attribute(shown)
    assert table["attribution"].sum() == pytest.approx(right.mean(), abs=1e-4)
    assert (table["part"] == "head").sum() == 4

    # Taking away a little of the last head lowers the logit by as much of its attribution, once
    # the final norm's scale is held.
    whole = run.activations(shown)
    norm = run.params["final_norm"]

    def held(_, view):
        x, scale = view.activations["layer1/output"], whole["layer1/output"].var(-1, keepdims=True)
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(scale + 1e-5) * norm["scale"] + norm["offset"]

    hooks = {"layer1/heads": lambda x: x.at[:, 1].set(0), "final": held}
    hooks |= {name: lambda _, x=x: x for name, x in whole.items() if name == "layer1/mlp"}
    lost = mean((logits - run.logits(shown, hooks=hooks))[..., 3], shown)
    table = run.attribute(shown, lambda outputs: outputs[..., 3]).set_index(["layer", "head"])
    assert table["attribution"][1, 1] == pytest.approx(lost, abs=1e-4)
    with pytest.raises(UserError, match="needs a linear metric"):
        run.attribute(shown, lambda outputs: outputs**2)


def test_patching_everything_gives_the_source_and_a_cell_what_a_hook_does(run, pair):
    def metric(outputs):
        return outputs[..., 1]

    source, target = pair
    (everything,) = run.patch(source, target, "output", (), metric).itertuples()
    assert everything.metric == pytest.approx(mean(metric(run.logits(source)), source), abs=1e-5)
    assert everything.recovered == pytest.approx(1, abs=1e-3)
    table = run.patch(source, target, by=("layer", "head", "token"), metric=metric)
    kept = run.activations(source)["layer0/heads"]
    hooks = [("layer0/heads", lambda x: x.at[:, 1, 3].set(kept[:, 1, 3]))]
    found = table.set_index(["layer", "head", "token"])["metric"][0, 1, 3]
    assert found == pytest.approx(mean(metric(run.logits(target, hooks=hooks)), source), abs=1e-6)
    for shown in (table, run.patch(source, target, "tokens", "token"), run.attribute(source)):
        assert emergent_icl.heat_map(shown)._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="some of: layer, token"):
        run.patch(source, target, "output")


def test_the_loss_is_that_of_evaluate_under_any_parameters(run, pair):
    halfway = jax.tree.map(lambda a, b: (a + b) / 2, run.params, run.at(0).params)
    for params in (run.params, halfway):
        scores = run.with_params(params).score(pair[0])
        assert float(run.loss(params, pair[0])) == pytest.approx(scores["loss"].mean(), rel=1e-5)
    assert "train/loss" not in run.with_params(halfway).evaluate()
    with pytest.raises(UserError, match="names and shapes"):
        run.with_params({})


def test_derivatives_through_the_resnet_agree_with_finite_differences(tmp_path, short_resnet):
    changes = {"model.encoder": "resnet", "model.layers": 1, "steps": 1, "batch_size": 2}
    helpers.train(helpers.tiny(changes | {"evaluators": ()}), tmp_path)
    run = emergent_icl.load(tmp_path)
    shown, rng = run.sample("iwl", 2), np.random.default_rng(0)
    with jax.enable_x64():
        flat, unravel = ravel_pytree(jax.tree.map(np.float64, (run.params, shown.items)))
        flat, direction = flat + 0.01 * rng.normal(size=flat.shape), rng.normal(size=flat.shape)

        def loss(distance):
            params, items = unravel(flat + distance * direction)
            return run.loss(params, dataclasses.replace(shown, items=items))

        at = jax.jit(lambda d: jax.jvp(jax.value_and_grad(loss), (d,), (1.0,)))
        (_, slope), (_, curvature) = at(0.0)
        differences = (np.array(at(1e-8)[0]) - np.array(at(-1e-8)[0])) / 2e-8
        np.testing.assert_allclose([slope, curvature], differences, rtol=1e-3)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda x: x.mean(1), "needs every axis"),
        (lambda x: x[0], "needs every axis"),
        (lambda x: x.at[:, 2].set(0), "layer0/heads has an index that is out of range"),
        (lambda x: (2 * x).at[:, np.array([0, -3])].multiply(0), "out of range"),
    ],
)
def test_a_hook_that_misses_an_axis_or_a_head_is_refused(tiny_run, hook, message):
    run = emergent_icl.load(tiny_run)
    with pytest.raises(UserError, match=message):
        run.logits(run.sample("icl", 2), hooks={"layer0/heads": hook})
    assert not jax.numpy.zeros(2).at[5].set(1).any()  # Outside a hook, JAX is as it was.


def test_head_scores_take_hooks(tiny_run):
    run = emergent_icl.load(tiny_run)
    hooks = {"layer0/attention": lambda x: np.eye(17, k=-1)[None, None]}
    assert run.head_scores(hooks=hooks)["previous_token"].round(2).tolist()[:2] == [0.83, 0.83]


def test_an_export_never_replaces_a_runs_initial_weights(tiny_run):
    with pytest.raises(UserError, match="holds the initial weights"):
        emergent_icl.load(tiny_run).export(tiny_run / "initial.npz")
