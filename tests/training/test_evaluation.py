"""Hand-built solvers against every evaluator, and the fast evaluation against a slow one."""

import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl.data import kinds, sampling
from emergent_icl.errors import DivergedError
from emergent_icl.tasks import Batch, Score
from emergent_icl.tasks.pairs import answers
from emergent_icl.training import scoring
from tests import helpers

N = 2000
HALF, LUCK = pytest.approx(0.5, abs=0.04), pytest.approx(0, abs=0.03)


def copier(task, batch):
    """Copies the label of a context item of the query's class, if there is one."""
    matches = batch.classes[:, :-1] == batch.classes[:, -1:]
    return [(batch.labels[:, :-1], 30.0 * matches)]


def memoriser(task, batch):
    """Knows one label of each training class, and never reads the context."""
    query = batch.classes[:, -1:]
    known = np.isin(query, task.classes.training)
    return [((task.classes.label[query] + task.data.labels_per_class - 1) * known, 30.0 * known)]


def picker(task, batch):
    """Knows each class's label only well enough to choose it among the context's."""
    context = batch.labels[:, :-1]
    return [
        (context, 60.0),
        (context, 90.0 * (context == task.classes.label[batch.classes[:, -1:]])),
    ]


def chance(task, name, sequences):
    batch = Batch(**sequences._asdict(), answers=answers.right(task, name, sequences))
    return answers.chance(task, name, batch)


def score(solver, name, **data):
    task = helpers.task(characters=220, num_classes=200, **data)
    batch = sampling.evaluation_sequences(np.random.default_rng(1), task, name, N)
    logits = np.random.default_rng(0).random((N, task.classes.num_labels), np.float32)
    votes = np.zeros_like(logits)
    for labels, strength in solver(task, batch):
        np.maximum.at(votes, (np.arange(N)[:, None], labels), strength)
    measured = answers.measure(
        logits + votes, batch.labels[:, :-1], answers.right(task, name, batch)
    )
    reported = answers.reported(name, jax.device_get(measured))
    metrics = scoring.summarize({name: {key: Score(v) for key, v in reported.items()}})
    return {key.partition("/")[2]: value for key, value in metrics.items()}


@pytest.mark.parametrize(
    ("name", "copying", "memorising"),
    [
        ("icl", 1, HALF),
        ("icl_trained", 1, HALF),
        ("icl_any_labels", 1, HALF),
        ("icl_published", pytest.approx(0.95, abs=0.02), HALF),
        ("flip", 1, 0),
        ("iwl", LUCK, 1),
        ("iwl_common", LUCK, 1),
        ("iwl_rare", LUCK, 1),
        ("ciwl", LUCK, 1),
    ],
)
def test_solvers_score_as_they_should(name, copying, memorising):
    assert score(copier, name)["accuracy"] == copying
    assert score(memoriser, name)["accuracy"] == memorising


def test_ciwl_reveals_a_model_that_picks_among_the_contexts_labels():
    assert [score(picker, name)["accuracy"] for name in ("ciwl", "iwl", "icl")] == [1, 0, HALF]


def test_open_accuracy_and_from_context():
    assert score(copier, "icl") == {
        "accuracy": 1,
        "open_accuracy": 1,
        "from_context": 1,
        "loss": LUCK,
    }
    guessing = score(memoriser, "icl")
    assert (guessing["open_accuracy"], guessing["from_context"]) == (LUCK, LUCK)
    assert guessing["loss"] == pytest.approx(np.log(210), abs=0.1)


def test_any_label_of_the_class_is_right_in_weights():
    found = score(memoriser, "iwl", labels_per_class=4)
    assert (found["accuracy"], found["loss"]) == (1, LUCK)


@pytest.mark.parametrize(
    ("name", "data", "level"),
    [
        ("icl", {}, 1 / 2),
        ("icl_any_labels", {"ways": 4, "shots": 2}, 1 / 4),
        ("flip", {}, 1 / 2),
        ("ciwl", {}, 1 / 8),
        ("ciwl", {"context_length": 16}, 1 / 16),
        ("bursty", {}, 3 / 8 + 5 / 8 / 200),
        ("iwl", {}, 1 / 200),
        ("iwl", {"labels_per_class": 4}, 1 / 200),
        ("iwl", {"num_labels": 20}, 1 / 20),
        ("iwl_common", {}, 1 / 12),
        ("iwl_top10", {}, 1 / 10),
        ("non_bursty", {"zipf_exponent": 2.0}, 0.61),
    ],
)
def test_chance_is_what_the_best_blind_guess_scores(name, data, level):
    task = helpers.task(characters=220, num_classes=200, **data)
    batch = sampling.evaluation_sequences(np.random.default_rng(1), task, name, N)
    assert chance(task, name, batch) == pytest.approx(level, rel=0.03)


def test_chance_among_the_contexts_labels_counts_their_repeats(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "own", kinds.Kind(kinds.bursty, closed=True))
    task = helpers.task(characters=220, num_classes=200)
    batch = sampling.evaluation_sequences(np.random.default_rng(1), task, "own", N)
    assert chance(task, "own", batch) == pytest.approx(3 / 8, abs=0.01)


def test_a_nan_model_gets_no_score():
    with pytest.raises(DivergedError), np.errstate(invalid="ignore"):
        score(lambda task, batch: [(batch.labels, np.nan)], "icl")


@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_embedding_each_item_once_scores_as_whole_sequences_do(tiny_run, noise):
    run = emergent_icl.load(tiny_run)
    sequences = run.sample("icl", 301, noise=noise)
    logits, targets = run.logits(sequences), sequences.labels[:, -1]
    found = run.evaluate("icl", sequences=301, noise=noise)
    context = sequences.labels[:, :-1]
    best = context[np.arange(301), np.take_along_axis(logits, context, 1).argmax(1)]
    assert found["icl/accuracy"] == np.mean(best == targets)
    loss = -np.mean(jax.nn.log_softmax(logits)[np.arange(301), targets])
    assert found["icl/loss"] == pytest.approx(float(loss), rel=1e-5)
