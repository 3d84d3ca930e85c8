"""The failures that are reported as a message, without a traceback."""

import contextlib
import difflib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """A setting, path or input that cannot work. The message says what would.

    Example:
      raise emergent_icl.UserError("data.lies=2 must be from 0 to 1.")
    """


class LeftOutError(UserError):
    """An evaluator does not apply to this run, which goes on without it."""


class UnsolvableError(UserError):
    """No model could answer an evaluator's questions, so its score would mislead."""


class DivergedError(ArithmeticError):
    """The loss or the parameters stopped being finite.

    Example:
      try:
          experiment.run()
      except emergent_icl.DivergedError:
          print("Diverged by step", experiment.step)
    """


class Stopped(KeyboardInterrupt):
    """A signal ended training, after a checkpoint."""

    def __init__(self, message: str, signal_number: int = 2) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: object, message: str) -> None:
    """Raises UserError with `message` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def choose(options: Mapping[str, T], name: str, setting: str, hint: str = "") -> T:
    """Looks up a name that the user gave.

    Args:
      options: What may be named.
      name: The user's choice.
      setting: Where it was given, for the error.
      hint: Ends the error.

    Returns:
      The option of that name.

    >>> choose({"adam": 1}, "adam", "optimizer.name")
    1
    """
    require(
        isinstance(name, str) and name in options,
        f"{setting}={name!r} is unknown. Choose from: {', '.join(options)}.{hint}",
    )
    return options[name]


@contextlib.contextmanager
def requiring(message: str) -> Iterator[None]:
    """Turns a failed assertion, such as one of chex, into a UserError with `message`."""
    try:
        yield
    except AssertionError as error:
        raise UserError(message) from error


@contextlib.contextmanager
def naming_users_code() -> Iterator[None]:
    """Turns a failure inside a user's function into an error that names the function."""
    try:
        yield
    except (UserError, MemoryError, OSError):
        raise
    except Exception as error:
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if _is_users_file(frame.filename):
                where = f"{frame.name} ({frame.filename}, line {frame.lineno})"
                raise UserError(f"{where} failed: {type(error).__name__}: {error}") from error
        raise


def _is_users_file(name: str) -> bool:
    """A notebook's cells and `python -c` have names in angle brackets, as frozen modules do."""
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")
    is_python = name.endswith((".py", ">"))
    return is_python and not name.startswith((os.path.dirname(__file__), *libraries))


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest known name, or nothing if none is close.

    >>> suggestion("sed", ["seed", "steps"])
    ' Did you mean seed?'
    """
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def log(message: str) -> None:
    """Reports progress on standard error, which keeps standard output for results."""
    print(message, file=sys.stderr, flush=True)
