"""Edelman et al.'s (2024) model, on Markov chains of two states that are new in each sequence.

    emergent-icl train --config=markov --workdir=runs/markov
    emergent-icl sweep --config=markov --sweep=pool --workdir=runs/pool

`markov/kl` rests near the unigram predictor's and then drops. docs/tokens.md has the results.
"""

from ml_collections import ConfigDict

from emergent_icl import settings


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = config.task = "markov"
    config.steps = 2_000
    config.batch_size = 64
    config.evaluators = ("markov",)
    config.eval_sequences = 2_000
    config.eval_every = 100
    config.checkpoint_every = 250

    config.data.vocabulary = 2
    config.data.length = 100

    config.model.layers = 2
    config.model.width = 16
    config.model.heads = 1
    config.model.attention_only = True
    config.model.positions = "relative"
    config.model.biases = False
    config.model.initial_std = 0.02
    config.model.dropout = 0.1

    config.optimizer.learning_rate = 5e-4
    config.optimizer.warmup_steps = 0
    config.optimizer.schedule = "constant"
    config.optimizer.betas = (0.9, 0.95)
    config.optimizer.clip_norm = 1.0
    config.optimizer.weight_decay = 0.1
    config.optimizer.decay_modules = ("attention", "head")
    return config
