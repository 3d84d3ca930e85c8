"""One run's learning curves: the figure in its `curves.png`."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from emergent_icl import plots
from emergent_icl.tasks import measures
from emergent_icl.tasks.measures import Metric

Rows = Sequence[Mapping[str, float]]
Stages = Sequence[tuple[int, str, object]]  # The step after which a setting takes a new value.
_TRAINING = "Training loss"
_MOST_COLUMNS = 3
_MOST_STAGES_NAMED = 4


def draw(
    rows: Rows,
    chances: Mapping[str, float | None],
    stages: Stages,
    recorded: measures.Recorded | None = None,
) -> plots.Figure:
    """Plots the training loss, and a panel for each main measure with a line for each evaluator.

    Args:
      rows: The run's metrics. A row may lack any key but `step`.
      chances: The level of chance, by evaluator.
      stages: The run's `stages` setting.
      recorded: The `measures` of its run.json.

    Returns:
      The figure.
    """
    panels = _panels(measures.describe(itertools.chain.from_iterable(rows), recorded))
    steps = np.array([row["step"] for row in rows])
    lines = math.ceil(len(panels) / _MOST_COLUMNS)
    height = 3.1 + 0.2 * max(map(len, panels.values()))  # Each legend lies below its panel.
    figure, axes = plots.panels(lines, math.ceil(len(panels) / lines), 3.9, height)
    for unused in axes.flat[len(panels) :]:
        unused.remove()
    for ax, (title, metrics) in zip(axes.flat, panels.items()):
        for index, metric in enumerate(metrics):
            _draw_line(ax, rows, metric, index)
        ax.set_title(plots.plain(title, 38), fontsize=10)
        if any(metric.measure.is_accuracy for metric in metrics):
            levels = [chances.get(metric.evaluator) for metric in metrics]
            plots.accuracy_axis(ax, title, [level for level in levels if level is not None])
        if title == _TRAINING:
            ax.set_ylabel("Loss")
        else:
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), frameon=False, fontsize=8)
        plots.step_axis(ax, steps if plots.is_geometric(steps) else ())
        plots.mark_stages(ax, [start for start, _, _ in stages if start <= steps[-1]])
    if stages:
        notes = [f"{key} is {value} after step {start:,}" for start, key, value in stages]
        if len(notes) > _MOST_STAGES_NAMED:
            notes[_MOST_STAGES_NAMED:] = ["..."]
        caption = f"Dotted: {'; '.join(notes)}"
        figure.suptitle(plots.plain(caption, int(13 * figure.get_figwidth())), size=9)
    return figure


def _panels(metrics: Mapping[str, Metric]) -> dict[str, list[Metric]]:
    """Returns the metrics of each panel, by its title."""
    panels = {_TRAINING: list(measures.describe([measures.TRAINING_LOSS]).values())}
    for metric in metrics.values():
        # A reference goes in the panel of the result that it is compared with.
        result = metrics.get(metric.reference_for, metric)
        if not result.measure.main:
            continue
        title = plots.readable(result.measure.family or result.name)
        if result.name == "accuracy":
            # Only an evaluator that chooses among the context's labels also has `open_accuracy`.
            among = "the context's" if result.sibling("open_accuracy") in metrics else "all"
            title = f"Among {among} labels\n(dashed: chance)"
        panels.setdefault(title, []).append(metric)
    return panels


def _draw_line(ax: Axes, rows: Rows, metric: Metric, index: int) -> None:
    measured = [row for row in rows if metric.key in row]
    words = [plots.readable(metric.evaluator), metric.measure.label]
    if metric.reference_for:
        words[1] = f"{metric.measure.reference_for} of {metric.measure.label or metric.name}"
    label = ", ".join(word for word in words if word) or metric.name
    copies = measures.copies_note(max(row.get(metric.copies_key, 0) for row in rows))
    if copies:
        label += f" ({copies})"
    style = plots.style(index) | {"label": plots.plain(label, 44), "markersize": 4}
    if metric.reference_for:
        style |= {"linestyle": "--", "linewidth": 1}
    steps = [row["step"] for row in measured]
    plots.curve(ax, steps, [row[metric.key] for row in measured], **style)
