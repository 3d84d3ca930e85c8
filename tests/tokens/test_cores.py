import jax
import jax.numpy as jnp
import numpy as np
import pytest

from emergent_icl.models import cpu, ops, positions, state_space
from emergent_icl.models.layers import Mode
from emergent_icl.models.rows import Rows
from emergent_icl.tasks import forward
from tests import helpers
from tests.tokens import common

STATE_SPACE = {
    "model.core": "state_space",
    "model.attention_only": False,
    "model.positions": "none",
    "model.heads": 2,
}


def recurrence(x, step, rate, write, read, skip):
    def advance(state, token):
        x, step, write, read = token
        state = jnp.exp(-rate * step)[:, None] * state + write[:, None, None] * step[:, None] * x
        return state, jnp.einsum("n,nhp->hp", read, state) + skip[:, None] * x

    start = jnp.zeros((write.shape[-1], *x.shape[1:]))
    return jax.lax.scan(advance, start, (x, step, write, read))[1]


def with_gradient(function, arguments):
    def both(*arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, *backward(jnp.cos(y))

    return jax.jit(both)(*arguments)


@pytest.mark.parametrize("length", [17, 70])
def test_the_scan_and_its_gradient_equal_the_plain_recurrence(length):
    rng, shapes = common.rng(), [(3, 5), (3,), (4,), (4,)]
    x, step, write, read = (rng.normal(size=(2, length, *shape)).astype("f4") for shape in shapes)
    arguments = x, abs(step), np.float32([0.01, 0.3, 10]), write, read, np.float32([1, -2, 0.5])
    found = with_gradient(state_space.scan, arguments)
    plain = with_gradient(jax.vmap(recurrence, (0, 0, None, 0, 0, None)), arguments)
    for ours, theirs in zip(found, plain):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def started(task):
    model = forward.Model(task)
    return model, jax.jit(lambda key: model.init(key, model.example, Mode()))(jax.random.key(0))


@pytest.mark.parametrize("core", [STATE_SPACE, {}], ids=["state space", "relative positions"])
def test_a_core_is_causal_and_remembers(core):
    changes = {"model.width": 8, "model.initial_std": 0.0, **core}
    model, weights = started(common.task("markov", changes, length=70, vocabulary=5))
    tokens = np.tile(common.rng().integers(5, size=70), (2, 1))
    tokens[1, 30] = (tokens[0, 30] + 1) % 5

    def logits(tokens):
        batch = model.example.rows([0, 0]).replace(tokens=tokens, scored=tokens >= 0)
        return np.asarray(jax.jit(lambda batch: model(weights, batch, 0, Mode()).outputs)(batch))

    whole = logits(tokens)
    np.testing.assert_allclose(whole[0, :30], whole[1, :30], atol=1e-6)
    assert np.abs(whole[0, 30:60] - whole[1, 30:60]).max(1).min() > 1e-5
    np.testing.assert_allclose(logits(tokens[:, :40]), whole[:, :40], atol=1e-4)


@pytest.mark.parametrize("forms", [{}, cpu.FORMS], ids=["plain", "cpu"])
@pytest.mark.parametrize("rows", [1, 3, 6])
def test_a_relative_score_takes_the_vector_of_its_distance(rows, forms):
    query, table = common.rng().normal(size=(1, 2, rows, 4)), common.rng().normal(size=(6, 2, 4))
    with ops.using(forms):
        arrays = jnp.asarray(query), jnp.asarray(table)
        scores = np.asarray(positions.relative_scores(*arrays, Rows.last(rows, 6)))
    for row, i in enumerate(range(6 - rows, 6)):
        for j in range(i + 1):
            expected = (query[0, :, row] * table[i - j]).sum(1)
            np.testing.assert_allclose(scores[0, :, row, j], expected, atol=1e-5)


def test_the_initial_scale_halves_for_what_two_layers_write():
    params = started(common.task("markov", {"model.width": 64}))[1].params
    names = ("layer1/query", "layer1/distances", "layer1/output")
    stds = [np.std(*params[name].values()) for name in names]
    np.testing.assert_allclose(stds, [0.02, 0.02, 0.01], rtol=0.05)


def test_the_state_space_core_serves_the_papers_task():
    layout = helpers.setup(helpers.tiny(STATE_SPACE)).model.layout
    assert set(layout.modules.values()) == {"encoder", "labels", "recurrent", "head"}
