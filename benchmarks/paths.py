"""Times whole processes as a user runs them, with compiled programs already in the cache."""

import io
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

import emergent_icl
from benchmarks import processes
from benchmarks.cases import Case
from benchmarks.processes import HERE

_LEAST = {"recall": 16}
_PYTHON = "import emergent_icl as e; run = e.load('run'); run.evaluate(); run.evaluate()"
_SWEEP = """
from emergent_icl.training.sweeps import SWEEPS, grid
SWEEPS["rates"] = grid({"optimizer.learning_rate": (1e-4, 1e-3)})
"""


def run(arguments: Sequence[str], folder: str, cores: int, **where: Any) -> tuple[float, float]:
    """Runs Python in `folder`, and returns its seconds and its peak gigabytes."""
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **where)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(arguments)} failed:\n{log.read()}")
    seconds = usage.ru_utime + usage.ru_stime if cores == 1 else time.perf_counter() - began
    return seconds, usage.ru_maxrss * 1024 / 1e9


def table(
    cases: Mapping[str, Case], against: str, cores: int, steps: int, factors: Sequence[float]
) -> None:
    print(f"Seconds on {cores} core(s) for {steps:,} steps. The sweep has two such runs.\n")
    processes.header("Case", "Size", "Code", "`train`", "`sweep`", "`evaluate`", "Python", "GB")
    for name, case in cases.items():
        for factor in factors:
            key, changes = _sized(case, factor)
            for code, checkout in {"This": str(HERE), "Against": against}.items():
                if checkout and pathlib.Path(checkout, f"configs/{case.config}.py").exists():
                    where = processes.on(cores, pathlib.Path(checkout))
                    seconds, peaks = zip(*_paths(case.config, changes, steps, cores, where))
                    cells = [f"{value:,.1f}" for value in (*seconds, max(peaks))]
                    processes.row(name, f"`{key}={changes[key]}`", code, *cells)


def _sized(case: Case, factor: float) -> tuple[str, dict[str, Any]]:
    """Scales the sequences' length, but to no less than the task needs."""
    config = emergent_icl.get_config(case.config, case.changes)
    key = "data.context_length" if config.task in ("pairs", "regression") else "data.length"
    changes = case.changes | {key: max(round(factor * config[key]), _LEAST.get(config.task, 2))}
    if config.task == "pairs":
        changes["data.source"] = "glyphs"
        if changes[key] < config[key]:
            changes |= {"data.burst_pattern": 1, "data.shots": 1}
    return key, changes


def _paths(config: str, changes: dict[str, Any], steps: int, cores: int, where: Any) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "rates.py").write_text(_SWEEP)
        changes = processes.invented_data(config, folder) | changes
        flags = [f"--config={config}", *(f"--config.{k}={v}" for k, v in changes.items())]
        product = ["-m", "emergent_icl"]
        sweep = [*product, "sweep", "--plugin=rates.py", "--sweep=rates", "--seeds=1"]
        run(
            [*product, "train", *flags, "--config.steps=1", "--workdir=first"],
            folder,
            cores,
            **where,
        )
        commands = [
            [*product, "train", *flags, f"--config.steps={steps}", "--workdir=run"],
            [*sweep, *flags, f"--config.steps={steps}", "--workdir=sweep"],
            [*product, "evaluate", "--workdir=run"],
            ["-c", _PYTHON],
        ]
        return [run(command, folder, cores, **where) for command in commands]


def loading(cores: int) -> None:
    print("Reading a zip of 28×28 pictures, and preparing `quick` on them.\n")
    processes.header("Pictures", "Seconds", "GB")
    changes = {"data.source": "folder", "data.path": "pictures.zip", "data.image_size": 28}
    script = f"import emergent_icl as e; e.Experiment(e.get_config('quick', {changes}), 'run')"
    for count in (32_460, 324_600):
        with tempfile.TemporaryDirectory() as folder:
            _write_pictures(pathlib.Path(folder, "pictures.zip"), count)
            where = processes.on(cores)
            where["env"]["EMERGENT_ICL_CACHE"] = folder
            seconds, peak = run(["-c", script], folder, cores, **where)
        processes.row(f"{count:,}", f"{seconds:.1f}", f"{peak:.2f}")


def _write_pictures(path: pathlib.Path, count: int) -> None:
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(count):
            buffer = io.BytesIO()
            Image.fromarray(rng.random((28, 28)) > 0.1).save(buffer, "png")
            archive.writestr(f"{index // 20}/{index}.png", buffer.getvalue())
