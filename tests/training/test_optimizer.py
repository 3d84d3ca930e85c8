import functools

import jax
import numpy as np
import optax
import pytest

import emergent_icl
from emergent_icl import tasks
from emergent_icl.tasks.forward import Model
from emergent_icl.training import configs, optimizer
from tests import helpers


@functools.cache
def layout(core):
    config = helpers.tiny({"model.tied_head": False, "model.layers": 1, "model.core": core})
    return Model(tasks.of(config)).layout


def model(core):
    """Its parameters, all 1, and the module that each one's name says."""
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f4"), layout(core).shapes.params)
    words = ("encoder", "labels", "head", "recurrent", "mlp", "layer")
    found = {path: next((word for word in words if word in path), "head") for path in params}
    return params, {path: word.replace("layer", "attention") for path, word in found.items()}


def update(gradient, core="transformer", frozen_encoder=False, **settings):
    changes = {f"optimizer.{key}": value for key, value in ({"name": "sgd"} | settings).items()}
    config = helpers.tiny(changes | {"model.frozen_encoder": frozen_encoder})
    chain, params = optimizer.build(config, layout(core), 1.0), model(core)[0]

    def second_update():
        state = chain.init(params)
        for scale in (3, 1):
            gradients = jax.tree.map(lambda a, scale=scale: scale * gradient * a, params)
            updates, state = chain.update(gradients, state, params)
        return jax.tree.map(lambda u, f: u * f, updates, optimizer.factors(config, layout(core)))

    return jax.jit(second_update)()


def rate(changes):
    config = emergent_icl.get_config("paper", changes)
    return lambda done: optimizer.rates(config, np.array([done]))[0]


def test_the_papers_schedule():
    rates = [float(rate({})(step - 1)) for step in (1000, 4000, 16_000)]
    assert rates == pytest.approx([0.75e-4, 3e-4, 1.5e-4])


def test_a_constant_schedule_holds_its_peak():
    assert float(rate({"optimizer.schedule": "constant"})(10**6)) == pytest.approx(3e-4)


def test_each_optimiser_descends_in_its_own_way():
    steps = [
        float(update(0.5, name=name)["layer0/mlp_in"]["weight"][0, 0])
        for name in optimizer.OPTIMIZERS
    ]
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


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("cosine", [0.5, 1, 0.8536, 0.5, 0.0245, 0, 0]),
        ("linear", [0.5, 1, 0.75, 0.5, 0.1, 0, 0]),
        ("warmup_stable_decay", [0.5, 1, 1, 1, 100 / 220, 0, 0]),
    ],
)
def test_decaying_schedules(name, shares):
    changes = {"schedule": name, "warmup_steps": 100, "decay_steps": 1100, "learning_rate": 1.0}
    at = rate({f"optimizer.{key}": value for key, value in changes.items()})
    found = [float(at(done)) for done in (49, 100, 350, 600, 1000, 1100, 5000)]
    assert found == pytest.approx(shares, abs=1e-4)
    with pytest.raises(emergent_icl.UserError, match="needs optimizer.decay_steps above"):
        rate({"optimizer.schedule": name})(0)


def test_a_modules_rate_scales_its_updates_alone():
    updates = update(1.0, module_rates=(("mlp", 0.25),))
    for path, module in model("transformer")[1].items():
        for leaf in updates[path].values():
            np.testing.assert_allclose(leaf, -0.25 if module == "mlp" else -1)


def test_muon_orthogonalises_the_cores_matrices_and_leaves_the_rest_to_adam():
    params, rng = model("transformer")[0], np.random.default_rng(0)
    gradients = jax.tree.map(lambda a: rng.normal(size=a.shape).astype("f4"), params)

    def first(name):
        chain = optimizer.build(helpers.tiny({"optimizer.name": name}), layout("transformer"), 1.0)
        return jax.jit(chain.update)(gradients, chain.init(params), params)[0]

    muon, adam = first("muon"), first("adam")
    for path, module in model("transformer")[1].items():
        for name, leaf in muon[path].items():
            is_map = module in ("attention", "mlp") and leaf.ndim == 2
            assert np.allclose(leaf, adam[path][name]) != is_map, (path, name)
    singular = np.linalg.svd(muon["layer0/mlp_in"]["weight"], compute_uv=False)
    np.testing.assert_allclose(singular, 0.2 * 32**0.5, rtol=0.35)


def test_each_step_moves_by_its_own_rate(tmp_path):
    def ones(config, rate):
        constant = optax.stateless(lambda updates, _: jax.tree.map(jax.numpy.ones_like, updates))
        return optax.chain(constant, optax.scale_by_learning_rate(rate))

    emergent_icl.OPTIMIZERS["ones"] = ones
    emergent_icl.SCHEDULES["rising"] = lambda config: lambda done: 1e-3 * (done + 1)
    own = {"optimizer.name": "ones", "optimizer.schedule": "rising", "optimizer.warmup_steps": 200}
    helpers.train(helpers.tiny(own | {"steps": 4, "evaluators": ()}), tmp_path)
    run = emergent_icl.load(tmp_path)
    moved = run.at(0).params["labels"]["embedding"] - run.params["labels"]["embedding"]
    np.testing.assert_allclose(moved, 1e-3 * (1 + 2 + 3 + 4), atol=1e-6)


def test_no_run_goes_on_at_a_rate_of_zero():
    longer = {"steps": 7_000}
    with pytest.raises(emergent_icl.UserError, match="rate is 0 after optimizer.decay_steps=6000"):
        configs.check(emergent_icl.get_config("regression", longer))
    stages = ((6_000, "optimizer.decay_steps", 7_000),)
    configs.check(emergent_icl.get_config("regression", longer | {"stages": stages}))
    late = ((6_500, "optimizer.decay_steps", 7_000),)
    with pytest.raises(emergent_icl.UserError, match="to step 6500"):
        configs.check(emergent_icl.get_config("regression", longer | {"stages": late}))
