"""Times a training step beside another checkout, the peer, and its arithmetic floor."""

import contextlib
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import emergent_icl
from benchmarks import cases, processes
from benchmarks.cases import Case
from benchmarks.processes import HERE

_RATE = """
import jax, timeit
from benchmarks.turns import clock
x = jax.numpy.ones((1024, 1024))
square = jax.jit(lambda x: x @ x)
seconds = timeit.repeat(lambda: square(x).block_until_ready(), timer=clock, number=1, repeat=50)
print(2 * 1024**3 / min(seconds))
"""
_NEVER = 10**6  # Steps.


class Side(NamedTuple):
    """A program that takes turns, and the checkout whose code it imports."""

    command: list[str]
    checkout: pathlib.Path = HERE


def table(
    rows: Mapping[str, Case],
    against: str,
    peer: str,
    baseline: bool,
    core_counts: Sequence[int],
    rounds: int,
) -> None:
    """Prints each case's milliseconds a step, on each number of cores."""
    rate = float(subprocess.check_output([sys.executable, "-c", _RATE], **processes.on(1)))
    print(f"Milliseconds a step. One core reaches {rate / 1e9:,.0f} GFLOP/s.\n")
    columns = ["Case"]
    for count in core_counts:
        columns += ["1 core" if count == 1 else f"{count} cores", "Against", "Peer", "Floor"]
    processes.header(*columns, "Gain from cores")
    for name, case in rows.items():
        with tempfile.TemporaryDirectory() as scratch:
            sides = _sides(case, against, peer, scratch)
            if baseline and name == "paper":
                sides["peer"] = Side([sys.executable, "-m", "benchmarks.baseline", str(case.turn)])
            turns = _alternate(sides, core_counts, rounds, scratch)
        times = {key: 1e3 * seconds / case.turn for key, seconds in turns.items()}
        flops = cases.flops(emergent_icl.get_config(case.config, case.changes))
        cells = [name]
        for count in core_counts:
            step = times["ours", count]
            floor = 1e3 * flops / (rate * count)
            cells.append(f"{step:,.1f}")
            cells += [processes.beside(times.get((s, count)), step) for s in ("against", "peer")]
            cells.append(f"{floor:,.1f} (at {step / floor:.1f}×)")
        gain = times["ours", core_counts[0]] / times["ours", core_counts[-1]]
        processes.row(*cells, f"{gain:.2f}×")


def _sides(case: Case, against: str, peer: str, scratch: str) -> dict[str, Side]:
    config = emergent_icl.get_config(case.config, case.changes)
    changes = processes.invented_data(case.config, scratch) | case.changes
    changes |= {"evaluators": (), "eval_every": case.turn, "eval_per_decade": 0}
    changes |= {"steps": _NEVER, "checkpoint_every": _NEVER}
    if config.optimizer.decay_steps:
        changes["optimizer.decay_steps"] = _NEVER
    ours = [sys.executable, str(HERE / "benchmarks/turns.py"), json.dumps([case.config, changes])]
    sides = {"ours": Side(ours)}
    if against and pathlib.Path(against, f"configs/{case.config}.py").exists():
        sides["against"] = Side(ours, pathlib.Path(against))
    if peer:
        shape = cases.shape(config) | case.tuning | {"turn": case.turn}
        python = str(pathlib.Path(peer).absolute())
        sides["peer"] = Side([python, "-m", "benchmarks.peer", json.dumps(shape)])
    return sides


def _alternate(
    sides: Mapping[str, Side], core_counts: Sequence[int], rounds: int, scratch: str
) -> dict[tuple[str, int], float]:
    """Returns the median seconds of a turn, for each side on each number of cores."""
    with contextlib.ExitStack() as stack:
        running = {}
        for count in core_counts:
            for name, side in sides.items():
                process = subprocess.Popen(
                    side.command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    cwd=tempfile.mkdtemp(dir=scratch),
                    **processes.on(count, side.checkout),
                )
                running[name, count] = stack.enter_context(process)
                stack.callback(process.kill)
        sizes = [int(_answer(process)) for process in running.values()]
        if max(sizes) > 1.01 * min(sizes):
            raise SystemExit(f"The models differ: they have {sizes} parameters.")

        turns: dict[tuple[str, int], list[float]] = {key: [] for key in running}
        for _ in range(rounds):
            for key, process in running.items():
                print(file=process.stdin, flush=True)
                turns[key].append(_answer(process))
    return {key: statistics.median(seconds) for key, seconds in turns.items()}


def _answer(process: subprocess.Popen) -> float:
    assert process.stdout is not None
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"This side failed, as shown above: {process.args!r}")
    return float(line)
