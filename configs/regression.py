"""In-context linear regression over a pool of tasks, after Raventós et al. (2023).

    emergent-icl train --config=regression --workdir=runs/regression
    emergent-icl sweep --config=regression --sweep=diversity --workdir=runs/diversity

docs/results/diversity.md has the results.
"""

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.training.sweeps import SWEEPS, Check, grid


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = "regression"
    config.task = "regression"
    config.steps = 6_000
    config.batch_size = 64
    config.evaluators = ("fresh", "regression")
    config.eval_sequences = 2_000
    config.eval_every = 300
    config.checkpoint_every = 2_000

    config.data.tasks = 4_096
    config.data.dimensions = 4
    config.data.noise = 0.5

    config.model.layers = 3
    config.model.width = 48
    config.model.heads = 2
    config.model.positions = "learned"
    config.model.initial_std = 0.1  # From 0.02, it may predict 0 for thousands of steps.

    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup_steps = 200
    config.optimizer.schedule = "warmup_stable_decay"
    config.optimizer.decay_steps = config.steps
    config.optimizer.clip_norm = 1.0
    return config


SWEEPS["diversity"] = grid(
    {"data.tasks": (4, 16, 64, 256, 4_096)},
    recipe="regression",
    title="Task diversity in regression (Raventós et al. 2023)",
    axis="Training tasks",
    show=("fresh/loss", "fresh/distance.ridge", "fresh/distance.pool"),
    claim="With few tasks the model is far from ridge regression and fails on new tasks. With many "
    "its loss is within 10% of ridge's.",
    # `distance.ridge` is the model's loss minus that of ridge regression, whose loss is 1.8.
    checks=[
        Check("fresh/distance.ridge", "4", "4096"),
        Check("fresh/distance.ridge", 0.18, "4096"),
    ],
)
