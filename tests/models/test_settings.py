"""What each setting of the model and of the loss does."""

import dataclasses

import haiku as hk
import jax
import numpy as np
import optax
import pytest

from emergent_icl.models import cpu, ops, positions
from emergent_icl.models.layers import Mode
from emergent_icl.models.rows import Rows
from emergent_icl.tasks import draws, forward
from emergent_icl.training.step import Trainer
from tests.helpers import setup, tiny
from tests.models.common import Everywhere


class Model:
    """A tiny network with random weights, and one batch."""

    def __init__(self, **changes):
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        self.model = model = setup(tiny(changes | {"evaluators": ()})).model
        self.trainer, rng = Trainer(model), np.random.default_rng(0)
        self.weights = jax.tree.map(
            lambda a: rng.normal(0, 0.5, a.shape).astype(a.dtype), model.layout.shapes
        )
        if "statistics" in self.weights.norms:
            self.weights.norms["statistics"] = {key: model.store[key] for key in ("mean", "std")}
        self.batch = draws.first(model.task, "train", 8)
        self.items = jax.jit(model.task._items)(model.store, self.batch)
        self._activations = jax.jit(self._trace)

    def _trace(self, weights, items, labels):
        batch, task = self.batch.replace(items=items, labels=labels), self.model.task
        every = forward.Model(Everywhere(task.config, task.memo))
        done, query = (
            every(weights, batch, 0, Mode(), record=True),
            self.model(weights, batch, 0, Mode()),
        )
        return done.view.activations | {"every": done.outputs, "query": query.outputs[:, 0]}

    def activations(self, items=None, labels=None):
        items = self.items if items is None else items
        return self._activations(
            self.weights, items, self.batch.labels if labels is None else labels
        )

    def loss(self, batch=None):
        batch = (batch or self.batch).replace(items=self.items)
        return jax.jit(self.trainer.gradient)(self.weights, batch, 0, None)[0].total

    def gradients(self):
        batch = self.batch.replace(items=self.items)
        return jax.jit(self.trainer.gradient)(self.weights, batch, 0, None)[1]


def close(first, second):
    return np.allclose(first, second, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model__positions": "rotary"},
        {"model__positions": "learned", "model__tied_head": False},
        {"model__core": "lstm"},
        {"model__core": "gru"},
        {"model__core": "rnn"},
    ],
)
def test_a_prediction_sees_earlier_labels_and_never_its_own(changes):
    model = Model(**changes)
    before = model.activations()
    assert close(before["query"], before["every"][:, -1])
    labels = model.batch.labels.copy()
    labels[:, 7] += 1
    after = model.activations(labels=labels)["every"]
    np.testing.assert_array_equal(after[:, :8], before["every"][:, :8])
    assert not close(after[:, 8], before["every"][:, 8])


@pytest.mark.parametrize("joined", [False, True])
def test_the_querys_label_is_only_the_target_of_the_training_loss(joined):
    model = Model(model__joined_tokens=joined)
    logits = model.activations()["query"]
    for target in (3, 17):
        labels = np.column_stack([model.batch.labels[:, :-1], np.full(8, target, np.int32)])
        expected = -jax.nn.log_softmax(logits)[:, target].mean()
        assert close(model.loss(model.batch.replace(labels=labels)), expected)


def test_context_loss_mixes_in_the_contexts_predictions():
    model = Model(context_loss=0.25)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    losses = cross_entropy(model.activations()["every"], model.batch.labels)
    assert close(model.loss(), 0.75 * losses[:, -1].mean() + 0.25 * losses[:, :-1].mean())


def test_joined_tokens_sum_an_item_and_its_label():
    model = Model(model__joined_tokens=True)
    found = model.activations()
    labels = model.weights.params["labels"]["embedding"][model.batch.labels]
    labels[:, -1] = 0
    assert close(found["tokens"], found["items"] + labels)


@pytest.mark.parametrize("scheme", ["none", "sinusoidal", "learned", "rotary"])
def test_only_a_layer_without_positions_ignores_order(scheme):
    model = Model(model__positions=scheme, model__layers=1)
    order = np.array([7, 6, 5, 4, 3, 2, 1, 0, 8])
    items = model.items[:, order]
    reordered = model.activations(items, model.batch.labels[:, order])["query"]
    assert close(reordered, model.activations()["query"]) == (scheme == "none")
    assert ("positions" in model.weights.params) == (scheme == "learned")


def test_rotary_scores_depend_on_distance_alone():
    def rotate(x, length):
        return positions.Rotary(tiny().model).rotate(x, Rows.every(length))

    query, key = (
        np.tile(v, (1, 1, 6, 1)) for v in np.random.default_rng(0).standard_normal((2, 8), "f4")
    )
    scores = np.asarray(rotate(query, 6)[0, 0] @ rotate(key, 6)[0, 0].T)
    assert close(scores[1:, 1:], scores[:-1, :-1]) and not close(scores[1, 0], scores[2, 0])


def test_attention_only_layers_have_no_mlp():
    for only in (False, True):
        modules = Model(model__attention_only=only).weights.params
        assert any("mlp" in module for module in modules) != only


def test_linear_attention_without_norms_averages_the_scores_of_the_tokens_in_view():
    model = Model(model__attention="linear", model__norms=False, model__positions="none")
    found, params = model.activations(), model.weights.params
    assert not any("norm" in module for module in params if module.startswith("layer"))
    query, key = found["layer0/query"], found["layer0/key"]
    flat = found["tokens"] @ params["layer0/key"]["weight"] + params["layer0/key"]["bias"]
    assert close(key.swapaxes(1, 2).reshape(flat.shape), flat)
    scores = np.tril(query @ key.swapaxes(2, 3)) / key.shape[-1] ** 0.5
    assert close(found["layer0/attention"], scores / np.arange(1, 18)[:, None])


def test_a_tied_head_scores_labels_by_their_embeddings():
    model = Model()
    found, params = model.activations(), model.weights.params
    tied = found["final"][:, -1] @ params["labels"]["embedding"].T / 8**0.5 + params["head"]["bias"]
    assert close(found["query"], tied)


def test_gru_has_three_gates_to_the_lstms_four():
    def size(core):
        params = Model(model__core=core).weights.params
        return hk.data_structures.tree_size({k: v for k, v in params.items() if "recurrent" in k})

    assert 4 * size("gru") == 3 * size("lstm")


def test_dropout_acts_in_training_only_and_follows_the_sequences_keys():
    plain, dropping = Model(), Model(model__dropout=0.5)
    assert close(dropping.activations()["query"], plain.activations()["query"])
    rekeyed = dropping.batch.replace(keys=dropping.batch.keys + 1)
    assert (
        len({float(loss) for loss in (plain.loss(), dropping.loss(), dropping.loss(rekeyed))}) == 3
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_encoder_gets_no_gradient(frozen):
    gradients = Model(optimizer__frozen=("encoder",) if frozen else ()).gradients()
    assert gradients["encoder/linear"]["weight"].any() != frozen
    assert gradients["layer0/query"]["weight"].any()


def test_standardising_centres_and_scales_the_pixels():
    raw, standard = Model(data__standardize=False), Model()
    mean, std = standard.weights.norms["statistics"].values()
    raw.weights = dataclasses.replace(raw.weights, params=standard.weights.params)
    assert close(
        raw.activations((raw.items - mean) / std)["items"], standard.activations()["items"]
    )


@pytest.mark.parametrize("encoder", ["linear", "resnet"])
def test_bfloat16_computes_nearly_the_same_with_float32_parameters(encoder):
    size = {"model__encoder": encoder, "data__image_size": 12}
    exact, narrow = Model(**size), Model(**size, model__dtype="bfloat16")
    expected, loss = float(exact.loss()), float(narrow.loss())
    assert loss != expected and loss == pytest.approx(expected, rel=0.05)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow.weights)} == {"float32"}


def test_symbols_go_through_an_embedding():
    model = Model(data__source="symbols", data__augment=False)
    table = model.weights.params["encoder"]["embedding"]
    assert close(model.activations()["items"], table[model.items])


def test_hooks_see_the_resnets_groups_alike_on_every_platform():
    model = Model(model__encoder="resnet", model__layers=1, data__image_size=12)
    weights = dataclasses.replace(model.weights, norms=jax.tree.map(np.abs, model.weights.norms))

    def seen(platform):
        hooks = {"encoder/group0": lambda x: x[:, :, ::-1], "encoder/group3": lambda x: x}
        batch = model.batch.replace(items=model.items)
        with ops.using(cpu.FORMS if platform == "cpu" else {}):
            return model.model(weights, batch, 0, Mode(), hooks).view.activations

    fast, stock = (jax.jit(seen, static_argnums=0)(platform) for platform in ("cpu", "tpu"))
    assert fast["encoder/group0"].shape == (8, 9, 3, 3, 16)
    assert close(fast["encoder/group3"].mean((2, 3)), fast["items"])
    assert all(np.allclose(fast[name], stock[name], rtol=1e-3, atol=1e-3) for name in fast)
