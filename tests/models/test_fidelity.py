"""The model against the paper's counts, the authors' numbers and the plain implementation."""

import dataclasses
import functools

import haiku as hk
import jax
import numpy as np
import pytest

import emergent_icl
from benchmarks import baseline
from emergent_icl.models import cpu, ops, resnet
from emergent_icl.models.layers import BatchNorm, Mode
from emergent_icl.tasks import Batch, forward
from emergent_icl.tasks.pairs.task import Pairs
from emergent_icl.training.step import Shortcuts, Trainer
from tests.models.common import Everywhere


def batch_of(images, labels):
    return Batch(items=images, labels=labels, keys=np.zeros((len(labels), 2), np.uint32))


def Network(config, item_shape, num_labels, task=Pairs):
    """The task's model, without any data."""
    model = forward.Model(task(config))
    model.task.recorded = {"item_shape": item_shape, "num_labels": num_labels, "num_symbols": 0}
    model.example = batch_of(np.zeros((1, 9, *item_shape), "f4"), np.zeros((1, 9), "i4"))
    model.store, drawn = None, Batch(items=model.example.items, labels=model.example.labels)
    model.task.sample = lambda rng, name, count: drawn.rows([0] * count)
    return model


def blank(network):
    """Float64 weights of zeros."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape), network.layout.shapes)


def passes(network, platform):
    """Returns the training pass, giving ((loss, (logits, norms)), gradients), and the other.

    The loss, the gradients and the norms are those of the step, compiled as users get it.
    """
    task, forms = network.task, cpu.FORMS if platform == "cpu" else {}
    trainer = Trainer(network, Shortcuts(forms))
    every = Network(task.config, *list(task.recorded.values())[:2], Everywhere)

    def logits(training, weights, images, labels):
        with ops.using(forms):
            return every(weights, batch_of(images, labels), 0, Mode(training))[0]

    def train(weights, images, labels):
        (value, _), gradients, norms = trainer.gradient(weights, batch_of(images, labels), 0, None)
        return (value, (logits(True, weights, images, labels), norms)), gradients

    optimised = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    functions = (train, functools.partial(logits, False))
    return (jax.jit(function, compiler_options=optimised) for function in functions)


@pytest.mark.parametrize(
    ("core", "layers", "count"),
    [
        ("transformer", 12, 831_479),
        ("transformer", 2, 331_639),
        ("lstm", 12, 627_959),
        ("lstm", 2, 297_719),
    ],
)
def test_parameter_counts_are_the_papers(core, layers, count):
    config = emergent_icl.get_config("paper", {"model.core": core, "model.layers": layers})
    params = Network(config, (105, 105, 1), 1623).layout.shapes.params
    assert hk.data_structures.tree_size(params) == count


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_matches_the_authors_model(reference_file, platform):
    reference = dict(np.load(reference_file))
    config = emergent_icl.get_config("paper", {"model.layers": 2})
    network = Network(config, (105, 105, 1), 24)
    images, labels = reference["images"][..., None].astype(np.float64), reference["labels"]
    weights = blank(network)

    def stored(prefix):
        return hk.data_structures.map(
            lambda module, name, _: reference[f"{prefix}/{module}/{name}"].astype(np.float64),
            weights.params,
        )

    assert len(jax.tree.leaves(weights.params)) == sum(k.startswith("param/") for k in reference)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    with jax.enable_x64():
        train, evaluate = passes(network, platform)
        weights = dataclasses.replace(weights, params=stored("param"))
        (loss, (logits, norms)), gradients = train(weights, images[0], labels[0])
        close(logits, reference["train_logits"])
        close(loss, reference["loss"])
        jax.tree.map(close, gradients, stored("grad"))
        (_, (_, norms)), _ = train(dataclasses.replace(weights, norms=norms), images[1], labels[1])
        logits = evaluate(dataclasses.replace(weights, norms=norms), images[2], labels[2])
        close(logits, reference["eval_logits"])


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, (22, 22, 3)),  # Even sides pad differently from odd ones.
        ({"model.encoder": "linear", "model.tied_head": True}, (5, 5, 1)),
    ],
)
def test_fast_path_equals_the_plain_implementation(changes, shape):
    tolerance = 1e-7
    small = {"model.layers": 2, "model.width": 16, "model.heads": 2}
    config = emergent_icl.get_config("paper", small | changes)
    rng = np.random.default_rng(0)
    # Mostly white, as Omniglot is, so that pooling windows tie.
    images = (rng.random((2, 9, *shape)) > 0.05).astype(np.float64)
    labels = rng.integers(7, size=(2, 9))
    network, plain = Network(config, shape, 7), baseline.model(config, 7)
    with jax.enable_x64():
        # Random everywhere: norms get negative scales, and no residual branch is switched off.
        weights = blank(network)
        params = jax.tree.map(lambda a: rng.normal(0, 0.4, a.shape), weights.params)
        train, _ = passes(network, "cpu")
        (loss, _), gradients = train(dataclasses.replace(weights, params=params), images, labels)

        layout, state = jax.eval_shape(
            lambda: plain.init(jax.random.key(0), images, labels, training=True)
        )
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)

        def renamed(ours):
            def leaf(module, name, like):
                module, name = baseline.product_name(module, name)
                return ours[module][name].reshape(like.shape)

            return hk.data_structures.map(leaf, layout)

        oracle = jax.value_and_grad(functools.partial(baseline.loss, plain), has_aux=True)
        (expected, _), expected_gradients = jax.jit(oracle)(renamed(params), state, images, labels)
        np.testing.assert_allclose(loss, expected, rtol=tolerance)
        scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected_gradients))
        close = functools.partial(np.testing.assert_allclose, rtol=0, atol=tolerance * scale)
        jax.tree.map(close, renamed(gradients), expected_gradients)


def on_cpu(function):
    def with_forms(*arguments):
        with ops.using(cpu.FORMS):
            return function(*arguments)

    return with_forms


def assert_same(actual, expected, tolerance=1e-9):
    def close(one, other):
        one, other = np.asarray(one, float), np.asarray(other, float)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max())

    jax.tree.map(close, actual, expected)


def with_norm(layer, training, channels, average=lambda x: x):
    """Makes `layer(norm, *inputs)` a function of the norm's [scale, offset] and the inputs.

    It gives the output, the running moments and the gradients of the output's sines.
    """

    def function(affine, *inputs):
        def forward(*inputs):
            return layer(BatchNorm(channels, Mode(training, average), "norm"), *inputs)

        def loss(affine, *inputs):
            params = {"norm": {"scale": affine[0], "offset": affine[1]}}
            state = {"norm": {"moments": abs(affine), "weight": np.ones((), affine.dtype)}}
            y, state = hk.transform_with_state(forward).apply(params, state, None, *inputs)
            return jax.numpy.sin(y).sum(), (y, state["norm"]["moments"])

        gradients, results = jax.grad(loss, range(1 + len(inputs)), has_aux=True)(affine, *inputs)
        return *results, gradients

    return function


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_cpu_convolution_equals_the_stock_one(size, stride):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 5, 4, 3)), rng.normal(size=(size, size, 3, 6))

    def results(convolve):
        y, backward = jax.vjp(lambda x, weight: convolve(x, weight, stride), x, weight)
        return y, backward(jax.numpy.sin(y))

    with jax.enable_x64():
        assert_same(*jax.jit(lambda: (results(on_cpu(ops.convolve)), results(ops.convolve)))())


def stock_norm(norm, x):
    return norm(x)


cpu_norm = on_cpu(stock_norm)


def on_devices(norm):
    shared = with_norm(norm, True, 3, lambda x: jax.lax.pmean(x, "devices"))
    return jax.vmap(shared, (None, 0), axis_name="devices")


@pytest.mark.parametrize("norm", [cpu_norm, stock_norm])
def test_a_norm_exchanges_once_each_way_and_keeps_a_small_variance_about_a_large_mean(norm):
    x = np.random.default_rng(0).normal(300, 0.5, (8, 2, 3, 2, 3)).astype("f4")
    affine = np.float32([[1] * 3, [0] * 3])
    _, moments, _ = jax.jit(on_devices(norm))(affine, x)
    np.testing.assert_allclose(10 * moments[0, 1], x.var((0, 1, 2, 3), float), rtol=1e-3)
    one = with_norm(norm, True, 3, lambda x: jax.lax.pmean(x, "devices"))
    assert str(jax.make_jaxpr(one, axis_env=[("devices", 8)])(affine, x[0])).count("psum") == 2


@pytest.mark.parametrize("norm", [cpu_norm, stock_norm])
def test_a_norm_on_two_devices_equals_the_stock_one_on_the_whole_batch(norm):
    rng = np.random.default_rng(0)
    affine, x = rng.normal(size=(2, 3)), rng.normal(2, size=(10, 3, 2, 3))
    shared = on_devices(norm)
    with jax.enable_x64():
        y, moments, (of_affine, of_x) = jax.device_get(
            jax.jit(shared)(affine, np.stack(np.split(x, 2)))
        )
        expected = jax.jit(with_norm(stock_norm, True, 3))(affine, x)
    joined = np.concatenate(y), moments[0], (of_affine.sum(0), np.concatenate(of_x))
    assert_same(joined, expected)


def test_cpu_norm_keeps_float32_precision_over_a_large_and_nearly_blank_batch():
    x = np.full((288, 27, 27, 1), 30.1, np.float32)
    x[0] = 0
    y, _, _ = jax.jit(with_norm(cpu_norm, True, 1))(np.float32([[1], [0]]), x)
    exact = x.astype(float)
    assert_same(y, (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5), 1e-5)


def stem_inputs(shape):
    """Returns the norm's parameters, the two kernels, and images that are mostly white."""
    rng = np.random.default_rng(0)
    kernels = rng.normal(0, 0.3, (7, 7, shape[-1], 6)), rng.normal(size=(1, 1, 6, 5))
    return rng.normal(size=(2, 6)), *kernels, (rng.random(shape) > 0.05).astype(float)


def stock_stem(norm, weight, then, images):
    return jax.numpy.concatenate(
        resnet.stem(images, weight, norm, [then[..., :2], then[..., 2:]]), -1
    )


fast_stem = on_cpu(stock_stem)


@pytest.mark.parametrize(
    ("shape", "training"),
    [
        ((6, 41, 44, 2), True),  # In two chunks, with an odd and an even side.
        ((6, 41, 44, 2), False),
        ((3, 2, 5, 1), True),  # Smaller than the kernel.
    ],
)
def test_cpu_stem_equals_the_stock_one(shape, training):
    inputs = stem_inputs(shape)
    with jax.enable_x64():
        fast, stock = (jax.jit(with_norm(stem, training, 6)) for stem in (fast_stem, stock_stem))
        assert_same(fast(*inputs), stock(*inputs))


def test_cpu_stem_on_two_devices_equals_the_stock_one_on_the_whole_batch():
    *params, images = stem_inputs((4, 9, 9, 1))
    shared = with_norm(fast_stem, True, 6, lambda x: jax.lax.pmean(x, "devices"))
    shared = jax.jit(jax.vmap(shared, (None, None, None, 0), axis_name="devices"))
    with jax.enable_x64():
        y, moments, gradients = jax.device_get(shared(*params, np.stack(np.split(images, 2))))
        *expected, expected_gradients = jax.jit(with_norm(stock_stem, True, 6))(*params, images)
    assert_same([np.concatenate(y), moments[0]], expected)
    assert_same(tuple(part.sum(0) for part in gradients[:3]), expected_gradients[:3])
    assert_same(np.concatenate(gradients[3]), expected_gradients[3])


def test_the_images_gradient_is_compiled_only_if_it_is_used():
    inputs = stem_inputs((3, 9, 9, 1))
    function = with_norm(fast_stem, True, 6)

    def convolutions(wanted):
        gradients = jax.jit(lambda *inputs: function(*inputs)[2][:wanted])
        return gradients.lower(*inputs).as_text().count("stablehlo.convolution")

    assert convolutions(3) == 1 < convolutions(4)
