import shutil

import numpy as np
import pytest

import emergent_icl
from emergent_icl.errors import UserError
from emergent_icl.runs import arrays
from emergent_icl.tasks import draws
from emergent_icl.training.step import Call
from tests import helpers
from tests.helpers import tiny, train

LATER = {"data.p_bursty": 0.0, "data.noise": 0.5, "optimizer.learning_rate": 0.1}


def after(step, changes):
    return {"stages": tuple((step, key, value) for key, value in changes.items())}


def test_a_stage_begins_at_its_step_and_leaves_the_evaluators_alone(tiny_run, tmp_path):
    train(tiny(after(3, LATER) | {"checkpoint_every": 1}), tmp_path)
    np.testing.assert_equal(helpers.saved(tmp_path, 2), helpers.saved(tiny_run, 2))
    for step, config in ((3, tiny()), (4, tiny(LATER))):
        setup = helpers.setup(config)
        programs = setup.stage(1)
        state = arrays.fill(setup.state_shapes(0), helpers.saved(tmp_path, step - 1), "")
        block = draws.training_block(programs.model.task, 0)
        expected = programs.advance(
            state, programs.constants(step - 1, step), block, Call(1, False)
        )
        found = helpers.saved(tmp_path, step)["optimizer/direction/mu/labels/embedding"]
        np.testing.assert_allclose(
            found, expected.optimizer["direction"].mu["labels"]["embedding"], atol=1e-6
        )
        found = helpers.saved(tmp_path, step)["weights/params/head/bias"]
        np.testing.assert_allclose(found, expected.weights.params["head"]["bias"], atol=1e-5)
    run = emergent_icl.load(tmp_path)
    assert run.evaluate() == helpers.metrics(tmp_path)[-1] == run.evaluate(noise=0.0)
    before, now = (r.sample("train", 50).classes for r in (run.at(3), run))
    bursts = [((c[:, :-1] == c[:, -1:]).sum(1) >= 3).mean() for c in (before, now)]
    assert bursts[0] > 0.7 and bursts[1] < 0.1
    dotted = [line for line in run.plot_curves().axes[0].lines if line.get_linestyle() == ":"]
    assert [line.get_xdata()[0] for line in dotted] == [3]


def test_a_stage_added_at_the_end_extends_a_run_to_what_one_with_it_gives(tiny_run, tmp_path):
    changes = after(6, {"optimizer.name": "momentum", "optimizer.frozen": ("mlp",)})
    extended = shutil.copytree(tiny_run, tmp_path / "extended")
    train(tiny(changes | {"steps": 8}), extended)
    train(tiny(changes | {"steps": 10}), extended)
    train(tiny(changes | {"steps": 10}), tmp_path / "whole")
    helpers.assert_same_run(extended, tmp_path / "whole")
    before, later = helpers.saved(extended, 6), helpers.saved(extended)
    for name in (name for name in later if name.startswith("weights/params") and "key" not in name):
        assert np.array_equal(before[name], later[name]) == ("mlp" in name), name
    with pytest.raises(UserError, match="another config:\n  stages"):
        train(tiny(after(9, LATER) | {"steps": 12}), extended)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((4, "data.p_bursty", 0.0), "must hold .step, key, value. triples"),
        (((0, "data.p_bursty", 0.0),), "with steps from 1"),
        (((4, "data.p_burst", 0.0),), "Did you mean data.p_bursty"),
        (((4, "data.p_bursty", "0"),), "must be of type float"),
        (((4, "model.width", 16),), "A stage cannot change model.width"),
        (((4, "data.noise", 0.1), (4, "data.noise", 0.2)), "twice at step 4"),
        (((4, "data.context_length", 2),), "The stage at step 4: data.burst_pattern"),
        (((4, "data.exemplars", 2),), "would change the items"),  # Glyphs are drawn to order.
    ],
)
def test_a_stage_that_cannot_work_is_refused_before_training(tmp_path, stages, message):
    with pytest.raises(UserError, match=message):
        emergent_icl.Experiment(tiny({"stages": stages}), tmp_path / "run")


def test_a_thawed_module_takes_a_first_step_of_the_rate(tmp_path):
    thaw = {"optimizer.frozen": ("mlp",), "steps": 101, "eval_every": 200, "checkpoint_every": 100}
    train(tiny(thaw | after(100, {"optimizer.frozen": ()}) | {"evaluators": ()}), tmp_path)
    before, later = (
        helpers.saved(tmp_path, s)["weights/params/layer0/mlp_in/weight"] for s in (100, 101)
    )
    assert np.median(np.abs(later - before)) == pytest.approx(2e-3, rel=0.01)
