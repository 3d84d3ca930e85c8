"""Two attention-only layers that grow an induction head (Olsson et al. 2022) on real, bursty text.

    emergent-icl train --config=induction --config.data.path=source.txt --workdir=runs/induction

docs/results/induction.md has the result, and says how to make the text.
"""

from ml_collections import ConfigDict

import emergent_icl


def get_config() -> ConfigDict:
    return emergent_icl.get_config(
        "text",
        {
            "recipe": "induction",
            "steps": 30_000,
            "eval_every": 1_000,
            "checkpoint_every": 2_000,
            "data.path": "",
            "data.unit": "bare_words",
            "data.vocabulary": 1_024,
            "data.common_classes": 300,
            "model.width": 128,
            "model.attention_only": True,
            "model.tied_head": False,
            "optimizer.learning_rate": 3e-3,
            "optimizer.warmup_steps": 1_000,
        },
    )
