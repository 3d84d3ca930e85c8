"""Times what users run, through the public interface alone, so that another install can be too."""

import itertools
import json
import os
import pathlib
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from benchmarks import commands
from emergent_icl.training import devices


def _resnet(size: int, **more: Any) -> tuple[str, dict[str, Any], int]:
    return "paper", {"data.image_size": size, "model.layers": 2, **more}, 30_000 // size**2 + 2


# Name -> a config, its changes, and the steps in a turn.
CASES: dict[str, tuple[str, dict[str, Any], int]] = {
    "resnet21": _resnet(21),
    "resnet28": _resnet(28),
    "resnet64": _resnet(64),
    "noise": _resnet(21, **{"data.noise": 0.3}),
    "paper": ("paper", {}, 5),
    "quick": ("quick", {}, 256),
    "context2": ("quick", {"data.context_length": 2, "data.burst_pattern": (1,)}, 256),
    "context64": ("quick", {"data.context_length": 64}, 32),
    "batch16": ("quick", {"batch_size": 16}, 256),
    "batch256": ("quick", {"batch_size": 256}, 32),
    **{core: ("quick", {"model.core": core}, 128) for core in ("lstm", "gru", "rnn")},
}

_RANDOM_INK = """
import json, sys, time, numpy as np, emergent_icl
from emergent_icl.data import bank, pipeline, sources

def ink(data):
    shape = (sources.characters_needed(data), 20, data.image_size, data.image_size, 1)
    return bank.Bank.of(255 * np.random.default_rng(0).integers(2, size=shape, dtype="u1"))

sources.SOURCES["ink"] = ink
name, changes = json.loads(sys.argv[1])
config = emergent_icl.get_config(name, {"data.source": "ink", "evaluators": ()} | changes)
pipeline.tensorflow()
"""
_TURNS = """
class Timed(emergent_icl.Experiment):
    def evaluate(self, *_):
        print(self.step_seconds, flush=True)
        input()
        return {}

Timed(config, "run", progress=False).run()
"""
_EVALUATIONS = """
class Timed(emergent_icl.Experiment):
    def evaluate(self, *_):
        times.append(time.perf_counter())
        return {f"e{index}/loss": 1 / len(times) for index in range(28)}

times = []
Timed(config, "run", progress=False).run()
open("seconds", "w").write(str(np.median(np.diff(times[-50:]))))
"""
_NOTE_STEPS = """
import emergent_icl

def note(row, experiment):
    if row["step"] == experiment.config.eval_every:  # These steps include compiling.
        experiment.compiling = experiment.step_seconds
    if row["step"] == experiment.config.steps:
        later = row["step"] - experiment.config.eval_every
        each = (experiment.step_seconds - experiment.compiling) / later
        print(each * row["step"], file=open("steps", "a"))

emergent_icl.CALLBACKS["note"] = note
"""


def steps(
    pythons: Sequence[str], name: str, changes: dict[str, Any], turn: int, rounds: int
) -> list[float]:
    """Returns each install's median seconds per step. They take turns, after one to compile."""
    changes = changes | {"eval_every": turn, "checkpoint_every": 10**6}
    env = dict(os.environ)
    if name == "paper":  # As the command line does for the ResNet.
        env.setdefault("JAX_NUM_CPU_DEVICES", str(4 if devices.cores() >= 4 else devices.cores()))
    with tempfile.TemporaryDirectory() as scratch:
        sides = [
            subprocess.Popen(
                [python, "-c", _RANDOM_INK + _TURNS, json.dumps([name, changes])],
                cwd=tempfile.mkdtemp(dir=scratch),
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for python in pythons
        ]
        totals = [[_next_total(side, go=False)] for side in sides]
        for _ in range(rounds):
            for side, found in zip(sides, totals):
                found.append(_next_total(side, go=True))
        for side in sides:
            side.kill()
            side.wait()
    return [statistics.median(b - a for a, b in itertools.pairwise(t)) / turn for t in totals]


def _next_total(side: Any, go: bool) -> float:
    if go:
        print(file=side.stdin, flush=True)
    return float(side.stdout.readline())


def analysis(pythons: Sequence[str], data_path: str) -> dict[str, list[float]]:
    load = "import emergent_icl, numpy as np; run = emergent_icl.load('run'); "
    cross = "a = np.full((105, 105), 255, 'u1'); a[50:55, 30:75] = a[30:75, 50:55] = 0; "
    work = {
        "load and predict": ["-c", f"{load}{cross}run.predict([a, a[::-1]], 'ab', a.T)"],
        "evaluate": [*commands.PRODUCT, "evaluate", "--workdir=run"],
        "evaluate every checkpoint": ["-c", f"{load}[run.at(s).evaluate() for s in run.steps]"],
        "report": [*commands.PRODUCT, "report", "--workdir=run"],
    }
    train = [*commands.PRODUCT, "train", "--config=quick", f"--config.data.path={data_path}"]
    train += ["--config.steps=10", "--config.checkpoint_every=1", "--workdir=run"]
    found: dict[str, list[float]] = {name: [] for name in work}
    for python in pythons:
        with tempfile.TemporaryDirectory() as cache:
            commands.run(train, cache, python)
            for name, arguments in work.items():
                found[name].append(min(commands.run(arguments, cache, python)[0] for _ in range(2)))
    return found


def late_evaluation(python: str, count: int) -> tuple[float, int]:
    """Returns the seconds that recording one of the last rows takes, and a checkpoint's bytes."""
    tiny = {"data.image_size": 4, "data.num_classes": 32, "model.width": 4, "model.layers": 1}
    changes = tiny | {"steps": count, "eval_every": 1, "checkpoint_every": 100}
    script = ["-c", _RANDOM_INK + _EVALUATIONS, json.dumps(["quick", changes])]
    with tempfile.TemporaryDirectory() as cache:
        commands.run(script, cache, python)
        saved = pathlib.Path(cache, f"run/checkpoints/{count}").rglob("*")
        size = sum(path.stat().st_size for path in saved if path.is_file())
        return float(pathlib.Path(cache, "seconds").read_text()), size


def sweep(recipe: str, data_path: str, workdir: str) -> tuple[float, float, int]:
    """Returns the command's seconds with warm caches, those of all its steps, and the cores."""
    command = [*commands.PRODUCT, "sweep", f"--config={recipe}", "--sweep=burstiness"]
    command += [f"--config.data.path={data_path}"]
    with tempfile.TemporaryDirectory() as cache:
        commands.run([*command, "--config.steps=1", "--seeds=1", "--workdir=first"], cache)
        pathlib.Path(cache, "note.py").write_text(_NOTE_STEPS)
        whole, _ = commands.run(
            [*command, "--plugin=note.py", f"--workdir={workdir or 'timed'}"], cache
        )
        stepping = sum(map(float, pathlib.Path(cache, "steps").read_text().split()))
    return whole, stepping, devices.cores()
