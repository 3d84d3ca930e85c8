"""The experiment: when to train, evaluate and save, and how to carry on after any interruption."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import numpy as np
import tqdm
from ml_collections import ConfigDict

from emergent_icl import cache, files, validation
from emergent_icl import config as settings
from emergent_icl.analysis import plots
from emergent_icl.data import drawings, pipeline, sampling
from emergent_icl.data.dataset import Dataset
from emergent_icl.data.presentation import Presenter, Store
from emergent_icl.data.sampling import BLOCK_STEPS
from emergent_icl.data.sequences import Batch
from emergent_icl.errors import DivergedError, Stopped, require, tell
from emergent_icl.models.network import Network
from emergent_icl.training import checkpoints, devices, signals
from emergent_icl.training.evaluation import Evaluation
from emergent_icl.training.rundir import Row, RunDir
from emergent_icl.training.step import State, Trainer

# The longest that a signal waits. Shorter calls cost a CPU time: each maps its scratch memory anew.
_SECONDS_PER_CALL = 3.0

Blocks = Callable[[int], Iterator[Batch]]


@dataclasses.dataclass
class Plan:
    """What a config determines. Making one raises every error that its settings can cause."""

    dataset: Dataset
    trainer: Trainer
    evaluation: Evaluation

    @classmethod
    def of(cls, config: ConfigDict, dataset: Dataset | None = None) -> "Plan":
        validation.validate(config)
        dataset = dataset or Dataset.load(config.data)
        task = dataset.task
        network, presenter = Network.of(config, dataset), Presenter.of(dataset)
        sampling.training_block(task, config.seed, config.batch_size, 0)
        sets = sampling.evaluation_sets(task, config.seed, config.evaluators, config.eval_sequences)
        return cls(dataset, Trainer(network, presenter), Evaluation(network, presenter, task, sets))

    @property
    def copied_queries(self) -> float:
        sets = self.evaluation.sets
        return self.dataset.copied_queries(sets["icl"]) if "icl" in sets else 0.0


class Experiment:
    """Trains one config in one work directory, resuming from whatever is there.

    Attributes:
      config: A complete copy of the config.
      plan: Its data, model and evaluators.
      state: The weights and the optimiser, on the devices, once `run` has begun.
      metrics: One row for each evaluation so far.
      input_seconds: How long training has waited for its batches.
      step_seconds: How long it has spent on its steps.
    """

    state: State

    def __init__(self, config: ConfigDict, workdir: files.PathLike, progress: bool = True) -> None:
        self.config = config = settings.complete(config)
        self.directory = RunDir.at(workdir)
        self.metrics: list[Row] = []
        self.input_seconds = self.step_seconds = 0.0
        self._progress = progress and devices.is_lead()
        self._step = self._saved_step = 0
        validation.validate(config)
        require(
            config.batch_size % jax.device_count() == 0,
            f"batch_size={config.batch_size} must be a multiple of the {jax.device_count()} "
            "devices.",
        )
        devices.on_lead(lambda: self.directory.require_compatible(config))
        cache.cache_compilation()
        self.plan = Plan.of(config)
        self._store = devices.replicate_constant(Store.of(self.plan.dataset))
        self._advance = devices.parallel(self.plan.trainer.advance, update=True)

    def run(self, blocks: Blocks | None = None) -> Row:
        """Trains to `config.steps` and returns the last evaluation.

        Args:
          blocks: Replaces the tf.data pipeline. Given a step, it returns this host's rows of
            `sampling.training_block`, from the block that holds that step onwards.

        Raises:
          DivergedError: The loss stopped being finite. The last good checkpoint remains.
          KeyboardInterrupt: SIGTERM or Ctrl-C arrived, and a checkpoint was saved.
        """
        with contextlib.ExitStack() as stack:
            devices.on_lead(lambda: stack.enter_context(self.directory.lock()))
            self._resume()
            request = stack.enter_context(signals.deferred())
            try:
                self._train(blocks or self._pipeline, request)
            except Stopped as stop:
                self._save()
                message = f"Stopped and saved at step {self._step}. The same command resumes."
                raise Stopped(message, stop.signal_number) from None
            except DivergedError as error:
                devices.on_lead(lambda: self.directory.mark_diverged(self._step))
                kept = f"is at step {self._saved_step}" if self._saved_step else "does not exist"
                raise DivergedError(
                    f"Training diverged by step {self._step}: {error}. The last good checkpoint "
                    f"{kept}. Lower optimizer.learning_rate or set optimizer.clip_norm."
                ) from None
        return self.metrics[-1]

    def evaluate(self, between_calls: Callable[[], None] = lambda: None) -> Row:
        """Scores the current weights on every evaluator."""
        return self.plan.evaluation(self.state.weights, self._store, None, between_calls)

    def _train(self, blocks: Blocks, request: signals.StopRequest) -> None:
        config = self.config

        def stop_if_asked() -> None:
            if number := devices.largest(request.signal_number)[0]:
                raise Stopped("", number)

        bar = tqdm.tqdm(
            total=config.steps,
            initial=self._step,
            unit="step",
            disable=None if self._progress else True,
            dynamic_ncols=True,
        )
        with bar, contextlib.closing(self._calls(blocks)) as calls:
            while True:
                # The first pass completes an evaluation that a signal cut short.
                if self._is_due(config.eval_every) and self._evaluated_step < self._step:
                    self._record(self.evaluate(stop_if_asked), bar)
                if self._is_due(config.checkpoint_every):
                    self._save()
                stop_if_asked()
                if self._step == config.steps:
                    return
                bar.update(next(calls))

    def _calls(self, blocks: Blocks) -> Generator[int, None, None]:
        """Trains for one call at a time, and yields how many steps that was."""
        config, length = self.config, 1
        self._began = time.monotonic(), self._step
        stream = blocks(self._step)
        while True:
            waiting = time.monotonic()
            block = devices.split(next(stream), axis=1)
            self.input_seconds += time.monotonic() - waiting
            block_end = _next_multiple(self._step, BLOCK_STEPS)
            while self._step < block_end:
                periods = (config.eval_every, config.checkpoint_every)
                until = min(self._step + length, block_end, config.steps)
                until = min(until, *(_next_multiple(self._step, period) for period in periods))
                began, count = time.monotonic(), until - self._step
                self.state = self._advance(self.state, (self._store, np.int32(until)), block)
                loss = float(self.state.loss_sum)
                self._step = until
                if not math.isfinite(loss):
                    raise DivergedError(f"the loss is {loss}")
                seconds = time.monotonic() - began
                self.step_seconds += seconds
                microseconds = min(1e6 * seconds / count, 1e9)
                (slowest,) = devices.largest(math.ceil(microseconds))
                length = max(1, int(1e6 * _SECONDS_PER_CALL / slowest))
                yield count

    def _pipeline(self, step: int) -> Iterator[Batch]:
        config, hosts = self.config, (jax.process_index(), jax.process_count())
        return pipeline.blocks(self.plan.dataset.task, config.seed, config.batch_size, step, *hosts)

    def _is_due(self, period: int) -> bool:
        return self._step > 0 and (self._step % period == 0 or self._step == self.config.steps)

    @property
    def _evaluated_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def _record(self, scores: Row, bar: tqdm.tqdm) -> None:
        loss = float(self.state.loss_sum) / (self._step - self._evaluated_step)
        self.metrics.append({"step": self._step, "train/loss": loss, **scores})
        self.state = self.state._replace(loss_sum=devices.replicate(np.zeros((), np.float32)))
        devices.on_lead(lambda: self.directory.write_metrics(self.metrics))
        shown = {"loss": loss, **{n: scores.get(f"{n}/accuracy") for n in ("icl", "iwl")}}
        summary = ", ".join(f"{n} {value:.3f}" for n, value in shown.items() if value is not None)
        bar.set_postfix_str(summary)
        if self._progress and bar.disable:  # A log file gets lines in place of a bar.
            began, first = getattr(self, "_began", (time.monotonic(), 0))
            pace = (time.monotonic() - began) / (self._step - first)
            left = tqdm.tqdm.format_interval(pace * (self.config.steps - self._step))
            tell(f"step {self._step}/{self.config.steps}: {summary} ({left} left)")

    def _save(self) -> None:
        if self._step == self._saved_step:
            return
        checkpoint = checkpoints.Checkpoint.of(self._step, self.state, self.metrics)
        if not all(np.isfinite(array).all() for array in checkpoint.arrays.values()):
            raise DivergedError("the weights or the optimiser's moments are not finite")

        def write() -> None:
            checkpoints.save(self.directory.checkpoints, checkpoint)
            checkpoints.prune(self.directory.checkpoints, self.config.keep_checkpoints)
            self._draw()

        devices.on_lead(write)
        self._saved_step = self._step

    def _draw(self) -> None:
        if self.metrics:
            figure = plots.curves({"": self.metrics}, self.config.data.ways)
            files.write(self.directory.path / "curves.png", plots.render(figure, "png"))

    def _resume(self) -> None:
        config, dataset, trainer = self.config, self.plan.dataset, self.plan.trainer
        statistics, fingerprint = dataset.statistics(), dataset.fingerprint()
        shapes = jax.eval_shape(trainer.init, config.seed, statistics)
        state: Any = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

        def open_directory() -> tuple[int, list[Row], str]:
            nonlocal state
            self.directory.require_compatible(config)
            if self.directory.exists():
                self.directory.require_same_data(fingerprint, config.data)
            saved = checkpoints.load_latest(self.directory.checkpoints)
            step, rows = (saved.step, saved.metrics) if saved else (0, [])
            self.directory.require_not_past(config.steps, step)
            state = saved.fill(state) if saved else trainer.initial_state(config.seed, statistics)
            self._begin(fingerprint, step, rows)
            return step, rows, fingerprint

        self._step, self.metrics, leads = devices.on_lead(open_directory)
        require(not devices.largest(leads != fingerprint)[0], "The hosts read different data.")
        self._saved_step = self._step
        self.state = devices.replicate(devices.from_lead(state))
        if self._progress:
            count = sum(leaf.size for leaf in jax.tree.leaves(shapes.weights.params))
            tell(f"{dataset.describe()}; {count:,} parameters; {_machine()['devices']}.")
            if copied := self.plan.copied_queries:
                tell(
                    f"In {copied:.0%} of icl sequences the query is an exemplar from its context, "
                    f"since its class has no more than data.shots={config.data.shots}."
                )
            if self._step:
                tell(f"Resuming {self.directory.path} at step {self._step}.")

    def _begin(self, fingerprint: str, step: int, rows: list[Row]) -> None:
        """Puts the directory back to how it stood at `step`."""
        network = self.plan.trainer.network
        data = {
            "fingerprint": fingerprint,
            "item_shape": network.item_shape,
            "num_labels": network.num_labels,
            "num_symbols": network.num_symbols,
            "training_labels": self.plan.dataset.task.classes.training_labels,
            "look": drawings.look(self.plan.dataset.bank.items),
            "copied_queries": self.plan.copied_queries,
            "path": str(files.as_path(self.config.data.path)) if self.config.data.path else "",
        }
        self.directory.begin(self.config, data, _machine())
        checkpoints.remove_unfinished(self.directory.checkpoints)
        checkpoints.set_aside(self.directory.checkpoints, after=step)
        self.directory.write_metrics(rows)
        self.metrics = rows
        self._draw()


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period


def _machine() -> dict[str, Any]:
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return {"devices": devices, "hosts": jax.process_count()}
