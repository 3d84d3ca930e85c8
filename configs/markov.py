"""Edelman et al.'s (2024) model, on Markov chains of two states that are new in each sequence.

    emergent-icl train --config=markov --workdir=runs/markov
    emergent-icl sweep --config=markov --sweep=plateau,pool --workdir=runs/chains

`markov/kl` rests near the unigram predictor's and then drops.
docs/results/markov.md has the results.
"""

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep, grid


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = "markov"
    config.task = "markov"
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
    config.optimizer.decay_modules = ("attention", "mlp", "recurrent", "head")
    return config


SWEEPS["plateau"] = Sweep(
    [Point("new chains", {})],
    recipe="markov",
    title="From unigrams to bigrams (Edelman et al. 2024)",
    axis="Chains",
    show=("markov/kl", "markov/distance.unigram", "markov/distance.bigram"),
    claim="The model ends with a KL of 0.04 or less, half of what counting unigrams gives.",
    checks=[Check("markov/kl", 0.04, "new chains")],
    published={"new chains": {"markov/kl": 0.02}},
    source="Edelman et al. 2024, read from their figure.",
)

SWEEPS["pool"] = grid(
    {"data.chains": (2, 4, 16, 64, 256)},
    base={
        "steps": 1_500,
        "batch_size": 32,
        "evaluators": ("markov", "fresh"),
        "eval_sequences": 500,
        "checkpoint_every": 1_500,
        "data.vocabulary": 3,
        "data.length": 32,
        "model.width": 32,
        "model.dropout": 0.0,
        "optimizer.learning_rate": 3e-3,
    },
    recipe="markov",
    title="From retrieving to counting (Park et al. 2024)",
    axis="Chains in the pool",
    show=("fresh/kl", "fresh/distance.pool", "fresh/distance.bigram"),
    bars=True,
    claim="With more chains in the pool, the model comes closer to counting bigrams, and predicts "
    "new chains better.",
    checks=[Check("fresh/distance.bigram", "2", "256"), Check("fresh/kl", "2", "256")],
)
