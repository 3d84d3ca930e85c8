"""Times whole commands, as a user runs them."""

import io
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence

import numpy as np
from PIL import Image

from benchmarks import timing

PRODUCT = ("-m", "emergent_icl")


def run(arguments: Sequence[str], cache: str, python: str = sys.executable) -> tuple[float, float]:
    """Runs Python in `cache`, and returns its seconds and peak gigabytes."""
    env = {**os.environ, "EMERGENT_ICL_CACHE": cache}
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen([python, *arguments], env=env, cwd=cache, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(arguments)} failed:\n{log.read()}")
    return seconds, timing.gigabytes(usage)


def start_up(flags: Sequence[str], cache: str) -> float:
    """Seconds for a run of one step: import, load, compile, evaluate and save."""
    with tempfile.TemporaryDirectory() as workdir:
        return run([*PRODUCT, "train", *flags, "--config.steps=1", f"--workdir={workdir}"], cache)[
            0
        ]


def loading(changes: dict[str, object]) -> tuple[float, float]:
    """Seconds and peak gigabytes to load data, with no cache, as far as the device."""
    script = (
        "import emergent_icl, jax; from emergent_icl.training import devices, workshop; "
        f"config = emergent_icl.get_config('paper', {changes!r}); "
        "shop = workshop.Workshop(devices.Devices.everything(config)); task = shop.task(config); "
        "task.statistics(); jax.block_until_ready(shop.store(task))"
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
