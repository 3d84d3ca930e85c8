"""The work that is timed, by the product and by the baseline.

Each function prepares its side and returns a function that does a given amount of the work. None
needs real data, since no time here depends on what the pixels show.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from benchmarks import baseline
from emergent_icl.data import pipeline
from emergent_icl.data.bank import Bank
from emergent_icl.data.dataset import Dataset
from emergent_icl.tasks import draws
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.tasks.pairs import Pairs
from emergent_icl.training import optimizer
from emergent_icl.training.devices import Devices
from emergent_icl.training.evaluation import Evaluation
from emergent_icl.training.workshop import Workshop

Work = Callable[[int], Any]


def _dataset(config: ConfigDict) -> Dataset:
    """Random ink, in as many characters as the config needs."""
    data = config.data
    characters = (data.num_classes + data.holdout_classes) // (8 if data.augment else 1)
    shape = (characters, 20, data.image_size, data.image_size, 1)
    pixels = np.random.default_rng(0).integers(2, size=shape, dtype=np.uint8)
    pixels *= 255
    return Dataset.of(Bank.of(pixels), data)


def matrix_products(side: int) -> Work:
    x = jnp.ones((side, side))
    product = jax.jit(lambda x: x @ x)
    return lambda count: [product(x).block_until_ready().shape for _ in range(count)]


def _product(config: ConfigDict) -> tuple[Any, ...]:
    workshop, task = Workshop(Devices.everything(config)), Pairs(config, _dataset(config))
    programs = workshop.programs(task)
    state = workshop.devices.replicate(programs.initial_state(0, task.statistics()))
    return task, programs, workshop.store(task), state


def product_steps(config: ConfigDict) -> Work:
    task, programs, store, state = _product(config)

    def work(count: int) -> None:
        nonlocal state
        step = int(state.step)
        end = step + count
        while step < end:
            index = step // BLOCK_STEPS
            block = programs.devices.split(draws.training_block(task, index), axis=1)
            step = min(end, (index + 1) * BLOCK_STEPS)
            constants = store, optimizer.Rate.of(config), np.int32(step)
            state = programs.advance(state, constants, block)
        jax.block_until_ready(state)

    return work


def _baseline(config: ConfigDict) -> tuple[Any, ...]:
    dataset, rng = _dataset(config), np.random.default_rng(0)
    network = baseline.model(config, dataset.task.classes.num_labels)
    images, labels = baseline.sequence(rng, dataset)
    init = jax.jit(network.init, static_argnums=3)
    return dataset, rng, network, *init(jax.random.key(0), images[None], labels[None], True)


def baseline_steps(config: ConfigDict) -> Work:
    dataset, rng, network, params, norms = _baseline(config)
    adam = optax.adam(optimizer.schedule(config.optimizer.schedule, optimizer.Rate.of(config)))
    carried, step = (params, norms, adam.init(params)), baseline.train_step(network, adam)

    def work(count: int) -> None:
        nonlocal carried
        for _ in range(count):
            sequences = [baseline.sequence(rng, dataset) for _ in range(config.batch_size)]
            carried = step(carried, *map(np.stack, zip(*sequences)))
        jax.block_until_ready(carried)

    return work


def product_evaluations(config: ConfigDict) -> Work:
    """One unit is the config's whole evaluation."""
    task, programs, store, state = _product(config)

    def evaluate() -> object:
        # A run draws its sequences and finds their distinct images once; here each unit does.
        evaluation = Evaluation(task, draws.exams([task], config.eval_sequences))
        return evaluation(programs.scorer, state.weights, store, 0)

    return lambda count: [evaluate() for _ in range(count)]


def baseline_evaluated_sequences(config: ConfigDict) -> Work:
    dataset, rng, network, params, norms = _baseline(config)
    apply = jax.jit(network.apply, static_argnums=4)

    def is_right() -> bool:
        images, labels = baseline.sequence(rng, dataset, few_shot=True)
        logits = np.asarray(apply(params, norms, images[None], labels[None], False)[0])
        return logits[0, -1, :2].argmax() == labels[-1]

    return lambda count: [is_right() for _ in range(count)]


def product_blocks(config: ConfigDict) -> Work:
    pipeline.tensorflow()
    stream = pipeline.prefetched(
        functools.partial(draws.training_block, Pairs(config, _dataset(config))), 0
    )
    return lambda count: sum(1 for _ in itertools.islice(stream, count))


def baseline_sampled_sequences(config: ConfigDict) -> Work:
    dataset, rng = _dataset(config), np.random.default_rng(0)
    return lambda count: [baseline.sequence(rng, dataset)[1] for _ in range(count)]
