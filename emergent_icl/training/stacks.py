"""Runs that take their steps in one compiled program. A run on its own is a stack of one."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.training import traces
from emergent_icl.training.programs import Programs
from emergent_icl.training.step import Call, Constants, State, advance

T = TypeVar("T")
Advance = Callable[[State, Constants, Batch, Call], State]


class Arguments(NamedTuple):
    """One run's part of a compiled call."""

    constants: Constants
    block: Batch
    restart_loss: bool


def trace(programs: Programs) -> traces.Trace:
    """Traces a run's step. Runs whose traces have equal signatures can share a stack."""
    model = programs.model
    state = jax.eval_shape(programs.trainer.start, model.layout.shapes)
    constants = Constants(model.store, np.int32(0), np.zeros(BLOCK_STEPS, np.float32))
    leading = (BLOCK_STEPS, model.task.config.batch_size)
    block = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((*leading, *array.shape[1:]), array.dtype),
        draws.probe(model.task, "train", 1),
    )
    return traces.Trace.of(programs.trainer.step, state, constants, block)


class Stack:
    """Holds the states of some runs on their devices, and advances them all by the same steps."""

    def __init__(
        self, programs: Sequence[Programs], states: Sequence[State], traced: Sequence[traces.Trace]
    ) -> None:
        """Several runs need one device, and their traces, all of one signature."""
        self._is_single = len(programs) == 1
        self._advance: Advance
        self._devices = programs[0].devices
        if self._is_single:
            self._advance = programs[0].advance
            self._state = self._devices.replicate(states[0])
        else:
            self._advance = _advance_together(programs, traced)
            self._state = self._devices.replicate(_stacked(states))
        self._next_state = self._state

    def start(self, runs: Sequence[Arguments], steps: int) -> None:
        """Starts a compiled call. The devices work on it until `wait`."""
        if self._is_single:
            constants, block, restart_loss = runs[0]
        else:  # The stores are on the device already.
            own = [run._replace(constants=run.constants._replace(store=None)) for run in runs]
            constants, block, restart_loss = _stacked(own)
        call = Call(np.int32(steps), np.asarray(restart_loss))
        self._next_state = self._advance(self._state, constants, block, call)

    def wait(self) -> np.ndarray:
        """Waits for the call, and returns each run's sum of losses."""
        losses = np.atleast_1d(jax.device_get(self._next_state.loss_sum))
        self._state = self._next_state
        return losses

    def states(self) -> list[State]:
        """Returns each run's state after the last call that was waited for, as NumPy arrays."""
        state = jax.device_get(self._state)
        if self._is_single:
            return [state]
        leaves, structure = jax.tree.flatten(state)
        return [
            jax.tree.unflatten(structure, [leaf[index, ...] for leaf in leaves])
            for index in range(len(state.step))
        ]


def _advance_together(programs: Sequence[Programs], traced: Sequence[traces.Trace]) -> Advance:
    """Compiles the runs' step under `jax.vmap`. Data that they all have is held once."""
    devices = programs[0].devices
    stores = programs[0].scorer.stores
    one_step, numbers = traces.merge(traced)

    structure = jax.tree.structure(programs[0].model.store)
    axes = []
    arrays = []
    for column in zip(*(jax.tree.leaves(own.model.store) for own in programs)):
        is_shared = all(one is column[0] or np.array_equal(one, column[0]) for one in column)
        axes.append(None if is_shared else 0)
        arrays.append(stores.place(column[0] if is_shared else np.stack(column), devices))
    constant_axes = Constants(jax.tree.unflatten(structure, axes), 0, 0)  # type: ignore[arg-type]

    def step(numbers: list[jax.Array], state: State, constants: Constants, block: Batch) -> State:
        leaves = one_step(numbers, *jax.tree.leaves((state, constants, block)))
        return jax.tree.unflatten(jax.tree.structure(state), leaves)

    @jax.jit
    def steps(
        numbers: list[jax.Array], state: State, constants: Constants, block: Batch, call: Call
    ) -> State:
        each = functools.partial(jax.vmap(step, (0, 0, constant_axes, 0)), numbers)
        return advance(each, state, constants, block, call)

    store = jax.tree.unflatten(structure, arrays)
    numbers = devices.replicate(numbers)
    return lambda state, constants, block, call: steps(
        numbers, state, constants._replace(store=store), block, call
    )


def _stacked(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)
