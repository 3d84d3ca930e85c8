"""Times whole commands, as a user runs them."""

import io
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from benchmarks import timing
from emergent_icl.runs.directory import RunDir

PRODUCT = ("-m", "emergent_icl")


def run(
    arguments: Sequence[str], cache: str, until: Callable[[], bool] = lambda: False
) -> tuple[float, float]:
    """Runs Python until it exits or `until` holds. Returns its seconds and peak gigabytes."""
    env = {**os.environ, "EMERGENT_ICL_CACHE": cache}
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], env=env, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0] and not until():
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        if not ended[0]:
            os.kill(process.pid, 9)
            ended = os.wait4(process.pid, 0)
        elif ended[1]:
            log.seek(0)
            raise SystemExit(f"{' '.join(arguments)} failed:\n{log.read()}")
        process.returncode = 0
    return seconds, timing.gigabytes(ended[2])


def start_up(flags: Sequence[str], cache: str) -> float:
    """Seconds for a run of one step: import, load, compile, evaluate and save."""
    with tempfile.TemporaryDirectory() as workdir:
        return run([*PRODUCT, "train", *flags, "--config.steps=1", f"--workdir={workdir}"], cache)[
            0
        ]


def emergence(flags: Sequence[str], cache: str) -> tuple[float, int]:
    """Seconds and steps until `icl/accuracy` is first 0.8; infinite seconds if it never is."""
    with tempfile.TemporaryDirectory() as workdir:

        def reached() -> list[int]:
            rows = RunDir.at(workdir).metrics()
            return [int(row["step"]) for row in rows if row["icl/accuracy"] >= 0.8]

        arguments = [*PRODUCT, "train", *flags, f"--workdir={workdir}"]
        seconds, _ = run(arguments, cache, lambda: bool(reached()))
        return (seconds, reached()[0]) if reached() else (float("inf"), 0)


def loading(changes: dict[str, object]) -> tuple[float, float]:
    """Seconds and peak gigabytes to load data, with no cache, as far as the device."""
    script = (
        "import emergent_icl, jax; from emergent_icl.data import dataset, presentation; "
        "from emergent_icl.training import devices; "
        f"found = dataset.Dataset.load(emergent_icl.get_config('paper', {changes!r}).data); "
        "found.statistics(); "
        "jax.block_until_ready(devices.replicate_constant(presentation.Store.of(found)))"
    )
    with tempfile.TemporaryDirectory() as cache:
        return run(["-c", script], cache)


def write_pictures(path: pathlib.Path, classes: int) -> None:
    """Writes a zip of 20 random 28x28 pictures for each class."""
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(20 * classes):
            buffer = io.BytesIO()
            Image.fromarray(rng.random((28, 28)) > 0.1).save(buffer, "png")
            archive.writestr(f"{index // 20}/{index}.png", buffer.getvalue())
