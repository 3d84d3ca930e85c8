"""Estimates training on an H100 from the compiler's counts, on a machine that needs no GPU.

    python -m benchmarks.accelerator [CONFIG ...] [--stacks=1,32] [--devices=8] [--dtype=bfloat16]
    python -m benchmarks.accelerator small --sweep=all --seeds=3 --host_seconds=4

It needs `jax[cuda13]`, and for a sweep the config's data. Nothing runs: every time is an estimate.
"""

import argparse
import collections
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import jax
from ml_collections import ConfigDict

from benchmarks import h100, processes
from emergent_icl import tasks
from emergent_icl.tasks.forward import Model
from emergent_icl.training import configs, stacks, sweeps
from emergent_icl.training.devices import Devices
from emergent_icl.training.setup import Resources, Setup
from emergent_icl.training.sweeping import planning, preflight, scheduler, stacking
from emergent_icl.training.sweeps import PlannedRun
from emergent_icl.training.traces import Trace

_FORWARD_SHARE = 1 / 3  # Of a training step's work.
_SEQUENCES_PER_CALL = 125  # Of an evaluation.


def steps_table(names: Sequence[str], sizes: Sequence[int], devices: int, dtype: str) -> None:
    """Prints each config's counts, alone on some GPUs or in stacks on one."""
    columns = ("Operations", "Collectives", "Written, MB", "Memory, MB", "Step, ms (estimate)")
    processes.header("Config", "Runs", *columns)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            changes = processes.invented_data(name, folder)
            if dtype:
                changes["model.dtype"] = dtype
            model = Model(tasks.of(configs.prepare(configs.get_config(name, changes))))
            programs = h100.programs_of(model, h100.gpus(devices))
            for size in sizes:
                traces = [stacks.trace(programs)] * size if size > 1 else []
                counts = h100.count_stack([programs] * size, traces)
                processes.row(
                    f"`{name}`",
                    f"{size}",
                    f"{counts.operations:,}",
                    f"{counts.collectives}",
                    f"{counts.written_bytes / 1e6:,.0f}",
                    f"{counts.memory_bytes / 1e6:,.0f}",
                    _range(1e3 * counts.launch_seconds, 1e3 * counts.traffic_seconds),
                )


def sweep_table(name: str, sweep: str, seeds: int, host_seconds: float) -> None:
    """Prints the programs that a sweep would run on one H100, and how long it would take."""
    config = configs.get_config(name)
    chosen = sweeps.named([sweep], config)
    runs = scheduler.members_of([planning.plan(*named, config, seeds) for named in chosen.items()])
    gpu = h100.gpus(1)
    resources = Resources(Devices.each()[0])
    needs = {}
    programs = {}
    traces = {}
    for point, run in {run.point_folder: run for run in runs}.items():
        setup = Setup(run.config, resources)
        needs[point] = preflight._needs(setup)
        programs[point] = h100.programs_of(setup.model, gpu)
        traces[point] = stacks.trace(programs[point])
    sizes = {point: stacking.size_within(one, h100.USABLE_BYTES) for point, one in needs.items()}
    formed = [
        program
        for given in stacking.divide(runs, needs, sizes, workers=1)
        for program in programs_run(given, traces)
    ]
    print(f"{len(runs)} runs, in stacks of {', '.join(str(len(stack)) for stack, _ in formed)}.\n")

    columns = ("Runs", "Steps", "Operations", "Written, MB", "Seconds (estimate)")
    processes.header("First point", *columns)
    launches = 0.0
    traffic = 0.0
    evaluating = 0.0
    compiling = 0.0
    for stack, steps in formed:
        points = [run.point_folder for run in stack]
        counts = h100.count_stack([programs[p] for p in points], [traces[p] for p in points])
        launches += steps * counts.launch_seconds
        traffic += steps * counts.traffic_seconds
        compiling += counts.compile_seconds
        for run in stack:
            evaluations = min(steps, run.point_config.steps) / run.point_config.eval_every
            evaluating += evaluations * _evaluation(run.point_config, counts, len(stack))
        processes.row(
            points[0].removeprefix("runs/"),
            f"{len(stack)}",
            f"{steps:,}",
            f"{counts.operations:,}",
            f"{counts.written_bytes / 1e6:,.0f}",
            _range(steps * counts.launch_seconds, steps * counts.traffic_seconds),
        )

    host = host_seconds * len(runs)
    parts = {
        "launching the steps' operations": launches,
        "the steps' memory traffic": traffic,
        "evaluating on the GPU": evaluating,
        "the host's work for each run": host,
        "compiling, in CPU seconds here": compiling,
    }
    print(f"\nEstimates for {len(runs)} runs, in minutes:\n")
    for part, seconds in parts.items():
        print(f"- {part}: {seconds / 60:.1f}")
    least = compiling + max(host, evaluating + max(launches, traffic))
    print(
        f"\nAn estimated {least / 60:.0f} minutes if all but compiling overlaps, and "
        f"{sum(parts.values()) / 60:.0f} if nothing does. "
        f"The largest part is {max(parts, key=parts.__getitem__)}."
    )


def programs_run(
    runs: Sequence[PlannedRun], traces: Mapping[str, Trace]
) -> Iterator[tuple[list[PlannedRun], int]]:
    """Yields the stacks into which the loop splits a worker's runs, and the steps that each takes.

    Runs share a stack if their traces agree. It is formed again once half of them have finished.
    """
    alike = collections.defaultdict(list)
    for run in runs:
        alike[traces[run.point_folder].signature].append(run)
    for stack in alike.values():
        done = 0
        while stack:
            ends = sorted(run.point_config.steps for run in stack)
            until = ends[(len(ends) - 1) // 2]
            yield stack, until - done
            done = until
            stack = [run for run in stack if run.point_config.steps > done]


def _evaluation(config: ConfigDict, counts: h100.Counts, stack_size: int) -> float:
    """Estimates the GPU's seconds for one evaluation of one run. Those are not stacked."""
    calls = math.ceil(config.eval_sequences / _SEQUENCES_PER_CALL)
    batches = config.eval_sequences / config.batch_size
    seconds = calls * counts.launch_seconds + batches * counts.traffic_seconds / stack_size
    return len(config.evaluators) * _FORWARD_SHARE * seconds


def _range(launches: float, traffic: float) -> str:
    """From the time if launches and memory traffic overlap fully, to the time if they do not."""
    return f"{max(launches, traffic):,.1f} to {launches + traffic:,.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=configs.shipped())
    parser.add_argument("--stacks", default="1,32", help="how many runs share a program")
    parser.add_argument("--devices", type=int, default=1, help="GPUs that share one run's batch")
    parser.add_argument("--dtype", default="", help="model.dtype; by default the config's")
    parser.add_argument("--sweep", default="", help="estimate this sweep of each config")
    parser.add_argument("--seeds", type=int, default=3, help="of the sweep")
    parser.add_argument("--host_seconds", type=float, help="of a run, from benchmarks.host")
    given = parser.parse_args()
    if given.sweep and given.host_seconds is None:
        parser.error("--sweep needs --host_seconds. `python -m benchmarks.host` measures them.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Compiling is timed.
    if given.sweep:
        for name in given.configs:
            sweep_table(name, given.sweep, given.seeds, given.host_seconds)
    else:
        sizes = [int(size) for size in given.stacks.split(",")] if given.devices == 1 else [1]
        steps_table(given.configs, sizes, given.devices, given.dtype)


if __name__ == "__main__":
    main()
