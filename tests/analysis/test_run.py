import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import emergent_icl
from emergent_icl.data import glyphs
from emergent_icl.errors import UserError
from emergent_icl.models.layers import Mode
from tests import helpers

PICTURES = [*glyphs.draw(5, 0, 3), *glyphs.draw(5, 1, 2)]
QUERY, CONTEXT, NAMES = PICTURES[0], PICTURES[1:], ["cat", "cat", "$^", "$^"]


@pytest.fixture(scope="module")
def run(tiny_run):
    return emergent_icl.load(tiny_run)


def test_every_step_scores_as_it_did_in_training(run, tiny_run):
    assert (run.step, run.steps, list(run.metrics["step"])) == (6, [2, 4, 6], [2, 4, 6])
    assert [run.at(2).evaluate(), run.evaluate()] == helpers.metrics(tiny_run)[::2]
    np.testing.assert_equal(emergent_icl.load(tiny_run, 2).params, run.at(2).params)


def test_a_copied_run_predicts_the_same_without_its_data_or_tensorflow(tmp_path):
    for character in range(8):
        (tmp_path / f"data/{character}").mkdir(parents=True)
        for index, image in enumerate(glyphs.draw(1, character, 5)):
            image.save(tmp_path / f"data/{character}/{index}.png")
    config = helpers.tiny({"data.source": "folder", "data.path": tmp_path / "data"})
    experiment = helpers.train(config, tmp_path / "run")
    shown = emergent_icl.load(tmp_path / "run").sample("icl", 1)
    expected = experiment.setup.model(experiment.state.weights, shown.batch, 6, Mode()).outputs[
        0, 0
    ]
    np.savez(tmp_path / "prompt.npz", items=shown.items[0], labels=shown.labels[0])
    shutil.rmtree(tmp_path / "data")
    shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    script = (
        "import sys; sys.modules['tensorflow'] = sys.modules['tensorflow_datasets'] = None\n"
        "import emergent_icl, numpy as np\n"
        "from emergent_icl import Samples\n"
        "items, labels = np.load('prompt.npz').values()\n"
        "run = emergent_icl.load('elsewhere')\n"
        "assert len(run.predict(items[:-1], labels[:-1], items[-1])) == 2\n"
        "print(run.logits(Samples(items[None], labels[None], labels[None]))[0].tolist())"
    )
    output, _ = helpers.finish(helpers.spawn(script, command=[sys.executable, "-c"], cwd=tmp_path))
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-5)


def test_predict_reads_paths_images_and_arrays_alike(run, tmp_path):
    expected = run.predict(CONTEXT, NAMES, QUERY)
    assert list(expected) == ["cat", "$^"] and sum(expected.values()) == pytest.approx(1)
    CONTEXT[0].convert("RGBA").save(tmp_path / "a.png")
    larger = CONTEXT[3].resize((210, 315), Image.Resampling.NEAREST)
    others = [tmp_path / "a.png", np.asarray(CONTEXT[1]), np.asarray(CONTEXT[2]) / 255, larger]
    assert run.predict(others, NAMES, QUERY) == pytest.approx(expected, abs=0.01)
    assert run.predict(CONTEXT, NAMES, CONTEXT[3]) != expected


@pytest.mark.parametrize("names", ["aaabbb", "abba", "abcd", "ab"])
def test_a_short_context_is_filled_evenly_and_keeps_its_order(run, names):
    labels = run.prompt([QUERY] * len(names), names, QUERY).labels[0, :-1]
    assert len(set(np.bincount(labels))) == 1
    assert "".join("abcd"[label] for label in labels).startswith(names)


def test_shots_change_only_if_they_must(run):
    def distinct_images(**changes):
        return len({item.tobytes() for item in run.sample("icl", 1, **changes).items[0, :-1]})

    assert [distinct_images(context_length=16), distinct_images(ways=3)] == [8, 6]


def test_attention_is_causal_and_activations_have_their_names(run):
    shown = run.sample("icl", 3)
    attention, found = run.attention(shown), run.activations(shown)
    assert attention.shape == (3, 2, 2, 17, 17) and not np.triu(attention, 1).any()
    np.testing.assert_allclose(attention.sum(-1), 1, rtol=1e-5)
    inner = ("query", "key", "value", "attention", "heads", "mlp", "output")
    layers = {f"layer{index}/{name}" for index in range(2) for name in inner}
    assert set(found) == {"items", "tokens", "final", "logits", *layers}
    np.testing.assert_allclose(
        attention[:, 1] @ found["layer1/value"], found["layer1/heads"], atol=1e-5
    )
    np.testing.assert_allclose(found["logits"], run.logits(shown), atol=1e-5)


def test_pictures_for_a_notebook(run):
    pictures = (run.sample("train", 1), run.plot_attention(CONTEXT, NAMES, QUERY))
    assert all(picture._repr_png_().startswith(b"\x89PNG") for picture in pictures)


def test_attention_is_drawn_for_the_heads_that_are_asked_for(run):
    shown = run.sample("icl", 2)
    ax = run.plot_attention(shown, row=1, token=5, heads=[(1, 1), (0, 1)]).axes[1]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1.1", "0.1"]
    np.testing.assert_array_equal(ax.images[0].get_array(), run.attention(shown)[1, ::-1, 1, 5])
    for mistake in ({"heads": [(2, 0)]}, {"row": 2}, {"token": 17}):
        with pytest.raises(UserError, match=next(iter(mistake))):
            run.plot_attention(shown, **mistake)


def test_the_head_scores_of_a_single_step_are_maps(run, tmp_path):
    run.export(tmp_path / "a.npz")
    shown = run.sample("icl", 3)
    ax = emergent_icl.load(tmp_path / "a.npz").plot_head_scores(shown).axes[1]
    expected = run.head_scores(shown)["induction"].to_numpy().reshape(2, 2)
    np.testing.assert_allclose(ax.images[0].get_array(), expected)


def test_ablating_a_head_equals_nothing_where_its_output_is_unread(run):
    silent = run.at(6)
    silent.params["layer1/output"]["weight"][:4] = 0  # What head 0 writes.
    losses = [
        silent.evaluate("icl", ablate=heads)["icl/loss"] for heads in ([], [(1, 0)], [(1, 1)])
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-6) and abs(losses[2] - losses[0]) > 1e-3


def test_head_scores_at_every_step(run):
    history = run.head_score_history(run.sample("icl", 3))
    assert history.groupby("step").size().to_dict() == {2: 4, 4: 4, 6: 4}
    assert history["induction"].nunique() == 12


def test_evaluating_with_other_ways_and_exemplars(run):
    shown = run.sample("icl", 20, ways=3, exemplars=1)
    assert {len(set(row)) for row in shown.labels} == {3}
    for items, labels in zip(shown.items, shown.labels):
        assert (items[labels == labels[-1]] == items[-1]).all()


def test_mistakes_say_what_is_there(run, tiny_run, tmp_path):
    newer = shutil.copytree(tiny_run, tmp_path / "newer")
    (newer / "run.json").write_text('{"emergent_icl_format": 99}')
    (tmp_path / "empty").mkdir()
    mistakes = {
        "no checkpoint at step 3. It has: 2, 4, 6": lambda: emergent_icl.load(tiny_run, 3),
        "it is empty": lambda: emergent_icl.load(tmp_path / "empty"),
        "One run inside it is": lambda: emergent_icl.load(tmp_path),
        "has format 99, and this release reads up to format 4": lambda: emergent_icl.load(newer),
        "4 context images and 3 labels": lambda: run.predict(CONTEXT, NAMES[:3], QUERY),
        "at most that many, not 12": lambda: run.predict(CONTEXT * 3, NAMES * 3, QUERY),
        "no image file gone.png": lambda: run.predict(CONTEXT, NAMES, "gone.png"),
        "Cannot change num_classes": lambda: run.evaluate(num_classes=9),
        "pairs up to": lambda: run.evaluate(ablate=[(2, 0)]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()
