"""The experiment: one run's directory, its schedule of evaluations and saves, and its callbacks.

`loop.py` takes the steps, of one experiment or of several at once.
"""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data import pipeline
from emergent_icl.errors import DivergedError, Stopped, log, require
from emergent_icl.runs import arrays, migrations
from emergent_icl.runs.directory import RunDir
from emergent_icl.runs.recorder import Recorder
from emergent_icl.runs.rows import Row
from emergent_icl.storage import files, locks
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.training import configs, loop, scoring, signals, starting
from emergent_icl.training.devices import Devices
from emergent_icl.training.feed import Blocks, Feed
from emergent_icl.training.progress import Progress, summary
from emergent_icl.training.setup import Resources, Setup
from emergent_icl.training.step import State
from emergent_icl.training.timetable import Timetable

Callback = Callable[[Row, "Experiment"], None]

# Users add their own here. Each is called, on one host, with every new row of every run's metrics.
# One that has the methods `start` and `end` is also given the experiment before and after training.
CALLBACKS: dict[str, Callback] = {}


class Experiment:
    """Trains one config in one work directory, resuming from whatever is there.

    Args:
      config: From `get_config`, or a mapping with some of the settings.
      workdir: A local or gs:// directory: new, empty, or that of an earlier run of this config.
      progress: Show progress on standard error.
      callbacks: Functions of `(row, experiment)` for this run, beside those of `CALLBACKS`.
      resources: For a run of a sweep, its devices and what it shares with the other runs.

    Attributes:
      config: A complete copy of the config.
      directory: Where it is recorded.
      setup: Its models and evaluators.
      state: The weights and the optimiser's state, as of the last evaluation or save.
      step: How many steps are done.
      metrics: One row for each evaluation so far.

    Example:
      config = emergent_icl.get_config("quick", {"steps": 1_000})
      emergent_icl.Experiment(config, "runs/first").run()["icl/accuracy"]
    """

    state: State

    def __init__(
        self,
        config: ConfigDict | Mapping[str, Any],
        workdir: files.PathLike,
        progress: bool = True,
        callbacks: Sequence[Callback] = (),
        resources: Resources | None = None,
    ) -> None:
        is_in_sweep = resources is not None  # A sweep checks the settings of all its points.
        resources = resources or Resources(Devices.everything())
        self.hosts = resources.devices.hosts
        self.directory = directory = RunDir.at(workdir)
        exists, self._former_defaults = self.hosts.on_lead(
            lambda: (directory.exists(), directory.former_defaults())
        )
        self.config = configs.prepare(config, self._former_defaults, not (exists or is_in_sweep))
        self.hosts.on_lead(lambda: directory.require_compatible(self.config))
        self.setup = Setup(self.config, resources, is_new=not exists)
        self.timetable = Timetable(self.config)
        self.metrics: list[Row] = []
        self.step = 0
        self._shows_progress = progress and self.hosts.is_lead
        self._callbacks = [*CALLBACKS.values(), *callbacks]
        self._has_weights = False
        self._needs_untrained_scores = False
        self._saved_step = 0

    def run(self, blocks: Blocks | None = None) -> Row:
        """Trains to `config.steps`.

        Args:
          blocks: Replaces the tf.data pipeline, as `self.blocks` can. It is called with the first
            step of each stage that is left.

        Returns:
          The last evaluation, as a row of metrics.jsonl.

        Raises:
          DivergedError: The loss stopped being finite. The last good checkpoint remains.
          KeyboardInterrupt: SIGTERM or Ctrl-C arrived, and a checkpoint was saved.

        Example:
          final = emergent_icl.Experiment(config, "runs/first").run()
        """
        failures: list[BaseException | None] = []
        self.begin(blocks)
        with signals.deferred() as request:
            loop.train([self], request, on_end=lambda _, failure: failures.append(failure))
            if failures[0]:
                raise failures[0]
            if request.signal_number:  # It arrived during the last evaluation or save.
                raise self._stopped(request.signal_number)
        return self.metrics[-1]

    def blocks(self, step: int) -> Iterator[Batch]:
        """Yields this host's rows of each block, from that of `step` on, without tf.data."""
        return map(self._sampler(step), itertools.count(step // BLOCK_STEPS))

    def evaluate(self) -> Row:
        """Scores the present weights on every evaluator.

        Returns:
          Each metric under its key in metrics.jsonl.

        Example:
          experiment.run()
          experiment.evaluate()["icl/accuracy"]
        """
        require(
            self._has_weights,
            f"{self.directory.path} has no weights: train it, or restore its checkpoints.",
        )
        return scoring.summarize(self.start_evaluation()())

    # The loop calls the rest: `begin`, then `record` after each compiled call, and `end`.

    def begin(self, blocks: Blocks | None = None, claim: locks.Claim | None = None) -> None:
        """Claims the directory, unless the caller has a `claim`, and loads or makes the state."""
        with contextlib.ExitStack() as stack:
            self.hosts.on_lead(lambda: self._claim(stack, claim))
            self._resume()
            # A report measures emergence from the scores of the first weights.
            self._needs_untrained_scores = not self.step and not self.config.eval_initial
            self.feed = Feed(self.config, blocks or self._prefetched_blocks)
            self.progress = Progress(self.config.steps, self.step, self._shows_progress)
            stack.callback(self.progress.close)
            self._writer = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
            self._writing: concurrent.futures.Future[None] = self._writer.submit(lambda: None)
            if self.step < self.config.steps or self.evaluation_is_due:
                self.hosts.on_lead(lambda: self._notify("start"))
                if self.hosts.is_lead:
                    stack.callback(self._notify, "end")
            self._resources_in_use = stack.pop_all()

    @property
    def evaluation_is_due(self) -> bool:
        """It is also due on resuming, if a signal cut it short."""
        evaluated_step = self.metrics[-1]["step"] if self.metrics else -1
        is_due = self.timetable.evaluates(self.step) and evaluated_step < self.step
        return is_due or self._needs_untrained_scores

    def start_evaluation(
        self, between_calls: Callable[[], None] = lambda: None
    ) -> Callable[[], scoring.Scores]:
        """Starts to score `state` on the devices. Returns a function that waits for the scores."""
        scorer = self.setup.stage(self.step).scorer
        return scorer.start(self.state.weights, self.step, self.setup.exams, between_calls)

    def record(self, scores: scoring.Scores | None, save: bool) -> None:
        """Writes this step's evaluation, a checkpoint of `state`, both or neither.

        The files are written by another thread, while training goes on. A failure to write is
        raised by the next call, or by `end`.
        """
        row = None if scores is None else self._row(scores)
        if row and self._needs_untrained_scores:
            self._needs_untrained_scores = False
            untrained = {key: value for key, value in row.items() if key != "step"}
            self.hosts.on_lead(lambda: self._recorder.note_untrained(untrained))
            return
        state = arrays.flat(self.state) if save and self.step > self._saved_step else None
        if state is None and row is None:
            return
        if state and not all(np.isfinite(array).all() for array in state.values()):
            raise DivergedError("the weights or the optimiser's moments are not finite")

        def write() -> None:
            self._writing.result()
            self._writing = self._writer.submit(self._recorder.write, self.step, row, state)
            if row and self._callbacks:  # They may read what has just been written.
                self._writing.result()
                self._notify("__call__", dict(row))

        if row:
            self.metrics.append(row)
        self.hosts.on_lead(write)
        if state:
            self._saved_step = self.step
        if row:
            self.progress.note(summary(row))

    def end(self, failure: BaseException | None) -> BaseException | None:
        """Finishes writing, and gives up the directory. Returns why the run ended early, if so."""
        try:
            with self._resources_in_use:
                try:
                    self._finish_writing(failure)
                finally:
                    if self.hosts.is_lead:
                        with contextlib.suppress(OSError):  # It must not hide why training ended.
                            self._recorder.close()
        except Exception as error:
            return error
        if isinstance(failure, Stopped):
            return self._stopped(failure.signal_number)
        if isinstance(failure, DivergedError):
            last = f"is at step {self._saved_step}" if self._saved_step else "does not exist"
            return DivergedError(
                f"Training diverged by step {self.step}: {failure}. The last good checkpoint "
                f"{last}. Lower optimizer.learning_rate or set optimizer.clip_norm."
            )
        return failure

    def _stopped(self, signal_number: int) -> Stopped:
        message = f"Stopped and saved at step {self.step}. The same command resumes."
        return Stopped(message, signal_number)

    def _finish_writing(self, failure: BaseException | None) -> None:
        if failure is None or isinstance(failure, Stopped | DivergedError):
            self.hosts.on_lead(lambda: self._writing.result())
        else:  # The other hosts may know nothing of it, and cannot be asked.
            concurrent.futures.wait([self._writing])
        if isinstance(failure, DivergedError):
            self.hosts.on_lead(lambda: self._recorder.mark_diverged(self.step))

    def _row(self, scores: scoring.Scores) -> Row:
        row: Row = {"step": self.step}
        if self.state.loss_steps:
            row["train/loss"] = float(self.state.loss_sum) / int(self.state.loss_steps)
        return row | scoring.summarize(scores)

    def _claim(self, stack: contextlib.ExitStack, claim: locks.Claim | None) -> None:
        claim = claim or stack.enter_context(locks.claim(self.directory.path, patient=True))
        self.directory.require_compatible(self.config)
        self._recorder = Recorder(self.directory, self.config, claim.check)

    def _resume(self) -> None:
        """The lead host reads the directory, and gives the others what it finds."""
        fingerprint = self.setup.model.task.recorded["fingerprint"]
        state: State | None = None

        def open_run() -> tuple[int, bool, list[Row], str]:
            nonlocal state
            step, state = starting.open_run(self.setup, self.directory, self._recorder)
            return step, state is not None, self._recorder.rows, fingerprint

        self.step, self._has_weights, rows, leads_fingerprint = self.hosts.on_lead(open_run)
        differs = self.hosts.largest(leads_fingerprint != fingerprint)
        require(not differs, "The hosts read different data.")
        self.metrics = list(rows)
        self._saved_step = self.step
        state = state or arrays.zeros(self.setup.state_shapes(self.step))
        self.state = jax.device_get(self.hosts.from_lead(state))
        if self._shows_progress:
            self._introduce()

    def _introduce(self) -> None:
        path = self.directory.path
        model = self.setup.model
        text = f"{model.task.recorded['summary']}; {model.layout.parameters():,} parameters"
        if self.step < self.config.steps:
            text += f"; {self.setup.stage(self.step + 1).devices.describe()['devices']}"
        log(f"{text}.")
        if self._former_defaults:
            migrations.mention(self._former_defaults, path)
        for start in self.setup.models:
            if start >= self.config.steps:
                log(f"The stage at step {start} has not begun by steps={self.config.steps}.")
        if self.step == self.config.steps and not self.evaluation_is_due:
            log(f"{path} is finished. Raise steps to extend it.")
        elif self.step:
            log(f"Resuming {path} at step {self.step}.")

    def _sampler(self, step: int) -> Callable[[int], Batch]:
        task = self.setup.stage(step + 1).model.task
        return lambda index: self.hosts.own_rows(draws.training_block(task, index), axis=1)

    def _prefetched_blocks(self, step: int) -> Iterator[Batch]:
        return pipeline.prefetched(self._sampler(step), step // BLOCK_STEPS)

    def _notify(self, event: str, *arguments: Row) -> None:
        for callback in self._callbacks:
            if hasattr(callback, event):
                self.state = self.setup.resources.devices.first(1).replicate(self.state)
                before = jax.tree.leaves(self.state)
                getattr(callback, event)(*map(dict, arguments), self)
                after = jax.tree.leaves(self.state)
                require(
                    len(before) == len(after) and all(a is b for a, b in zip(before, after)),
                    "A callback changed experiment.state, which a resumed run would not repeat. "
                    "Change the weights with an entry of emergent_icl.INTERVENTIONS.",
                )
