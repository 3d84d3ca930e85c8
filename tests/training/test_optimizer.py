import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl.training import optimizer

MODULES = {
    "encoder/linear": "encoder",
    "labels": "labels",
    "layer0/query": "attention",
    "layer0/mlp_in": "mlp",
    "recurrent0/linear": "recurrent",
    "head": "head",
}
PARAMS = {module: {"weight": np.ones((2, 2), "f4"), "bias": np.ones(2, "f4")} for module in MODULES}


def update(gradient, frozen=False, **settings):
    settings = {"name": "sgd", "learning_rate": 1.0, "warmup_steps": 0} | settings
    changes = {f"optimizer.{key}": value for key, value in settings.items()}
    chain = optimizer.build(
        emergent_icl.get_config("quick", changes | {"model.frozen_encoder": frozen})
    )
    state = chain.init(PARAMS)
    for scale in (3, 1):
        gradients = jax.tree.map(lambda a, scale=scale: scale * gradient * a, PARAMS)
        updates, state = chain.update(gradients, state, PARAMS)
    return updates


def test_the_papers_schedule():
    rate = optimizer.schedule(emergent_icl.get_config("paper").optimizer)
    rates = [float(rate(step - 1)) for step in (1000, 4000, 16_000)]
    assert rates == pytest.approx([0.75e-4, 3e-4, 1.5e-4])


def test_a_constant_schedule_holds_its_peak():
    config = emergent_icl.get_config("paper", {"optimizer.schedule": "constant"})
    assert float(optimizer.schedule(config.optimizer)(10**6)) == pytest.approx(3e-4)


def test_each_optimiser_descends_in_its_own_way():
    steps = [float(update(0.5, name=name)["head"]["bias"][0]) for name in optimizer.OPTIMIZERS]
    assert max(steps) < 0 and len(set(steps)) == len(steps)


def test_clipping_bounds_the_global_norm():
    updates = jax.tree.leaves(update(10.0, clip_norm=0.5))
    assert np.sqrt(sum(np.square(leaf).sum() for leaf in updates)) == pytest.approx(0.5)


@pytest.mark.parametrize("chosen", optimizer.MODULES)
def test_weight_decay_shrinks_only_the_matrices_of_its_modules(chosen):
    updates = update(0.0, weight_decay=0.1, decay_modules=(chosen,))
    for module, kind in MODULES.items():
        np.testing.assert_allclose(updates[module]["weight"], -0.1 * (kind == chosen))
        assert not updates[module]["bias"].any()


def test_a_frozen_encoder_does_not_decay():
    assert not update(0.0, frozen=True, weight_decay=0.1)["encoder/linear"]["weight"].any()
