"""Token tasks through the common loop, and as loaded runs."""

import re
import shutil

import numpy as np
import pytest

import emergent_icl
from emergent_icl import UserError, tasks
from emergent_icl.tasks import streams
from emergent_icl.tasks.token_samples import TokenSamples
from tests import helpers
from tests.tokens import common


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tokens")


@pytest.fixture(scope="module")
def chains(folder):
    changes = {"evaluators": ("markov", "fresh"), "stages": ((2, "data.chains", 0),)}
    return common.train(common.tiny("markov", {"data.chains": 3, **changes}), folder / "chains")


@pytest.fixture(scope="module")
def text(folder):
    (folder / "text.txt").write_text(common.prose().replace("w1 ", "$\\x$ "))
    changes = {"data.path": str(folder / "text.txt"), "data.common_classes": 10}
    return common.train(common.tiny("text", {"model.layers": 1, **changes}), folder / "text")


def test_a_loaded_run_repeats_its_evaluation_and_scores_each_sequence(chains):
    last = chains.metrics.iloc[-1].to_dict()
    assert chains.evaluate() == last and last["markov/kl@pool"] < last["fresh/kl@pool"]
    table, drawn = chains.score(), chains.sample(count=12)
    assert set(table["rank"]) == {1, 2, 3} and table["kl"].mean() == pytest.approx(
        last["markov/kl"]
    )
    np.testing.assert_allclose(chains.score(drawn)["kl"], table["kl"], atol=1e-6)
    predicted = chains.next_token(drawn.tokens[0]).sort_index()
    truth = drawn.batch.truth[0]
    assert (truth * np.log(truth / predicted)).sum() == pytest.approx(table["kl"][0], abs=1e-5)


def test_hooks_and_ablation_reach_a_token_model(chains):
    blank = chains.evaluate("markov", hooks={"logits": lambda x: 0 * x})
    assert blank["markov/kl"] == pytest.approx(blank["markov/kl@uniform"], abs=1e-6)
    assert chains.evaluate("markov", ablate=[(0, 0)])["markov/kl"] != chains.evaluate()["markov/kl"]


def test_the_curves_show_each_reference_beside_the_model(chains):
    (panel,) = (ax for ax in chains.plot_curves().axes if ax.get_title() == "KL divergence")
    levels = {line.get_label(): line.get_ydata()[-1] for line in panel.lines}
    assert levels["Markov chains"] == chains.metrics["markov/kl"].iloc[-1]
    assert levels["New tasks, kl of bigram"] == chains.metrics["fresh/kl@bigram"].iloc[-1]


def test_a_warm_start_takes_the_weights(chains, folder):
    config = common.tiny("markov", {"init_from": str(folder / "chains"), "steps": 1})
    np.testing.assert_equal(common.train(config, folder / "heir").at(0).params, chains.params)


def test_a_prompt_that_the_model_cannot_read_is_refused(chains):
    for prompt, message in (([0] * 17, "fit 16 tokens"), ([2], "from 0 to 1"), ("a", "no text")):
        with pytest.raises(UserError, match=message):
            chains.next_token(prompt)


def test_an_export_predicts_words_without_the_corpus(text, folder, tmp_path):
    drawn = text.sample(count=1)
    logits = text.logits(drawn)[0, 4]
    text.export(tmp_path / "model.npz")
    shutil.move(folder / "text.txt", tmp_path / "moved.txt")
    try:
        prompt = " ".join(drawn.names[token].upper() for token in drawn.tokens[0, :5])
        found = emergent_icl.load(tmp_path / "model.npz").next_token(prompt)
    finally:
        shutil.move(tmp_path / "moved.txt", folder / "text.txt")
    np.testing.assert_allclose(found[drawn.names], np.exp(logits) / np.exp(logits).sum(), 1e-4)
    assert found.is_monotonic_decreasing


def test_pictures_keep_a_users_words_as_text(text):
    drawn = text.sample(count=2)
    drawn.tokens[0, 0] = drawn.names.index("$\\x$")
    for figure in (drawn, text.plot_attention(drawn), text.plot_head_scores(drawn)):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_head_scores_find_the_two_heads_of_an_induction_circuit():
    sequence = np.array([[5, 6, 7, 5, 6]])
    shown = TokenSamples(tasks.Batch(tokens=sequence, scored=np.ones((1, 5), bool)))
    even = np.tri(5) / np.arange(1, 6)[:, None]
    attention = np.stack([even, np.eye(5)[[0, 0, 1, 2, 3]], np.eye(5)[[0, 0, 0, 1, 2]]])[None, None]
    scores = shown.head_scores(attention)
    np.testing.assert_allclose(scores["induction"], [[0, -0.225, 0.775]], atol=1e-6)
    # Induction reads tokens 1 and 2, and what the others attend to does not count.
    attention[0, 0, 1, 3:] = even[3:]
    previous = shown.head_scores(attention)["previous_token"][0, :2]
    np.testing.assert_allclose(previous, [0, 1 - (1 / 2 + 1 / 3) / 2], atol=1e-6)


def test_what_is_printed_for_unknown_words_reads_back(text):
    assert text.next_token("w2").index.isin(["<any other>"]).any()
    np.testing.assert_array_equal(text.logits("w2 <any other> w3"), text.logits("w2 zebra w3"))


def test_a_users_measure_may_be_a_score_or_an_array(tmp_path):
    class Own(streams.Stream):
        def measure(self, outputs, batch):
            first = tasks.Score(batch.tokens[:, 0])
            return {**super().measure(outputs, batch), "first": first, "each": batch.targets}

    def threes(rng, task, count):
        return streams.Sequences.shifted(np.full((count, task.data.length + 1), 3))

    tasks.TASKS["own"] = streams.task_type(threes, task=Own)
    changes = {"task": "own", "evaluators": ("own",), "model.layers": 1}
    last = common.train(common.tiny("paper", changes), tmp_path).metrics.iloc[-1]
    assert last["own/first"] == last["own/each"] == 3


def test_the_sample_command_saves_tokens(tmp_path):
    assert not helpers.call("sample", "--config=recall", f"--output={tmp_path}/drawn.npz")
    with np.load(tmp_path / "drawn.npz") as saved:
        assert saved["tokens"].shape == (6, 64) and saved["scored"].sum() == 24


@pytest.mark.parametrize(
    ("stream", "message"),
    [(np.full((3, 65), 256), "from 0 to 255"), (np.zeros((3, 64), int), r"here \[3, 64\]")],
)
def test_a_users_sampler_is_checked(monkeypatch, stream, message):
    mine = streams.task_type(lambda rng, task, count: streams.Sequences.shifted(stream))
    monkeypatch.setitem(tasks.TASKS, "mine", mine)
    with pytest.raises(UserError, match=message):
        common.task("paper", {"task": "mine", "evaluators": ("mine",)}).sample(
            common.rng(), "train", 3
        )


def test_the_manuals_own_task_trains(monkeypatch, tmp_path):
    monkeypatch.setitem(tasks.TASKS, "copying", None)  # So that it is removed afterwards.
    (code,) = re.findall(
        r"```python\n(.*?)```", (helpers.ROOT / "docs/tokens.md").read_text(), re.S
    )
    (tmp_path / "copying.py").write_text(code)
    run = common.train(common.tiny(tmp_path / "copying.py", {"model.layers": 1}), tmp_path / "run")
    drawn = run.sample()
    np.testing.assert_array_equal(
        drawn.batch.targets[drawn.batch.scored], drawn.tokens[:, 1:9].ravel()
    )
    assert run.score()["accuracy"].mean() == pytest.approx(run.metrics["copying/accuracy"].iloc[-1])
