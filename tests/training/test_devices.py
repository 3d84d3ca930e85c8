"""One device, eight, and two processes of two, which meet on the loopback address."""

import gc
import signal
import sys
import time
import weakref

import numpy as np
import pytest

import emergent_icl
from emergent_icl.runs.directory import RunDir
from emergent_icl.training.devices import Devices
from tests import helpers

RESNET = {
    "model.encoder": "resnet",
    "model.layers": 1,
    "model.dropout": 0.1,
    "data.image_size": 20,
    "data.noise": 0.1,
    "optimizer.learning_rate": 1e-4,
    "eval_sequences": 21,
    "evaluators": ("icl",),
}


def start(workdir, changes, processes, devices, *flags):
    arguments = ["train", *helpers.flags(changes), f"--workdir={workdir}", *flags]
    arguments.append(helpers.UNCHECKED)
    port, env = helpers.free_port(), {"JAX_NUM_CPU_DEVICES": str(devices)}
    cluster = [f"--coordinator=127.0.0.1:{port}", f"--num_processes={processes}"]
    return [
        helpers.spawn(*arguments, *[*cluster, f"--process_id={i}"] * (processes > 1), env=env)
        for i in range(processes)
    ]


def test_layouts_agree_and_resume_each_others_checkpoints(tmp_path, short_resnet):
    single, moved = tmp_path / "single", tmp_path / "moved"
    helpers.train(helpers.tiny(RESNET | {"steps": 8}), single)
    helpers.train(helpers.tiny(RESNET | {"steps": 2}), moved)
    for steps, processes, devices in ((4, 2, 2), (6, 1, 8)):
        started = start(moved, RESNET | {"steps": steps}, processes, devices, short_resnet)
        outputs = [helpers.finish(process)[0] for process in started]
        assert ["accuracy" in output for output in outputs] == [True, False][:processes]
        assert emergent_icl.load(moved).step == steps
    helpers.train(helpers.tiny(RESNET | {"steps": 8}), moved)
    for step in (4, 6, 8):
        expected = helpers.saved(single, step)
        for name, array in helpers.saved(moved, step).items():
            # Where a gradient is only rounding, as a key's bias is, Adam makes a full step of it.
            square = expected.get(name.replace("weights/params", "optimizer/direction/nu"))
            real = square > 1e-12 if name.startswith("weights/params") else True
            scale = 3e-5 * max(np.abs(expected[name]).max(), 1)
            assert (np.abs(array - expected[name]) * real).max() <= scale, name
    assert helpers.metrics(moved) == [pytest.approx(r, rel=1e-4) for r in helpers.metrics(single)]


def test_a_signal_to_one_host_stops_all_at_the_same_step(tmp_path):
    hosts = start(tmp_path, {"steps": 10**6, "checkpoint_every": 10**6, "eval_every": 50}, 2, 1)
    while not any(tmp_path.glob("tensorboard/events*")) and hosts[0].poll() is None:
        time.sleep(0.05)
    hosts[1].send_signal(signal.SIGTERM)
    errors = [helpers.finish(host, 143)[1] for host in hosts]
    (step,) = RunDir.at(tmp_path).saved_steps()
    assert all(f"Stopped and saved at step {step}." in text for text in errors)


EXPORT = """
import jax, numpy as np, emergent_icl
from emergent_icl import tasks
from emergent_icl.data import bank, dataset
from emergent_icl.tasks import draws, forward
from emergent_icl.training import devices, step

for dtype in ("float32", "bfloat16"):
    config = emergent_icl.get_config("paper", {"model.dtype": dtype})
    task, place = tasks.of(config), devices.Devices.everything()
    blank = bank.Bank.of(np.zeros((1623, 1, 105, 105, 1), "u1"))
    task.dataset = dataset.Dataset.of(blank, config.data)
    model = forward.Model(task)
    trainer = step.Trainer(model, step.Shortcuts(shares=True), place.peers)
    state = jax.eval_shape(trainer.start, model.layout.shapes)
    block = place.split(draws.training_block(task, 0), axis=1)
    advance = jax.jit(place.parallel(trainer.step, returns_rows=False))
    constants = step.Constants(model.store, np.int32(0), np.zeros(128, "f4"))
    exported = jax.export.export(advance, platforms=["tpu", "cuda"])(state, constants, block)
    text = exported.mlir_module()
    stock = all(op in text for op in ("all_reduce", "convolution", "select_and_scatter"))
    print(exported.nr_devices, *exported.platforms, stock, "bf16" in text)
"""


def test_the_papers_step_lowers_for_tpu_and_cuda():
    process = helpers.spawn(
        EXPORT, command=[sys.executable, "-c"], env={"JAX_NUM_CPU_DEVICES": "8"}
    )
    assert helpers.finish(process)[0] == "8 tpu cuda True False\n8 tpu cuda True True\n"


SHARES = """
import emergent_icl
from emergent_icl import tasks
from emergent_icl.training import cores, devices, setup

cores.available = lambda: 12
resources = setup.Resources(devices.Devices.everything())
data = {"data.source": "glyphs", "data.exemplars": 2, "evaluators": ()}
for name, changes in [
    ("markov", {}), ("regression", {"batch_size": 36}), ("recall", {"batch_size": 1}),
    ("small", data), ("quick", data),
]:
    made = setup.Setup(emergent_icl.get_config(name, changes), resources)
    print(made._sharing_a_batch(made.model).count, end=" ")
print(len(devices.Devices.each()))
"""


def test_a_step_takes_as_many_cores_as_divide_its_batch_and_are_worth_it(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    output, _ = helpers.finish(helpers.spawn(SHARES, command=[sys.executable, "-c"]))
    assert output == "8 12 1 8 2 1\n"


ACROSS_THE_BATCH = """
import haiku as hk, jax, emergent_icl
from emergent_icl.models import network

def encoder(model, mode, items):
    x = hk.Linear(model.width)(items.reshape(len(items), -1))
    x = hk.BatchNorm(True, True, 0.9)(x, mode.training)
    return hk.dropout(hk.next_rng_key(), 0.3, x) if mode.training else x

network.ENCODERS["own"] = encoder
emergent_icl.METRICS["centred"] = lambda logits, targets, view: (logits - logits.mean(0)).max(-1)
"""


def test_a_layer_or_metric_that_looks_across_the_batch_gives_one_value_on_any_devices(tmp_path):
    (tmp_path / "own.py").write_text(ACROSS_THE_BATCH)
    changes = {"model.encoder": "own", "metrics": ("centred",), "model.layers": 1, "batch_size": 6}
    changes |= {"steps": 2, "evaluators": ("iwl",), "optimizer.name": "sgd"}
    flags = [*helpers.flags(changes), f"--plugin={tmp_path}/own.py"]
    for count in "13":
        env = {"JAX_NUM_CPU_DEVICES": count}
        helpers.finish(helpers.spawn("train", *flags, f"--workdir={tmp_path / count}", env=env))
    assert helpers.metrics(tmp_path / "3") == [
        pytest.approx(row, rel=1e-5) for row in helpers.metrics(tmp_path / "1")
    ]


def test_the_programs_of_earlier_runs_are_freed():
    def used():
        def double(state, constants, share):
            return 2 * share

        assert Devices.each()[0].parallel(double, returns_rows=True)(0, 0, np.ones((1, 1))) == 2
        return weakref.ref(double)

    first = used()
    gc.collect()
    assert first() is None
