"""The work that is timed, by the product and by the baseline.

Each function prepares its side and returns a function that does a given amount of the work. None
needs real data, since no time here depends on what the pixels show.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from benchmarks import baseline
from emergent_icl.data import pipeline, sampling
from emergent_icl.data.bank import Bank
from emergent_icl.data.dataset import Dataset
from emergent_icl.data.presentation import Store
from emergent_icl.data.sampling import BLOCK_STEPS
from emergent_icl.training import devices, optimizer
from emergent_icl.training.experiment import Plan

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


def product_steps(config: ConfigDict) -> Work:
    devices.divide_cpu([config])
    plan = Plan.of(config, _dataset(config))
    state = devices.replicate(plan.trainer.initial_state(0, plan.dataset.statistics()))
    store = devices.replicate_constant(Store.of(plan.dataset))
    advance = devices.parallel(plan.trainer.advance, update=True)

    def work(count: int) -> None:
        nonlocal state
        step = int(state.step)
        end = step + count
        while step < end:
            index = step // BLOCK_STEPS
            block = sampling.training_block(plan.dataset.task, 0, config.batch_size, index)
            step = min(end, (index + 1) * BLOCK_STEPS)
            state = advance(state, (store, np.int32(step)), devices.split(block, axis=1))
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
    adam = optax.adam(optimizer.schedule(config.optimizer))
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
    devices.divide_cpu([config])
    plan = Plan.of(config, _dataset(config))
    weights = devices.replicate(plan.trainer.initial_state(0, plan.dataset.statistics()).weights)
    store = devices.replicate_constant(Store.of(plan.dataset))

    def evaluate() -> dict[str, float]:
        # A run draws its sequences and finds their distinct images once; here each unit does.
        task = plan.dataset.task
        sets = sampling.evaluation_sets(task, 0, config.evaluators, config.eval_sequences)
        dataclasses.replace(plan.evaluation, sets=sets)
        return plan.evaluation(weights, store)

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
    stream = pipeline.blocks(_dataset(config).task, 0, config.batch_size)
    return lambda count: sum(1 for _ in itertools.islice(stream, count))


def baseline_sampled_sequences(config: ConfigDict) -> Work:
    dataset, rng = _dataset(config), np.random.default_rng(0)
    return lambda count: [baseline.sequence(rng, dataset)[1] for _ in range(count)]
