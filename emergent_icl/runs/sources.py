"""The text of the user's files, which a run keeps so that a refusal can show what was edited.

It is only ever shown. Nothing executes it, and no check depends on it.
"""

import difflib
import functools
import inspect
import linecache
import os
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping

Sources = dict[str, str]  # Text by file name.

_MOST_LINES = 60  # Of a difference.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_USERS = (
    _PACKAGE + os.sep,
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<frozen",
)


def files_of(components: Iterable[object]) -> set[str]:
    """Returns the user's files that define `components`, or code that those refer to."""
    paths: set[str] = set()
    seen: dict[int, object] = {}
    pending = list(components)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            pending.extend(_referents(value, paths))
    return paths


def read(paths: Iterable[str]) -> Sources:
    """Reads files, or a notebook's cells."""
    found: Sources = {}
    for path in sorted(set(paths)):
        linecache.checkcache(path)
        name = os.path.basename(path)
        if text := "".join(linecache.getlines(path)):
            found[path if name in found else name] = text
    return found


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """Returns a unified diff of the files, or its beginning if it is long.

    >>> print(difference({"a.py": "x = 1"}, {"a.py": "x = 2"}))
    --- a.py, then
    +++ a.py, now
    @@ -1 +1 @@
    -x = 1
    +x = 2
    """
    lines: list[str] = []
    for name in sorted({*before, *after}, key=lambda name: name not in before or name not in after):
        old = before.get(name, "").splitlines()
        new = after.get(name, "").splitlines()
        lines += difflib.unified_diff(old, new, f"{name}, then", f"{name}, now", n=2, lineterm="")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["... The run's sources.json has the whole of the earlier text."]
    return "\n".join(lines)


def _referents(value: object, paths: set[str]) -> Iterator[object]:
    """Adds a value's file to `paths` if it is the user's, and yields the values that it holds."""
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, tuple | list):
        yield from value
    elif isinstance(value, functools.partial):
        yield value.func
    elif inspect.isclass(value):
        yield from (vars(base) for base in value.__mro__)
    elif inspect.ismodule(value):
        if _is_users(path := getattr(value, "__file__", None) or _PACKAGE + os.sep):
            paths.add(path)
            yield from filter(_is_code, vars(value).values())
    elif inspect.isfunction(value):
        if _is_users(value.__code__.co_filename) and not _is_generated(value):
            path = value.__code__.co_filename
            paths.add(path if path.startswith("<") else os.path.abspath(path))
            yield from filter(_is_code, value.__globals__.values())
    elif hasattr(value, "__wrapped__"):  # A jitted function, for instance.
        yield value.__wrapped__
    elif callable(value):
        yield type(value)
    elif inspect.isfunction(sampler := getattr(value, "sample", None)):  # A kind of sequence.
        yield sampler


def _is_users(path: str) -> bool:
    return not os.path.abspath(path).startswith(_NOT_USERS) and not path.startswith("<frozen")


def _is_generated(function: types.FunctionType) -> bool:
    """Whether a named tuple or a library's dataclass made this method. Its file is `<string>`."""
    if function.__globals__.get("__name__", "").startswith("namedtuple_"):
        return True
    return not _is_users(function.__globals__.get("__file__") or function.__code__.co_filename)


def _is_code(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)
