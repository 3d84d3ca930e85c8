"""Runs that train in one program give what they would alone."""

import dataclasses
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import emergent_icl
from emergent_icl import settings
from emergent_icl.errors import DivergedError, Stopped
from emergent_icl.runs import checkpoints
from emergent_icl.runs.directory import RunDir
from emergent_icl.training import costs, loop, signals, stacks, traces
from emergent_icl.training.devices import Devices
from emergent_icl.training.setup import Resources
from tests import helpers
from tests.helpers import tiny
from tests.tokens import common

SHORT = {"model.layers": 1, "evaluators": ("iwl",)}


@dataclasses.dataclass(frozen=True)
class Accelerator(Devices):
    """The CPU, taken for a GPU, so that it gets the plain operations."""

    platform = "gpu"


@pytest.fixture
def sizes(monkeypatch):
    """The size of each stack that has been made."""
    made, usual = [], stacks.Stack.__init__

    def noting(stack, programs, *rest):
        made.append(len(programs))
        usual(stack, programs, *rest)

    monkeypatch.setattr(stacks.Stack, "__init__", noting)
    return made


def together(configs, folder, resources=None, first=0):
    """Returns how each run ended."""
    resources = resources or Resources(Devices.each()[0])
    runs = [
        emergent_icl.Experiment(config, folder / str(index), False, resources=resources)
        for index, config in enumerate(configs, first)
    ]
    endings = {}
    for run in runs:
        run.begin(run.blocks)
    with signals.deferred() as request:
        loop.train(runs, request, endings.__setitem__)
        request.signal_number = 0
    return [endings[run] for run in runs]


def assert_as_alone(configs, folder, kind=Accelerator):
    resources = Resources(kind(tuple(jax.devices()[:1])))
    assert together(configs, folder / "stacked", resources) == [None] * len(configs)
    for index, config in enumerate(configs):
        together([config], folder / "alone", resources, index)
    stacked, alone = (
        [helpers.metrics(folder / how / str(index)) for index in range(len(configs))]
        for how in ("stacked", "alone")
    )
    assert stacked == [[pytest.approx(row, 1e-4, 1e-6) for row in rows] for rows in alone]
    assert len({rows[-1]["train/loss"] for rows in alone}) == len(configs)


@pytest.mark.parametrize("name", ["markov", "recall", "text", "regression", "resnet"])
def test_two_seeds_of_every_task(name, tmp_path, sizes, short_resnet):
    if name == "resnet":
        changes = {"model.encoder": "resnet", "data.image_size": 12, "optimizer.name": "sgd"}
        config = tiny(SHORT | changes | {"steps": 4})
    elif name == "regression":
        changes = {key: value for key, value in common.TINY.items() if key != "data.length"}
        config = emergent_icl.get_config(name, changes | {"model.layers": 1, "data.tasks": 9})
    else:
        (tmp_path / "text.txt").write_text(common.prose())
        own = (
            {"data.path": tmp_path / "text.txt", "data.common_classes": 9} if name == "text" else {}
        )
        config = common.tiny(name, {"model.layers": 1, **own})
    seeds = [settings.changed(config, {"seed": seed}) for seed in (0, 1)]
    assert_as_alone(seeds, tmp_path, Devices if name in ("markov", "recall") else Accelerator)
    assert sizes == [2, 1, 1]


def test_each_run_keeps_the_numbers_that_are_read_while_tracing(tmp_path, sizes):
    emergent_icl.OPTIMIZERS["own"] = lambda config, rate: optax.adamw(
        rate, weight_decay=config.optimizer.weight_decay
    )
    emergent_icl.INTERVENTIONS["own"] = lambda params, step, key, config: jax.tree.map(
        lambda array: array * np.full(array.shape, 1 - config.seed / 50, "f4"), params
    )
    base = SHORT | {"optimizer.name": "own", "interventions": ("own",), "data.noise": 0.1}
    base |= {"optimizer.weight_decay": 0.1}
    points = [
        {},
        {"optimizer.weight_decay": 5.0, "optimizer.learning_rate": 0.01, "eval_every": 3},
        {"seed": 1, "data.noise": 0.5, "data.p_bursty": 0.2},
    ]
    assert_as_alone([tiny(base | point) for point in points], tmp_path)
    assert sizes[0] == 3


def test_runs_that_cannot_share_a_program_go_apart_and_stages_regroup_them(tmp_path, sizes):
    emergent_icl.HOOKS["own"] = {
        "tokens": lambda x, view: jnp.tanh(x) if view.config.seed == 2 else 2 * x
    }
    base = SHORT | {"hooks": ("own",), "stages": ((3, "optimizer.name", "lion"),)}
    assert_as_alone([tiny(base | {"seed": seed}) for seed in range(3)], tmp_path)
    assert sizes[:4] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("function", "is_merged"),
    [
        (lambda x, n: x * float(n), True),
        (lambda x, n: x @ np.full((64, 64), n, "f4"), True),
        (lambda x, n: jax.lax.fori_loop(0, 3, lambda _, x: x * float(n), x), False),
        (lambda x, n: jax.jit(lambda x: x @ np.full((64, 64), n, "f4"))(x), False),
        (lambda x, n: x**n, False),
        (lambda x, n: jax.pure_callback(lambda x: x * n, x, x, vmap_method="sequential"), False),
    ],
)
def test_a_difference_anywhere_in_a_trace_is_kept_or_keeps_the_traces_apart(function, is_merged):
    x = np.arange(64, dtype="f4")
    traced = [traces.Trace.of(lambda x, n=n: function(x, n), x) for n in (2, 3)]
    if traced[0].signature == traced[1].signature:
        merged, numbers = traces.merge(traced)
        (found,) = jax.vmap(merged, (0, None))(numbers, x)
        np.testing.assert_allclose(found, [function(x, 2), function(x, 3)])
    assert (traced[0].signature == traced[1].signature) == is_merged


def test_a_run_that_diverges_fails_or_finishes_leaves_the_others_unharmed(
    tiny_run, tmp_path, monkeypatch
):
    usual = checkpoints.save

    def save(folder, checkpoint):
        if folder.parent.name == "3":
            raise OSError("The disk is full.")
        usual(folder, checkpoint)

    monkeypatch.setattr(checkpoints, "save", save)
    points = [{"optimizer.learning_rate": 1e30}, {"steps": 3}, {}, {"seed": 1}, {"seed": 2}]
    endings = together([tiny(point) for point in points], tmp_path)
    assert list(map(type, endings)) == [DivergedError, type(None), type(None), OSError, type(None)]
    assert RunDir.at(tmp_path / "0").state(6) == "diverged"
    expected = [pytest.approx(row, 1e-4) for row in helpers.metrics(tiny_run)]
    assert helpers.metrics(tmp_path / "2") == expected


def test_a_stack_that_runs_out_of_memory_is_halved_and_a_lone_run_fails(
    tmp_path, monkeypatch, sizes
):
    usual = stacks.Stack.start

    def start(stack, runs, steps):
        if len(runs) > 1 or runs[0].constants.seed == 1:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        usual(stack, runs, steps)

    monkeypatch.setattr(stacks.Stack, "start", start)
    flags = [*helpers.flags(), "--grid=data.p_bursty=0.9", "--stack=3", "--parallel=1"]
    assert helpers.call("sweep", *flags, f"--workdir={tmp_path}") == 1
    states = [RunDir.at(run).state(6) for run in sorted(tmp_path.glob("runs/*/seed*"))]
    assert states == ["finished", "started", "finished"] and sizes == [3, 1, 1, 1]


def test_a_signal_saves_every_run_and_each_resumes_in_another_stack(tiny_run, tmp_path):
    def interrupt(row, experiment):
        os.kill(os.getpid(), signal.SIGTERM)

    configs = [tiny({"seed": seed, "checkpoint_every": 100}) for seed in (0, 1)]
    emergent_icl.CALLBACKS["interrupt"] = interrupt
    assert list(map(type, together(configs, tmp_path))) == [Stopped] * 2
    (step,), same = (RunDir.at(tmp_path / name).saved_steps() for name in "01")
    assert [step] == same and 2 <= step < 6
    del emergent_icl.CALLBACKS["interrupt"]
    assert together([tiny({"seed": 2}), configs[0]], tmp_path, first=-1) == [None] * 2
    expected = [pytest.approx(row, 1e-4) for row in helpers.metrics(tiny_run)]
    assert helpers.metrics(tmp_path / "0") == expected


def test_on_an_accelerator_a_sweep_chooses_its_stacks(
    tiny_run, tmp_path, monkeypatch, capsys, sizes
):
    each = costs.memory(helpers.setup(tiny()).model)
    data = sum(array.nbytes for array in helpers.setup(tiny()).model.store.values())
    monkeypatch.setattr(Devices, "each", lambda: [Accelerator(tuple(jax.devices()[:1]))])
    monkeypatch.setattr(costs, "device_bytes", lambda devices: 2 * (data + 2.5 * each))
    flags = [*helpers.flags(), "--grid=data.p_bursty=0.9", "--seeds=4", f"--workdir={tmp_path}"]
    assert helpers.call("sweep", *flags) == 0
    assert "in stacks of up to 2" in capsys.readouterr().err and sizes == [2, 2]
    (first,) = tmp_path.glob("runs/*/seed0")
    assert helpers.metrics(first) == [pytest.approx(r, 1e-4) for r in helpers.metrics(tiny_run)]


def test_an_accelerator_refuses_a_model_that_is_far_too_large(monkeypatch, tmp_path):
    monkeypatch.setattr(costs, "device_bytes", lambda devices: 1_000)
    resources = Resources(Accelerator(tuple(jax.devices()[:1])))
    with pytest.raises(emergent_icl.UserError, match="Training needs about"):
        emergent_icl.Experiment(tiny(), tmp_path, resources=resources)
