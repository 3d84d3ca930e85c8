"""A CPU's step, which takes a batch in pieces, against the whole batch at once."""

import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl import tasks
from emergent_icl.models import cpu
from emergent_icl.tasks import draws, forward, streams
from emergent_icl.training.pieces import Pieces
from emergent_icl.training.step import Shortcuts, Trainer
from tests import helpers
from tests.tokens import common


def sparse(rng, task, count):
    """Scores two rows of each sequence."""
    tokens, targets = rng.integers(task.size, size=(2, count, task.data.length))
    return streams.Sequences(tokens, targets, rng.random(tokens.shape).argsort() < 2)


def own_task(changes, task=streams.Stream):
    config = common.tiny("recall", {"model.layers": 1, **changes})
    return forward.Model(streams.task_type(sparse, task=task)(config))


def assert_same_step(model, batch):
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda a: rng.normal(0, 0.4, a.shape).astype("f4"), model.layout.shapes)
    pieces = Pieces(2, Pieces.for_model(model).rows)
    fast, plain = (
        jax.jit(Trainer(model, shortcuts).gradient)(weights, batch, 0, model.store)
        for shortcuts in (Shortcuts(cpu.FORMS, True, pieces), Shortcuts())
    )
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(plain[1]))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-4 * scale), fast, plain)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.dropout": 0.2, "model.attention_only": False, "model.biases": False},
        {"model.core": "gru", "model.tied_head": True, "optimizer.frozen": ("head",)},
    ],
)
def test_every_scored_row_counts_once_however_many_a_sequence_has(changes):
    model = own_task(changes)
    batch = draws.probe(model.task, "train", 6)
    batch.scored[0, -5:], batch.scored[1], batch.scored[4:] = True, False, False
    assert Pieces.for_model(model).rows == 2
    assert_same_step(model, batch)


@pytest.mark.parametrize(
    "config",
    [
        emergent_icl.get_config("regression", {"model.layers": 1, "model.width": 8}),
        helpers.tiny({"context_loss": 0.3, "model.layers": 1, "model.dropout": 0.2}),
    ],
    ids=["regression", "pairs"],
)
def test_a_task_that_predicts_at_every_other_token_has_the_same_step(config):
    model = forward.Model(tasks.of(config))
    assert_same_step(model, draws.probe(model.task, "train", 4))
