import os

import numpy as np
import pytest

from emergent_icl import UserError
from emergent_icl.tasks.task import Score
from tests.tokens import common


def text_task(tmp_path, content, name="text.txt", **data):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return common.task("text", path=str(tmp_path / name), **{"length": 16} | data)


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
    assert first.fingerprint == second.fingerprint
    assert ("é" if unit == "characters" else "café") in first.names


def test_neither_the_held_out_text_nor_its_words_reach_training(tmp_path):
    ending = " ".join(f"secret{i % 7}" for i in range(300))
    task = text_task(tmp_path, common.prose(2_700) + ending)
    assert task.names[:3] == ["<any other>", "w1", "w2"] and task.size == 60
    assert task.sample(common.rng(), 20_000).targets.min() == 1
    assert not task.exam(common.rng(), "text", 500).batch.labels.any()
    shuffled = text_task(tmp_path, common.prose(2_700) + ending, shuffle=1)
    assert shuffled.sample(common.rng(), 20_000).targets.min() == 1


def test_passages_that_training_has_too_are_not_held_out(tmp_path):
    start, fresh = common.prose(2_700), " ".join(f"new{i}" for i in range(200))
    task = text_task(tmp_path, f"{start} {fresh} {' '.join(start.split()[500:600])}")
    assert [task.corpus.names[token] for token in task.corpus.holdout] == fresh.split()
    assert task.facts()["corpus"]["holdout_copies_dropped"] == 100


def test_shuffling_removes_bursts_and_keeps_the_frequencies_and_the_holdout(tmp_path):
    text = " ".join(f"w{i // 4}" for i in range(20_000))
    real, mixed = (text_task(tmp_path, text, shuffle=n, common_classes=0) for n in (0, 1))
    np.testing.assert_array_equal(np.sort(real.training), np.sort(mixed.training))
    np.testing.assert_array_equal(real.holdout, mixed.holdout)
    assert real.fingerprint == mixed.fingerprint
    assert real.figures["training_burstiness"] == 0.75 > 20 * mixed.figures["training_burstiness"]


def test_the_measures_pick_the_right_tokens(tmp_path):
    task = text_task(tmp_path, common.prose(), length=32, common_classes=10)
    exam = task.exam(common.rng(), "text", 41)
    tokens, targets = exam.batch.labels, exam.batch.targets

    def scores(losses):
        return {k: s.mean() for k, s in task.scores(exam, {"loss": Score(losses)}).items()}

    by_place = scores(np.tile(np.arange(32.0), (41, 1)))
    assert by_place["position.1"] == 0 and by_place["position.5-8"] == 5.5
    assert by_place["in_context_score"] == 30.5 - 2.5
    by_token = scores(targets.astype(float))
    assert by_token["in_context_score"] == 0  # Early and late are the same tokens.
    shown = np.array([[t in x[: i + 1] for i, t in enumerate(y)] for x, y in zip(tokens, targets)])
    assert by_token["rare.shown"] == pytest.approx(targets[(targets > 10) & shown].mean())
    assert by_token["rare.new"] == pytest.approx(targets[(targets > 10) & ~shown].mean())


def test_repeats_are_scored_only_where_they_can_be_copied(tmp_path):
    batch = text_task(tmp_path, common.prose()).exam(common.rng(), "repeats", 5).batch
    np.testing.assert_array_equal(batch.labels[:, 8:], batch.labels[:, :8])
    assert batch.scored[0].tolist() == [False] * 8 + [True] * 8


def test_a_warm_start_may_not_know_the_holdout_or_mean_other_words(tmp_path):
    task = text_task(tmp_path, common.prose(), holdout_share=0.3)
    longer = text_task(tmp_path, common.prose(), holdout_share=0.1)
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
        ("too short", "needs 32 of each"),
        (common.prose() * 2, "repeats its training part"),
    ],
    ids=["utf-16", "utf-16 without a mark", "blank", "short", "twice"],
)
def test_a_text_that_cannot_work_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        text_task(tmp_path, content)
