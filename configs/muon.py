"""Does in-context learning emerge sooner under Muon than under Adam, each at its best rate?

    emergent-icl sweep --config=muon --sweep=muon --workdir=runs/muon

docs/results/muon.md has the results.
"""

from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep

RATES = (1e-3, 2e-3, 4e-3, 8e-3)


def get_config() -> ConfigDict:
    changes = {"steps": 3_000, "eval_every": 100, "checkpoint_every": 3_000, "evaluators": ("icl",)}
    return emergent_icl.get_config("quick", changes | {"recipe": "muon"})


SWEEPS["muon"] = Sweep(
    [
        Point(f"{name} {rate:g}", {"optimizer.name": name, "optimizer.learning_rate": rate}, name)
        for name in ("adam", "muon")
        for rate in RATES
    ],
    recipe="muon",
    title="Muon and Adam, at four learning rates",
    axis="Optimiser",
    facet="optimizer.learning_rate",
    claim="At its best rate, Muon reaches an in-context accuracy of 0.7 before Adam at its own.",
    checks=[Check("icl", "adam", "muon", reaches=0.7)],
)
