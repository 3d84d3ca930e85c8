import json
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np

import emergent_icl
from emergent_icl import cli
from emergent_icl.data.bank import Bank
from emergent_icl.data.classes import split
from emergent_icl.data.sequences import Sampler
from emergent_icl.runs import checkpoints
from emergent_icl.runs.directory import RunDir
from emergent_icl.training.devices import Devices
from emergent_icl.training.setup import Resources, Setup

ROOT = pathlib.Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "emergent_icl"]
# For a process that compiles as users' do.
OPTIMISED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
UNCHECKED = f"--plugin={ROOT}/tests/unchecked.py"
TINY = {
    "steps": 6,
    "batch_size": 8,
    "eval_every": 2,
    "eval_sequences": 20,
    "checkpoint_every": 2,
    "evaluators": ("icl", "iwl"),
    "data.source": "glyphs",
    "data.image_size": 6,
    "data.exemplars": 5,
    "data.num_classes": 32,
    "data.holdout_classes": 24,
    "data.common_classes": 12,
    "model.width": 8,
    "model.heads": 2,
    "optimizer.warmup_steps": 2,
}


def tiny(changes=None):
    return emergent_icl.get_config("quick", _tiny(changes or {}))


def flags(changes=None):
    return ["--config=quick", *(f"--config.{k}={v}" for k, v in _tiny(changes or {}).items())]


def _tiny(changes):
    """Leaves out what the changes leave unread."""
    idle = {"model.heads"} if changes.get("model.core") in ("lstm", "gru", "rnn") else set()
    if changes.get("data.source") in ("gaussian", "symbols"):
        idle.add("data.image_size")
    return {key: value for key, value in TINY.items() if key not in idle} | changes


def task(characters=60, drawings=20, **data):
    """A task over a bank without content."""
    data = {"augment": False, "num_classes": 40, "holdout_classes": 10, "common_classes": 12} | data
    config = emergent_icl.get_config("quick", {f"data.{key}": value for key, value in data.items()})
    bank = Bank.of(np.zeros((characters, drawings, 1), np.float32))
    return Sampler(split(bank, config.data), config.data)


def setup(config):
    return Setup(config, Resources(Devices.each()[0]))


def train(config, workdir):
    experiment = emergent_icl.Experiment(config, workdir, progress=False)
    experiment.run()
    return experiment


def saved(workdir, step=None):
    folder = RunDir.at(workdir).checkpoints
    return checkpoints.load(folder, step or RunDir.at(workdir).saved_steps()[-1]).arrays


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(first, second):
    np.testing.assert_equal(saved(first), saved(second))
    assert (first / "metrics.jsonl").read_bytes() == (second / "metrics.jsonl").read_bytes()


def call(*arguments):
    """Runs a command in this process, and returns its exit status."""
    return cli.run([str(argument) for argument in arguments])


def parse(*arguments):
    return cli.flags.parse(cli.commands.COMMANDS, [str(argument) for argument in arguments])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def spawn(*arguments, env=None, command=COMMAND, **options):
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors
