"""A sweep's figure: learning curves, bars, or the runs of a search."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from emergent_icl.analysis.results import Result, Study
from emergent_icl.runs import plots


def draw(study: Study) -> plots.Figure | None:
    """Returns a panel for each evaluator shown, or None before there is any measurement."""
    sweep = study.sweep
    measured = dict.fromkeys(name for result in study.results for name in result.evaluators)
    names = [name for name in sweep.show if name in measured] or list(measured)
    if not names:
        return None
    rows = math.ceil(len(names) / 3)
    figure, grid = plots.panels(rows, math.ceil(len(names) / rows), width=3.7, height=3.1)
    for unused in grid.flat[len(names) :]:
        unused.remove()
    groups = list(dict.fromkeys(point.group or point.label for point in sweep.points))
    for ax, name in zip(grid.flat, names):
        results = [result for result in study.results if name in result.evaluators]
        chances = [result.chance(name) for result in results]
        plots.accuracy_axis(ax, plots.TITLES.get(name, name), chances)
        (_bars if sweep.bars else _curves)(ax, study, name, groups)
    if not sweep.bars and len(groups) > 1:
        handles = [Line2D([], [], **plots.style(index)) for index in range(len(groups))]
        figure.legend(
            handles,
            list(map(plots.plain, groups)),
            title=plots.plain(sweep.axis),
            loc="outside lower center",
            ncols=max(1, min(len(groups), 30 * grid.shape[1] // (6 + max(map(len, groups))))),
            frameon=False,
            fontsize=9,
            title_fontsize=9,
        )
    figure.suptitle(plots.plain(sweep.title or study.name), fontsize=11)
    return figure


def caption(study: Study) -> str:
    if study.sweep.bars:
        marks = "Bars are means over seeds and the last fifth of training; dots are seeds."
    elif any(point.group for point in study.sweep.points):
        marks = "Each line is one run of the search."
    elif len(study.results) > len(study.sweep.points):
        marks = "Lines are means over the seeds that reached each step; bands span them."
    else:
        marks = "Each line is one run."
    return f"{marks} The dashed line is chance, for a uniform guess."


def _curves(ax: Axes, study: Study, name: str, groups: Sequence[str]) -> None:
    for point in study.sweep.points:
        look = plots.style(groups.index(point.group or point.label))
        results = [result for result in study.at(point) if name in result.evaluators]
        if point.group:
            for curve in (result.curve(name) for result in results):
                ax.plot(curve.index, curve, linewidth=0.9, alpha=0.8, **look)
        elif results:
            _band(ax, results, name, look)
    plots.step_axis(ax)


def _band(ax: Axes, results: Sequence[Result], name: str, look: dict[str, str]) -> None:
    seeds = pd.concat([result.curve(name) for result in results], axis=1).sort_index()
    marker = "o" if len(seeds) < 3 else None
    ax.plot(
        seeds.index, seeds.mean(axis=1), marker=marker, color=look["color"], ls=look["linestyle"]
    )
    low, high = seeds.min(axis=1), seeds.max(axis=1)
    ax.fill_between(seeds.index, low, high, color=look["color"], alpha=0.2, linewidth=0)


def _bars(ax: Axes, study: Study, name: str, groups: Sequence[str]) -> None:
    points = study.sweep.points
    for place, point in enumerate(points):
        means = np.array([result.window_mean(name) for result in study.at(point)])
        means = means[~np.isnan(means)]
        if len(means):
            ax.bar(place, means.mean(), 0.7, color=plots.COLORS[4 if name.startswith("icl") else 1])
            spread = np.linspace(-0.25, 0.25, len(means) + 2)[1:-1]
            ax.plot(place + spread, means, "o", color="black", markersize=2.5)
        else:
            ax.text(place, 0.03, "no result", rotation=90, ha="center", fontsize=8, color="0.4")
    labels = [
        plots.plain(textwrap.fill(point.label, 10, break_long_words=False)) for point in points
    ]
    ax.set_xticks(range(len(points)), labels)
    ax.set(xlim=(-0.6, len(points) - 0.4), xlabel=plots.plain(study.sweep.axis))
