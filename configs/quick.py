"""A small model that learns unseen Omniglot characters in context, on a CPU.

    emergent-icl train --config=quick --workdir=runs/quick

About a minute on two cores. `icl/accuracy` rises from step 1,000, and is 0.8 by step 3,000.
It is for trying things: docs/results/recipes.md says where it departs from the paper.
"""

from ml_collections import ConfigDict

from emergent_icl import settings


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = "quick"
    config.steps = 10_000
    config.eval_every = 500
    config.checkpoint_every = 1_000

    config.data.image_size = 15
    config.data.standardize = True
    config.data.augment = True
    config.data.num_classes = 12_800
    config.data.holdout_classes = 184

    config.model.encoder = "linear"
    config.model.layers = 2
    config.model.heads = 4
    config.model.tied_head = True

    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup_steps = 200
    config.optimizer.schedule = "constant"
    return config
