import tracemalloc

import numpy as np
import pytest

import emergent_icl
from emergent_icl.tasks import regression
from tests import helpers
from tests.tokens import common

TINY = {"steps": 4, "batch_size": 4, "eval_every": 2, "eval_sequences": 40, "checkpoint_every": 2}
TINY |= {"model.width": 8, "model.layers": 1, "data.tasks": 5, "data.zipf_exponent": 1.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = emergent_icl.get_config("regression", TINY | {"stages": ((2, "data.tasks", 0),)})
    return helpers.train(config, tmp_path_factory.mktemp("regression")).directory.path


def test_the_pool_is_zipfian_and_fresh_tasks_are_outside_it():
    task = common.task("regression", tasks=4, zipf_exponent=1.0, noise=0.3)
    batch = common.drawn(task, "regression", 20_000)
    ranks = batch.rank.astype(int)
    np.testing.assert_allclose(np.bincount(ranks)[1:] / 20_000, [0.48, 0.24, 0.16, 0.12], atol=0.01)
    noise = batch.y - np.einsum("ntk,nk->nt", batch.x, task.pool[ranks - 1])
    assert noise.std() == pytest.approx(0.3, rel=0.01)
    fresh = common.drawn(task, "fresh", 20_000)
    assert fresh.y.var() == pytest.approx(4 + 0.3**2, rel=0.03) and np.isnan(fresh.rank).all()


@pytest.mark.parametrize(("points", "dimensions"), [(6, 40), (40, 12), (40, 3)])
@pytest.mark.parametrize("variance", [1e-9, 0.25])
def test_ridge_is_exact_at_any_shape(points, dimensions, variance, monkeypatch):
    monkeypatch.setattr(regression, "_MAX_RIDGE_VALUES", 500)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, points, dimensions))
    y = (x @ rng.normal(size=dimensions)) + rng.normal(0, variance**0.5, x.shape[:2])
    predicted = regression.ridge(x, y, variance)
    for row, place in np.ndindex(y.shape):
        padded = np.vstack([x[row, :place], variance**0.5 * np.eye(dimensions)])
        weights = np.linalg.lstsq(padded, np.pad(y[row, :place], (0, dimensions)), rcond=None)[0]
        assert predicted[row, place] == pytest.approx(weights @ x[row, place], abs=1e-4)


def test_ridge_in_many_dimensions_needs_little_memory():
    x = np.random.default_rng(0).normal(size=(500, 21, 256)).astype(np.float32)
    tracemalloc.start()
    regression.ridge(x, x[..., 0], 0.25)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30e6  # A matrix of 256 by 256 for each sequence would be 262 MB.


def test_a_pool_too_large_to_weigh_is_refused_by_its_setting():
    task = common.task("regression", tasks=10_000_000)
    with pytest.raises(emergent_icl.UserError, match="data.tasks=10000000 is too many"):
        common.drawn(task, "fresh", 2_000)


def test_each_predictor_is_exact_and_sees_only_the_points_before(monkeypatch):
    monkeypatch.setattr(regression, "_MAX_VALUES", 60)
    task = common.task("regression", tasks=3, zipf_exponent=1.0)
    batch = common.drawn(task, "fresh", 5)
    for row, place in np.ndindex(batch.y.shape):
        x, y, query = batch.x[row, :place], batch.y[row, :place], batch.x[row, place]
        weights = np.linalg.solve(x.T @ x + 0.25 * np.eye(4), x.T @ y)
        assert batch.ridge[row, place] == pytest.approx(weights @ query, abs=1e-4)
        odds = [np.exp(-np.square(x @ w - y).sum() / 0.5) / r for r, w in enumerate(task.pool, 1)]
        mean = np.average(task.pool, 0, odds)
        assert batch.pool[row, place] == pytest.approx(mean @ query, abs=1e-4)


def test_no_prediction_sees_its_own_answer(folder):
    run = emergent_icl.load(folder)
    shown = run.sample("fresh", 3)
    y = shown.batch.y.copy()
    y[:, 4] += 1
    moved = run.logits(type(shown)(shown.batch.replace(y=y))) != run.logits(shown)
    assert moved.tolist() == [[False] * 5 + [True] * 4] * 3


def test_the_common_tools_need_no_code_of_their_own(folder, capsys):
    run = emergent_icl.load(folder)
    last = run.metrics.iloc[-1].to_dict()
    assert run.evaluate() == last
    measures = "loss query_loss loss@ridge loss@pool distance.ridge distance.pool"
    assert {key[6:] for key in last if key.startswith("fresh/")} == set(measures.split())
    blank = run.evaluate("fresh", hooks={"logits": lambda x: 0 * x})
    shown = run.sample("fresh", 40)
    assert blank["fresh/loss"] == pytest.approx(np.square(shown.batch.y).mean())
    assert run.score(shown)["loss"].mean() == pytest.approx(last["fresh/loss"])
    assert float(run.loss(run.params, shown)) == pytest.approx(last["fresh/loss"])
    assert run.attribute(shown)["attribution"].sum() == pytest.approx(
        (run.logits(shown) * shown.batch.y).mean(), 1e-3
    )
    few = run.sample(count=2)
    for figure in (few, run.plot_attention(few), run.plot_head_scores(few), run.plot_ranks()):
        assert figure._repr_png_().startswith(b"\x89PNG")
    assert helpers.call("report", f"--workdir={folder}") == 0
    assert "regression #" in (folder / "report/runs.csv").read_text()


def test_linear_attention_reaches_the_closed_form(tmp_path):
    changes = {"data.dimensions": 3, "data.context_length": 6, "model.width": 12, "steps": 1_000}
    changes |= {"optimizer.decay_steps": 1_000, "optimizer.learning_rate": 1e-2}
    run = common.train(emergent_icl.get_config("linear_attention", changes), tmp_path)
    assert run.metrics["fresh/loss"].iloc[-1] == pytest.approx(3 * 4 / (6 + 3 + 1), rel=0.05)
