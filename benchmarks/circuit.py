"""Draws the shipped model's figures, and studies its circuit: python -m benchmarks.circuit OUT."""

import dataclasses
import pathlib
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from absl import app

import emergent_icl
from emergent_icl import plots, settings
from emergent_icl.analysis.heads import Head
from emergent_icl.analysis.run import Run
from emergent_icl.tasks import draws
from emergent_icl.tasks.pairs.task import Pairs

_PAIRS = 30
_DRAWS = 3  # Of heads outside the circuit, for each ablation.


def label_pairs(run: Run) -> None:
    """Scores the same sequences under fixed pairs of labels, and then as the authors test."""

    def accuracy(shown: Any, pair: Any) -> float:
        relabelled = dataclasses.replace(shown, labels=np.take(pair, shown.labels))
        return run.score(relabelled)["accuracy"].mean()

    shown, rng = run.sample("icl", 1_000, icl_labels="first"), np.random.default_rng(0)
    scores = [accuracy(shown, rng.choice(1_600, 2, replace=False)) for _ in range(_PAIRS)]
    print(
        f"{_PAIRS} fixed pairs: mean {np.mean(scores):.3f}, {min(scores):.3f} to {max(scores):.3f}"
    )
    print(f"Labels 0 and 1: {accuracy(shown, [0, 1]):.3f}")
    theirs = Pairs(
        settings.resolved(emergent_icl.get_config("paper", {"data.protocol": "authors"}))
    )
    rarest = theirs.dataset.sampler.classes.training[:-3:-1]
    pair = Pairs(run.config, theirs.memo).dataset.sampler.classes.label[rarest]
    print(f"The labels of the authors' characters 0 and 1: {accuracy(shown, pair):.3f}")
    print(f"And their test: {accuracy(draws.shown(theirs, 'icl_published', 1_000), pair):.3f}")


def patching(run: Run) -> plots.Figure:
    """Patches each head into sequences whose two characters have changed places."""
    source: Any = run.sample("icl", 100)
    rows = np.arange(100)[:, None]
    by_class, items = np.argsort(source.classes[:, :-1], axis=1), source.items.copy()
    items[rows, by_class] = source.items[rows, np.roll(by_class, 4, axis=1)]
    began = time.monotonic()
    table = run.patch(source, dataclasses.replace(source, items=items))
    print(f"Patched {len(table)} heads in {time.monotonic() - began:.0f} s.")
    print(table.nlargest(10, "recovered").round(2))
    return emergent_icl.heat_map(table)


def main(argv: list[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError("Give a folder for the figures.")
    run, folder = emergent_icl.pretrained("paper"), pathlib.Path(argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    shown, count = run.sample("icl", 256), run.config.model.heads
    scores = run.head_scores(shown).set_index(["layer", "head"])
    previous: list[Head] = [scores["previous_token"].idxmax()]
    induction: list[Head] = list(scores["induction"].nlargest(3 * count).index)
    others = scores.drop([*previous, *induction])
    figures = {
        "patching": patching(run),
        "heads": run.plot_head_scores(shown),
        "attention": run.plot_attention(shown, heads=sorted(induction[:count])),
    }
    for name, figure in figures.items():
        (folder / f"{name}.png").write_bytes(plots.render(figure, "png"))
    label_pairs(run)
    print(scores.loc[[*previous, *induction]].round(2))

    left = run.head_scores(shown, hooks=run.ablation(previous, shown))
    print("Without the previous-token head:")
    print(left.set_index(["layer", "head"]).loc[induction[:count], "induction"].round(2))
    print(f"Nothing ablated: {_accuracy(run, []):.3f}")
    for heads in (previous, induction[:1], induction[:count], induction):
        controls = [others.sample(len(heads), random_state=draw).index for draw in range(_DRAWS)]
        print(*(f"{layer}.{head}" for layer, head in sorted(heads)), end=": ")
        print(f"{_accuracy(run, heads):.3f}. As many others:", end=" ")
        print(*(f"{_accuracy(run, control):.3f}" for control in controls))


def _accuracy(run: Run, ablated: Iterable[Head]) -> float:
    return run.evaluate("icl", ablate=ablated)["icl/accuracy"]


if __name__ == "__main__":
    app.run(main)
