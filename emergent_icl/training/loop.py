"""The training loop. It takes a list of runs, and trains together those that can share a program.

After each compiled call it starts the evaluations that are due, and then the next call. While the
devices work on that, it scores, saves and samples.
"""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from emergent_icl.errors import DivergedError, Stopped, UserError
from emergent_icl.training import stacks, starting
from emergent_icl.training.devices import is_out_of_memory
from emergent_icl.training.signals import StopRequest
from emergent_icl.training.stacks import Stack
from emergent_icl.training.traces import Trace

if TYPE_CHECKING:
    from emergent_icl.training.experiment import Experiment

OnEnd = Callable[["Experiment", BaseException | None], None]
OnStep = Callable[["Experiment"], None]


def train(
    runs: Sequence["Experiment"],
    request: StopRequest,
    on_end: OnEnd,
    on_step: OnStep = lambda run: None,
) -> None:
    """Trains runs that have begun, and ends each of them.

    Args:
      runs: All on the same devices. If there are several, that is one device.
      request: Once it holds a signal, every run saves and ends.
      on_end: Is told of each run as it ends, with the reason if it did not finish.
      on_step: Is told of a run after each compiled call.

    Raises:
      Exception: A fault in the user's code, which would meet every run. The others have saved.
    """
    loop = _Loop(runs, request, on_end, on_step)
    try:
        while loop.active:
            loop.train_one_stack()
    except BaseException as error:
        for run in list(loop.active):
            loop.end(run, error)
        raise
    if loop.fault:
        raise loop.fault


def is_one_runs_failure(error: BaseException) -> bool:
    """Whether other runs can go on after an error. Any other is a fault in someone's code."""
    is_expected = isinstance(error, Stopped | DivergedError | UserError | OSError)
    return is_expected or is_out_of_memory(error)


class _Loop:
    """The state of `train`.

    Attributes:
      active: The runs that have not ended.
      fault: The first failure that is not one run's own.
    """

    def __init__(
        self, runs: Sequence["Experiment"], request: StopRequest, on_end: OnEnd, on_step: OnStep
    ) -> None:
        self.active = list(runs)
        self.fault: Exception | None = None
        self._request = request
        self._on_end = on_end
        self._on_step = on_step
        self._hosts = runs[0].hosts
        self._largest_stack = len(runs)
        self._traces: dict[int, Trace] = {}  # By the id of a stage's programs.

    def train_one_stack(self) -> None:
        """Trains some runs until half of them have ended, or one begins a new stage."""
        self._record(self.active, self._start_evaluations(self.active))
        runs = self._next_stack()
        if not runs:
            return
        try:
            self._train(runs)
        except Exception as error:
            if len(runs) == 1:
                with self._failing(runs[0]):
                    raise
            elif is_out_of_memory(error):
                self._largest_stack = len(runs) // 2
            else:
                raise

    def end(self, run: "Experiment", failure: BaseException | None) -> None:
        self.active.remove(run)
        failure = run.end(failure)
        if isinstance(failure, Exception) and not is_one_runs_failure(failure):
            self.fault = self.fault or failure
        self._on_end(run, failure)

    def _next_stack(self) -> list["Experiment"]:
        """Ends the runs that must stop, and returns the first run with those that can join it."""
        if number := self._signal():
            for run in list(self.active):
                with self._failing(run):
                    run.record(None, save=True)
                    raise Stopped("", number)
        if len(self.active) <= 1 or self._largest_stack == 1:
            return self.active[:1]
        signatures = {}
        for run in list(self.active):
            with self._failing(run):
                signatures[run] = self._trace(run).signature
        first = next(iter(signatures.values()), None)
        return [run for run in signatures if signatures[run] == first][: self._largest_stack]

    def _trace(self, run: "Experiment") -> Trace:
        programs = run.setup.stage(run.step + 1)
        if id(programs) not in self._traces:
            self._traces[id(programs)] = stacks.trace(programs)
        return self._traces[id(programs)]

    def _train(self, runs: list["Experiment"]) -> None:
        programs = [run.setup.stage(run.step + 1) for run in runs]
        states = [
            run.state
            if run.setup.stage(run.step) is stage
            else starting.enter_stage(run.state, run.setup.stage(run.step), stage)
            for run, stage in zip(runs, programs)
        ]
        stack = Stack(programs, states, [self._trace(run) for run in runs] if runs[1:] else [])
        # A run that has ended keeps its place, and its last arguments, so that nothing is compiled
        # again. Its results are ignored.
        arguments: dict[Experiment, tuple] = {}
        evaluations: dict[Experiment, Callable] = {}
        microseconds_per_step = 10**9
        live = runs
        states_are_fetched = True
        try:
            while True:
                steps = min(
                    run.timetable.next_stop(run.step, microseconds_per_step) - run.step
                    for run in live
                )
                for run, stage in zip(runs, programs):
                    if run in live:
                        with self._failing(run):
                            constants = stage.constants(run.step, run.step + steps)
                            restart = run.timetable.evaluation_is_due(run.step)
                            arguments[run] = (constants, run.feed.block(run.step), restart)
                if not any(run in self.active for run in live):
                    return
                spare = next(iter(arguments.values()))
                began = time.monotonic()
                stack.start(*zip(*(arguments.get(run, spare) for run in runs)), steps)

                self._record(live, evaluations)
                live = [run for run in live if run in self.active]
                for run in live:
                    if run.step + steps < run.config.steps:
                        run.feed.prepare(run.step + steps)

                losses = stack.wait()
                states_are_fetched = False
                seconds = (time.monotonic() - began) / steps
                microseconds_per_step = self._hosts.largest(math.ceil(min(1e6 * seconds, 1e9)))
                for run, loss in zip(runs, losses):
                    if run in live:
                        self._advanced(run, steps, loss)
                live = [run for run in live if run in self.active]
                if any(run.evaluation_is_due or run.timetable.saves(run.step) for run in live):
                    self._fetch_states(stack, runs)
                    states_are_fetched = True

                evaluations = self._start_evaluations(live)
                finished = [run for run in live if run.step == run.config.steps]
                self._record(finished, evaluations)
                live = [run for run in live if run in self.active]
                changes_stage = any(
                    run.setup.stage(run.step + 1) is not stage
                    for run, stage in zip(runs, programs)
                    if run in live
                )
                if 2 * len(live) <= len(runs) or changes_stage or self._signal():
                    self._record(live, evaluations)
                    return
        finally:
            if not states_are_fetched and self.active:
                self._fetch_states(stack, runs)

    def _advanced(self, run: "Experiment", steps: int, loss: float) -> None:
        run.step += steps
        run.progress.advance(steps)
        with self._failing(run):
            if not math.isfinite(loss):
                raise DivergedError(f"the loss is {loss}")
            self._on_step(run)

    def _fetch_states(self, stack: Stack, runs: Sequence["Experiment"]) -> None:
        for run, state in zip(runs, stack.states()):
            if run in self.active:
                run.state = state

    def _start_evaluations(self, runs: Sequence["Experiment"]) -> dict["Experiment", Callable]:
        """Starts those that are due. A signal cuts them short, and resuming takes them again."""

        def stop_if_asked() -> None:
            if number := self._signal():
                raise Stopped("", number)

        started = {}
        for run in list(runs):
            if run.evaluation_is_due:
                with self._failing(run), contextlib.suppress(Stopped):
                    started[run] = run.start_evaluation(stop_if_asked)
        return started

    def _record(
        self, runs: Sequence["Experiment"], evaluations: dict["Experiment", Callable]
    ) -> None:
        """Writes what is due at each run's step, and ends the runs that are finished."""
        for run in [run for run in runs if run in self.active]:
            with self._failing(run):
                scores = evaluations.pop(run)() if run in evaluations else None
                run.record(scores, run.timetable.saves(run.step))
            if run in self.active and run.step == run.config.steps and not run.evaluation_is_due:
                self.end(run, None)

    def _signal(self) -> int:
        """Returns the signal that any host has had, or 0. A fault stops the runs as one would."""
        return self._hosts.largest(self._request.signal_number or bool(self.fault) * signal.SIGTERM)

    @contextlib.contextmanager
    def _failing(self, run: "Experiment") -> Iterator[None]:
        """Ends the one run if anything in this context fails."""
        try:
            yield
        except (Exception, Stopped) as error:
            self.end(run, error)
