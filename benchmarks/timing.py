"""Times workloads in turn, each in a process of its own, so that each has its own peak memory."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_ROUND_SECONDS = 3.0  # As long as the training loop's calls.

Side = tuple[Callable[[Any], Callable[[int], Any]], Any]  # A workload and its argument.


class Timing(NamedTuple):
    """Seconds per unit of work, over the rounds, and the process's peak resident memory."""

    median: float
    fastest: float
    slowest: float
    gigabytes: float


def gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def alternate(sides: Mapping[str, Side], rounds: int) -> dict[str, Timing]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The sides share a GPU.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # The baseline can use only one.
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for name, side in sides.items():
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=_serve, args=(side, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
        pipes[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    peaks = {}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(None)
            taken, peaks[name] = pipe.recv()
            seconds[name].append(taken)
    for worker in workers:
        worker.kill()
    return {
        name: Timing(statistics.median(taken), min(taken), max(taken), peaks[name])
        for name, taken in seconds.items()
    }


def _serve(side: Side, pipe: Any) -> None:
    work = side[0](side[1])

    def seconds_each(count: int) -> float:
        began = time.perf_counter()
        work(count)
        return (time.perf_counter() - began) / count

    work(1)  # Compiles.
    count = 1
    while (each := seconds_each(count)) * count < _ROUND_SECONDS / 10:
        count *= 4
    pipe.send(None)
    while True:
        pipe.recv()
        taken = seconds_each(max(1, round(_ROUND_SECONDS / each)))
        pipe.send((taken, gigabytes(resource.getrusage(resource.RUSAGE_SELF))))
