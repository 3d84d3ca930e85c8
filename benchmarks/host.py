"""Times what runs cost the host beside their steps: python -m benchmarks.host [--stacks=1,8].

The runs are real ones, as the paper's sweeps make them: three seeds of each burstiness, through the
sweep's worker and the training loop. Only the compiled step is replaced, by one that counts and
does nothing else, so the real one is never compiled. Data and programs are in their caches.

The CPU stands in for the accelerator, so evaluators have only 32 sequences. What XLA's own threads
do is the device's work. It is shown apart, but it does slow the rate by the clock.
"""

import argparse
import collections
import contextlib
import dataclasses
import gc
import math
import os
import pathlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import psutil
from ml_collections import ConfigDict

from benchmarks import processes
from emergent_icl import cli, settings
from emergent_icl.data import pipeline
from emergent_icl.runs.recorder import Recorder
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.training import configs, programs, scoring, stacks, sweeps
from emergent_icl.training.checks.behaviour import Checks
from emergent_icl.training.devices import Devices
from emergent_icl.training.experiment import Experiment
from emergent_icl.training.setup import Resources
from emergent_icl.training.step import Call, Constants, State, Step
from emergent_icl.training.sweeping import planning, workers

Parts = Mapping[str, Sequence[tuple[object, str]]]  # Functions, as their owners and their names.

_PARTS: Parts = {
    "Checking": [(Checks, "behaviour"), (Checks, "shortcuts")],
    "Setup and first weights": [(Experiment, "__init__"), (programs.Programs, "initial_state")],
    "Tracing": [(stacks, "trace"), (stacks, "_advance_together")],
    "Sampling": [(draws, "training_block")],
    "Calls": [
        (programs.Programs, "constants"),
        *((stacks.Stack, name) for name in ("__init__", "start", "wait", "states")),
    ],
    "Evaluating": [(Experiment, "start_evaluation"), (scoring, "reported"), (scoring, "summarize")],
    "Saving": [(Experiment, "record"), (Recorder, "begin"), (Recorder, "write")],
    "Curves": [(Recorder, "_draw_curves")],
}
_SEEDS = 3
_EVAL_SEQUENCES = 32
_WARM_UP_STEPS = 200


class Meter:
    """Adds up the CPU seconds of parts, in every thread. A part inside another counts only once."""

    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._clock = clock
        self._lock = threading.Lock()
        self._thread = threading.local()

    @contextlib.contextmanager
    def watching(self, parts: Parts) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part, functions in parts.items():
                for owner, name in functions:
                    timed = self.timing(part)(getattr(owner, name))
                    stack.enter_context(mock.patch.object(owner, name, timed))
            yield

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        outer = getattr(self._thread, "part", None)
        self._thread.part = part
        began = self._clock()
        try:
            yield
        finally:
            seconds = self._clock() - began
            self._thread.part = outer
            with self._lock:
                self.seconds[part] += seconds
                if outer:
                    self.seconds[outer] -= seconds


class Cost(NamedTuple):
    """Of one run.

    Attributes:
      parts: CPU seconds, by part.
      loop_seconds: The CPU seconds of the loop's own thread, which more cores cannot share.
      device_seconds: The CPU seconds of XLA's threads, which are in no part.
      wall_seconds: By the clock.
    """

    parts: dict[str, float]
    loop_seconds: float
    device_seconds: float
    wall_seconds: float


def sweep_runs(name: str, count: int, changes: Mapping[str, object]) -> list[ConfigDict]:
    """Returns so many runs of the burstiness sweep, with as many points as that takes."""
    config = configs.get_config(name, {"eval_sequences": _EVAL_SEQUENCES, **changes})
    shares = np.linspace(0.9, 0.1, math.ceil(count / _SEEDS)).round(4).tolist()
    base = sweeps.named(["burstiness"], config)["burstiness"].base
    sweep = sweeps.grid({"data.p_bursty": shares}, base=base)
    return [run.config for run in planning.plan("host", sweep, config, _SEEDS).members[:count]]


def measure(runs: Sequence[ConfigDict], size: int, resources: Resources) -> Cost:
    """Trains the runs in stacks of `size`, with the step that does nothing."""
    worker = workers.Local(dataclasses.replace(resources, checked={}))
    meter = Meter()

    def report(path: str, event: int | str) -> None:
        if isinstance(event, str) and event != "finished":
            raise SystemExit(f"{path} {event}")

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(programs, "advance", _count_steps),
        mock.patch.object(stacks, "advance", _count_steps),
        meter.watching(_PARTS),
    ):
        jobs = [workers.Job(f"{folder}/{i}", settings.flatten(run)) for i, run in enumerate(runs)]
        began = _clocks()
        for first in range(0, len(jobs), size):
            worker.train(jobs[first : first + size], False, report)
        total, loop_seconds, device_seconds, wall_seconds = (_clocks() - began) / len(runs)
    parts = {part: meter.seconds[part] / len(runs) for part in _PARTS}
    parts["The rest"] = total - device_seconds - sum(parts.values())
    return Cost(parts, loop_seconds, device_seconds, wall_seconds)


def _count_steps(step: Step, state: State, constants: Constants, block: Batch, call: Call) -> State:
    return state._replace(step=state.step + call.steps, loss_steps=state.loss_steps + call.steps)


def _clocks() -> np.ndarray:
    return np.array([time.process_time(), time.thread_time(), _xla_time(), time.perf_counter()])


def _xla_time() -> float:
    """Returns the CPU seconds so far of the threads that run compiled programs."""
    seconds = 0.0
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # It has just ended.
            if "XLA" in pathlib.Path(f"/proc/self/task/{thread.id}/comm").read_text():
                seconds += thread.user_time + thread.system_time
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="small", choices=("paper", "small", "quick"))
    parser.add_argument("--stacks", default="1,4,16,64", help="how many runs share a program")
    parser.add_argument("--steps", type=int, help="of each run; by default the sweep's")
    given = parser.parse_args()
    os.environ["PJRT_NPROC"] = "1"  # Or XLA's threads would spend CPU time on waiting.
    gc.set_threshold(cli.GC_THRESHOLD)
    jax.config.update("jax_platforms", "cpu")
    pipeline.tensorflow()  # As a sweep has, after its first minute.
    resources = Resources(Devices.each()[0])
    measure(sweep_runs(given.config, 1, {"steps": _WARM_UP_STEPS}), 1, resources)

    print(
        "Steps a second are of all the runs together: by the clock, and at most, if the loop's "
        "thread never waited. The other columns are each run's CPU seconds.\n"
    )
    columns = ("Host", "Its loop's thread", *_PARTS, "The rest", "Device", "Largest part")
    processes.header("Stack", "Steps a second", "At most", *columns)
    changes = {"steps": given.steps} if given.steps else {}
    for size in map(int, given.stacks.split(",")):
        runs = sweep_runs(given.config, size * math.ceil(_SEEDS / size), changes)
        cost = measure(runs, size, resources)
        seconds = (sum(cost.parts.values()), cost.loop_seconds, *cost.parts.values())
        processes.row(
            f"{size}",
            f"{runs[0].steps / cost.wall_seconds:,.0f}",
            f"{runs[0].steps / cost.loop_seconds:,.0f}",
            *(f"{value:.2f}" for value in (*seconds, cost.device_seconds)),
            max(cost.parts, key=cost.parts.__getitem__),
        )


if __name__ == "__main__":
    main()
