"""The training loop. It takes a list of runs, and trains together those that can share a program.

After each compiled call it starts the evaluations that are due, and then the next call. While the
devices work on that call, it scores, saves and samples.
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
from emergent_icl.training.scoring import Scores
from emergent_icl.training.signals import StopRequest
from emergent_icl.training.stacks import Arguments, Stack
from emergent_icl.training.traces import Trace

if TYPE_CHECKING:
    from emergent_icl.training.experiment import Experiment

OnEnd = Callable[["Experiment", BaseException | None], None]
OnStep = Callable[["Experiment"], None]

# The microseconds that a step is assumed to take until one is timed. It is so long that the first
# call, which compiles, takes only one step.
_UNTIMED = 10**9


def train(
    runs: Sequence["Experiment"],
    request: StopRequest,
    on_end: OnEnd,
    on_step: OnStep = lambda run: None,
) -> None:
    """Trains runs that have begun, and ends each of them.

    Args:
      runs: All on the same devices. If there are several runs, that is one device.
      request: Once it holds a signal, every run saves and ends.
      on_end: Is told of each run as it ends, with the reason if it did not finish.
      on_step: Is told of a run after each compiled call.

    Raises:
      Exception: A fault in the user's code, which would meet every run. The others have saved.
    """
    loop = _Loop(runs, request, on_end, on_step)
    try:
        while loop.active:
            loop.train_next_stack()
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
    """Chooses which runs train next, and evaluates, records and ends them.

    Attributes:
      active: The runs that have not ended.
      fault: The first failure that is not one run's own.
    """

    def __init__(
        self, runs: Sequence["Experiment"], request: StopRequest, on_end: OnEnd, on_step: OnStep
    ) -> None:
        self.active = list(runs)
        self.fault: Exception | None = None
        self.hosts = runs[0].hosts
        self.on_step = on_step
        self._on_end = on_end
        self._request = request
        self._largest_stack = len(runs)
        self._evaluations: dict[Experiment, Callable[[], Scores]] = {}  # Those under way.
        self._traces: dict[int, Trace] = {}  # By the id of a stage's programs.

    def train_next_stack(self) -> None:
        """Trains the first run, and those that can join it, until they should be regrouped."""
        self.start_evaluations(self.active)
        self.record(self.active)
        if number := self.signal_number():
            for run in list(self.active):
                with self.failing(run):
                    run.record(None, save=True)
                    raise Stopped("", number)
        runs = self._runs_like_the_first()
        if not runs:
            return
        try:
            _StackLoop(self, runs, [self._trace(run) for run in runs] if runs[1:] else []).train()
        except Exception as error:
            if len(runs) > 1 and is_out_of_memory(error):
                self._largest_stack = len(runs) // 2
            elif len(runs) == 1 and runs[0] in self.active:
                self.end(runs[0], error)
            else:
                raise

    def start_evaluations(self, runs: Sequence["Experiment"]) -> None:
        """Starts those that are due. A signal cuts them short, and resuming takes them again."""

        def stop_if_asked() -> None:
            if number := self.signal_number():
                raise Stopped("", number)

        for run in [run for run in runs if run.evaluation_is_due]:
            with self.failing(run), contextlib.suppress(Stopped):
                stop_if_asked()
                self._evaluations[run] = run.start_evaluation(stop_if_asked)

    def record(self, runs: Sequence["Experiment"]) -> None:
        """Writes what is due at each run's step, and ends the runs that are finished."""
        for run in list(runs):
            with self.failing(run):
                wait = self._evaluations.pop(run, None)
                run.record(wait() if wait else None, run.timetable.saves(run.step))
            if run in self.active and run.step == run.config.steps and not run.evaluation_is_due:
                self.end(run, None)

    def signal_number(self) -> int:
        """Returns the signal that any host has had, or 0. A fault stops the runs as one would."""
        own = self._request.signal_number or (signal.SIGTERM if self.fault else 0)
        return self.hosts.largest(own)

    @contextlib.contextmanager
    def failing(self, run: "Experiment") -> Iterator[None]:
        """Ends this one run if anything in the context fails."""
        try:
            yield
        except (Exception, Stopped) as error:
            if run in self.active:
                self.end(run, error)

    def end(self, run: "Experiment", failure: BaseException | None) -> None:
        self.active.remove(run)
        failure = run.end(failure)
        if isinstance(failure, Exception) and not is_one_runs_failure(failure):
            self.fault = self.fault or failure
        self._on_end(run, failure)

    def _runs_like_the_first(self) -> list["Experiment"]:
        if len(self.active) <= 1 or self._largest_stack == 1:
            return self.active[:1]
        signatures = {}
        for run in list(self.active):
            with self.failing(run):
                signatures[run] = self._trace(run).signature
        first = next(iter(signatures.values()), None)
        return [run for run in signatures if signatures[run] == first][: self._largest_stack]

    def _trace(self, run: "Experiment") -> Trace:
        programs = run.setup.stage(run.step + 1)
        if id(programs) not in self._traces:
            self._traces[id(programs)] = stacks.trace(programs)
        return self._traces[id(programs)]


class _StackLoop:
    """Trains one stack, until half its runs have ended, one begins a stage, or a signal arrives.

    Until then a run that has ended keeps its place, so that nothing is compiled again. Its results
    are ignored.
    """

    def __init__(self, loop: _Loop, runs: list["Experiment"], traces: list[Trace]) -> None:
        self._loop = loop
        self._runs = runs
        self._stages = {run: run.setup.stage(run.step + 1) for run in runs}
        states = [
            starting.enter_stage(run.state, run.setup.stage(run.step), stage)
            for run, stage in self._stages.items()
        ]
        self._stack = Stack(list(self._stages.values()), states, traces)
        self._states_are_fetched = True

    @property
    def _live(self) -> list["Experiment"]:
        return [run for run in self._runs if run in self._loop.active]

    def train(self) -> None:
        loop = self._loop
        microseconds = _UNTIMED
        try:
            while True:
                steps = min(
                    run.timetable.next_stop(run.step, microseconds) - run.step for run in self._live
                )
                began = time.monotonic()
                if not self._start_call(steps):
                    return

                loop.record(self._live)  # The step before the call.
                for run in self._live:
                    if run.step + steps < run.config.steps:
                        run.feed.prepare(run.step + steps)

                self._finish_call(steps)
                seconds = (time.monotonic() - began) / steps
                microseconds = loop.hosts.largest(math.ceil(min(1e6 * seconds, _UNTIMED)))
                if any(
                    run.evaluation_is_due or run.timetable.saves(run.step) for run in self._live
                ):
                    self._fetch_states()
                loop.start_evaluations(self._live)
                loop.record([run for run in self._live if run.step == run.config.steps])
                if self._should_regroup():
                    loop.record(self._live)
                    return
        finally:
            self._fetch_states()

    def _start_call(self, steps: int) -> bool:
        """Returns whether any run was left to take the steps."""
        arguments = {}
        for run in self._live:
            with self._loop.failing(run):
                try:
                    constants = self._stages[run].constants(run.step, run.step + steps)
                    restart_loss = run.timetable.is_regular_evaluation(run.step)
                    arguments[run] = Arguments(constants, run.feed.block(run.step), restart_loss)
                except Exception:
                    self._loop.record([run])  # It keeps the steps that it has taken.
                    raise
        if arguments:
            spare = next(iter(arguments.values()))
            self._stack.start([arguments.get(run, spare) for run in self._runs], steps)
        return bool(arguments)

    def _finish_call(self, steps: int) -> None:
        losses = dict(zip(self._runs, self._stack.wait()))
        self._states_are_fetched = False
        for run in self._live:
            run.step += steps
            run.progress.advance(steps)
            with self._loop.failing(run):
                if not math.isfinite(losses[run]):
                    raise DivergedError(f"the loss is {losses[run]}")
                self._loop.on_step(run)

    def _fetch_states(self) -> None:
        if not self._states_are_fetched:
            states = dict(zip(self._runs, self._stack.states()))
            for run in self._live:
                run.state = states[run]
            self._states_are_fetched = True

    def _should_regroup(self) -> bool:
        live = self._live
        begins_stage = any(run.setup.stage(run.step + 1) is not self._stages[run] for run in live)
        return 2 * len(live) <= len(self._runs) or begins_stage or bool(self._loop.signal_number())
