"""Trains the runs of sweeps: each once, some at a time, and only those not yet done."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax

from emergent_icl import config as settings
from emergent_icl import files
from emergent_icl.errors import DivergedError, Stopped, UserError, require, tell
from emergent_icl.training import devices, experiment, rundir, signals
from emergent_icl.training.rundir import RunDir
from emergent_icl.training.sweeps import Job, Plan

Shard = tuple[int, int]  # Which part, and of how many.


def shard_of(text: str) -> Shard:
    index, _, count = text.partition("/")
    require(
        index.isdecimal() and count.isdecimal() and int(index) < int(count),
        f"--shard={text} must be I/N with I from 0 to N - 1, such as 0/4.",
    )
    return int(index), int(count)


def jobs_of(plans: Sequence[Plan], shard: Shard = (0, 1)) -> list[Job]:
    """Returns the distinct runs, seed by seed, so that an unfinished sweep shows every point."""
    distinct = {job.folder: job for plan in plans for job in plan.jobs}
    return sorted(distinct.values(), key=lambda job: job.config.seed)[shard[0] :: shard[1]]


def listing(plans: Sequence[Plan], workdir: files.PathLike, shard: Shard = (0, 1)) -> str:
    root = files.as_path(workdir)
    jobs = jobs_of(plans, shard) if devices.is_lead() else []
    return "\n".join(f"{_state(root, job):9} {job.folder}" for job in jobs)


def check(plans: Sequence[Plan], root: files.Path) -> None:
    """Raises what would otherwise stop the sweep part-way, or mix two sweeps in one directory."""
    if not (root / "sweeps").is_dir():
        rundir.require_empty(root)
    for job in jobs_of(plans):
        directory = RunDir(root / job.folder)
        directory.require_compatible(job.config)
        directory.require_not_past(job.config.steps, max(directory.saved_steps(), default=0))
    for plan in plans:
        path = root / "sweeps" / f"{plan.name}.json"
        before = files.read_json(path)["points"] if path.exists() else []
        configs = {point["label"]: settings.complete(point["config"]) for point in before}
        for job in (job for job in plan.jobs if job.point.label in configs):
            rundir.require_same_config(
                configs[job.point.label],
                settings.changed(job.config, {"seed": configs[job.point.label].seed}),
                f"{root} holds sweep {plan.name}",
            )


def run(
    plans: Sequence[Plan],
    workdir: files.PathLike,
    parallel: int = 1,
    shard: Shard = (0, 1),
    python_files: Sequence[str] = (),
) -> None:
    """Trains the plans' runs. Parallel workers first execute the user's `python_files`."""
    require(parallel >= 1, f"--parallel={parallel} must be 1 or more.")
    if parallel > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers may share a GPU.
        require(
            jax.process_count() == 1 and jax.default_backend() != "tpu",
            f"--parallel={parallel} cannot share a TPU or a cluster. Use --shard across slices.",
        )
    root = files.as_path(workdir)
    devices.on_lead(lambda: check(plans, root))
    jobs = jobs_of(plans, shard)
    states = devices.on_lead(lambda: [_state(root, job) for job in jobs])
    pending = [job for job, state in zip(jobs, states) if state in ("new", "started")]
    for job in {job.folder.rpartition("/")[0]: job for job in pending}.values():
        experiment.Plan.of(job.config)  # Settings that the data cannot meet fail now.

    def write_manifests() -> None:
        for plan in plans:
            files.write_json(root / "sweeps" / f"{plan.name}.json", plan.manifest())

    devices.on_lead(write_manifests)
    if parallel > 1 and len(pending) > 1:
        _in_workers(root, pending, min(parallel, len(pending)), python_files)
    else:
        for index in range(len(pending)):
            _train(root, pending, index, progress=True)


def _state(root: files.Path, job: Job) -> str:
    try:
        return RunDir(root / job.folder).state(job.config.steps)
    except UserError:  # Resuming repairs it, or says what is wrong.
        return "started"


def _train(root: files.Path, jobs: Sequence[Job], index: int, progress: bool) -> None:
    job, began = jobs[index], time.monotonic()
    try:
        experiment.Experiment(job.config, root / job.folder, progress).run()
        outcome = f"finished in {time.monotonic() - began:.0f} s"
    except DivergedError:
        outcome = "diverged"
    if devices.is_lead():
        tell(f"[{index + 1}/{len(jobs)}] {job.folder} {outcome}")


def _in_workers(root: files.Path, jobs: list[Job], count: int, python_files: Sequence[str]) -> None:
    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
    taken = context.Value("i", 0)
    gpus = jax.local_device_count() if jax.default_backend() == "gpu" else 0
    workers = [
        context.Process(target=_work, args=(root, jobs, taken, (slot, count), gpus, python_files))
        for slot in range(count)
    ]
    with signals.deferred() as request:
        for worker in workers:
            worker.start()
        while any(worker.is_alive() for worker in workers) and not request.signal_number:
            time.sleep(0.1)
        for worker in workers:
            worker.terminate()  # A run in progress saves first.
        for worker in workers:
            worker.join()
        if request.signal_number:
            raise Stopped("Stopped. The same command resumes.", request.signal_number)
    if any(worker.exitcode for worker in workers):
        raise OSError("Some runs failed, as shown above. The same command tries them again.")


def _work(
    root: files.Path,
    jobs: list[Job],
    taken: Any,
    slot: Shard,
    gpus: int,
    python_files: Sequence[str],
) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    if gpus:
        jax.config.update("jax_cuda_visible_devices", str(slot[0] % gpus))
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by the cores it may use.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[slot[0] :: slot[1]] if slot[1] <= len(cores) else cores)
    for path in python_files:
        settings.run_file(path)
    failed = False
    while True:
        with taken.get_lock():
            index = taken.value
            taken.value += 1
        if index >= len(jobs):
            sys.exit(failed)
        try:
            _train(root, jobs, index, progress=False)
        except (UserError, OSError) as error:
            tell(f"error: {jobs[index].folder}: {error}")
            failed = True
        except KeyboardInterrupt:
            return


def _stop_with_parent() -> None:
    """An orphan would keep its run locked against the next start."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)
