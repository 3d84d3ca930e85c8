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
from emergent_icl.training.devices import _MOST_PROGRAMS, Devices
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


def start(workdir, changes, processes, devices):
    arguments = ["train", *helpers.flags(changes), f"--workdir={workdir}"]
    port, env = helpers.free_port(), {"JAX_NUM_CPU_DEVICES": str(devices)}
    cluster = [f"--coordinator=127.0.0.1:{port}", f"--num_processes={processes}"]
    return [
        helpers.spawn(*arguments, *[*cluster, f"--process_id={i}"] * (processes > 1), env=env)
        for i in range(processes)
    ]


def test_layouts_agree_and_resume_each_others_checkpoints(tmp_path):
    single, moved = tmp_path / "single", tmp_path / "moved"
    helpers.train(helpers.tiny(RESNET | {"steps": 8}), single)
    helpers.train(helpers.tiny(RESNET | {"steps": 2}), moved)
    for steps, processes, devices in ((4, 2, 2), (6, 1, 8)):
        started = start(moved, RESNET | {"steps": steps}, processes, devices)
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
    task, place = tasks.of(config), devices.Devices.everything(config)
    blank = bank.Bank.of(np.zeros((1623, 1, 105, 105, 1), "u1"))
    task.dataset = dataset.Dataset.of(blank, config.data)
    model = forward.Model(task)
    trainer = step.Trainer(model, place.average, "tpu")
    state = jax.eval_shape(trainer.start, model.layout.shapes)
    block = place.split(draws.training_block(task, 0), axis=1)
    advance = jax.jit(place.parallel(trainer.advance, update=True))
    constants = step.Constants(model.store, np.int32(0), np.zeros(128, "f4"), np.int32(1))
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


def test_the_cpu_is_divided_for_the_resnet_alone():
    script = (
        "from emergent_icl import get_config; from emergent_icl.training import devices; "
        "devices.cores = lambda: 6; "
        "changes = [{}, {'batch_size': 6}, {'model.encoder': 'linear'}]; "
        "print([devices.Devices.everything(get_config('paper', c)).count for c in changes]); "
        "print(len(devices.Devices.each()))"
    )
    output, _ = helpers.finish(helpers.spawn(script, command=[sys.executable, "-c"]))
    assert output == "[4, 2, 1]\n1\n"


def test_the_programs_of_earlier_runs_are_freed():
    on = Devices.each()[0]

    def used():
        def double(state, constants, share):
            return 2 * share

        assert on.parallel(double)(0, 0, np.ones((1, 1))) == 2
        return weakref.ref(double)

    first = used()
    for _ in range(_MOST_PROGRAMS):
        on.parallel(max)
    gc.collect()
    assert first() is None
