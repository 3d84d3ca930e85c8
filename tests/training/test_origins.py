import shutil

import numpy as np
import pytest

import emergent_icl
from emergent_icl.errors import UserError
from emergent_icl.runs import arrays
from emergent_icl.training import warm_start
from tests import helpers
from tests.helpers import tiny, train


def inherit(changes):
    model = helpers.setup(tiny(changes)).model
    return warm_start.inherit(model, arrays.zeros(model.layout.shapes))


def test_a_frozen_encoder_under_a_new_core(tiny_run, tmp_path):
    parent = shutil.copytree(tiny_run, tmp_path / "parent")
    changes = {"init_from": parent, "init_step": 4, "init_modules": ("encoder",), "seed": 1}
    changes |= {"optimizer.frozen": ("encoder",), "model.core": "gru", "steps": 2}
    train(tiny(changes), tmp_path / "child")
    shutil.rmtree(parent)
    train(tiny(changes | {"steps": 4}), tmp_path / "child")  # Resuming needs no parent.
    child, theirs = emergent_icl.load(tmp_path / "child"), emergent_icl.load(tiny_run, 4).params
    np.testing.assert_equal(child.params["encoder/linear"], theirs["encoder/linear"])
    tables = [p["labels"]["embedding"] for p in (theirs, child.at(0).params, child.params)]
    assert len({table.tobytes() for table in tables}) == 3
    origin = {key: child.origin[key] for key in ("path", "step", "modules")}
    assert origin == {"path": str(parent), "step": 4, "modules": ["encoder"]}


def test_everything_is_taken_from_the_latest_step_of_a_run_or_from_its_export(tiny_run, tmp_path):
    run = emergent_icl.load(tiny_run)
    run.export(tmp_path / "a.npz")
    for source in (tiny_run, tmp_path / "a.npz"):
        weights, origin = inherit({"init_from": source, "data.p_bursty": 0.0})
        np.testing.assert_equal(weights.params, run.params)
        assert origin["step"] == 6 and weights.norms["statistics"]["std"] > 0
    np.testing.assert_equal(
        inherit({"init_from": tiny_run, "init_step": 0})[0].params, run.at(0).params
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 16}, r"has shape \[8\] there and \[16\] here"),
        ({"model.heads": 4}, "model.heads is 2 there and 4 here"),
        ({"model.biases": False, "init_modules": ("mlp",)}, "model.biases is True there"),
        ({"model.norms": False, "init_modules": ("attention",)}, "model.norms is True there"),
        ({"model.layers": 3}, "it has no layer2"),
        ({"model.layers": 1}, "this model has no weights/params/layer1"),
        ({"data.standardize": False}, "data.standardize is True there"),
        ({"init_modules": ("recurrent",)}, "this model has no recurrent"),
        ({"init_step": 3}, "no checkpoint at step 3"),
        ({"data.split_seed": 1}, "labels mean other classes: data.split_seed is 0 there"),
        ({"data.num_classes": 16, "data.labels_per_class": 2}, "labels mean other classes"),
        (
            {"data.holdout_classes": 40, "init_modules": ("encoder",)},
            "trained on 2 of this run's holdout characters: data.holdout_classes is 24 there",
        ),
    ],
)
def test_a_mismatch_is_refused_by_name(tiny_run, changes, message):
    with pytest.raises(UserError, match=f"Cannot start from init_from.*{message}"):
        inherit({"init_from": tiny_run} | changes)


def test_a_holdout_set_that_any_ancestor_trained_on_is_refused_by_content(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(80, 5, 4))
    for name, part in {"a": vectors[:40], "b": vectors[40:], "reordered": vectors[39::-1]}.items():
        np.save(tmp_path / f"{name}.npy", part)

    def on(name, parent=""):
        data = {"data.source": "array", "data.path": tmp_path / f"{name}.npy", "steps": 1}
        data |= {"data.augment": False, "data.holdout_classes": 8, "evaluators": ()}
        return data | ({"init_from": tmp_path / parent, "init_modules": ("mlp",)} if parent else {})

    train(tiny(on("a")), tmp_path / "first")
    train(tiny(on("b", "first")), tmp_path / "second")
    assert inherit(on("a", "second"))[1]["step"] == 1
    with pytest.raises(UserError, match="of this run's holdout characters"):
        inherit(on("reordered", "second"))
