"""The six experiments of Chan et al. 2022, at the scale of `paper`, `small` or `quick`.

    emergent-icl sweep --config=small --sweep=all --seeds=3 --workdir=runs/all
    emergent-icl report --workdir=runs/all

docs/results.md has the results. docs/results/recipes.md says which values are the paper's.
"""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.configs import published
from emergent_icl.training import configs
from emergent_icl.training.sweeps import Changes, Check, Point, Sweep, grid

_CORES = ("transformer", "lstm", "rnn")
# One set for all six sweeps, so that they can share the runs of a common point.
_EVALUATORS = ("icl", "icl_published", "iwl", "iwl_top10", "iwl_rare")
_AUTHORS = {
    "data.protocol": "authors",
    "data.num_classes": 1_613,
    "data.holdout_classes": 10,
    "data.common_classes": 10,
}
BASES: dict[str, Changes] = {
    "paper": {**_AUTHORS, "checkpoint_every": 20_000},
    "small": {**_AUTHORS, "steps": 24_000, "eval_every": 1_000, "checkpoint_every": 4_000},
    # Half the recipe's rate: in-context learning comes later, and lasts with fewer classes.
    "quick": {
        "checkpoint_every": 5_000,
        "optimizer.learning_rate": 1e-3,
    },
}
_SHOWN = ("icl", "icl_published", "iwl")


def get_sweeps(config: ConfigDict) -> dict[str, Sweep]:
    """Returns the paper's sweeps at the scale of the config's recipe, or none for other recipes."""
    if config.recipe not in BASES:
        return {}
    return {name: _at_scale(make(config.recipe), config) for name, make in MAKERS.items()}


def _at_scale(sweep: Sweep, config: ConfigDict) -> Sweep:
    """Adds the recipe's base, with the authors' split if the config's data allows it."""
    data = config.data
    base = {**BASES[config.recipe], **sweep.base}
    if data.source != "omniglot" or data.split_seed or data.separate_exemplars:
        base = {key: value for key, value in base.items() if _AUTHORS.get(key) != value}
    sweep = dataclasses.replace(
        sweep, base={"evaluators": _EVALUATORS, **base}, recipe=config.recipe
    )
    if "data.protocol" not in base:  # The published values are of the authors' split.
        return dataclasses.replace(sweep, published={}, source="")
    return sweep


def _rises(metric: str, higher: str, lower: str) -> Check:
    """The paper claims the direction of each effect, and no size."""
    return Check(metric, higher, lower, margin=0.0)


def _augmented(recipe: str) -> Changes:
    holdout = 184 if recipe == "quick" else 80
    return {"data.augment": True, "data.num_classes": 12_800, "data.holdout_classes": holdout}


def burstiness(recipe: str) -> Sweep:
    return grid(
        {"data.p_bursty": (0.0, 0.5, 0.9, 1.0)},
        base={"data.num_classes": 1_600} if recipe == "quick" else {},
        title="Burstiness (Figure 2)",
        axis="Share of bursty sequences",
        show=_SHOWN,
        claim="Burstiness raises in-context learning and lowers in-weights learning.",
        checks=[_rises("icl", "1", "0"), _rises("iwl", "0", "1")],
        published=published.BURSTINESS,
        source=published.SOURCE,
    )


def burstiness_short(recipe: str) -> Sweep:
    """At the recipe's own length, which for `small` is too short for the paper's values."""
    sweep = burstiness(recipe)
    own = {key: configs.get_config(recipe)[key] for key in ("steps", "eval_every")}
    base = {**sweep.base, **own, "evaluators": ("icl", "iwl")}
    return dataclasses.replace(sweep, base=base, show=("icl", "iwl"), published={}, source="")


def fading(recipe: str) -> Sweep:
    """Compares the usual data soon after in-context learning has emerged, and much later."""
    lengths = {"paper": (60_000, 500_000), "small": (10_000, 200_000), "quick": (4_000, 20_000)}
    early, late = lengths[recipe]
    base = {"eval_every": 2_000, "checkpoint_every": 10_000}
    if recipe == "quick":
        base = {"data.num_classes": 1_600}
    return Sweep(
        [Point("early", {"steps": early}), Point("late", {"steps": late})],
        base=base,
        title="Fading (Figure 2)",
        axis="End of training",
        show=_SHOWN,
        claim="With longer training, in-context learning falls and in-weights learning rises.",
        checks=[_rises("icl", "early", "late"), _rises("iwl", "late", "early")],
        published={"late": published.BURSTINESS["0.9"]},
        source=published.SOURCE,
    )


def classes(recipe: str) -> Sweep:
    count = 1_600 if recipe == "quick" else 1_613
    few = "100"
    some = f"{count:,}"
    many = "12,800"
    return Sweep(
        [
            Point(few, {"data.num_classes": 100}),
            Point(some, {"data.num_classes": count}),
            Point(many, _augmented(recipe)),
        ],
        title="Number of classes (Figure 3)",
        axis="Training classes",
        show=_SHOWN,
        claim="More classes raise in-context learning and lower in-weights learning.",
        checks=[
            _rises("icl", some, few),
            _rises("icl", many, some),
            _rises("iwl", few, some),
            _rises("iwl", some, many),
        ],
        published=published.CLASSES,
        source=published.SOURCE,
    )


def polysemy(recipe: str) -> Sweep:
    # With quick's 12,800 classes `icl` is already high at one label each, so it gets fewer.
    return grid(
        {"data.labels_per_class": (1, 2, 5, 10)},
        base={"data.num_classes": 400, "steps": 6_000} if recipe == "quick" else {},
        title="Labels per class (Figure 4)",
        axis="Labels per class",
        show=_SHOWN,
        claim="More labels per class raise in-context learning.",
        checks=[_rises("icl", "10", "1")],
        published=published.POLYSEMY,
        source=published.SOURCE,
    )


def variation(recipe: str) -> Sweep:
    """Checks are at the usual burstiness. The other two rows of the figure have fewer seeds."""
    # A pixel of `small` is the mean of 25 of the paper's, which leaves a fifth of their noise.
    noises = {"paper": (0.0, 0.1, 0.5), "small": (0.0, 0.02, 0.1), "quick": (0.0, 0.1, 0.2)}[recipe]
    usual = [
        *(Point(f"1, noise {n:g}", {"data.exemplars": 1, "data.noise": n}) for n in noises),
        Point("all 20", {"data.exemplars": 0, "data.noise": 0.0}),
    ]
    still, _, noisy, drawn = (point.label for point in usual)
    rows = {0.9: usual}
    if recipe != "quick":
        seeds = 1 if recipe == "small" else 3
        rows |= {share: [_at_burstiness(p, share, seeds) for p in usual] for share in (0.5, 1.0)}
    return Sweep(
        [point for row in rows.values() for point in row],
        base={"data.num_classes": 3_200} if recipe == "quick" else {},
        title="Within-class variation (Figure 5)",
        axis="Exemplars per class",
        show=_SHOWN,
        facet="data.p_bursty" if len(rows) > 1 else "",
        claim="Pixel noise and different drawings each raise in-context learning and lower "
        "in-weights learning.",
        checks=[
            _rises("icl", noisy, still),
            _rises("icl", drawn, still),
            _rises("iwl", still, noisy),
            _rises("iwl", still, drawn),
        ],
        published={
            point.label: {"icl_published": icl, "iwl": iwl}
            for share, row in rows.items()
            for point, (icl, iwl) in zip(row, published.VARIATION[share])
        },
        source=published.VARIATION_SOURCE,
    )


def _at_burstiness(point: Point, share: float, seeds: int) -> Point:
    changes = {**point.changes, "data.p_bursty": share}
    return Point(f"{point.label}, burstiness {share:g}", changes, seeds=seeds)


def zipf(recipe: str) -> Sweep:
    """The final paper calls the top 10 classes common, and its first version the top 100."""
    exponents = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
    return grid(
        {"data.zipf_exponent": exponents},
        base=_augmented(recipe),
        title="Zipfian skew (Figure 6)",
        axis="Zipf exponent",
        show=("icl", "icl_published", "iwl_top10", "iwl_rare"),
        bars=True,
        claim="Skew lowers in-context learning and lets the ten commonest classes, but never rare "
        "ones, be memorised; at exponent 1 one model does both.",
        checks=[
            _rises("icl", "0", "3"),
            _rises("iwl_top10", "1", "0"),
            Check("icl", "1", 0.75),
            Check("iwl_top10", "1", 0.5),
            *(Check("iwl_rare", 0.05, f"{exponent:g}") for exponent in exponents),
        ],
        published=published.ZIPF,
        source=published.ZIPF_SOURCE,
    )


def architecture(recipe: str) -> Sweep:
    """Every core gets the same learning rates and warm-ups."""
    depths = (2, 12) if recipe == "paper" else (2,)
    points = [
        _trial(core, layers, rate, warmup)
        for layers in depths
        for core in _CORES
        for rate, warmup in _search(recipe)
    ]
    rivals = [(f"transformer x{n}", f"{core} x{n}") for n in depths for core in ("lstm", "rnn")]
    claim = (
        "Within our search of rates and warm-ups, and at this length of training, a transformer "
        "learns in context where recurrent cores of its depth and width stay near chance"
    )
    checks = [
        *(_rises("icl", transformer, recurrent) for transformer, recurrent in rivals),
        *(Check("icl", 0.6, recurrent) for _, recurrent in rivals),
    ]
    if recipe != "quick":  # Figure 8: "similar or slightly higher".
        claim += ", and it learns about as much in weights, or more"
        checks += [Check("iwl", *pair, margin=-0.05) for pair in rivals]
    bases = {"small": {"steps": 8_000}, "quick": {"data.num_classes": 3_200, "steps": 5_000}}
    return Sweep(
        points,
        base=bases.get(recipe, {}),
        title="Architecture (Figures 7 and 8)",
        axis="Core and layers",
        show=_SHOWN,
        claim=f"{claim}.",
        checks=checks,
        published={
            f"{core} x{layers}": {"icl_published": peak}
            for layers in depths
            for core, peak in published.ARCHITECTURE.items()
        },
        source=published.ARCHITECTURE_SOURCE,
    )


def _trial(core: str, layers: int, rate: float, warmup: int) -> Point:
    changes = {
        "model.core": core,
        "model.layers": layers,
        "optimizer.learning_rate": rate,
        "optimizer.warmup_steps": warmup,
    }
    group = f"{core} x{layers}"
    return Point(f"{group}, rate {rate:g}, warm-up {warmup}", changes, group=group)


def _search(recipe: str) -> list[tuple[float, int]]:
    """Returns (learning rate, warm-up) pairs, drawn log-uniformly."""
    if recipe == "small":  # The recipe's own rate, and one at which an LSTM learns.
        return [(3e-3, 150), (1e-2, 150)]
    quick = recipe == "quick"
    low, high = ((1e-3, 100), (1e-2, 1_000)) if quick else ((1e-5, 1), (0.1, 10_000))
    rng = np.random.default_rng(0)
    drawn = np.exp(rng.uniform(np.log(low), np.log(high), (3 if quick else 15, 2)))
    return [(float(f"{rate:.2g}"), round(warmup)) for rate, warmup in drawn]


SIX = (burstiness, classes, polysemy, variation, zipf, architecture)
MAKERS = {make.__name__: make for make in (*SIX, burstiness_short, fading)}
