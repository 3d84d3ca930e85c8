import functools

import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl.tasks import pairs
from emergent_icl.training import optimizer
from tests import helpers


@functools.cache
def model(core):
    """Its parameters, all 1, and the module that each one's name says."""
    params = jax.tree.map(
        lambda leaf: np.ones(leaf.shape, "f4"), network({"model.core": core}).shapes.params
    )
    words = ("encoder", "labels", "head", "recurrent", "mlp", "layer")
    found = {path: next((word for word in words if word in path), "head") for path in params}
    return params, {path: word.replace("layer", "attention") for path, word in found.items()}


def network(changes):
    config = helpers.tiny({"model.tied_head": False, "model.layers": 1} | changes)
    return pairs.network(config, {"item_shape": (2,), "num_labels": 3, "num_symbols": 0})


def update(gradient, core="transformer", frozen_encoder=False, **settings):
    settings = {"name": "sgd", "learning_rate": 1.0, "warmup_steps": 0} | settings
    changes = {f"optimizer.{key}": value for key, value in settings.items()}
    built = network(changes | {"model.frozen_encoder": frozen_encoder, "model.core": core})
    chain, params = optimizer.build(built, optimizer.Rate.of(built.config)), model(core)[0]

    def second_update():
        state = chain.init(params)
        for scale in (3, 1):
            gradients = jax.tree.map(lambda a, scale=scale: scale * gradient * a, params)
            updates, state = chain.update(gradients, state, params)
        return updates

    return jax.jit(second_update)()


def rate(changes):
    config = emergent_icl.get_config("paper", changes)
    return optimizer.schedule(config.optimizer.schedule, optimizer.Rate.of(config))


def test_the_papers_schedule():
    rates = [float(rate({})(step - 1)) for step in (1000, 4000, 16_000)]
    assert rates == pytest.approx([0.75e-4, 3e-4, 1.5e-4])


def test_a_constant_schedule_holds_its_peak():
    assert float(rate({"optimizer.schedule": "constant"})(10**6)) == pytest.approx(3e-4)


def test_each_optimiser_descends_in_its_own_way():
    steps = [float(update(0.5, name=name)["head"]["bias"][0]) for name in optimizer.OPTIMIZERS]
    assert max(steps) < 0 and len(set(steps)) == len(steps)


def test_clipping_bounds_the_global_norm():
    updates = jax.tree.leaves(update(10.0, clip_norm=0.5))
    assert np.sqrt(sum(np.square(leaf).sum() for leaf in updates)) == pytest.approx(0.5)


def test_betas_reach_adam():
    (first, second), size = (0.5, 0.75), 0.5
    mean = (first * 3 + 1) * size * (1 - first) / (1 - first**2)
    square = (second * 9 + 1) * size**2 * (1 - second) / (1 - second**2)
    found = update(size, name="adam", betas=(first, second))["head"]["bias"][0]
    assert found == pytest.approx(-mean / square**0.5, rel=1e-5)


@pytest.mark.parametrize("chosen", optimizer.MODULES)
def test_weight_decay_shrinks_only_the_matrices_of_its_modules(chosen):
    core = "gru" if chosen == "recurrent" else "transformer"
    updates, modules = update(0.0, core, weight_decay=0.1, decay_modules=(chosen,)), model(core)[1]
    assert chosen in modules.values()
    for path, module in modules.items():
        for leaf in updates[path].values():
            np.testing.assert_allclose(leaf, -0.1 * (module == chosen and leaf.ndim > 1))


def test_frozen_modules_neither_move_nor_decay():
    updates = update(1.0, frozen_encoder=True, frozen=("mlp",), weight_decay=0.1)
    for path, module in model("transformer")[1].items():
        assert all(a.any() != (module in ("encoder", "mlp")) for a in updates[path].values())
