"""The failures that are reported as a message, without a traceback."""

import difflib
import sys
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """A setting, path or input that cannot work. The message says what would."""


class LeftOutError(UserError):
    """An evaluator has nothing to ask of this run, which goes on without it."""


class UnsolvableError(UserError):
    """No model could answer an evaluator's questions, so its score would mislead."""


class DivergedError(ArithmeticError):
    """The loss or the parameters stopped being finite."""


class Stopped(KeyboardInterrupt):
    """A signal ended training, after a checkpoint."""

    def __init__(self, message: str, signal_number: int = 2) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def choose(options: Mapping[str, T], name: str, setting: str, hint: str = "") -> T:
    """Looks up the value of a setting that names one of `options`."""
    require(
        isinstance(name, str) and name in options,
        f"{setting}={name!r} is unknown. Choose from: {', '.join(options)}.{hint}",
    )
    return options[name]


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def tell(message: str) -> None:
    """Reports progress on standard error, which keeps standard output for results."""
    print(message, file=sys.stderr, flush=True)
