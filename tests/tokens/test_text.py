import os

import numpy as np
import pytest

from emergent_icl import UserError
from emergent_icl.data import corpus
from tests.tokens import common


def text_task(tmp_path, content, name="text.txt", **data):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return common.task("text", path=str(tmp_path / name), **{"length": 16} | data)


END = {"holdout_from": "end", "score_unknown": True}


def test_wikitext_has_the_published_figures(wikitext):
    task = common.task("text", path=wikitext)
    figures = task.facts()["corpus"]
    assert figures["tokens"] == 455_097 and round(figures["zipf_slope"], 2) == -0.94
    assert round(figures["burstiness"], 3) == 0.167
    assert round(figures["burstiness_if_shuffled"], 3) == 0.005
    assert os.path.samefile(task.facts()["path"], wikitext)


@pytest.mark.parametrize("unit", ["words", "bare_words", "characters"])
def test_a_text_is_the_same_however_it_was_saved(tmp_path, unit):
    plain = "café\n" + common.prose().translate(str.maketrans("0123456789", "abcdefghij"))
    windows = "\ufeff" + plain.replace("\n", "\r\n").replace("é", "e\u0301").strip()
    first, second = (text_task(tmp_path, text, unit=unit) for text in (plain, windows))
    assert first.facts()["fingerprint"] == second.facts()["fingerprint"]
    assert ("é" if unit == "characters" else "café") in first.facts()["names"]


def test_neither_the_held_out_text_nor_its_words_reach_training(tmp_path):
    ending = " ".join(f"secret{i % 7}" for i in range(300))
    task = text_task(tmp_path, common.prose(2_700) + ending, **END)
    assert task.facts()["names"][:3] == ["<any other>", "w1", "w2"] and task.size == 60
    assert task.sample(common.rng(), "train", 20_000).targets.min() == 1
    assert not common.drawn(task, "text", 500).tokens.any()
    shuffled = text_task(tmp_path, common.prose(2_700) + ending, shuffle=1, **END)
    assert shuffled.sample(common.rng(), "train", 20_000).targets.min() == 1


def test_passages_that_training_has_too_are_not_held_out(tmp_path):
    start, fresh = common.prose(2_700), " ".join(f"new{i}" for i in range(200))
    task = text_task(tmp_path, f"{start} {fresh} {' '.join(start.split()[500:600])}", **END)
    assert [task.corpus.names[token] for token in task.corpus.holdout.tokens] == fresh.split()
    assert task.facts()["corpus"]["holdout_copies_dropped"] == 100


def test_shuffling_removes_bursts_and_keeps_the_frequencies_and_the_holdout(tmp_path):
    text = " ".join(f"w{i // 4}" for i in range(20_000))
    real, mixed = (text_task(tmp_path, text, shuffle=n, common_classes=0, **END) for n in (0, 1))
    np.testing.assert_array_equal(np.sort(real.training.tokens), np.sort(mixed.training.tokens))
    np.testing.assert_array_equal(real.holdout.tokens, mixed.holdout.tokens)
    real, mixed = real.facts(), mixed.facts()
    assert real["fingerprint"] == mixed["fingerprint"]
    burstiness = [facts["corpus"]["training_burstiness"] for facts in (real, mixed)]
    assert burstiness[0] == 0.75 > 20 * burstiness[1]


def test_the_holdout_is_spread_over_the_text_and_no_window_crosses_a_seam(tmp_path):
    task = text_task(tmp_path, common.prose(100_000), length=64)
    text = task.corpus
    assert np.abs(text.held.reshape(2, -1).mean(1) - 0.1).max() < 0.005
    assert len(text.holdout.pieces) == 6 and not text.held[-5_000:].any()
    for held in (True, False):
        places = corpus.Part.at(np.arange(100_000), np.flatnonzero(text.held == held))
        starts = places.starts(common.rng(), 64, 200_000)
        assert (places.tokens[starts + 64] - places.tokens[starts] == 64).all()
        assert {places.tokens[0], places.tokens[-65]} <= set(places.tokens[starts]) or not held
    first = common.drawn(task, "text", 1).tokens[0] - 1
    assert first.astype(np.int32).tobytes() in text.tokens[text.held].tobytes()


def test_predicting_unknown_words_is_not_scored(tmp_path):
    task = text_task(tmp_path, common.prose(), vocabulary=10)
    batch = common.drawn(task, "text", 50)
    losses = np.where(batch.targets == 0, 0.0, 7.0)
    scores = task.scores("text", batch, {"loss": losses})
    assert (batch.targets == 0).mean() > 0.3
    assert {
        scores[key].mean() for key in scores if key.startswith(("loss", "pos")) and "@" not in key
    } == {7}
    np.testing.assert_array_equal(task.targets(batch, False).weights, batch.targets > 0)
    assert task.targets(batch, True).weights.all()


@pytest.mark.parametrize("unit", ["words", "bare_words"])
def test_a_corpus_own_unknown_word_is_not_scored(tmp_path, unit):
    text = common.prose().replace("w3 ", "<unk> ")
    text = text.translate(str.maketrans("0123456789", "abcdefghij"))
    task = text_task(tmp_path, text, unit=unit, common_classes=0)
    batch = common.drawn(task, "text", 50)
    is_unknown = np.char.count(task.recorded["names"], "unk")[batch.targets] > 0
    scores = task.scores("text", batch, {"loss": np.where(is_unknown, 0.0, 7.0)})
    assert is_unknown.any()
    assert {scores[key].mean() for key in ("loss", "rare.shown", "rare.new")} == {7}


def test_words_keep_their_joiners_and_lose_their_soft_hyphens():
    persian, text = "\u0645\u06cc\u200c\u0631\u0648\u0645", "Zusammen\u00adarbeit {} Maße Masse"
    for unit in ("words", "bare_words"):
        found = list(corpus.split(text.format(persian), unit))
        assert found == ["zusammenarbeit", persian, "maße", "masse"]
    folded = list(corpus.split(text.format(persian), "bare_words", fold_case=True))
    assert folded == ["zusammen", "arbeit", *persian.split("\u200c"), "masse", "masse"]


def test_the_measures_pick_the_right_tokens(tmp_path):
    task = text_task(tmp_path, common.prose(), length=32, common_classes=10)
    exam = common.drawn(task, "text", 41)
    tokens, targets = exam.tokens, exam.targets

    def scores(losses):
        return {k: s.mean() for k, s in task.scores("text", exam, {"loss": losses}).items()}

    by_place = scores(np.tile(np.arange(32.0), (41, 1)))
    assert by_place["position.1"] == 0 and by_place["position.5-8"] == 5.5
    assert by_place["in_context_score"] == 30.5 - 2.5
    by_token = scores(targets.astype(float))
    assert by_token["in_context_score"] == 0  # Early and late are the same tokens.
    shown = np.array([[t in x[: i + 1] for i, t in enumerate(y)] for x, y in zip(tokens, targets)])
    assert by_token["rare.shown"] == pytest.approx(targets[(targets > 10) & shown].mean())
    assert by_token["rare.new"] == pytest.approx(targets[(targets > 10) & ~shown].mean())
    assert by_token["repeat_gain"] == 0
    # This model finds rare tokens 3 nats easier once shown, and common ones 1.
    assert scores(9.0 - shown * np.where(targets > 10, 3, 1))["repeat_gain"] == 3


def test_repeats_are_scored_only_where_they_can_be_copied(tmp_path):
    batch = common.drawn(text_task(tmp_path, common.prose()), "repeats", 5)
    np.testing.assert_array_equal(batch.tokens[:, 8:], batch.tokens[:, :8])
    assert batch.scored[0].tolist() == [False] * 8 + [True] * 8


def test_a_warm_start_may_not_know_the_holdout_or_mean_other_words(tmp_path):
    task = text_task(tmp_path, common.prose(), holdout_share=0.3, **END)
    longer = text_task(tmp_path, common.prose(), holdout_share=0.1, **END)
    other = text_task(tmp_path, common.prose(seed=1), "other.txt")
    task.require_heir(other.config, other.facts(), same_labels=False)
    with pytest.raises(UserError, match="vocabulary differs"):
        task.require_heir(other.config, other.facts(), same_labels=True)
    with pytest.raises(UserError, match=r"trained on 66\.7% of the text"):
        task.require_heir(longer.config, longer.facts(), same_labels=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (common.prose().encode("utf-16"), "not UTF-8"),
        (common.prose().encode("utf-16-le"), "not UTF-8"),
        (" \n", "holds no words"),
        ("too short", "needs pieces of 32"),
        (" ".join(f"name{i}" for i in range(3_000)), "data.unit=characters"),
        (common.prose(1_000) * 10, "repeats its training part"),
    ],
    ids=["utf-16", "utf-16 without a mark", "blank", "short", "unknown", "repeated"],
)
def test_a_text_that_cannot_work_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        text_task(tmp_path, content).facts()
