"""Trains a config for a turn at each line of input, and prints the seconds that it took.

It first prints the number of parameters. It uses the public interface alone, so that it can time
any release. Batches are made ahead. A turn is `eval_every` steps, which must divide 128.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Mapping
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.data import bank, sources


def clock() -> float:
    """On one core the two clocks agree, and other work disturbs the processor's less."""
    return time.process_time() if len(os.sched_getaffinity(0)) == 1 else time.perf_counter()


def ink(data: ConfigDict) -> bank.Bank:
    """A source of random pictures. No time depends on what pictures show."""
    shape = (sources.characters_needed(data), 20, data.image_size, data.image_size, 1)
    return bank.Bank.of(255 * np.random.default_rng(0).integers(2, size=shape, dtype="u1"))


class TakeTurns:
    """A callback that ends a turn, and waits for the next."""

    def __init__(self) -> None:
        self._began: float | None = None

    def __call__(self, row: Mapping[str, float], experiment: emergent_icl.Experiment) -> None:
        # The loop may have started its next compiled call. Waiting for that here leaves the cores
        # idle between turns, and puts exactly one call between two readings of the clock.
        jax.block_until_ready(jax.live_arrays())
        if self._began is None:
            parameters = jax.tree.leaves(experiment.state.weights.params)
            print(sum(array.size for array in parameters), flush=True)
        else:
            print(clock() - self._began, flush=True)
        input()
        self._began = clock()


def main(name: str, changes: Mapping[str, object]) -> None:
    sources.SOURCES["ink"] = ink
    config = emergent_icl.get_config(name, changes)
    experiment = emergent_icl.Experiment(config, "run", progress=False, callbacks=[TakeTurns()])
    # After a long wait the loop would shorten its calls and redraw its curves. Slow its clock.
    with mock.patch("time.monotonic", lambda: time.perf_counter() / 1e4):
        experiment.run(lambda step: itertools.repeat(next(experiment.blocks(step))))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
