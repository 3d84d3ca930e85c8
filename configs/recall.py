"""Multi-query associative recall (Arora et al. 2023), at a small vocabulary.

    emergent-icl train --config=recall --workdir=runs/recall
    emergent-icl sweep --config=recall --sweep=recall,trade_off --workdir=runs/sweeps

docs/results/recall.md has the results.
"""

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep, grid


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = "recall"
    config.task = "recall"
    config.steps = 800
    config.batch_size = 64
    config.evaluators = ("recall",)
    config.eval_every = 50
    config.checkpoint_every = 100

    config.data.vocabulary = 64
    config.data.p_bursty = 1.0

    config.model.layers = 2
    config.model.heads = 1
    config.model.attention_only = True
    config.model.positions = "learned"
    # With the default scales and a tied head, training often stalls once the model has learned
    # to recall two of the pairs by their position.
    config.model.initial_std = 0.1

    config.optimizer.learning_rate = 3e-3
    config.optimizer.warmup_steps = 100
    config.optimizer.schedule = "constant"
    config.optimizer.weight_decay = 0.1
    return config


SWEEPS["recall"] = Sweep(
    [Point("two layers", {})],
    recipe="recall",
    title="Multi-query associative recall (Arora et al. 2023)",
    axis="Model",
    show=("recall", "recall/loss"),
    claim="Two layers of attention recall 99% of the values.",
    checks=[Check("recall", "two layers", 0.99)],
)

SWEEPS["trade_off"] = grid(
    {"data.p_bursty": (0.0, 0.9, 1.0), "data.zipf_exponent": (0.0, 1.0)},
    base={
        "steps": 1_200,
        "evaluators": ("icl", "flip", "iwl", "iwl_top10", "ciwl"),
        "eval_every": 120,
        "eval_sequences": 250,
        "checkpoint_every": 1_200,
        "data.length": 16,
        "data.vocabulary": 128,
        "data.fixed_share": 0.5,
        "model.width": 32,
    },
    recipe="recall",
    title="Burstiness and skew in associative recall",
    show=("icl", "flip", "iwl", "iwl_top10"),
    claim="As in the paper, burstiness raises in-context and lowers in-weights learning, and at "
    "exponent 1 one model does both.",
    checks=[
        Check("icl", "1, 0", "0, 0"),
        Check("iwl", "0, 0", "1, 0"),
        Check("icl", "0.9, 1", 0.75),
        Check("iwl_top10", "0.9, 1", 0.5),
    ],
)
