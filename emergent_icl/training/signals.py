"""Turns SIGTERM and Ctrl-C into a request that training loops honour at a safe point."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator


@dataclasses.dataclass
class StopRequest:
    """Holds the number of the signal that has arrived, or 0."""

    signal_number: int = 0


# Holds the main thread's request while that thread defers signals, and is otherwise empty.
_current: list[StopRequest] = []


@contextlib.contextmanager
def deferred() -> Iterator[StopRequest]:
    """Notes SIGTERM and Ctrl-C in a request, for the caller to act on when it is safe.

    If the block ends normally after a signal, the signal is raised again. A second Ctrl-C
    interrupts at once.

    Only the main thread may set handlers. Other threads, and nested uses, share its request.
    """
    if _current or threading.current_thread() is not threading.main_thread():
        yield next(iter(_current), StopRequest())
        return
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if number == request.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    _current.append(request)
    try:
        yield request
    finally:
        _current.clear()
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if request.signal_number:
        signal.raise_signal(request.signal_number)
