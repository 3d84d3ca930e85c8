"""Kills training at random times, and compares what resuming gives: python -m benchmarks.kills."""

import pathlib
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from absl import app, flags, logging

from emergent_icl.runs.directory import RunDir

_KILLS = flags.DEFINE_integer("kills", 24, "how many")
_LONGEST_DELAY = {"starting": 8, "saving": 0.001, "training": 0.5}  # Seconds before a kill.
_SETTINGS = {
    "data.source": "glyphs",
    "data.num_classes": 400,
    "data.noise": 0.1,
    "model.dropout": 0.1,
    "model.width": 32,
    "eval_every": 30,
    "eval_sequences": 50,
    "checkpoint_every": 50,
}


def train(workdir: pathlib.Path, steps: int) -> subprocess.Popen:
    """Starts or resumes the run in a new process."""
    settings = [f"--config.{key}={value}" for key, value in (_SETTINGS | {"steps": steps}).items()]
    command = ["-m", "emergent_icl", "train", "--config=quick", *settings, f"--workdir={workdir}"]
    return subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def kill(workdir: pathlib.Path, when: str, rng: random.Random) -> bool:
    """Starts the run and kills it. Returns whether a save was left unfinished."""

    def unfinished_saves() -> set[pathlib.Path]:
        return set(workdir.glob("checkpoints/*.partial"))

    leftovers = unfinished_saves()
    process = train(workdir, steps=10**9)  # However fast the machine, it is still training.
    if when != "starting":  # Wait for this process's first save to begin.
        while unfinished_saves() <= leftovers and process.poll() is None:
            time.sleep(0.0002)
    time.sleep(rng.uniform(0, _LONGEST_DELAY[when]))
    process.kill()
    if process.wait() != -9:
        raise SystemExit(f"The run ended by itself, with status {process.returncode}.")
    return bool(unfinished_saves() - leftovers)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    rng = random.Random(0)
    moments = [("starting", "saving", "training", "training")[i % 4] for i in range(_KILLS.value)]
    with tempfile.TemporaryDirectory() as folder:
        whole = pathlib.Path(folder, "whole")
        killed = pathlib.Path(folder, "killed")
        torn = sum(kill(killed, when, rng) for when in moments)
        reached = RunDir.at(killed).saved_steps()[-1]
        steps = reached + 200
        train(killed, steps).wait()
        train(whole, steps).wait()
        results = {
            (
                (run / f"checkpoints/{steps}.npz").read_bytes(),
                (run / "metrics.jsonl").read_bytes(),
            )
            for run in (whole, killed)
        }
    print(f"{len(moments)} kills up to step {reached} of {steps}, {torn} of them during a save.")
    if len(results) > 1:
        raise SystemExit("The runs DIFFER.")
    print("Parameters, optimiser state and metrics.jsonl are identical, bit for bit.")


if __name__ == "__main__":
    app.run(main)
