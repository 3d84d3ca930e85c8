"""The paper's model and data, small enough for a CPU: 2 layers, on 21x21 pictures.

    emergent-icl train --config=small --workdir=runs/small

About two minutes on two cores. `icl/accuracy` rises by step 3,000, and ends at 0.85 to 0.9.
docs/results.md has the paper's experiments at this scale.
"""

from ml_collections import ConfigDict

from emergent_icl import settings


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = "small"
    config.steps = 6_000
    config.eval_every = 500
    config.checkpoint_every = 2_000

    config.data.image_size = 21
    config.model.layers = 2
    config.optimizer.learning_rate = 3e-3
    # The rate decays from here on. With 500 it stays high for longer, and some seeds end below 0.8.
    config.optimizer.warmup_steps = 150
    return config
