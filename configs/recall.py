"""Multi-query associative recall (Arora et al. 2023), at a small vocabulary.

    emergent-icl train --config=recall --workdir=runs/recall
    emergent-icl sweep --config=recall --sweep=trade_off --workdir=runs/trade_off

docs/tokens.md has the results.
"""

from ml_collections import ConfigDict

from emergent_icl import settings


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = config.task = "recall"
    config.steps = 1_500
    config.evaluators = ("recall",)
    config.eval_every = 100
    config.checkpoint_every = 500

    config.data.p_bursty = 1.0

    config.model.layers = 2
    config.model.heads = 1
    config.model.attention_only = True
    config.model.positions = "learned"
    config.model.tied_head = True

    config.optimizer.learning_rate = 3e-3
    config.optimizer.warmup_steps = 100
    config.optimizer.schedule = "constant"
    config.optimizer.weight_decay = 0.1
    return config
