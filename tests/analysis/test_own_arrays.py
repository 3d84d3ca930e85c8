"""A user's own arrays are checked before use, and every documented activation can be patched."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl import tasks
from emergent_icl.errors import UserError
from emergent_icl.models import ends
from tests import helpers

SMALL = {"steps": 2, "batch_size": 4, "eval_sequences": 4, "model.width": 8, "model.layers": 1}


def loaded(config, folder):
    helpers.train(config, folder)
    return emergent_icl.load(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {
        name: loaded(emergent_icl.get_config(name, SMALL), tmp_path_factory.mktemp(name))
        for name in ("markov", "regression")
    }


def replaced(samples, **arrays):
    return dataclasses.replace(samples, batch=samples.batch.replace(**arrays))


@pytest.mark.parametrize(
    ("task", "edit", "message"),
    [
        ("regression", lambda b: {"x": b.x[:2], "y": b.y[:2]}, "x has 2, y has 2, rank has 4"),
        ("regression", lambda b: {"y": b.y[:, :-1]}, "`x` must have shape"),
        ("regression", lambda b: {"x": b.x[..., :1]}, "`x` must have shape"),
        ("regression", lambda b: {"y": b.y[..., None]}, "`y` must have shape"),
        ("regression", lambda b: {"y": b.y * np.nan}, "`y` must be finite"),
        ("regression", lambda b: {"x": b.x.astype(complex)}, "real numbers"),
        ("markov", lambda b: {"tokens": b.tokens[:1]}, "a row for each sequence"),
        ("markov", lambda b: {"tokens": b.tokens[:, :3]}, "`targets` must have shape"),
        ("markov", lambda b: {"tokens": b.tokens + 0.5}, "`tokens` must be integers"),
        ("markov", lambda b: {"tokens": [[1], [1, 2], [1], [1]]}, "one shape"),
        ("markov", lambda b: {"targets": b.targets + 99}, "`targets` must be integers from 0"),
        ("markov", lambda b: {"targets": b.targets - 99}, "`targets` must be integers from 0"),
        ("markov", lambda b: {"scored": b.scored[:, :1]}, "`scored` must have shape"),
        ("markov", lambda b: {"scored": b.scored * 2}, "`scored` must be booleans"),
        ("markov", lambda b: {"truth": b.truth * 2}, "add up to 1"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(runs, task, edit, message):
    run = runs[task]
    samples = run.sample("fresh", 4)
    own = replaced(samples, **edit(samples.batch))
    for use in (run.score, run.logits, lambda given: run.loss(run.params, given)):
        with pytest.raises(UserError, match=message):
            use(own)


@pytest.mark.parametrize("task", ["markov", "regression"])
def test_the_loss_compiles_over_its_batch_and_some_rows_score_as_in_all(runs, task):
    run = runs[task]
    samples = run.sample("fresh", 4)

    def loss(batch):
        return run.loss(run.params, dataclasses.replace(samples, batch=batch))

    by_sequence = jax.tree.map(lambda array: array[:, None], samples.batch)
    losses = jax.jit(jax.vmap(loss))(by_sequence)
    two = dataclasses.replace(samples, batch=samples.batch.rows(slice(2)))
    np.testing.assert_allclose(losses[:2], run.score(two)["loss"], rtol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: {"items": s.items * 255}, "floats with white at 1"),
        (lambda s: {"items": (s.items * 999).astype(int)}, "integers from 0 to 255"),
        (lambda s: {"items": s.items * np.nan}, "must be finite"),
        (lambda s: {"labels": np.where(np.arange(9) == 8, -2, s.labels)}, "labels are from 0"),
        (lambda s: {k: getattr(s, k)[:, :1] for k in ("items", "labels", "classes")}, "an example"),
    ],
)
def test_pictures_that_do_not_fit_are_refused(tiny_run, edit, message):
    run = emergent_icl.load(tiny_run)
    samples = run.sample("icl", 2)
    with pytest.raises(UserError, match=message):
        run.logits(dataclasses.replace(samples, **edit(samples)))


def test_a_users_task_has_its_indices_and_types_checked(tmp_path):
    class Copy(tasks.Task):
        def sample(self, rng, name, count):
            digits = rng.integers(5, size=(count, 3))
            return tasks.Batch(digits=digits, targets=digits)

        def embed(self, mode, batch):
            return ends.labels_in(self.config, mode, batch.digits, 5, 1.0)

        def read_out(self, mode, states):
            return ends.labels_out(self.config, states, 5)

        def loss(self, outputs, targets):
            return ends.cross_entropy(outputs, targets)

    tasks.TASKS["copy"] = Copy
    file = tmp_path / "copy.py"
    changes = {**SMALL, "task": "copy", "evaluators": ("copy",)}
    file.write_text(
        f"import emergent_icl\nget_config = lambda: emergent_icl.get_config('paper', {changes})\n"
    )
    run = loaded(emergent_icl.get_config(file), tmp_path / "run")
    samples = run.sample()
    digits = samples.batch.digits
    assert run.logits(replaced(samples, digits=4 - digits)).shape == (4, 3, 5)
    for message, arrays in (
        ("out of range", {"digits": digits + 5}),
        ("out of range", {"targets": digits + 5}),
        ("must be integers", {"digits": digits / 2}),
        ("`digits` has shape", {"digits": digits[:, 0]}),
    ):
        with pytest.raises(UserError, match=message):
            run.logits(replaced(samples, **arrays))

    # The run keeps the user's files, and an export has them only if asked.
    assert run.sources["copy.py"] == file.read_text()
    command = ("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/a.npz")
    assert helpers.call(*command) == 0 and not emergent_icl.load(tmp_path / "a.npz").sources
    assert helpers.call(*command, "--sources") == 0
    assert emergent_icl.load(tmp_path / "a.npz").sources == run.sources


def test_every_activation_in_the_docs_can_be_patched(tmp_path):
    changes = {"model.encoder": "resnet", "model.layers": 1, "steps": 2, "evaluators": ("icl",)}
    run = loaded(helpers.tiny(changes), tmp_path)
    source = run.sample("icl", 2)
    target = dataclasses.replace(source, items=source.items[::-1])
    section = (helpers.ROOT / "docs/analysis.md").read_text().split("\n## Activations")[1]
    cells = re.findall(r"^\| (`.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    names = [name.removeprefix("layerN/") for name in re.findall("`(.*?)`", " ".join(cells))]
    assert len(names) == 17
    recovered = {name: run.patch(source, target, name, by=())["recovered"][0] for name in names}
    for name in ("encoder/input", "encoder/group3", "items", "tokens", "final", "logits"):
        assert recovered[name] == pytest.approx(1, abs=0.01), name
    assert all(recovered.values())
    assert list(run.patch(source, target, "items", "item")["item"]) == list(range(9))
