"""Draws one metric's curves on some axes, for the report and for `emergent_icl.plot`."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from emergent_icl import plots
from emergent_icl.analysis.report import marks
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.results import Result
from emergent_icl.analysis.report.studies import Study

Lines = Sequence[tuple[SeedPool, plots.Style]]  # The points of a panel, each with its style.


def draw(
    ax: Axes,
    study: Study,
    key: str,
    lines: Lines,
    origins: Mapping[str, float] | None = None,
    band: bool = False,
) -> None:
    """Draws a metric against time, with its references and its level of chance.

    Args:
      ax: The axes to draw on.
      study: The study that the points belong to.
      key: The metric.
      lines: The points to draw.
      origins: By a run's folder, a time to shift to 0. If given, other runs are left out.
      band: Draw each point's mean and range over its seeds, and not a line for each seed.
    """
    unit = study.sweep.time
    references = marks.references(study, [key])
    labels: set[str] = set()

    def labelled_once(style: plots.Style) -> plots.Style:
        """Drops a label that is already in the legend."""
        label = style.get("label", "")
        is_new = label not in labels
        labels.add(label)
        return style | {"label": label if is_new else "_nolegend_"}

    # The points come first and the references after them, which is also their order in a legend.
    curves = [(pool, key, style) for pool, style in lines]
    for name, reference_style in references.items():
        curves += [(pool, name, reference_style | {"color": own["color"]}) for pool, own in lines]
    for pool, name, style in curves:
        runs = [run for run in pool.having(name) if origins is None or run.folder in origins]
        if band and runs:
            _draw_band(ax, runs, name, unit, labelled_once(style))
            continue
        for run in runs:
            steps, values = run.curves[name]
            times = run.time(steps, unit) - (origins[run.folder] if origins else 0)
            plots.curve(ax, times, values, **labelled_once(style))
    for level in marks.chances([pool for pool, _ in lines], key):
        ax.axhline(level, **labelled_once(plots.CHANCE | {"label": "Chance"}))


def time_axis(ax: Axes, study: Study, key: str, lines: Lines) -> None:
    """Makes x the time of training, and marks the start of each stage."""
    unit = study.sweep.time
    runs = [run for pool, _ in lines for run in pool.having(key)]
    times = [run.time(run.curves[key].steps, unit) for run in runs]
    logarithmic = study.sweep.log_time or any(map(plots.is_geometric, times))
    plots.step_axis(ax, np.concatenate(times) if times and logarithmic else ())
    ax.set_xlabel("Training step" if unit == "steps" else "Training sequences")
    starts = [
        run.time(start, unit)
        for run in runs
        for start, _, _ in run.values["stages"]
        if start < run.rows[-1]["step"]
    ]
    plots.mark_stages(ax, starts)


def _draw_band(ax: Axes, runs: Sequence[Result], key: str, unit: str, style: plots.Style) -> None:
    """Uses only the steps that every run has, so that the mean is of the same seeds throughout."""
    curves = [run.curves[key] for run in runs]
    steps = functools.reduce(np.intersect1d, [curve.steps for curve in curves])
    values = np.array([curve.values[np.isin(curve.steps, steps)] for curve in curves])
    times = runs[0].time(steps, unit)
    plots.curve(ax, times, values.mean(0), **style)
    ax.fill_between(times, values.min(0), values.max(0), color=style["color"], alpha=0.2, lw=0)
