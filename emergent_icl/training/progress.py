"""Shows progress: a bar on a terminal, and lines in a log."""

import time
from collections.abc import Mapping

import tqdm

from emergent_icl.errors import log
from emergent_icl.runs import rows
from emergent_icl.tasks import measures

_SECONDS_OF_SILENCE = 300  # A job whose log is silent for longer may be taken to hang.


class Progress:
    """Counts steps, and shows them with a note such as the latest metrics.

    Attributes:
      total: The number of steps to reach.
      done: The number of steps taken, including those before this process began.
    """

    def __init__(self, total: int, done: int, shown: bool = True) -> None:
        self.total = total
        self.done = done
        self._shown = shown
        self._done_at_start = done
        self._started_at = time.monotonic()
        self._noted_at = self._started_at
        self._note = "training"
        self._bar = tqdm.tqdm(
            total=total,
            initial=done,
            unit="step",
            disable=None if shown else True,  # With None, tqdm draws only on a terminal.
            dynamic_ncols=True,
            smoothing=0.02,
        )

    def advance(self, steps: int) -> None:
        """Counts more steps, and repeats the last note if the log has long been silent."""
        self.done += steps
        self._bar.update(steps)
        if steps and time.monotonic() - self._noted_at > _SECONDS_OF_SILENCE:
            self.note(self._note)

    def note(self, text: str) -> None:
        """Shows a text beside the bar, or in a log as a line with the step and the time left."""
        self._noted_at = time.monotonic()
        self._note = text
        self._bar.set_postfix_str(text)
        if self._shown and self._bar.disable:
            steps = max(self.done - self._done_at_start, 1)
            seconds_per_step = (time.monotonic() - self._started_at) / steps
            left = tqdm.tqdm.format_interval(seconds_per_step * (self.total - self.done))
            log(f"step {self.done}/{self.total}: {text} ({left} left)")

    def say(self, text: str) -> None:
        """Prints a line without breaking the bar."""
        with self._bar.external_write_mode():
            log(text)

    def close(self) -> None:
        self._bar.close()


def summary(row: Mapping[str, float]) -> str:
    """Puts the main metrics of one evaluation into a few words.

    >>> summary({"step": 10, "train/loss": 2.0, "icl/accuracy": 0.75, "icl/loss": 1.5})
    'loss 2.000, icl 0.750'
    """
    metrics = measures.describe(row)
    parts = []
    for key in rows.main_metrics(dict(row)):
        name = "loss" if key == measures.TRAINING_LOSS else metrics[key].short
        copies = row.get(metrics[key].copies_key)
        note = f" ({copies:.0%} of queries are copies)" if copies else ""
        parts.append(f"{name} {row[key]:.3f}{note}")
    return ", ".join(parts)
