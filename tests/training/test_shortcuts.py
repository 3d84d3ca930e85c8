"""What trains is what was written: a shortcut is taken only if it gives the plain numbers."""

import itertools
import shutil
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emergent_icl
from emergent_icl import UserError, tasks
from emergent_icl.models import cpu, ends, network, ops, positions, transformer
from emergent_icl.models.cpu import originals
from emergent_icl.tasks import streams
from tests import helpers
from tests.tokens import common

SMALL = {"model.layers": 1, "model.dropout": 0.0, "data.vocabulary": 5}


def shortcuts(config):
    return helpers.setup(config).checks.shortcuts()[0]


def uniform(rng, task, count):
    return streams.Sequences.shifted(rng.integers(task.size, size=(count, task.data.length + 1)))


def own_task(task, sampler=uniform):
    tasks.TASKS["own"] = streams.task_type(sampler, task=task)
    return common.tiny("markov", SMALL | {"task": "own", "evaluators": ("own",)})


@pytest.mark.parametrize("name", ["markov", "recall", "regression"])
def test_a_shipped_task_takes_every_shortcut(name):
    found = shortcuts(emergent_icl.get_config(name, {"eval_sequences": 4}))
    assert found.forms == cpu.FORMS and found.shares and found.pieces


def test_the_resnet_takes_every_form_and_shares_its_batch_but_is_not_cut_into_pieces(short_resnet):
    changes = {"model.encoder": "resnet", "data.image_size": 12, "model.layers": 1}
    found = shortcuts(helpers.tiny(changes | {"evaluators": ("icl",)}))
    assert found.forms == cpu.FORMS and found.shares and not found.pieces


@pytest.mark.parametrize(
    "extra",
    [
        lambda logits, view: 1e-5 * logits.mean(0).max(-1),
        lambda logits, view: logits.max(-1) / len(logits),
        lambda logits, view: logits.max(-1) * (np.arange(len(logits)) < 2)[:, None],
        lambda logits, view: jnp.where(view.step >= 3, logits.mean(0).max(-1), 0),
    ],
    ids=["a faint mean", "the size", "the place", "from step 3"],
)
def test_a_loss_that_looks_across_the_batch_sees_all_of_it(extra):
    emergent_icl.LOSSES["own"] = lambda z, y, view: view.task.loss(z, y) + extra(z, view)
    found = shortcuts(common.tiny("markov", SMALL | {"loss": "own"}))
    assert found.forms == cpu.FORMS and not found.shares and not found.pieces


def test_a_layer_that_only_records_its_batch_sees_all_of_it():
    def core(model, mode, x, rows):
        hk.get_state("mean", (model.width,), init=jnp.zeros)
        hk.set_state("mean", x.mean((0, 1)))
        return x[:, -rows:]

    network.CORES["own"] = core
    assert not shortcuts(common.tiny("markov", SMALL | {"model.core": "own"})).shares


def test_an_edit_to_a_plain_operation_acts_on_a_cpu(monkeypatch, tmp_path, capsys):
    config = common.tiny("markov", SMALL | {"model.initial_std": 0.5})
    usual = common.train(config, tmp_path / "usual").metrics
    # The body of the plain function changes, as when its file is edited.
    plain = transformer.attention.__wrapped__
    cell = transformer.attention.__closure__[
        transformer.attention.__code__.co_freevars.index("plain")
    ]
    monkeypatch.setattr(
        cell, "cell_contents", lambda query, *rest, **more: plain(0 * query, *rest, **more)
    )
    run = common.train(config, tmp_path / "edited")
    assert "transformer.attention differs from its faster form" in capsys.readouterr().err
    assert abs(run.metrics["train/loss"][0] - usual["train/loss"][0]) > 1e-3
    hooked = run.evaluate(hooks={"tokens": lambda x: x})
    assert run.evaluate() == pytest.approx(hooked, rel=1e-5)
    assert run.metrics["markov/loss"].iloc[-1] == pytest.approx(hooked["markov/loss"], rel=1e-5)


def test_the_faster_forms_were_written_for_the_plain_code_as_it_is():
    needed = {*cpu.FORMS, *itertools.chain(*originals.ABSORBED.values())}
    present = {function.__qualname__: originals.checksum(function) for function in needed}
    assert present == {one.__qualname__: usual for one, usual in originals.CHECKSUMS.items()}


def test_an_edit_that_the_checks_inputs_do_not_bring_out_still_acts(tmp_path):
    shutil.copytree(helpers.ROOT / "emergent_icl", tmp_path / "emergent_icl")
    file = tmp_path / "emergent_icl/models/transformer.py"
    cap = "    scores = jnp.clip(scores, -1e4, 1e4)\n"
    file.write_text(file.read_text().replace("    if bias:\n", cap + "    if bias:\n"))
    code = "from emergent_icl.training.checks import shortcuts; shortcuts.forms_for('cpu')"
    _, errors = helpers.finish(helpers.spawn("-c", code, command=[sys.executable], cwd=tmp_path))
    dropped = [line.split()[0] for line in errors.splitlines() if "faster form" in line]
    assert dropped == ["transformer.attention", "transformer.attend_to_tokens"]


def test_a_parameter_made_in_attention_trains_on_long_sequences(monkeypatch, tmp_path):
    def gated(*arguments, usual=transformer.attention, **options):
        return usual(*arguments, **options) * hk.get_parameter("gate", (), init=jnp.ones)

    monkeypatch.setattr(transformer, "attention", gated)
    monkeypatch.setattr(cpu, "FORMS", {})
    run = common.train(common.tiny("markov", SMALL | {"data.length": 260}), tmp_path)
    assert run.params["layer0"]["gate"] != 1


def test_an_edit_to_a_faster_form_changes_no_number(monkeypatch, tiny_run, capsys):
    monkeypatch.setitem(cpu.FORMS, ops.matmul, lambda x, y: 1.01 * x @ y)
    assert emergent_icl.load(tiny_run).evaluate() == pytest.approx(
        helpers.metrics(tiny_run)[-1], 1e-5
    )
    assert "ops.matmul differs from its faster form" in capsys.readouterr().err


def test_a_new_position_scheme_keeps_the_faster_forms(tmp_path):
    class Fading(positions.Positions):
        def score_bias(self, length):
            return lambda query, rows: -0.5 * rows.distances()[:, None]

    positions.POSITIONS["fading"] = Fading
    config = common.tiny("markov", SMALL | {"model.positions": "fading", "data.length": 70})
    assert shortcuts(config).forms == cpu.FORMS
    weights = common.train(config, tmp_path).attention(list(np.zeros(9, int)))[0, 0, 0, -1]
    np.testing.assert_allclose(weights[1:] / weights[:-1], np.exp(0.5), rtol=1e-4)


def test_a_tasks_own_loss_trains_under_weights_of_both_signs(tmp_path):
    class Signed(streams.Stream):
        def loss(self, outputs, targets):
            return 100 + super().loss(outputs, targets)

        def targets(self, batch, training):
            weights = jnp.where(batch.targets == 0, -1.0, 1.0)
            return super().targets(batch, training)._replace(weights=weights)

    config = own_task(Signed)
    config.steps = 1
    trained = common.train(config, tmp_path)
    run = trained.at(0)
    samples = run.sample("train", 4)
    signs = np.where(samples.batch.targets == 0, -1, 1)
    logits = np.asarray(jax.nn.log_softmax(run.logits(samples)))
    losses = 100 - np.take_along_axis(logits, samples.batch.targets[..., None], -1)[..., 0]
    assert trained.metrics["train/loss"][0] == pytest.approx((signs * losses).mean(), 1e-5)
    assert float(run.loss(run.params, samples)) == pytest.approx((signs * losses).mean(), 1e-5)


def test_batches_that_score_nothing_are_left_out_of_the_loss(tmp_path):
    def seldom(rng, task, count):
        return uniform(rng, task, count)._replace(scored=rng.random((count, 16)) < 0.01)

    config = own_task(streams.Stream, seldom)
    config.update({"steps": 40, "eval_every": 40, "checkpoint_every": 40, "evaluators": ()})
    assert common.train(config, tmp_path).metrics["train/loss"][0] == pytest.approx(np.log(5), 0.03)


def test_float64_parameters_are_honoured(tmp_path):
    changes = {
        "steps": 1,
        "model.layers": 1,
        "model.width": 8,
        "eval_sequences": 4,
        "data.tasks": 0,
    }
    with jax.enable_x64():
        run = common.train(emergent_icl.get_config("regression", changes), tmp_path)
        samples = run.sample("fresh", 2)
        wide = jax.tree.map(lambda array: array.astype("f8"), run.params)
        loss = jax.jit(lambda e: run.loss(jax.tree.map(lambda a: a * (1 + e), wide), samples))
        slopes = [float(loss(e) - loss(-e)) / (2 * e) for e in (1e-4, 1e-9)]
    assert slopes[0] == pytest.approx(slopes[1], rel=1e-3)


@pytest.mark.parametrize(
    ("mapping", "key", "entry"),
    [
        ("HOOKS", "hooks", {"tokens": lambda x, view: x.at[view.batch.tokens[:, 0] + 4].set(0)}),
        ("LOSSES", "loss", lambda z, y, view: jnp.take_along_axis(z, y[..., None] + 1, -1)[..., 0]),
        ("METRICS", "metrics", lambda z, y, view: z[..., 5]),
        ("METRICS", "metrics", lambda z, y, view: jnp.arange(3.0)[y]),
        ("INTERVENTIONS", "interventions", lambda p, step, key: (jnp.ones(2)[step], p)[1]),
    ],
)
def test_an_index_out_of_range_is_refused_before_training(mapping, key, entry, tmp_path):
    getattr(emergent_icl, mapping)["own"] = entry
    with pytest.raises(UserError, match="has an index that is out of range"):
        common.train(
            common.tiny("markov", SMALL | {key: "own" if key == "loss" else ("own",)}), tmp_path
        )
    assert not (tmp_path / "config.json").exists()


def test_integer_inputs_give_what_they_give_as_floats():
    config = emergent_icl.get_config("regression")
    embed = hk.transform(lambda x: ends.linear_in(config, x))
    whole = np.arange(12).reshape(1, 3, 4)
    params = embed.init(jax.random.key(0), whole)
    expected = embed.apply(params, None, whole.astype("f4"))
    assert expected.any() and (embed.apply(params, None, whole) == expected).all()
