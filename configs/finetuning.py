"""Does fine-tuning without bursts erase in-context learning, as Chan et al. (2022) conjecture?

    emergent-icl sweep --config=finetuning --sweep=finetuning --workdir=runs/finetuning

`quick` learns in context, and then trains on with few bursty sequences or none.
docs/results/finetuning.md has the results.
"""

from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep

SWITCH = 4_000
SHARES = (0.0, 0.01, 0.03, 0.1, 0.9)


def get_config() -> ConfigDict:
    changes = {"steps": 2 * SWITCH, "checkpoint_every": SWITCH, "evaluators": ("icl", "iwl")}
    return emergent_icl.get_config("quick", changes | {"recipe": "finetuning"})


SWEEPS["finetuning"] = Sweep(
    [Point(f"{share:g}", {"stages": ((SWITCH, "data.p_bursty", share),)}) for share in SHARES],
    recipe="finetuning",
    title="Fine-tuning with fewer bursts",
    axis=f"Share of bursty sequences after step {SWITCH:,}",
    claim="Fine-tuning without bursts erases in-context learning, and a tenth of bursty sequences "
    "prevents that.",
    checks=[Check("icl", "0.9", "0"), Check("icl", 0.6, "0"), Check("icl", "0.1", 0.75)],
)
