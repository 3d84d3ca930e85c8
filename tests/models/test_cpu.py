"""The CPU's own layers against the plain ones, which accelerators run."""

import types

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from emergent_icl.models import blocks, cpu, ops, state_space, transformer
from emergent_icl.models.cpu import attention
from emergent_icl.models.layers import Mode
from emergent_icl.models.rows import Rows

POSITIONS = ("relative", "rotary", "learned", "sinusoidal", "none")


def assert_same(actual, expected):
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-9 * scale), actual, expected
    )


def model(rng, **changes):
    heads = int(rng.integers(1, 4))
    settings = {
        **{"heads": heads, "width": 2 * heads * int(rng.integers(2, 5)), "layers": 2},
        **{"attention_only": False, "attention": "softmax", "norms": True, "biases": True},
        **{"positions": "none", "timescale": 30, "initial_std": 0, "dropout": 0.3, "core": ""},
    }
    return types.SimpleNamespace(**settings | changes)


def results(rng, config, length, passes):
    """Runs each `f(mode, x)` on its platform, with random weights. Gives states and gradients."""
    x = rng.normal(size=(3, length, config.width))
    keys = jax.random.split(jax.random.key(rng.integers(99)), len(x))
    plain = hk.transform(lambda x: passes[0][1](Mode(), x))
    with jax.enable_x64():
        shapes = jax.eval_shape(plain.init, jax.random.key(0), x)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape), shapes)

    def run(platform, function):
        def forward(x):
            with ops.using(cpu.FORMS if platform == "cpu" else {}):
                return function(Mode(True, dropout_keys=keys), x)

        apply = hk.transform(forward).apply

        def both(params, x):
            y, backward = jax.vjp(lambda params, x: apply(params, None, x), params, x)
            return y, backward(jnp.cos(y))

        return jax.jit(both)(params, x)

    with jax.enable_x64():
        return [jax.device_get(run(*each)) for each in passes]


@pytest.mark.parametrize("seed", range(len(POSITIONS) + 1))
def test_the_transformer_and_its_gradient_equal_the_plain_ones(seed):
    rng = np.random.default_rng(seed)
    kind = "softmax" if seed < len(POSITIONS) else "linear"
    config = model(rng, positions=POSITIONS[seed % len(POSITIONS)], attention=kind)
    length = int(rng.integers(2, 150))
    rows = int(rng.integers(1, length + 1))

    def states(mode, x):
        return transformer.transformer(config, mode, x, rows)

    assert_same(*results(rng, config, length, [("cpu", states), ("tpu", states)]))


@pytest.mark.parametrize("positions", POSITIONS[:3])
def test_chosen_rows_equal_those_of_the_whole_pass(positions):
    rng = np.random.default_rng(0)
    config, places = model(rng, positions=positions, layers=1), rng.integers(30, size=(3, 4))

    def chosen(mode, x):
        return transformer.transformer(config, mode, x, Rows(jnp.asarray(places), 30))

    def whole(mode, x):
        return transformer.transformer(config, mode, x, 30)[np.arange(3)[:, None], places]

    assert_same(*results(rng, config, 30, [("tpu", whole), ("cpu", chosen)]))
    assert_same(*results(rng, config, 30, [("tpu", whole), ("tpu", chosen)]))


def test_a_few_queries_attend_without_keys_or_values():
    rng = np.random.default_rng(0)
    config = model(rng, positions="learned", layers=1)

    def states(mode, x):
        return transformer.transformer(config, mode, x, 2)

    assert_same(*results(rng, config, 20, [("tpu", states), ("cpu", states)]))


def test_long_attention_in_blocks_equals_attention_at_once(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_WEIGHTS", 0)
    rng, length = np.random.default_rng(0), blocks.LONG + 21
    config = model(rng, positions="relative", layers=1, attention_only=True)

    def states(mode, x):
        return transformer.transformer(config, mode, x, length)

    def hooked(mode, x):
        return states(Mode(**vars(mode) | {"hook": lambda name, x: x}), x)

    passes = [("tpu", hooked), ("tpu", states), ("cpu", states)]
    at_once, *in_blocks = results(rng, config, length, passes)
    assert_same(in_blocks, [at_once] * 2)


def test_the_state_space_core_and_its_gradient_equal_the_plain_ones():
    rng = np.random.default_rng(0)
    config = model(rng, layers=1)

    def states(mode, x):
        return state_space.state_space(config, mode, x, 50)

    assert_same(*results(rng, config, 70, [("cpu", states), ("tpu", states)]))


@pytest.mark.parametrize(("rows", "labels"), [(1, 2), (601, 2_100)])
def test_the_tied_head_and_its_cross_entropy_equal_the_plain_ones(rows, labels):
    rng = np.random.default_rng(rows)
    states, table = rng.normal(0, 3, (rows, 5)), rng.normal(0, 3, (labels, 5))
    right, weights = rng.integers(labels, size=rows), rng.normal(size=rows)

    def with_gradient(forms):
        def loss(states, table):
            with ops.using(forms):
                return ops.cross_entropy(ops.unembed(states, table), jnp.asarray(right)) @ weights

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(states, table)

    with jax.enable_x64():
        assert_same(*jax.device_get([with_gradient(cpu.FORMS), with_gradient({})]))
