"""Users' optimisers, schedules, interventions, layers and callbacks."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import emergent_icl
from emergent_icl import UserError, tasks
from emergent_icl.data import kinds
from emergent_icl.models import network
from emergent_icl.tasks import streams
from tests import helpers
from tests.helpers import tiny, train
from tests.tokens import common

SHORT = {"steps": 2, "model.layers": 1, "evaluators": ("iwl",)}


def test_any_optax_optimiser_and_schedule_train_and_resume(tiny_run, tmp_path):
    def adamw(config, rate):
        return optax.chain(
            optax.add_noise(0.0, 0.5, jax.random.key(0)),  # Its state holds a key.
            optax.adamw(rate, weight_decay=config.optimizer.weight_decay),
        )

    emergent_icl.OPTIMIZERS["own"] = adamw
    emergent_icl.SCHEDULES["own"] = lambda config: optax.linear_schedule(1e-3, 2e-3, 1)
    own = {"optimizer.name": "own", "optimizer.schedule": "own", "optimizer.warmup_steps": 200}
    for steps in (2, 6):
        rows = train(tiny(own | {"steps": steps}), tmp_path).metrics
    assert rows == [pytest.approx(row, rel=1e-4) for row in helpers.metrics(tiny_run)]
    for key in ("optimizer.clip_norm", "optimizer.learning_rate"):
        with pytest.raises(UserError, match=f"{key}=0.5 does nothing"):
            emergent_icl.Experiment(tiny(own | {key: 0.5}), tmp_path / "other")
    emergent_icl.Experiment(tiny(own | {"optimizer.weight_decay": 0.5}), tmp_path / "other")


def test_an_intervention_acts_after_its_step_with_a_key_of_its_own(tmp_path):
    def draw(params, step, key, config):
        bias = jnp.full_like(params["head"]["bias"], step * config.steps)
        return {**params, "head": {"bias": bias.at[0].set(jax.random.uniform(key))}}

    emergent_icl.INTERVENTIONS["draw"] = draw
    train(tiny(SHORT | {"interventions": ("draw",), "checkpoint_every": 1}), tmp_path)
    first, second = (helpers.saved(tmp_path, step)["weights/params/head/bias"] for step in (1, 2))
    assert (first[1], second[1]) == (2, 4) and 0 < first[0] != second[0] > 0


def broken(*arguments):
    return 1 / 0


@pytest.mark.parametrize(
    ("mapping", "key", "function", "message"),
    [
        ("OPTIMIZERS", "optimizer.name", broken, r"broken \(.*, line \d+\) failed: ZeroDivision"),
        ("OPTIMIZERS", "optimizer.name", lambda c, r: optax.adam, r"OPTIMIZERS\['own'\] must"),
        ("OPTIMIZERS", "optimizer.name", lambda rate: optax.adam(rate), r"<lambda> .*must take 2"),
        ("SCHEDULES", "optimizer.schedule", lambda config: 0.1, r"SCHEDULES\['own'\] must"),
        (
            "SCHEDULES",
            "optimizer.schedule",
            lambda c: lambda s: 1 if s else 0,
            "<lambda> .* failed",
        ),
        ("INTERVENTIONS", "interventions", broken, "broken .* failed"),
        ("INTERVENTIONS", "interventions", lambda p, s, k: None, r"INTERVENTIONS\['own'\] must"),
        ("OPTIMIZERS", "optimizer.name", lambda c, r: optax.lbfgs(), r"'own'\] cannot update"),
        ("HOOKS", "hooks", {"tokens": lambda x: x * np.random.rand()}, "or loss changes from one"),
        ("HOOKS", "hooks", {"tokens": lambda x: x.at[:, jnp.arange(99)].set(0)}, "out of range"),
        ("METRICS", "metrics", broken, "broken .* failed"),
        ("HOOKS", "hooks", {"layer0/heads": lambda x: x.at[:, 2].set(0)}, "out of range"),
    ],
)
@pytest.mark.checked
def test_a_mistake_is_named_before_training_starts(tmp_path, mapping, key, function, message):
    getattr(emergent_icl, mapping)["own"] = function
    changes = {key: "own" if "." in key else ("own",), "optimizer.warmup_steps": 200}
    with pytest.raises(UserError, match=message):
        train(tiny(SHORT | changes), tmp_path)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.checked
def test_a_negative_rate_is_refused(tmp_path):
    emergent_icl.SCHEDULES["own"] = lambda config: lambda step: 1e-3 - step
    with pytest.raises(UserError, match="a rate that is below 0"):
        train(tiny(SHORT | {"optimizer.schedule": "own", "optimizer.warmup_steps": 200}), tmp_path)


@pytest.mark.checked
def test_stock_haiku_layers_work_in_an_encoder_and_a_core(tmp_path):
    def stock(model, mode, x, rows=None):
        x = hk.Linear(model.width)(x if rows else x.reshape(len(x), -1))
        x = hk.BatchNorm(True, True, 0.9)(x, mode.training)
        x = hk.dropout(hk.next_rng_key(), 0.5, x) if mode.training else x
        return x[:, -rows:] if rows else x

    network.ENCODERS["stock"] = network.CORES["stock"] = stock
    changes = {"model.encoder": "stock", "model.core": "stock", "evaluators": ("iwl",)}
    for steps in (2, 4):
        train(tiny(changes | {"steps": steps}), tmp_path / "resumed")
    whole = train(tiny(changes | {"steps": 4}), tmp_path / "whole")
    helpers.assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    counters = [a for name, a in helpers.saved(tmp_path / "whole").items() if "counter" in name]
    assert counters == [4] * 4
    assert emergent_icl.load(tmp_path / "whole").evaluate() == whole.metrics[-1]


def test_training_moves_the_resnets_running_statistics(tmp_path):
    train(tiny(SHORT | {"model.encoder": "resnet", "evaluators": (), "batch_size": 2}), tmp_path)
    saved = helpers.saved(tmp_path)
    weights = [
        array
        for name, array in saved.items()
        if name.startswith("weights/norms/encoder") and name.endswith("weight")
    ]
    np.testing.assert_allclose(weights, [1 - 0.9**2] * 29, rtol=1e-5)
    moments = [array for name, array in saved.items() if name.endswith("/moments")]
    assert len(moments) == 29 and all(variance.any() for _, variance in moments)


def test_a_stage_reaches_a_users_setting_on_the_device(tmp_path):
    class Muted(streams.Stream):
        def loss(self, outputs, targets):
            return super().loss(outputs, targets) * self.data.volume

    def noise(rng, task, count):
        return streams.Sequences.shifted(rng.integers(9, size=(count, task.data.length + 1)))

    emergent_icl.declare("data.volume", 1.0, "Scales the loss")
    tasks.TASKS["own"] = streams.task_type(noise, task=Muted)
    changes = {
        "task": "own",
        "evaluators": (),
        "model.layers": 1,
        "stages": ((2, "data.volume", 0),),
    }
    losses = common.train(common.tiny("paper", changes), tmp_path).metrics["train/loss"]
    assert losses[0] > 1 and losses[1] == 0


@pytest.mark.checked
def test_a_loaded_run_follows_a_kind_that_a_notebook_edits(tiny_run):
    run, pools = emergent_icl.load(tiny_run), ["top10"]
    kinds.KINDS["own"] = kinds.Kind(
        lambda r, t, _, n: kinds.iwl(r, t, t.classes.pools[pools[0]], n)
    )
    before = run.score("own")["rank"]
    pools[0] = "rare"
    assert before.max() <= 10 and run.score("own")["rank"].min() > 12


def test_a_sweep_tells_a_callback_of_each_runs_start_and_end(tmp_path):
    seen = []

    class Tracker:
        def start(self, experiment):
            seen.append(f"start {experiment.config.tag}")

        def __call__(self, row, experiment):
            seen.append(row["step"])

        def end(self, experiment):
            seen.append("end")

    emergent_icl.declare("tag", 0, "Only the callback reads it")
    emergent_icl.CALLBACKS["tracker"] = Tracker()
    flags = [*helpers.flags(SHORT), "--grid=tag=1,2", "--seeds=1", "--parallel=1"]
    for _ in range(2):
        assert helpers.call("sweep", *flags, f"--workdir={tmp_path}") == 0
    assert seen == ["start 1", 2, "end", "start 2", 2, "end"]


def test_a_users_token_task_learns_under_the_default_scales(tmp_path):
    def copying(rng, task, count):
        stream = rng.integers(task.size, size=(count, 4))[:, np.arange(9) % 4]
        return streams.Sequences.shifted(stream, scored=np.arange(8) >= 4)

    tasks.TASKS["copying"] = streams.task_type(copying)
    changes = {"task": "copying", "evaluators": ("copying",), "model.layers": 1, "steps": 200}
    changes |= {"data.length": 8, "data.vocabulary": 16, "model.width": 32, "model.heads": 2}
    changes |= {"optimizer.learning_rate": 3e-3, "optimizer.warmup_steps": 100}
    run = common.train(emergent_icl.get_config("paper", changes), tmp_path)
    assert run.at(0).params["labels"]["embedding"].std() > 0.5  # As large as the positions.
    assert run.metrics["copying/accuracy"].iloc[-1] > 0.9
