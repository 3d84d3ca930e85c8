"""What every panel of a metric shows: its axis, chance, reference predictors and others' values."""

import collections
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from emergent_icl.analysis import words
from emergent_icl.analysis.studies import Pool
from emergent_icl.runs import plots

PUBLISHED: dict[str, Any] = {
    "marker": "D",
    "linestyle": "",
    "markersize": 5.5,
    "markerfacecolor": "white",
    "markeredgewidth": 1.4,
    "clip_on": False,
    "zorder": 4,
}
CHANCE: dict[str, Any] = {"color": "0.45", "linestyle": (0, (4, 3)), "linewidth": 0.8, "zorder": 1}


def published_handle() -> Line2D:
    return Line2D([], [], color="black", label="Published", **PUBLISHED)


def metric_axis(ax: Axes, key: str, heading: str = "") -> None:
    title = words.printable("\n".join(filter(None, [words.title(key), heading])))
    if words.is_accuracy(key):
        plots.accuracy_axis(ax, title)
    else:
        ax.set_title(plots.plain(title), fontsize=10)
        ax.set_ylabel(words.drawn(words.measure(key)))


def chances(pools: Sequence[Pool], key: str) -> list[float]:
    """Each run's own level, as finely as a figure can tell them apart."""
    levels = {run.chance(key) for pool in pools for run in pool.having(key)}
    return list({round(level, 3): level for level in levels if not math.isnan(level)}.values())


def references(ax: Axes, key: str, pools: Sequence[Pool], colors: Sequence[Any]) -> None:
    """Draws each `KEY@NAME` as a labelled level. Points with the same data settings share one."""
    levels, owners = collections.defaultdict(list), {}
    for pool, color in zip(pools, colors):
        data = (pool.variant, *(v for k, v in pool.values.items() if k.startswith("data.")))
        owners[data] = "0.3" if data in owners else color
        for run in pool.runs:
            for name in (name for name in run.keys if name.startswith(f"{key}@") and run.has(name)):
                levels[name.removeprefix(f"{key}@"), data].append(run.curve(name)[1].mean())
    means = {line: float(np.mean(found)) for line, found in levels.items()}
    for (_, data), mean in means.items():
        color = owners[data] if len(owners) > 1 else "0.3"
        ax.axhline(mean, color=color, linestyle="-.", linewidth=0.8, zorder=1)
    if not means:
        return
    labelled: list[tuple[str, float]] = []
    near = 0.06 * np.ptp(ax.get_ylim())
    for (name, _), mean in means.items():
        beside = [other for other, level in labelled if abs(mean - level) < near]
        if name not in beside:
            labelled.append((name, mean))
            place, where = (1 - 0.3 * len(beside), mean), ax.get_yaxis_transform()
            ax.text(*place, words.drawn(name), transform=where, ha="right", va="bottom", size=8)


def legend(figure: plots.Figure, handles: Sequence[Line2D], title: str = "") -> None:
    """Goes below the panels, and makes room for itself."""
    labels = [words.drawn(str(handle.get_label())) for handle in handles]
    fitting = int(13 * figure.get_figwidth()) // (7 + max(map(len, labels)))
    rows = math.ceil(len(labels) / max(1, fitting))
    figure.set_figheight(figure.get_figheight() + 0.2 * rows)
    figure.set_figwidth(max(figure.get_figwidth(), (7 + max(map(len, labels))) / 13))
    figure.legend(
        handles,
        labels,
        title=words.drawn(title),
        loc="outside lower center",
        ncols=math.ceil(len(labels) / rows),
        frameon=False,
        fontsize=9,
        title_fontsize=9,
    )


def panels(keys: Sequence[str], facets: int = 1) -> tuple[plots.Figure, list[list[Axes]]]:
    """Returns a panel for each facet and metric, at most three to a row."""
    rows = math.ceil(len(keys) / 3)
    figure, grid = plots.panels(rows * facets, math.ceil(len(keys) / rows), width=3.9, height=3.1)
    blocks = grid.reshape(facets, -1)
    for unused in blocks[:, len(keys) :].flat:
        unused.remove()
    return figure, blocks[:, : len(keys)].tolist()


def footnote(ax: Axes, notes: Sequence[str]) -> None:
    if notes:
        text = words.drawn("\n".join(textwrap.fill(note, 52) for note in notes))
        ax.annotate(
            text, (0.5, -0.3), xycoords=ax.xaxis.label, ha="center", va="top", size=8, color="0.25"
        )
