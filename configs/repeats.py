"""Singh et al. (2025): if a context shows the query's own drawing, in-context learning lasts.

    emergent-icl sweep --config=repeats --sweep=repeats --workdir=runs/repeats

`quick` on 1,600 classes, where in-context learning fades.
docs/results/repeats.md has the results.
"""

import numpy as np
from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.data import kinds
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep


def exact_flip(
    rng: np.random.Generator, task: kinds.Sampler, pool: kinds.Pool, count: int
) -> kinds.Sequences:
    """As `flip`, but the query's class shows the query's drawing throughout."""
    sequences = kinds.flip(rng, task, pool, count)
    classes, exemplars, _ = sequences
    repeated = np.where(classes == classes[:, -1:], exemplars[:, -1:], exemplars)
    return sequences._replace(exemplars=repeated)


kinds.KINDS["exact_flip"] = kinds.Kind(exact_flip, closed=True, needs_memory=True, own_labels=False)


def get_config() -> ConfigDict:
    return emergent_icl.get_config(
        "quick",
        {
            "recipe": "repeats",
            "steps": 20_000,
            "eval_every": 1_000,
            "checkpoint_every": 10_000,
            "evaluators": ("icl", "flip", "exact_flip"),
            "data.num_classes": 1_600,
        },
    )


SWEEPS["repeats"] = Sweep(
    [Point("other drawings", {}), Point("exact repeats", {"data.exact_repeats": True})],
    recipe="repeats",
    title="Exact repeats (Singh et al. 2025)",
    axis="The query's class shows",
    show=("icl", "flip", "exact_flip"),
    claim="Late in training, a model trained on exact repeats still follows its context, where one "
    "trained on other drawings follows its weights.",
    checks=[
        Check("icl", "exact repeats", "other drawings"),
        Check("exact_flip", "exact repeats", "other drawings"),
        Check("exact_flip", "exact repeats", 0.5),
        Check("flip", 0.5, "other drawings"),
    ],
)
