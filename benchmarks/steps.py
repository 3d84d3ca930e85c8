"""Times a training step beside another checkout, the peer, and its arithmetic floor."""

import contextlib
import json
import math
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

import emergent_icl
from benchmarks import processes
from benchmarks.processes import HERE


class Case(NamedTuple):
    config: str
    changes: dict[str, Any]
    turn: int  # Steps.
    tuning: dict[str, Any] | None = None  # The peer's fastest options. It has no image models.


_STATE_SPACE = {"model.core": "state_space", "model.positions": "none", "model.timescale": 30.0}
CASES = {
    "markov": Case("markov", {}, 32, {"band": 50}),
    "markov_512": Case("markov", {"data.length": 512}, 3, {"band": 128, "at_once": 4}),
    "recall": Case("recall", {}, 32, {}),
    "text": Case("text", {}, 32, {"flash": True}),
    "text_state_space": Case("text", _STATE_SPACE, 32, {}),
    "regression": Case("regression", {}, 64, {}),
    "quick": Case("quick", {"data.source": "ink"}, 64),
    "small": Case("small", {"data.source": "ink"}, 32),
    "paper": Case("paper", {"data.source": "ink"}, 8),
}
_RATE = """
import jax, timeit
from benchmarks.turns import clock
x, square = jax.numpy.ones((1024, 1024)), jax.jit(lambda x: x @ x)
seconds = timeit.repeat(lambda: square(x).block_until_ready(), timer=clock, number=1, repeat=50)
print(2 * 1024**3 / min(seconds))
"""


def table(
    cases: Mapping[str, Case], against: str, peer: str, baseline: bool, cores: int, rounds: int
) -> None:
    rate = float(subprocess.check_output([sys.executable, "-c", _RATE], **processes.on(cores)))
    print(f"Milliseconds a step on {cores} core(s), which reach {rate / 1e9:,.0f} GFLOP/s.\n")
    processes.header("Case", "Step", "Against", "Peer", "Floor")
    for name, case in cases.items():
        config = emergent_icl.get_config(case.config, case.changes)
        changes = case.changes | {"evaluators": (), "eval_every": case.turn, "steps": 10**6}
        if config.optimizer.decay_steps:
            changes["optimizer.decay_steps"] = changes["steps"]
        with tempfile.TemporaryDirectory() as scratch:
            changes |= processes.data(case.config, scratch) | {"checkpoint_every": 10**6}
            ours = [
                sys.executable,
                HERE / "benchmarks/turns.py",
                json.dumps([case.config, changes]),
            ]
            sides = {"ours": (ours, HERE)}
            if against and pathlib.Path(against, f"configs/{case.config}.py").exists():
                sides["against"] = ours, pathlib.Path(against)
            if peer and case.tuning is not None:
                given = shape(config) | case.tuning | {"turn": case.turn}
                sides["peer"] = [peer, HERE / "benchmarks/peer.py", json.dumps(given)], HERE
            if baseline and name == "paper":
                sides["peer"] = [sys.executable, "-m", "benchmarks.baseline", str(case.turn)], HERE
            turns = _alternate(list(sides.values()), cores, rounds, scratch)
        times = {side: 1e3 * seconds / case.turn for side, seconds in zip(sides, turns)}
        step, floor = times["ours"], 1e3 * flops(config) / rate
        others = [processes.beside(times.get(side), step) for side in ("against", "peer")]
        processes.row(name, f"{step:,.1f}", *others, f"{floor:,.1f} (at {step / floor:.1f}×)")


def _alternate(sides: Sequence[Any], cores: int, rounds: int, scratch: str) -> list[float]:
    """Returns each side's median seconds for a turn. Each first prints its model's size."""
    with contextlib.ExitStack() as stack:
        running: list[Any] = []
        for command, checkout in sides:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            place = {"cwd": tempfile.mkdtemp(dir=scratch), **processes.on(cores, checkout)}
            running.append(stack.enter_context(subprocess.Popen(command, **pipes, **place)))
            stack.callback(running[-1].kill)
        sizes = [int(side.stdout.readline()) for side in running]
        if max(sizes) > 1.01 * min(sizes):
            raise SystemExit(f"The models differ: they have {sizes} parameters.")

        def turn(side: Any) -> float:
            print(file=side.stdin, flush=True)
            return float(side.stdout.readline())

        turns = [[turn(side) for side in running] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*turns)]


def shape(config: ConfigDict) -> dict[str, Any]:
    """Describes a step. `rows` of each sequence's tokens are scored."""
    data, found = config.data, config.model.to_dict()
    found |= {"length": data.length, "rows": data.length, "outputs": data.vocabulary}
    found |= {"batch_size": config.batch_size, "clip_norm": config.optimizer.clip_norm}
    if config.task == "recall":
        found["rows"] = data.pairs
    if config.task in ("regression", "pairs"):
        found["length"] = 2 * data.context_length + 1
    if config.task == "regression":
        found |= {"rows": data.context_length + 1, "outputs": 1, "dimensions": data.dimensions + 1}
    if config.task == "pairs":
        found |= {"rows": 1, "outputs": data.num_classes + data.holdout_classes}
    return {
        "onednn": True,
        "dimensions": 0,
        "flash": False,
        "band": found["length"],
        "at_once": config.batch_size,
    } | found


def flops(config: ConfigDict) -> float:
    """Counts the products that a step needs: no masked score, and no unscored row at the end."""
    model, found = config.model, shape(config)
    length, width = found["length"], model.width
    if model.core == "state_space":
        every, scored = width * (2 * width + 32), 4 * width**2 + 64 * width
    else:
        every, scored = 2 * width**2, (2 if model.attention_only else 10) * width**2
        scored += length * width * (1.5 if model.positions == "relative" else 1)
    products = (
        model.layers * length * every + ((model.layers - 1) * length + found["rows"]) * scored
    )
    products += found["rows"] * width * found["outputs"]
    if config.task == "pairs":
        products += (config.data.context_length + 1) * _encoder(config)
    return 6 * config.batch_size * products  # A multiplication and an addition, three times over.


def _encoder(config: ConfigDict) -> float:
    """An image needs no gradient, so the first product counts for two thirds."""
    side, width = config.data.image_size, config.model.width
    if config.model.encoder == "linear":
        return side**2 * width * 2 / 3
    products, side, inputs = math.ceil(side / 2) ** 2 * 49 * 64 * 2 / 3, math.ceil(side / 4), 64
    for channels, stride in zip((16, 32, 32, width), (1, 2, 2, 2)):
        narrow = channels // 4
        products += side**2 * inputs * narrow
        side = math.ceil(side / stride)
        products += side**2 * (inputs * channels + 18 * narrow**2 + 3 * narrow * channels)
        inputs = channels
    return products
