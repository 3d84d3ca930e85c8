"""Refuses an index that is out of range, in a user's hook, loss or metric.

JAX reads the nearest element instead, and drops a write, so that silencing head 7 of 2 would
silently do nothing. `checked` runs a function under a JAX interpreter that looks at each index
and then passes the operation on. The function is called once, with its usual arguments.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from emergent_icl.errors import require

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
# While `jit_with_checks` traces: its interpreter, and by message, whether indices are in range.
_DEFERRED: contextvars.ContextVar[tuple[jax.core.Trace, dict[str, jax.Array]] | None]
_DEFERRED = contextvars.ContextVar("deferred", default=None)


@contextlib.contextmanager
def checked(subject: str) -> Iterator[None]:
    """Raises UserError for an index that is out of range, unless it asks for `mode="clip"`.

    In compiled code, an index that depends on the data is known only when the code runs. It is
    checked if that code is compiled with `jit_with_checks`, outside any gradient or loop.
    """
    with (
        jax.ensure_compile_time_eval(),  # So that a fixed index is known while compiling.
        core.take_current_trace() as parent,
        core.set_current_trace(_Checker(parent, subject)),
    ):
        yield


def jit_with_checks(
    function: Callable[Parameters, Result], **options: Any
) -> Callable[Parameters, Result]:
    """As `jax.jit`, and each call also checks the indices that depend on its arguments."""

    def with_verdicts(*args: Any, **kwargs: Any) -> tuple[Result, dict[str, jax.Array]]:
        verdicts: dict[str, jax.Array] = {}
        with core.take_current_trace() as trace, core.set_current_trace(trace):
            token = _DEFERRED.set((trace, verdicts))
            try:
                return function(*args, **kwargs), verdicts
            finally:
                _DEFERRED.reset(token)

    compiled = jax.jit(with_verdicts, **options)

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result, verdicts = compiled(*args, **kwargs)
        for message, in_range in verdicts.items():
            require(in_range, message)
        return result

    return call


class _Checker(jax.core.Trace):
    """Hands every operation to the interpreter that was current, after checking its indices."""

    def __init__(self, parent: jax.core.Trace, subject: str) -> None:
        super().__init__()
        self._parent = parent
        self._subject = subject
        self.requires_low = parent.requires_low

    def __getattribute__(self, name: str) -> Any:
        if name != "process_primitive" and name.startswith(("process_", "stage_", "cur_")):
            return getattr(self._parent, name)
        return super().__getattribute__(name)

    def process_primitive(
        self, primitive: core.Primitive, args: Sequence[Any], params: dict[str, Any], /
    ) -> Any:
        if primitive.name == "jit" and _has_indexing(params["jaxpr"]):  # Such as `jnp.take`.
            with core.set_current_trace(self):
                return core.jaxpr_as_fun(params["jaxpr"])(*args)
        if primitive.name.startswith(_INDEXING):
            with core.set_current_trace(self._parent):
                self._check(primitive.name, args, params)
        return self._parent.process_primitive(primitive, args, params)

    def _check(self, name: str, args: Sequence[Any], params: Mapping[str, Any]) -> None:
        shape = np.array(args[0].shape)
        if params.get("mode") == jax.lax.GatherScatterMode.CLIP:
            return
        if name == "scatter-add" and len(shape) == 1 and args[0].dtype.kind == "i":
            return  # A histogram. `jnp.nonzero` and `jnp.repeat` rely on one that drops counts.
        starts, last_starts = _starts(name, args, params, shape)
        in_range = jnp.all((starts >= 0) & (starts <= last_starts))
        message = f"{self._subject} has an index that is out of range for shape {shape.tolist()}."
        if not isinstance(in_range, jax.core.Tracer):
            require(in_range, message)
        elif (deferred := _DEFERRED.get()) and deferred[0] is self._parent:
            verdicts = deferred[1]
            verdicts[message] = verdicts.get(message, True) & in_range


def _starts(
    name: str, args: Sequence[Any], params: Mapping[str, Any], shape: np.ndarray
) -> tuple[jax.Array, np.ndarray]:
    """Returns where an operation's windows start, and the last start that fits, by axis."""
    if name == "dynamic_slice":
        return jnp.array(args[1:]), shape - params["slice_sizes"]
    if name == "dynamic_update_slice":
        return jnp.array(args[2:]), shape - args[1].shape
    axes = params["dimension_numbers"]
    if name == "gather":
        return args[1], (shape - params["slice_sizes"])[list(axes.start_index_map)]
    window = np.ones_like(shape)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    window[[axis for axis in range(len(shape)) if axis not in single]] = [
        args[2].shape[axis] for axis in axes.update_window_dims
    ]
    return args[1], (shape - window)[list(axes.scatter_dims_to_operand_dims)]


def _has_indexing(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> bool:
    return any(
        equation.primitive.name.startswith(_INDEXING)
        or (equation.primitive.name == "jit" and _has_indexing(equation.params["jaxpr"]))
        for equation in jaxpr.eqns
    )
