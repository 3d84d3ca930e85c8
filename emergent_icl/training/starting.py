"""Finds the state from which a run goes on: at its start, on resuming, and in a new stage."""

import jax
import numpy as np

from emergent_icl.errors import log
from emergent_icl.runs import arrays, checkpoints, exports, saved
from emergent_icl.runs.directory import Record, RunDir
from emergent_icl.runs.recorder import Recorder
from emergent_icl.training import optimizer, warm_start
from emergent_icl.training.checks import resuming
from emergent_icl.training.programs import Programs
from emergent_icl.training.setup import Setup
from emergent_icl.training.step import State


def open_run(setup: Setup, run: RunDir, recorder: Recorder) -> tuple[int, State | None]:
    """Checks a run, and readies its directory. Only the lead host calls this.

    Returns:
      The step to go on from, and the state there. A finished run whose checkpoints were deleted
      has no state.
    """
    steps = setup.config.steps
    redefined = resuming.require_same(setup, run)
    is_finished = run.state(steps) == "finished"
    if is_finished and steps not in run.saved_steps():
        recorder.rows = [row for row in run.training_metrics() if row["step"] <= steps]
        return steps, None

    latest = checkpoints.load_latest(run.checkpoints)
    step = latest.step if latest else 0
    record: Record = {}
    machine = {}
    if step < steps:
        machine = setup.stage(step + 1).devices.describe()
        record = _with_dropped_measures(setup.record(), run)
    initial = None
    if latest:
        state = arrays.fill(setup.state_shapes(step), saved.state_of(latest), f"Checkpoint {step}")
    else:
        state = _first_state(setup.stage(1), run, record)
        initial = arrays.flat({"weights": state.weights})

    if run.exists():
        if redefined and 0 < step < steps:
            recorder.retire(redefined, step)
            log(
                f"{', '.join(redefined)} changed in meaning since step {step}. The values so far "
                f"are kept apart, under evaluators whose names end in _until_{step}."
            )
        recorder.rewind(latest)
    recorder.begin(record, machine, initial, resuming.users_sources(setup.config))
    return step, state


def enter_stage(state: State, before: Programs, after: Programs) -> State:
    """Carries the state over into the optimiser of the next stage, if there is a change."""
    if after is before:
        return state
    fresh = after.trainer.start(state.weights)
    initial_before = arrays.flat(before.trainer.start(state.weights))
    restarts = optimizer.restarts(before.model.task.config, after.model.task.config)
    carried = arrays.flat(state)
    for name, initial in arrays.flat(fresh).items():
        # An entry whose initial value differs between the stages is a hyperparameter, and takes
        # the new stage's value.
        differs = name not in initial_before or not np.array_equal(initial, initial_before[name])
        if name.startswith("optimizer/") and (restarts or differs):
            carried[name] = initial
    return arrays.fill(fresh, carried, "The stage before")


def _with_dropped_measures(record: Record, run: RunDir) -> Record:
    """Keeps the definitions of metrics that the run has stopped reporting, which may come back."""
    earlier = run.record().get("behaviour", {}) if run.exists() else {}
    measures = earlier.get("measures", {}) | record["behaviour"]["measures"]
    return record | {"behaviour": record["behaviour"] | {"measures": measures}}


def _first_state(programs: Programs, run: RunDir, record: Record) -> State:
    """Returns the state at step 0. A warm start adds its origin to the record."""
    state = programs.initial_state()
    if not programs.model.task.config.init_from:
        return state
    if run.exists() and run.initial.exists():  # The run that they came from may have moved on.
        first = exports.read(run.initial).arrays
        weights = arrays.fill({"weights": state.weights}, first, str(run.initial))["weights"]
    else:
        weights, record["origin"] = warm_start.inherit(programs.model, state.weights)
    return jax.device_get(programs.trainer.start(weights))  # An optimiser may keep its start.
