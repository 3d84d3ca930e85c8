"""A digest of a user's code, which tells a measurement how much to check.

A changed digest refuses nothing. It makes `measuring` compute every stored result again, where an
unchanged one has it compute only one. Comments, line numbers and file names do not count.
"""

import functools
import hashlib
import inspect
import pathlib
import types
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from emergent_icl.runs import sources

_CONSTANTS = (bool, int, float, complex, str, bytes, slice, range, np.generic, pathlib.PurePath)


def of(*values: object) -> str:
    """Digests functions, with the helpers, closures, defaults and globals that they use.

    Lists, dicts and other objects can hold a function's working state, such as a cache. So only
    the code that they hold counts.
    """
    text = "\n".join(_describe(values, (), {}))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _describe(value: object, names: tuple[str, ...], seen: dict[int, object]) -> Iterator[str]:
    """Yields lines that describe a value.

    Args:
      value: Anything.
      names: The names in the code that refers to the value. Of a module, only those count.
      seen: The functions, classes and containers that have been described, by id.
    """
    if value is None or isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, np.ndarray | jax.Array):
        yield hashlib.sha256(as_bytes(value)).hexdigest()
    elif isinstance(value, frozenset):
        yield from sorted(line for item in value for line in _describe(item, names, seen))
    elif isinstance(value, types.CodeType):
        yield f"{value.co_code.hex()} {value.co_names}"
        yield from _describe(value.co_consts, names, seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, names, seen)
    elif id(value) not in seen:
        seen[id(value)] = value
        if inspect.isfunction(value):
            names = _names(value.__code__)
        for part in _parts(value, names):
            yield from _describe(part, names, seen)


def _parts(value: object, names: tuple[str, ...]) -> list[object]:
    """Returns the values that a function, a class, a module or another object is made of."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [item for item in items if callable(item)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, tuple(value.keywords.items())]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.ismodule(value):
        is_users = sources.files_of([value])
        return [vars(value)[name] for name in names if is_users and name in vars(value)]
    if inspect.isfunction(value) and sources.files_of([value]):
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        keywords = tuple((value.__kwdefaults__ or {}).items())
        closure = tuple(inspect.getclosurevars(value).nonlocals.values())
        return [value.__code__, value.__defaults__, keywords, closure, *used]
    if inspect.isclass(value):
        return [vars(base) for base in value.__mro__]
    if hasattr(value, "__wrapped__"):  # A jitted function, for instance.
        return [value.__wrapped__]
    if inspect.isroutine(value):  # A library's.
        return []
    return [type(value), getattr(value, "__dict__", {})]


def _names(code: types.CodeType) -> tuple[str, ...]:
    """Returns the globals and attributes that some code names, its inner functions included."""
    inner = (_names(constant) for constant in code.co_consts if inspect.iscode(constant))
    return code.co_names + sum(inner, ())


def as_bytes(array: np.ndarray | jax.Array) -> bytes:
    """Returns the content of an array, which may be a random key."""
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
