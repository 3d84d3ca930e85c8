"""The tf.data pipeline: orders, parallelises, shards and prefetches blocks of sequences."""

import concurrent.futures
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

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
    share = batch_size // hosts

    def sample(index: int) -> Batch:
        block = sampling.training_block(task, seed, batch_size, int(index))
        return Batch(*(array[:, host * share : (host + 1) * share] for array in block))

    # A block depends on its index alone, so training need not wait for TensorFlow's slow import.
    indices = itertools.count(first_step // sampling.BLOCK_STEPS)
    yield sample(next(indices))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        importing = pool.submit(tensorflow)
        while not importing.done():
            yield sample(next(indices))
    yield from _prefetched(importing.result(), sample, next(indices))


def _prefetched(tf: Any, sample: Callable[[int], Batch], first: int) -> Iterator[Batch]:
    def block(index: Any) -> Any:
        return tf.numpy_function(sample, [index], [tf.int32] * 3 + [tf.uint32], stateful=False)

    options = tf.data.Options()
    options.autotune.enabled = False  # Closing an iterator waits out its sleep: up to a minute.
    dataset = (
        tf.data.Dataset.range(first, 2**62)
        .map(tf.autograph.experimental.do_not_convert(block), 2, deterministic=True)
        .prefetch(2)
        .with_options(options)
    )
    for arrays in dataset.as_numpy_iterator():
        yield Batch(*arrays)
