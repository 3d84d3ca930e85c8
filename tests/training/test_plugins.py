"""Users' hooks, losses, metrics and callbacks in training, and edits to their code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emergent_icl
from emergent_icl import settings
from emergent_icl.errors import UserError
from emergent_icl.runs import identity
from emergent_icl.training import configs
from tests import helpers
from tests.helpers import tiny, train

PLUGIN = """
import jax.numpy as jnp, numpy as np
import emergent_icl
from emergent_icl.data import bank, kinds, sources
from emergent_icl.models import network

def recent(rng, task, pool, count):
    classes = pool.distinct(rng, count, task.length)
    classes[:, -2] = classes[:, -1]
    return task.complete(rng, classes)

def scaled(config, mode, tokens, rows):
    return network.CORES["transformer"](config, mode, tokens * np.arange(8.0), rows)

def late(x, view):
    return jnp.where(view.step < 3, x, 0)

kinds.KINDS["recent"] = kinds.Kind(recent)
kinds.KINDS["probe"] = kinds.Kind(kinds.iwl)
sources.SOURCES["eye"] = lambda data: bank.Bank.of(np.eye(60)[:, None])
network.CORES["scaled"] = scaled
emergent_icl.HOOKS["late"] = {"layer0/heads": late}
emergent_icl.METRICS["top"] = lambda logits, targets, view: logits.max(-1)
"""
USES = {
    "data.source": "eye",
    "data.augment": False,
    "data.exemplars": 0,
    "data.mix": (("recent", "zipf", 0.1),),
    "evaluators": ("probe",),
    "model.core": "scaled",
    "model.layers": 1,
    "hooks": ("late",),
    "metrics": ("top",),
}


def prepared(folder, text):
    (folder / "own.py").write_text(text)
    configs.load_plugin(str(folder / "own.py"))
    return helpers.setup(tiny(USES))


def test_an_edit_counts_only_if_it_changes_what_is_computed(tmp_path):
    before = prepared(tmp_path, PLUGIN).record()

    def difference(text):
        after = prepared(tmp_path, text).record()
        change = identity.first_change(before["behaviour"], after["behaviour"])
        return identity.difference(before, after), change and change.part

    tidied = f'"""A study."""\n\n{PLUGIN}\nunused = 1  # A comment.'.replace("    ", "\t")
    tidied = tidied.replace("return jnp.where", "x.mean(); return jnp.where")
    assert difference(tidied.replace("late(", "after(").replace(": late", ": after")) == ("", None)
    for old, new, expected in [
        ("classes[:, -2]", "classes[:, -3]", ("code", "training sequences")),
        ("Kind(kinds.iwl)", "Kind(kinds.ciwl)", ("measures", None)),
        ("Kind(kinds.iwl)", "Kind(kinds.iwl, closed=True)", ("measures", None)),
        ("np.eye(60)", "np.tri(60)", ("data", "stored data")),
        ("np.arange(8.0)", "np.arange(1.0, 9)", ("code", "forward pass")),
        ("step < 3", "step < 4", ("code", "forward pass")),
        ("logits.max", "logits.min", ("measures", None)),
    ]:
        assert difference(PLUGIN.replace(old, new)) == expected, new


def test_a_hook_a_loss_a_metric_and_callbacks_in_one_run(tiny_run, tmp_path):
    def answer(logits, view):  # From step 3 it whispers the answer, in evaluation alone.
        hint = 1e3 * jax.nn.one_hot(view.batch.labels[:, -1], logits.shape[-1])
        return logits if view.training else logits + hint * (view.step >= 3)

    def shifted(logits, targets, view):
        return emergent_icl.LOSSES["task"](logits, targets, view) + view.config.shift

    emergent_icl.declare("shift", 0.0, "Added to the loss")
    emergent_icl.HOOKS["answer"] = {"logits": answer}
    emergent_icl.LOSSES["shifted"] = shifted
    emergent_icl.METRICS["label"] = lambda logits, targets, view: targets.astype(jnp.float32)
    seen = [], []
    emergent_icl.CALLBACKS["all"] = lambda row, experiment: seen[0].append(row)
    config = tiny({"hooks": ("answer",), "loss": "shifted", "metrics": ("label",), "shift": 5})
    emergent_icl.Experiment(config, tmp_path, False, [lambda row, _: seen[1].append(row)]).run()

    rows, plain = helpers.metrics(tmp_path), helpers.metrics(tiny_run)
    assert seen == (rows, rows)
    assert [row["iwl/accuracy"] for row in rows] == [plain[0]["iwl/accuracy"], 1, 1]
    assert rows[0]["train/loss"] == pytest.approx(plain[0]["train/loss"] + 5, rel=1e-4)
    run = emergent_icl.load(tmp_path)
    assert run.evaluate() == rows[-1]
    assert rows[-1]["iwl/label"] == pytest.approx(run.sample("iwl", 20).labels[:, -1].mean())

    emergent_icl.HOOKS["answer"] = {"logits": lambda logits: logits}  # As a notebook would.
    for use in (run.evaluate, lambda: run.logits(run.sample("iwl"))):
        with pytest.raises(UserError, match="its forward pass changed"):
            use()

    del settings.SETTINGS["shift"], emergent_icl.HOOKS["answer"]
    run = emergent_icl.load(tmp_path)
    assert run.config.shift == 5 and "label" in [ax.get_title() for ax in run.plot_curves().axes]
    with pytest.raises(UserError, match="needs --plugin=FILE"):
        run.evaluate()


def test_a_setting_that_a_run_left_at_its_default_is_not_needed_to_resume_it(tmp_path):
    emergent_icl.declare("data.unused", (1, 2), "")
    train(tiny({"steps": 2}), tmp_path)
    del settings.SETTINGS["data.unused"]
    assert (
        train(emergent_icl.get_config(tmp_path / "config.json", {"steps": 4}), tmp_path).step == 4
    )


def test_a_loss_of_the_wrong_shape_is_refused(tmp_path):
    emergent_icl.LOSSES["flat"] = lambda logits, targets, view: logits[:, 0, 0]
    with pytest.raises(UserError, match=r"a value for each target, \[4, 1\], not \[4\]"):
        train(tiny({"loss": "flat"}), tmp_path / "run")
    assert not (tmp_path / "run/config.json").exists()


def test_a_wrapped_transformer_keeps_its_head_analysis(tmp_path):
    prepared(tmp_path, PLUGIN)
    train(tiny({"model.core": "scaled", "steps": 1}), tmp_path / "run")
    run = emergent_icl.load(tmp_path / "run")
    assert len(run.head_scores(run.sample("icl", 4))) == 4
    assert not np.isclose(*(run.evaluate("icl", ablate=h)["icl/loss"] for h in ([], [(1, 0)])))
