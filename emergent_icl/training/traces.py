"""Compares the traced steps of runs, and merges those that differ only in numbers.

A setting that is read while tracing, such as a weight decay, ends up as a number inside the
program. Runs that share a program must each keep their own, so the numbers that differ become
arguments.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

# These say how to differentiate an operation, and a training step is never differentiated again.
_DERIVATIVE_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced function.

    Attributes:
      jaxpr: Its operations.
      numbers: Its constant arrays, and then the floats that its outermost operations take.
      signature: A digest of all the rest. Equal ones mean the same operations on the same shapes.
    """

    jaxpr: core.Jaxpr
    numbers: list[np.ndarray]
    signature: str

    @classmethod
    def of(cls, function: Callable, *arguments: Any) -> "Trace":
        closed = jax.make_jaxpr(function)(*arguments)
        literals = [v for equation in closed.jaxpr.eqns for v in equation.invars if _is_float(v)]
        numbers = [*closed.consts, *(np.asarray(v.val, v.aval.dtype) for v in literals)]
        description = (jax.tree.structure(arguments), _describe_jaxpr(closed.jaxpr, True))
        return cls(closed.jaxpr, numbers, hashlib.sha256(repr(description).encode()).hexdigest())


def merge(traces: Sequence[Trace]) -> tuple[Callable[..., list[jax.Array]], list[jax.Array]]:
    """Merges traces of one signature.

    Returns:
      A function of one run's own numbers and then the leaves of its arguments; and those numbers,
      each stacked over the runs.
    """
    first = traces[0]
    columns = list(zip(*(trace.numbers for trace in traces)))
    differs = [any(_bytes(one) != _bytes(column[0]) for one in column) for column in columns]

    # Make every number a variable. The ones that the runs share are filled in as constants below.
    variables = list(first.jaxpr.constvars)

    def as_variable(operand: core.Var | core.Literal) -> core.Var | core.Literal:
        if not _is_float(operand):
            return operand
        variables.append(core.Var(operand.aval))
        return variables[-1]

    equations = [
        equation.replace(invars=[as_variable(operand) for operand in equation.invars])
        for equation in first.jaxpr.eqns
    ]
    jaxpr = core.Jaxpr(
        variables,
        first.jaxpr.invars,
        first.jaxpr.outvars,
        equations,
        first.jaxpr.effects,
        first.jaxpr.debug_info,
    )

    def function(own_numbers: Sequence[jax.Array], *leaves: jax.Array) -> list[jax.Array]:
        own = iter(own_numbers)
        numbers = [
            next(own) if is_own else shared for is_own, shared in zip(differs, first.numbers)
        ]
        return jax.core.eval_jaxpr(jaxpr, numbers, *leaves)

    return function, [jax.numpy.stack(column) for column, is_own in zip(columns, differs) if is_own]


def _is_float(operand: core.Var | core.Literal) -> bool:
    return isinstance(operand, core.Literal) and np.asarray(operand.val).dtype.kind == "f"


def _describe_jaxpr(jaxpr: core.Jaxpr, is_outermost: bool = False) -> list[object]:
    numbering: dict[core.Var, int] = {}

    def operand(value: core.Var | core.Literal) -> object:
        if not isinstance(value, core.Literal):
            return numbering.setdefault(value, len(numbering))
        return value.aval, _bytes(value.val)

    description: list[object] = [(operand(v), v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)]
    for equation in jaxpr.eqns:
        inputs = [v.aval if is_outermost and _is_float(v) else operand(v) for v in equation.invars]
        params = {k: _describe(v) for k, v in equation.params.items() if k not in _DERIVATIVE_RULES}
        description.append(
            (equation.primitive.name, inputs, params, [*map(operand, equation.outvars)])
        )
    return [*description, *map(operand, jaxpr.outvars)]


def _describe(value: object) -> object:
    """Describes a parameter of an operation, leaving out nothing that it computes with."""
    if isinstance(value, core.ClosedJaxpr):
        return _describe_jaxpr(value.jaxpr), [_bytes(constant) for constant in value.consts]
    if isinstance(value, core.Jaxpr):
        return _describe_jaxpr(value)
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, np.ndarray | jax.Array):
        return _bytes(value)
    if callable(value) and not isinstance(value, type):  # A callback, which cannot be looked into.
        return id(value)
    return value


def _bytes(array: Any) -> bytes:
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()
