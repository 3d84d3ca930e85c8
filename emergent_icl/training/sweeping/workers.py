"""Workers train one stack of runs at a time, each on a device or a core of its own."""

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import tqdm

from emergent_icl.errors import DivergedError, Stopped, UserError
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import locks
from emergent_icl.training import loop, signals
from emergent_icl.training.devices import Devices, Stores, is_out_of_memory
from emergent_icl.training.experiment import Experiment
from emergent_icl.training.setup import Resources

DONE = ("finished", "diverged")
# Takes a run's path, and either the step that it has reached or its outcome: finished, diverged,
# taken (by another process), stopped, or `failed: why`.
Report = Callable[[str, int | str], None]


class Job(NamedTuple):
    """A run to train: its directory, and its settings by dotted key."""

    path: str
    values: dict[str, Any]


class Local:
    """Trains in the calling thread, which shares the main thread's request to stop."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def train(self, jobs: Sequence[Job], patient: bool, report: Report) -> None:
        """Trains the jobs together. If `patient`, it waits to see whether a holder is alive."""
        # New stores, so that the data of earlier runs leaves the device.
        resources = dataclasses.replace(self._resources, stores=Stores())
        claims = {job.path: contextlib.ExitStack() for job in jobs}

        def on_end(path: str, failure: BaseException | None) -> None:
            claims[path].close()
            report(path, _outcome(failure))

        with contextlib.ExitStack() as cleanup, signals.deferred() as request:
            runs = []
            fault = None
            for job in jobs:
                held = cleanup.enter_context(claims[job.path])
                try:
                    if resources.devices.hosts.largest(request.signal_number):
                        raise Stopped("")
                    if begun := _begin(job, resources, held, patient, report):
                        runs.append(begun)
                except (Exception, Stopped) as error:
                    on_end(job.path, error)
                    if not loop.is_one_runs_failure(error):
                        fault = fault or error
            if runs:
                loop.train(
                    runs,
                    request,
                    on_end=lambda run, failure: on_end(str(run.directory.path), failure),
                    on_step=lambda run: report(str(run.directory.path), run.step),
                )
            if fault:
                raise fault

    def stop(self) -> None:
        """Asks the runs in progress to save and end. These have heard the signal themselves."""

    def close(self) -> None:
        pass


def _begin(
    job: Job, resources: Resources, held: contextlib.ExitStack, patient: bool, report: Report
) -> Experiment | None:
    """Claims a run and readies it, or reports that it needs no training from this worker."""
    run = RunDir.at(job.path)
    claim = None

    def claim_run() -> str:
        nonlocal claim
        if (state := run.state(job.values["steps"])) in DONE:
            return state
        try:
            claim = held.enter_context(locks.claim(run.path, patient))
        except locks.Taken:
            return "taken"
        return run.state(job.values["steps"])  # Its last holder may have just finished it.

    state = resources.devices.hosts.on_lead(claim_run)
    if state in (*DONE, "taken"):
        held.close()
        report(job.path, state)
        return None
    experiment = Experiment(job.values, run.path, progress=False, resources=resources)
    experiment.begin(claim=claim)
    report(job.path, experiment.step)
    return experiment


def _outcome(failure: BaseException | None) -> str:
    if failure is None:
        return "finished"
    for kind, outcome in (
        (DivergedError, "diverged"),
        (Stopped, "stopped"),
        (locks.Taken, "taken"),
    ):
        if isinstance(failure, kind):
            return outcome
    if is_out_of_memory(failure):
        return f"failed: out of memory. Lower batch_size or the model's size. ({failure!s:.200})"
    return f"failed: {failure if isinstance(failure, UserError | OSError) else repr(failure)}"


class Child:
    """Trains in a process of its own, which first calls `prepare` to load the user's code."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._start()

    def train(self, jobs: Sequence[Job], patient: bool, report: Report) -> None:
        if not self._process.is_alive():  # Its last runs took it down, which these need not.
            self._start()
        unreported = {job.path for job in jobs}
        try:
            self._pipe.send((jobs, patient))
            while unreported:
                path, event = self._pipe.recv()
                if isinstance(event, str):
                    unreported.remove(path)
                report(path, event)
        except (EOFError, OSError):
            self._process.join()
            for path in sorted(unreported):
                report(path, f"failed: its process ended with status {self._process.exitcode}")

    def stop(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self._process.kill()  # It is idle, or the user has insisted.
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
        self._pipe, childs_end = context.Pipe()
        arguments = (childs_end, self._prepare, gc.get_threshold())
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        childs_end.close()


Worker = Local | Child


def _serve(pipe: Connection, prepare: Callable[[], object], gc_thresholds: Sequence[int]) -> None:
    gc.set_threshold(*gc_thresholds)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    tqdm.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
    with contextlib.suppress(KeyboardInterrupt, EOFError), signals.deferred():
        prepare()
        worker = Local(Resources(Devices.each()[0]))
        while True:
            jobs, patient = pipe.recv()
            try:
                worker.train(jobs, patient, lambda path, event: pipe.send((path, event)))
            except Exception:  # Its runs have been reported as failed. Show where the fault is.
                traceback.print_exc()


def _end_with_parent() -> None:
    """An orphan would keep its runs claimed against the next start."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
