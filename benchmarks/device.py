"""Checks each config against the CPU on the device that is present, and times it there.

    python -m benchmarks.device [CONFIG ...] [--stack=32] [--seconds=10]

It needs no data and no TensorFlow. The check compares the losses of the first steps, alone and in
a stack, with the CPU's, in full float32. The times are at the device's default precision.
"""

import argparse
import math
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import processes
from emergent_icl.errors import Stopped
from emergent_icl.training import configs, costs, loop
from emergent_icl.training.devices import Devices
from emergent_icl.training.experiment import Experiment
from emergent_icl.training.setup import Resources, Setup
from emergent_icl.training.signals import StopRequest
from emergent_icl.training.sweeping import preflight, stacking

TOLERANCE = 1e-3  # Of a loss, relative to the CPU's.
_NEVER = 10**9  # Steps.
_ONLY_TRAINING = {
    "evaluators": (),
    "eval_initial": False,
    "eval_every": _NEVER,
    "eval_per_decade": 0,
    "checkpoint_every": _NEVER,
    "checkpoint_per_decade": 0,
}


class Recipe(NamedTuple):
    """A config's name, and the changes to it."""

    name: str
    changes: Mapping[str, object]

    def train(
        self, seeds: Sequence[int], resources: Resources, is_enough: Callable[[Experiment], bool]
    ) -> list[Experiment]:
        """Trains the seeds in one stack, and asks after each compiled call whether to stop."""
        request = StopRequest()
        failures = []

        def on_step(run: Experiment) -> None:
            if is_enough(run):
                request.signal_number = signal.SIGTERM

        with tempfile.TemporaryDirectory() as folder:
            runs = []
            for seed in seeds:
                config = configs.get_config(self.name, {**self.changes, "seed": seed})
                run = Experiment(config, f"{folder}/{seed}", progress=False, resources=resources)
                run.begin(run.blocks)
                runs.append(run)
            loop.train(runs, request, lambda _, failure: failures.append(failure), on_step)
        for failure in failures:
            if failure and not isinstance(failure, Stopped):
                raise failure
        if len({run.step for run in runs}) > 1:
            raise SystemExit(f"{len(runs)} runs of {self.name} did not train as one stack.")
        return runs

    def losses(self, seeds: Sequence[int], resources: Resources, steps: int) -> np.ndarray:
        """Returns the loss of each seed at each of the first steps."""
        recipe = self._replace(changes={**self.changes, "eval_every": 1})
        # The stop would cut the last step's row short, so one more is taken.
        with jax.default_matmul_precision("highest"):
            runs = recipe.train(seeds, resources, lambda run: run.step > steps)
        return np.array([[row["train/loss"] for row in run.metrics[:steps]] for run in runs])

    def milliseconds(self, size: int, resources: Resources, seconds: float) -> float:
        """Returns the time of one step of a stack, with the host's sampling."""
        reached: dict[int, float] = {}

        def is_enough(run: Experiment) -> bool:
            reached.setdefault(run.step, time.perf_counter())
            times = list(reached.values())[1:]  # The first two calls may compile.
            return len(times) > 1 and times[-1] - times[0] > seconds

        self.train(range(size), resources, is_enough)
        _, first, *_, last = reached
        return 1e3 * (reached[last] - reached[first]) / (last - first)


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest relative difference of any loss."""
    return float(np.max(abs(found - expected) / abs(expected)))


def report(recipe: Recipe, most_runs: int, steps: int, seconds: float) -> bool:
    """Prints a config's row, and returns whether the device agreed with the CPU."""
    device = Resources(Devices.each()[0])
    cpu = Resources(Devices((jax.devices("cpu")[0],)), device.memo)
    config = configs.prepare(configs.get_config(recipe.name, recipe.changes), is_new=False)
    needs = preflight._needs(Setup(config, device))
    size = min(most_runs, stacking.size_within(needs, costs.device_bytes(device.devices)))

    first = recipe.losses([0], cpu, steps)[0]
    last = recipe.losses([size - 1], cpu, steps)[0]
    alone = difference(recipe.losses([0], device, steps)[0], first)
    stacked = difference(
        recipe.losses(range(size), device, steps)[[0, -1]], np.stack([first, last])
    )
    agrees = alone <= TOLERANCE and stacked <= TOLERANCE

    one = recipe.milliseconds(1, device, seconds)
    together = recipe.milliseconds(size, device, seconds)
    processes.row(
        f"`{recipe.name}`",
        "Yes" if agrees else "**No**",
        f"{alone:.0e}",
        f"{stacked:.0e}",
        f"{one:,.2f}",
        f"{size}",
        f"{together:,.2f}",
        f"{size * one / together:.1f}×",
    )
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=configs.shipped())
    parser.add_argument("--stack", type=int, help="the most runs in a stack: 32, or 2 on a CPU")
    parser.add_argument("--steps", type=int, default=10, help="whose losses are compared")
    parser.add_argument("--seconds", type=float, default=5, help="of each timing")
    given = parser.parse_args()
    device = Devices.each()[0]
    most_runs = given.stack or (2 if device.platform == "cpu" else 32)
    if min(most_runs, given.steps) < 1 or not math.isfinite(given.seconds):
        parser.error("--stack and --steps must be 1 or more, and --seconds finite.")

    print(f"On {device.describe()['devices']}, with JAX {jax.__version__}.\n")
    checks = ("Agrees with the CPU", "Difference, alone", "Stacked")
    processes.header("Config", *checks, "Step alone, ms", "Runs", "Step of the stack, ms", "Gain")
    differing = []
    for name in given.configs:
        with tempfile.TemporaryDirectory() as folder:
            recipe = Recipe(name, processes.invented_data(name, folder) | _ONLY_TRAINING)
            if not report(recipe, most_runs, given.steps, given.seconds):
                differing.append(name)
    if differing:
        raise SystemExit(f"Losses differ by more than {TOLERANCE:g} for {', '.join(differing)}.")


if __name__ == "__main__":
    main()
