"""Turns SIGTERM and Ctrl-C into a request that the training loop honours at a safe point."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator


@dataclasses.dataclass
class StopRequest:
    signal_number: int = 0


@contextlib.contextmanager
def deferred() -> Iterator[StopRequest]:
    """A request that nobody honoured acts on leaving. A second Ctrl-C acts at once."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if number == request.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    # Only the main thread may set handlers.
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if request.signal_number:
        signal.raise_signal(request.signal_number)
