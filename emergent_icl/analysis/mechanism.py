"""Tables and pictures of what each head does. Each task says what its heads' scores are."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from emergent_icl import plots
from emergent_icl.analysis.heads import Head
from emergent_icl.errors import require
from emergent_icl.tasks import measures

_MOST_NAMED = 8  # The most heads that get a colour and a name. The others are grey.
_TITLES = {"previous_token": "Previous-token score", "induction": "Induction score"}


def table(scores: Mapping[str, np.ndarray], layers: Sequence[int]) -> pd.DataFrame:
    """Turns scores [layer, head], by name, into a table with a row for each head."""
    layer, head = np.indices(next(iter(scores.values())).shape).reshape(2, -1)
    columns = {name: values.ravel() for name, values in scores.items()}
    return pd.DataFrame({"layer": np.take(layers, layer), "head": head, **columns})


def heat_map(table: pd.DataFrame) -> plots.Figure:
    """Draws a table of heads, layers or tokens as a heat map.

    Args:
      table: The result of `Run.patch`, `Run.attribute` or `Run.head_scores`.

    Returns:
      A Matplotlib figure, with a panel for each score.

    Example:
      >>> scores = pd.DataFrame({"layer": [0, 0], "head": [0, 1], "induction": [0.1, 0.9]})
      >>> heat_map(scores).axes[0].get_title()
      'Induction score'
    """
    if "attribution" in table:
        # The embedding and the biases belong to no layer, so the title gives their values.
        outside = table[table["layer"].isna()]
        aside = ", ".join(f"{row.part} {row.attribution:.2g}" for row in outside.itertuples())
        titles = {"attribution": f"Direct attribution\n({aside})"}
        table = table.dropna(subset="layer")
        table = table.assign(head=table["head"].astype(object).fillna("MLP"))
    elif "recovered" in table:
        titles = {"recovered": "Share recovered"}
    else:
        titles = _titles(table)
    dimensions = [name for name in ("layer", "head", "token", "item") if name in table]
    require(dimensions, "A heat map needs a table by layer, head, token or item.")
    *down, across = dimensions
    rows = table[down].astype(str).agg(".".join, axis=1) if down else np.full(len(table), "")
    grids = table.assign(row=rows).pivot_table(list(titles), "row", across, sort=False)
    largest = grids.abs().max(axis=None)
    width = 3.8 + 0.8 / len(titles)
    figure, (panels,) = plots.panels(1, len(titles), width, height=1.3 + 0.22 * len(grids))
    for ax, (name, title) in zip(panels, titles.items()):
        grid = grids[name].astype(float)
        image = ax.imshow(grid, cmap="RdBu", vmin=-largest, vmax=largest, aspect="auto")
        stride = math.ceil(len(grid.columns) / 17)
        ax.set_xticks(range(0, len(grid.columns), stride), grid.columns[::stride], fontsize=8)
        ax.set_yticks(range(len(grid)), grid.index)
        ax.set(xlabel=across.capitalize(), ylabel=".".join(down).capitalize())
        ax.set_title(title, fontsize=10)
    figure.colorbar(image, ax=panels)
    return figure


def plot_scores(
    history: pd.DataFrame,
    metrics: pd.DataFrame,
    chances: Mapping[str, float | None],
    recorded: measures.Recorded | None = None,
) -> plots.Figure:
    """Plots the heads' scores over training, beside the run's first main result.

    Args:
      history: The result of `Run.head_score_history`.
      metrics: The run's metrics, with a row for each step.
      chances: The level of chance, by evaluator.
      recorded: The `measures` of the run's run.json.

    Returns:
      The figure.
    """
    titles = _titles(history)
    figure, ((first, *axes),) = plots.panels(1, 1 + len(titles), width=3.6, height=3)
    described = measures.describe(metrics.columns, recorded).values()
    metric = next((metric for metric in described if metric.is_result), None)
    if metric:
        measured = metrics.dropna(subset=metric.key)
        first.plot(measured["step"], measured[metric.key], color="black")
        first.set_title(plots.plain(plots.readable(metric.evaluator)), fontsize=10)
        first.set_ylabel(plots.plain(plots.readable(metric.name)))
        if metric.measure.is_accuracy:
            chance = chances.get(metric.evaluator)
            plots.accuracy_axis(first, plots.readable(metric.evaluator), [chance] if chance else [])
    named = _strongest(history)
    for ax, (score, title) in zip(axes, titles.items()):
        for (layer, head), rows in history.groupby(["layer", "head"]):
            style = {"color": "0.8", "linewidth": 0.6, "zorder": 1}
            if (layer, head) in named:
                style = plots.style(named.index((layer, head))) | {"label": f"{layer}.{head}"}
            ax.plot(rows["step"], rows[score], **style)
        ax.axhline(0, color="0.45", linewidth=0.8, zorder=0)
        ax.set_title(title, fontsize=10)
        ax.set_ylabel("Attention above baseline")
    for ax in (first, *axes):
        plots.step_axis(ax)
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        loc="outside right center",
        title="layer.head",
        frameon=False,
        fontsize=8,
    )
    return figure


def _titles(scores: pd.DataFrame) -> dict[str, str]:
    """Returns a title for each column of scores."""
    names = scores.columns.difference(["layer", "head", "step"], sort=False)
    return {name: plots.plain(_TITLES.get(name, name)) for name in names}


def _strongest(history: pd.DataFrame) -> list[Head]:
    """Returns the heads that reach the highest scores, with equally many for each score."""
    peaks = history.groupby(["layer", "head"])[list(_titles(history))].max()
    places = peaks.rank(ascending=False, method="first").min(axis=1)
    return sorted(places.nsmallest(_MOST_NAMED).index)
