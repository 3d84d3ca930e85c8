"""Keeps a run's next block of batches ready."""

import contextlib
from collections.abc import Callable, Iterator

from ml_collections import ConfigDict

from emergent_icl.settings import stages
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.draws import BLOCK_STEPS

# Yields the blocks of one stage, from the block that holds a given step.
Blocks = Callable[[int], Iterator[Batch]]


class Feed:
    def __init__(self, config: ConfigDict, blocks: Blocks) -> None:
        self._config = config
        self._blocks = blocks
        self._position: tuple[int, int] | None = None  # The stage's start, and the block's index.

    def block(self, step: int) -> Batch:
        """Returns the block with the batch that follows `step` steps."""
        start = stages.start_of(self._config, step + 1)
        index = step // BLOCK_STEPS
        if self._position != (start, index):
            if self._position != (start, index - 1):
                self._stream = self._blocks(step)
            self._position = None  # Until the block is drawn, which may fail.
            self._block = next(self._stream)
            self._position = (start, index)
        return self._block

    def prepare(self, step: int) -> None:
        """Draws that block ahead. If that fails, `block` fails again when the run gets there."""
        with contextlib.suppress(Exception):
            self.block(step)
