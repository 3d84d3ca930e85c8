"""Active forgetting (Anand et al. 2024): does resetting the labels keep in-context learning?

    emergent-icl sweep --config=forgetting --sweep=forgetting --workdir=runs/forgetting

`quick` on 1,600 classes, where in-context learning fades.
docs/results/forgetting.md has the results.
"""

import haiku as hk
import jax
from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep

PERIOD = 1_000


def forget(params: hk.Params, step: jax.Array, key: jax.Array) -> hk.Params:
    """Draws the label embeddings afresh, just after each evaluation."""
    table = params["labels"]["embedding"]
    is_due = (step > 1) & (step % PERIOD == 1)
    table = jax.lax.cond(is_due, lambda: jax.random.normal(key, table.shape), lambda: table)
    return {**params, "labels": {"embedding": table}}


emergent_icl.INTERVENTIONS["forget"] = forget


def get_config() -> ConfigDict:
    return emergent_icl.get_config(
        "quick",
        {
            "recipe": "forgetting",
            "steps": 20_000,
            "eval_every": PERIOD,
            "checkpoint_every": 10_000,
            "evaluators": ("icl", "iwl", "ciwl"),
            "data.num_classes": 1_600,
        },
    )


SWEEPS["forgetting"] = Sweep(
    [Point("never", {}), Point(f"every {PERIOD:,} steps", {"interventions": ("forget",)})],
    recipe="forgetting",
    title="Active forgetting (Anand et al. 2024)",
    axis="The label embeddings are reset",
    show=("icl", "ciwl", "iwl"),
    claim="Resetting the label embeddings keeps in-context learning late in training.",
    checks=[Check("icl", f"every {PERIOD:,} steps", "never")],
)
