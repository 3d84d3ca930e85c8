"""One metric's curves on the user's own axes, in the user's Matplotlib style."""

from collections.abc import Sequence

import matplotlib
from matplotlib import pyplot
from matplotlib.axes import Axes

from emergent_icl import plots
from emergent_icl.analysis.report import layout, lines, marks, studies, words
from emergent_icl.analysis.report.studies import Study
from emergent_icl.errors import choose, require, suggestion
from emergent_icl.storage import files


def plot(
    path: files.PathLike,
    metric: str,
    ax: Axes | None = None,
    *,
    by: str = "",
    band: bool = False,
    sweep: str = "",
) -> Axes:
    """Plots one metric over training, with its level of chance and its reference predictors.

    Colours, line widths and fonts come from the Matplotlib style in force.

    Args:
      path: A run, a sweep, a folder of runs or an exported file.
      metric: A column of `table`, such as `icl/loss`. A bare `icl` means `icl/accuracy`.
      ax: The axes to draw on. By default, those of a new pyplot figure.
      by: The setting that colours stand for. By default each point has its own colour.
      band: Draw each point's mean over seeds, with a band from the lowest seed to the highest.
        By default each seed has its own line.
      sweep: The name of one sweep in `path`. By default all the runs there are drawn.

    Returns:
      The axes.

    Example:
      figure, (left, right) = matplotlib.pyplot.subplots(1, 2)
      emergent_icl.plot("runs/grid", "icl", left, by="data.p_bursty", band=True)
      emergent_icl.plot("runs/grid", "iwl", right, by="data.p_bursty", band=True)
      figure.savefig("curves.pdf")
    """
    require(isinstance(metric, str), f"plot takes the name of one metric, not {metric!r}.")
    study = _study(path, sweep)
    studies.require_measured([study], metric)
    key = study.key(metric)
    styled = _styled(study, key, by)
    if ax is None:
        _, ax = pyplot.subplots(layout="constrained")
    lines.draw(ax, study, key, styled, band=band)
    lines.time_axis(ax, study, key, styled)
    described = study.metrics[key]
    ax.set_title(plots.plain(words.title(described)))
    ax.set_ylabel(plots.plain(words.measure(described)))
    if described.measure.is_accuracy:
        ax.set_ylim(-0.03, 1.03)
    if ax.get_legend_handles_labels()[1]:
        title = words.setting(by) if by else layout.axis_label(study)
        ax.legend(title=plots.plain(title))
    return ax


def _study(path: files.PathLike, sweep: str) -> Study:
    """Returns the named sweep, or the only one, or else all the runs as one study."""
    found = [] if studies.is_file(path) else studies.collect(path)
    if sweep:
        return choose({study.name: study for study in found}, sweep, "sweep")
    if len(found) == 1:
        return found[0]
    return studies.of_runs(studies.read_runs([path]), "run")


def _styled(study: Study, key: str, by: str) -> lines.Lines:
    """Gives each point a colour and a label. The label has the notes that a report puts below."""
    pools = layout.ordered(study)
    if by:
        known = {name for run in study.runs for name in run.values if name != "seed"}
        require(by in known, f"by={by!r} is not a setting of the points.{suggestion(by, known)}")
        axis = layout.Axis.of(by, pools)
        pools = sorted(pools, key=axis.index)
        names = [words.noted(axis.label(pool), pool.variant) for pool in pools]
    elif len(pools) > 1:
        names = [words.label(pool.label) for pool in pools]
    else:
        names = [""]
    colors = _colors(list(dict.fromkeys(names)))
    notes: dict[str, list[str]] = {name: [] for name in names}
    for pool, name in zip(pools, names):
        shares_its_color = names.count(name) > 1
        for note in marks.notes(study, key, pool, len(pool.having(key))):
            notes[name].append(f"a point with {note}" if shares_its_color else note)
    styles = {}
    for name, color in colors.items():
        label = words.noted(name, *dict.fromkeys(notes[name])).strip()
        styles[name] = {"color": color, "label": plots.plain(label)}
    return [(pool, styles[name]) for pool, name in zip(pools, names)]


def _colors(names: Sequence[str]) -> dict[str, object]:
    """Takes colours from the style's cycle, or from its colour map if the cycle has too few."""
    cycle = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if len(names) <= len(cycle):
        return dict(zip(names, cycle))
    colormap = matplotlib.rcParams["image.cmap"]
    return {name: layout.scale_color(colormap, i, len(names)) for i, name in enumerate(names)}
