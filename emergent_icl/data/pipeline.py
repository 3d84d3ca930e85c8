"""The tf.data pipeline: orders, parallelises, shards and prefetches blocks of sequences."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from emergent_icl.data import sampling
from emergent_icl.data.sequences import Batch, Task


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow and leaves the accelerators to JAX."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Unused here; this drops its banner.
    import tensorflow as tf

    for accelerator in ("GPU", "TPU"):
        if tf.config.get_visible_devices(accelerator):
            tf.config.set_visible_devices([], accelerator)
    return tf


def blocks(
    task: Task, seed: int, batch_size: int, first_step: int = 0, host: int = 0, hosts: int = 1
) -> Iterator[Batch]:
    """Yields one host's rows of every block, from the block that holds `first_step` onwards."""
    tf = tensorflow()
    share = batch_size // hosts

    def sample(index: np.ndarray) -> Batch:
        return sampling.training_block(task, seed, batch_size, int(index))

    def block(index: Any) -> Any:
        arrays = tf.numpy_function(sample, [index], [tf.int32] * 3 + [tf.uint32], stateful=False)
        return tuple(array[:, host * share : (host + 1) * share] for array in arrays)

    dataset = (
        tf.data.Dataset.range(first_step // sampling.BLOCK_STEPS, 2**62)
        .map(tf.autograph.experimental.do_not_convert(block), 2, deterministic=True)
        .prefetch(2)
    )
    options = tf.data.Options()
    options.autotune.enabled = False  # Closing an iterator waits out its sleep: up to a minute.
    for arrays in dataset.with_options(options).as_numpy_iterator():
        yield Batch(*arrays)
