import functools

import chex
import jax
import numpy as np
import optax
import pytest

import emergent_icl
from emergent_icl import settings, tasks
from emergent_icl.settings.catalog.model import MODULES
from emergent_icl.tasks.forward import Model
from emergent_icl.training import configs, optimizer, sweeps
from emergent_icl.training.sweeping import planning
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


def update(gradient, core="transformer", **settings):
    changes = {f"optimizer.{key}": value for key, value in ({"name": "sgd"} | settings).items()}
    config = helpers.tiny(changes)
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


@pytest.mark.parametrize("chosen", MODULES)
def test_weight_decay_shrinks_only_the_matrices_of_its_modules(chosen):
    core = "gru" if chosen == "recurrent" else "transformer"
    updates, modules = update(0.0, core, weight_decay=0.1, decay_modules=(chosen,)), model(core)[1]
    assert chosen in modules.values()
    for path, module in modules.items():
        for leaf in updates[path].values():
            np.testing.assert_allclose(leaf, -0.1 * (module == chosen and leaf.ndim > 1))


def test_frozen_modules_neither_move_nor_decay():
    updates = update(1.0, frozen=("encoder", "mlp"), weight_decay=0.1)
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


TOY = {"layer0/mlp_in": {"weight": np.eye(2, 3, dtype="f4") + 1, "bias": np.ones(3, "f4")}}
TOY_MODULES = {"layer0/mlp_in": {"weight": "mlp", "bias": "mlp"}}


def sam(rate, **options):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return optax.contrib.sam(optax.adam(rate), ascent, sync_period=2, **options)


def toy_steps(built, params=TOY, **extra):
    """Takes four steps down a bowl, in a compiled loop as training does."""

    def step(_, carried):
        params, state = carried
        updates, state = built.update(params, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 4, step, (params, built.init(params)))


def own(make):
    emergent_icl.OPTIMIZERS["own"] = lambda config, rate: make(rate)
    return optimizer.for_modules(helpers.tiny({"optimizer.name": "own"}), TOY_MODULES, 0.1)


@pytest.mark.parametrize(
    ("make", "extra"),
    [
        (sam, {}),
        (lambda rate: optax.chain(optax.clip(1.0), sam(rate)), {}),
        (lambda rate: optax.noisy_sgd(rate, key=0), {}),
        (lambda rate: optax.inject_hyperparams(optax.adamw)(rate), {}),
        (lambda rate: optax.polyak_sgd(scaling=rate), {"value": 2.0}),
        (optax.contrib.momo, {"value": 2.0}),
    ],
)
def test_an_optax_optimiser_takes_its_own_steps_and_its_state_can_be_saved(make, extra):
    found, state = toy_steps(own(make), value=2.0)
    expected, _ = toy_steps(make(lambda count: 0.1), **extra)
    chex.assert_trees_all_close(found, expected, rtol=1e-5)
    assert all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rate: optax.lookahead(optax.adam(rate), 2, 0.5), "cannot update.*lookahead"),
        (lambda rate: sam(rate, opaque_mode=True), "cannot update.*opaque_mode"),
        (lambda rate: optax.lbfgs(), "cannot update.*line searches"),
        (lambda rate: optax.contrib.dpsgd(rate, 1.0, 0.1, 0), "cannot update.*by example"),
        (
            lambda rate: optax.multi_transform({"head": optax.sgd(rate)}, TOY_MODULES),
            r"(?s)cannot start.*mlp",
        ),
    ],
)
def test_an_optimiser_that_cannot_work_says_why(make, message):
    with pytest.raises(emergent_icl.UserError, match=message):
        toy_steps(own(make), value=2.0)


def fixed_rate(config, rate):
    return optax.adam(1e-3)


def rate_from_config(config, rate):
    return optax.adam(config.optimizer.learning_rate)


def clips_if_asked(config, rate):
    norm = config.optimizer.get("clip_norm")
    return optax.chain(optax.clip_by_global_norm(norm) if norm else optax.identity(), sam(rate))


@pytest.mark.parametrize(
    ("make", "changes", "is_read"),
    [
        (fixed_rate, {}, True),
        (fixed_rate, {"learning_rate": 0.5}, False),
        (fixed_rate, {"warmup_steps": 7}, False),
        (fixed_rate, {"schedule": "linear", "decay_steps": 10_000}, False),
        (settings.reads()(lambda config, rate: optax.sgd(1.0)), {"learning_rate": 0.5}, False),
        (settings.reads()(lambda config, rate: optax.sgd(rate)), {"learning_rate": 0.5}, True),
        (rate_from_config, {"learning_rate": 0.5}, True),
        (rate_from_config, {"warmup_steps": 7}, False),
        (clips_if_asked, {"clip_norm": 1e9, "learning_rate": 0.5, "warmup_steps": 7}, True),
        (clips_if_asked, {"weight_decay": 0.1}, False),
        (clips_if_asked, {"betas": (0.5, 0.5)}, False),
    ],
)
def test_a_value_that_a_users_optimiser_ignores_is_refused(make, changes, is_read):
    emergent_icl.OPTIMIZERS["own"] = make
    changes = {f"optimizer.{key}": value for key, value in (changes | {"name": "own"}).items()}
    config = emergent_icl.get_config("quick", changes)
    if is_read:
        assert configs.prepare(config).optimizer == config.optimizer
    else:
        with pytest.raises(emergent_icl.UserError, match="does nothing"):
            configs.prepare(config)


def test_a_sweep_over_a_rate_that_is_ignored_is_refused():
    emergent_icl.OPTIMIZERS["own"] = fixed_rate
    config = emergent_icl.get_config("quick", {"optimizer.name": "own"})
    with pytest.raises(emergent_icl.UserError, match="changes nothing.*use the `rate`"):
        planning.plan("s", sweeps.grid({"optimizer.learning_rate": [0.1, 0.2]}), config, 1)


def test_a_rate_for_a_module_that_is_always_frozen_is_refused():
    changes = {"optimizer.frozen": ("mlp",), "optimizer.module_rates": (("mlp", 0.1),)}
    with pytest.raises(emergent_icl.UserError, match="module_rates does nothing for mlp"):
        configs.prepare(helpers.tiny(changes))
    thawed = changes | {"stages": ((3, "optimizer.frozen", ()),)}
    assert configs.prepare(helpers.tiny(thawed)).optimizer.module_rates == (("mlp", 0.1),)
