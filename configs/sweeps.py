"""The six experiments of Chan et al. 2022, at the paper's scale and at the quick recipe's.

    emergent-icl sweep --config=quick --sweep=all --seeds=3 --parallel=2 --workdir=runs/all
    emergent-icl report --workdir=runs/all

docs/results.md gives the cost, the results, and which values are the paper's and which ours.
"""

import dataclasses

import numpy as np

from emergent_icl.training.sweeps import Check, Point, Sweep, grid

_AUGMENTED = {"data.augment": True, "data.num_classes": 12_800, "data.holdout_classes": 184}
# One set for all six sweeps, so that they can share the runs of a common point.
_EVALUATORS = ("icl", "icl_any_labels", "iwl", "iwl_common", "iwl_rare", "iwl_top10")
BASES = {
    "paper": {"evaluators": _EVALUATORS, "checkpoint_every": 20_000},
    # Half the recipe's rate: in-context learning comes later, and lasts with fewer classes.
    "quick": {
        "evaluators": _EVALUATORS,
        "checkpoint_every": 5_000,
        "optimizer.learning_rate": 1e-3,
    },
}


def get_sweeps(recipe: str) -> dict[str, Sweep]:
    if recipe not in BASES:
        return {}
    sweeps = {name: make(quick=recipe == "quick") for name, make in MAKERS.items()}
    return {
        name: dataclasses.replace(sweep, base={**BASES[recipe], **sweep.base})
        for name, sweep in sweeps.items()
    }


def burstiness(quick: bool) -> Sweep:
    return grid(
        {"data.p_bursty": (0.0, 0.5, 0.9, 1.0)},
        base={"data.num_classes": 1_600},
        title="Burstiness (Figure 2)",
        axis="Share of bursty sequences",
        claim="Burstiness raises in-context learning and lowers in-weights learning.",
        checks=[Check("icl", "1", "0"), Check("iwl", "0", "1")],
    )


def classes(quick: bool) -> Sweep:
    return Sweep(
        [
            Point("100", {"data.num_classes": 100}),
            Point("1,600", {"data.num_classes": 1_600}),
            Point("12,800", _AUGMENTED),
        ],
        title="Number of classes (Figure 3)",
        axis="Training classes",
        claim="More classes raise in-context learning and lower in-weights learning.",
        checks=[
            Check("icl", "1,600", "100"),
            Check("icl", "12,800", "1,600"),
            Check("iwl", "100", "12,800"),
        ],
    )


def polysemy(quick: bool) -> Sweep:
    return grid(
        {"data.labels_per_class": (1, 2, 5, 10)},
        base={"data.num_classes": 400, "steps": 6_000} if quick else {},
        title="Labels per class (Figure 4)",
        axis="Labels per class",
        show=("icl", "icl_any_labels", "iwl"),
        claim="More labels per class raise in-context learning.",
        checks=[Check("icl", "10", "1"), Check("icl_any_labels", "10", "1")],
    )


def variation(quick: bool) -> Sweep:
    noises = (0.0, 0.1, 0.2) if quick else (0.0, 0.1, 0.5)
    points = [
        *(Point(f"1, noise {n:g}", {"data.exemplars": 1, "data.noise": n}) for n in noises),
        Point("all 20", {"data.exemplars": 0, "data.noise": 0.0}),
    ]
    still, _, noisy, drawn = (point.label for point in points)
    return Sweep(
        points,
        base={"data.num_classes": 3_200} if quick else {},
        title="Within-class variation (Figure 5)",
        axis="Exemplars per class",
        claim="Pixel noise raises in-context learning; noise and different drawings both lower "
        "in-weights learning.",
        checks=[Check("icl", noisy, still), Check("iwl", still, noisy), Check("iwl", still, drawn)],
    )


def zipf(quick: bool) -> Sweep:
    # The quick model has too few steps to memorise a hundred classes of 20 drawings.
    frequent = "iwl_top10" if quick else "iwl_common"
    exponents = (0.0, 0.5, 1.0, 2.0, 3.0) if quick else (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
    return grid(
        {"data.zipf_exponent": exponents},
        base=_AUGMENTED,
        title="Zipfian skew (Figure 6)",
        axis="Zipf exponent",
        show=("icl", "icl_any_labels", "iwl_top10", "iwl_common", "iwl_rare"),
        bars=True,
        claim="Skew lowers in-context learning and lets common classes, but never rare ones, be "
        "memorised; at exponent 1 one model does both.",
        checks=[
            Check("icl", "0", "3"),
            Check("icl_any_labels", "0", "3"),
            Check("iwl_common", "1", "0"),
            Check("icl", "1", 0.75),
            Check(frequent, "1", 0.5),
            *(Check("iwl_rare", 0.05, f"{exponent:g}") for exponent in exponents),
        ],
    )


def architecture(quick: bool) -> Sweep:
    """Every core gets the same log-uniform draws of the learning rate and the warm-up."""
    draws, depths = (3, (2,)) if quick else (15, (2, 12))
    low, high = ((1e-3, 100), (1e-2, 1_000)) if quick else ((1e-5, 1), (0.1, 10_000))
    drawn = np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), (draws, 2)))
    pairs = [(float(f"{rate:.2g}"), round(warmup)) for rate, warmup in drawn]
    points = [
        Point(
            f"{core} x{layers}, rate {rate:g}, warm-up {warmup}",
            {
                "model.core": core,
                "model.layers": layers,
                "optimizer.learning_rate": rate,
                "optimizer.warmup_steps": warmup,
            },
            group=f"{core} x{layers}",
        )
        for layers in depths
        for core in ("transformer", "lstm", "rnn")
        for rate, warmup in pairs
    ]
    recurrent = [(f"{core} x{layers}", layers) for layers in depths for core in ("lstm", "rnn")]
    return Sweep(
        points,
        base={"data.num_classes": 3_200, "steps": 5_000} if quick else {},
        title="Architecture (Figures 7 and 8)",
        axis="Core and layers",
        claim="A transformer learns in context where recurrent cores of its depth and width stay "
        "near chance.",
        checks=[
            *(Check("icl", f"transformer x{layers}", group) for group, layers in recurrent),
            *(Check("icl", 0.6, group) for group, _ in recurrent),
        ],
    )


MAKERS = {f.__name__: f for f in (burstiness, classes, polysemy, variation, zipf, architecture)}
