"""The experiment: trains, evaluates and saves on schedule, and resumes after any interruption."""

import contextlib
import copy
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data import pipeline
from emergent_icl.data.memo import Memo
from emergent_icl.errors import DivergedError, Stopped, require, tell
from emergent_icl.runs import arrays, checkpoints, exports, migrations, saved
from emergent_icl.runs.checkpoints import Row
from emergent_icl.runs.directory import RunDir
from emergent_icl.runs.recorder import Recorder
from emergent_icl.storage import files, locks
from emergent_icl.tasks import draws
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.training import configs, evaluation, optimizer, signals, warm_start
from emergent_icl.training.devices import Devices
from emergent_icl.training.progress import Progress, summary
from emergent_icl.training.setup import Setup, Stage
from emergent_icl.training.step import State
from emergent_icl.training.timetable import Timetable

Blocks = Callable[[int], Iterator[Any]]
Callback = Callable[[Row, "Experiment"], None]

# Users add their own here. Each is called, on one host, with every new row of every run's metrics.
# One that has the methods `start` and `end` is also given the experiment before and after training.
CALLBACKS: dict[str, Callback] = {}


class Experiment:
    """Trains one config in one work directory, resuming from whatever is there.

    Attributes:
      config: A complete copy of the config.
      directory: Where it is recorded.
      setup: Its tasks and evaluators.
      state: The weights and the optimiser, on the devices, once `run` has begun.
      step: How many steps are done.
      metrics: One row for each evaluation so far.
    """

    state: State

    def __init__(
        self,
        config: ConfigDict | Mapping[str, Any],
        workdir: files.PathLike,
        progress: bool = True,
        callbacks: Sequence[Callback] = (),
        devices: Devices | None = None,
        memo: Memo | None = None,
        in_sweep: bool = False,
    ) -> None:
        """`callbacks` join those of CALLBACKS. A sweep gives its runs their `devices` and data."""
        given = settings.complete(config)
        configs.check(settings.resolved(given))
        self.directory = directory = RunDir.at(workdir)
        self._devices = on = devices or Devices.everything(given)
        self._shown = progress and on.is_lead
        self._callbacks = [*CALLBACKS.values(), *callbacks]
        exists, self._kept = on.on_lead(lambda: (directory.exists(), directory.kept()))
        self.config = config = settings.resolved(migrations.continued(given, self._kept))
        if not exists and not in_sweep:  # A sweep checks all its points together.
            configs.require_read([given])
        on.on_lead(lambda: directory.require_compatible(config))
        self.setup = Setup.of(config, on, memo or Memo(), exists)
        self._timetable, self._has_weights = Timetable(config), False
        self.metrics: list[Row] = []
        self.step = self._saved_step = 0

    def run(
        self,
        blocks: Blocks | None = None,
        on_step: Callable[[int], None] = lambda step: None,
        claim: locks.Claim | None = None,
    ) -> Row:
        """Trains to `config.steps` and returns the last evaluation.

        Args:
          blocks: Replaces the tf.data pipeline, as `self.blocks` does. It is called with the
            first step of each stage that is left.
          on_step: Is told the step, at the start and after each compiled call.
          claim: The caller's hold on the work directory, if it has one already.

        Raises:
          DivergedError: The loss stopped being finite. The last good checkpoint remains.
          KeyboardInterrupt: SIGTERM or Ctrl-C arrived, and a checkpoint was saved.
        """
        with contextlib.ExitStack() as stack:

            def hold() -> None:
                held = claim or stack.enter_context(locks.claim(self.directory.path, patient=True))
                self.directory.require_compatible(self.config)
                self._recorder = Recorder(self.directory, self.config, held.check)

            self._devices.on_lead(hold)
            self._resume()
            request = stack.enter_context(signals.deferred())
            if self.step < self.config.steps or self._evaluated_step < self.step:
                self._devices.on_lead(lambda: self._notify("start"))
                if self._devices.is_lead:
                    stack.callback(self._notify, "end")
            try:
                self._train(blocks or self._prefetched_blocks, request, on_step)
            except Stopped as stop:
                self._write(None, save=True)
                message = f"Stopped and saved at step {self.step}. The same command resumes."
                raise Stopped(message, stop.signal_number) from None
            except DivergedError as error:
                self._devices.on_lead(lambda: self._recorder.mark_diverged(self.step))
                kept = f"is at step {self._saved_step}" if self._saved_step else "does not exist"
                raise DivergedError(
                    f"Training diverged by step {self.step}: {error}. The last good checkpoint "
                    f"{kept}. Lower optimizer.learning_rate or set optimizer.clip_norm."
                ) from None
            finally:
                if self._devices.is_lead:
                    with contextlib.suppress(OSError):  # It must not hide why training ended.
                        self._recorder.draw()
        return self.metrics[-1]

    def blocks(self, step: int) -> Iterator[Any]:
        """Yields this host's rows of each block, from that of `step` on, without tf.data."""
        return map(self._sampler(step), itertools.count(step // BLOCK_STEPS))

    def evaluate(self, between_calls: Callable[[], None] = lambda: None) -> Row:
        """Scores the current weights on every evaluator."""
        require(
            self._has_weights,
            f"{self.directory.path} has no weights: train it, or restore its checkpoints.",
        )
        scorer, exams = self.setup.stage(self.step).scorer, self.setup.exams
        scores = scorer(self.state.weights, self.step, exams, None, between_calls)
        return evaluation.summarize(scores)

    def _train(
        self, blocks: Blocks, request: signals.StopRequest, on_step: Callable[[int], None]
    ) -> None:
        def stop_if_asked() -> None:
            if number := self._devices.largest(request.signal_number):
                raise Stopped("", number)

        progress = Progress(self.config.steps, self.step, self._shown)
        with contextlib.closing(progress), contextlib.closing(self._calls(blocks)) as calls:
            while True:
                with self._unchanged():
                    on_step(self.step)
                row = None
                # The first pass completes an evaluation that a signal cut short.
                if self._timetable.evaluates(self.step) and self._evaluated_step < self.step:
                    row = self._row(self.evaluate(stop_if_asked))
                self._write(row, self._timetable.saves(self.step))
                if row:
                    progress.note(summary(row))
                stop_if_asked()
                if self.step == self.config.steps:
                    return
                progress.advance(next(calls))

    def _calls(self, blocks: Blocks) -> Generator[int, None, None]:
        """Trains for one call at a time, and yields how many steps that was."""
        devices, microseconds = self._devices, 10**9
        while True:
            stage = self._enter(self.setup.stage(self.step + 1))
            stream, block = blocks(self.step), None
            while self.setup.stage(self.step + 1) is stage:
                if block is None or self.step % BLOCK_STEPS == 0:
                    block = devices.split(next(stream), axis=1)
                until = self._timetable.next_stop(self.step, microseconds)
                began, count = time.monotonic(), until - self.step
                if self._timetable.evaluation_is_due(self.step):  # Its row has taken the sum.
                    zeros = devices.replicate((np.float32(0), np.int32(0)))
                    self.state = self.state._replace(loss_sum=zeros[0], loss_steps=zeros[1])
                self.state = stage.programs.advance(self.state, self.step, until, block)
                loss, self.step = float(self.state.loss_sum), until
                if not math.isfinite(loss):
                    raise DivergedError(f"the loss is {loss}")
                seconds = time.monotonic() - began
                microseconds = devices.largest(math.ceil(min(1e6 * seconds / count, 1e9)))
                yield count

    def _enter(self, stage: Stage) -> Stage:
        """Carries the state over into the optimiser of the stage that takes the next step."""
        before = self.setup.stage(self.step)
        if before is not stage:
            weights = jax.device_get(self.state.weights)
            fresh, usual = (one.programs.trainer.start(weights) for one in (stage, before))
            begins, began, carried = map(arrays.flat, (fresh, usual, self.state))
            restarts = optimizer.restarts(before.model.task.config, stage.model.task.config)
            for name, array in begins.items():  # What starts otherwise is a hyperparameter.
                differs = name not in began or not np.array_equal(array, began[name])
                if name.startswith("optimizer/") and (restarts or differs):
                    carried[name] = array
            state = arrays.fill(fresh, carried, "The stage before")
            self.state = self._devices.replicate(state)
        return stage

    def _sampler(self, step: int) -> Callable[[int], Any]:
        task = self.setup.stage(step + 1).model.task
        return lambda index: self._devices.host_rows(draws.training_block(task, index), axis=1)

    def _prefetched_blocks(self, step: int) -> Iterator[Any]:
        return pipeline.prefetched(self._sampler(step), step // BLOCK_STEPS)

    @property
    def _evaluated_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else -1

    def _row(self, scores: Row) -> Row:
        steps = int(self.state.loss_steps)
        loss = {"train/loss": float(self.state.loss_sum) / steps} if steps else {}
        return {"step": self.step, **loss, **scores}

    def _write(self, row: Row | None, save: bool) -> None:
        state = arrays.flat(self.state) if save and self.step > self._saved_step else None
        if state is None and row is None:
            return
        if state and not all(np.isfinite(array).all() for array in state.values()):
            raise DivergedError("the weights or the optimiser's moments are not finite")

        def write() -> None:
            self._recorder.write(self.step, row, state)
            if row:
                self._notify("__call__", dict(row))

        if row:
            self.metrics.append(row)
        self._devices.on_lead(write)
        if state:
            self._saved_step = self.step

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if hasattr(callback, event):
                with self._unchanged():
                    getattr(callback, event)(*map(copy.copy, arguments), self)

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """A change to the state from outside the step would be in no checkpoint."""
        before = jax.tree.leaves(self.state)
        yield
        after = jax.tree.leaves(self.state)
        require(
            len(before) == len(after) and all(a is b for a, b in zip(before, after)),
            "A callback changed experiment.state, which a resumed run would not repeat. Change "
            "the weights with an entry of emergent_icl.INTERVENTIONS.",
        )

    def _resume(self) -> None:
        devices, opened, facts = self._devices, {}, self.setup.model.task.recorded

        def open_directory() -> tuple[int, bool, list[Row], str]:
            step, opened["state"] = self._open()
            return step, opened["state"] is not None, self._recorder.rows, facts["fingerprint"]

        self.step, self._has_weights, rows, leads = devices.on_lead(open_directory)
        require(
            not devices.largest(leads != facts["fingerprint"]), "The hosts read different data."
        )
        self.metrics, self._saved_step = list(rows), self.step
        shapes = self.setup.stage(self.step).programs.shapes
        self.state = devices.replicate(
            devices.from_lead(opened.get("state") or arrays.zeros(shapes))
        )
        if self._shown:
            self._introduce(self.setup.model.layout.parameters())

    def _introduce(self, parameters: int) -> None:
        config, path, facts = self.config, self.directory.path, self.setup.model.task.recorded
        tell(
            f"{facts['summary']}; {parameters:,} parameters; {self._devices.describe()['devices']}."
        )
        if self._kept:
            migrations.mention(self._kept, path)
        for start in self.setup.stages:
            if start >= config.steps:
                tell(f"The stage at step {start} has not begun by steps={config.steps}.")
        if self.step == self._evaluated_step == config.steps:
            tell(f"{path} is finished. Raise steps to extend it.")
        elif self.step:
            tell(f"Resuming {path} at step {self.step}.")

    def _open(self) -> tuple[int, State | None]:
        """On the lead: returns the step to go on from, and the state."""
        config, directory, recorder = self.config, self.directory, self._recorder
        self.setup.require_same(directory)
        finished = directory.state(config.steps) == "finished"
        if finished and config.steps not in directory.saved_steps():  # Results outlive checkpoints.
            recorder.rows = [row for row in directory.metrics() if row["step"] <= config.steps]
            return config.steps, None
        latest = checkpoints.load_latest(directory.checkpoints)
        record, initial = self.setup.record(), None
        if latest:
            shapes = self.setup.stage(latest.step).programs.shapes
            state = arrays.fill(shapes, saved.state_of(latest), f"Checkpoint {latest.step}")
        else:
            state = self._initial_state(record)
            initial = arrays.flat({"weights": state.weights})
        if directory.exists():
            recorder.rewind(latest)
        recorder.begin(record, self._devices.describe(), initial)
        return latest.step if latest else 0, state

    def _initial_state(self, record: dict[str, Any]) -> State:
        programs, directory = self.setup.stages[0].programs, self.directory
        state = programs.initial_state()
        if not self.config.init_from:
            return state
        if directory.exists() and directory.initial.exists():  # The other run may have moved on.
            first = exports.read(directory.initial).arrays
            weights = arrays.fill({"weights": state.weights}, first, str(directory.initial))[
                "weights"
            ]
        else:
            weights, record["origin"] = warm_start.inherit(programs.model, state.weights)
        return programs.trainer.start(weights)  # An optimiser may remember where it began.
