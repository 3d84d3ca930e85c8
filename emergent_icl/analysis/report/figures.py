"""A study's learning curves: a line for each run, as it ran or aligned at its transition."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from emergent_icl import plots
from emergent_icl.analysis.report import crossings, layout, lines, marks, words
from emergent_icl.analysis.report.layout import Axis
from emergent_icl.analysis.report.lines import Lines
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.sheets import Panel, Sheet
from emergent_icl.analysis.report.studies import Study

_MOST_FACETS = 12  # A study with more rows of curves than this gets no figure of them.


class _Arrangement(NamedTuple):
    """How a study's points are divided into colours and rows."""

    pools: Sequence[SeedPool]
    names: dict[str, str]  # By a point's label, the name of its colour.
    legend_title: str
    in_order: bool  # Whether the setting is a number, so that the styles can follow its order.
    rows: Sequence[Axis]  # Each combination of these settings has a row of panels.


def draw(study: Study) -> Sheet:
    """Returns a panel of curves for each metric that the study shows."""
    return _sheet(study, study.shown, _as_run)


def aligned(study: Study) -> Sheet:
    """Returns a panel of aligned curves for each metric in which two runs have a transition."""
    keys = [key for key in study.shown if len(crossings.transitions(study, key)) > 1]
    return _sheet(study, keys, _aligned)


def _sheet(
    study: Study, keys: Sequence[str], draw_panel: Callable[[Study, Lines, Axes, str], None]
) -> Sheet:
    arrangement = _arrange(study)
    facets = layout.facets(arrangement.pools, arrangement.rows)
    if len(facets) > _MOST_FACETS:
        return Sheet(study)
    styles = layout.styles(arrangement.names.values(), arrangement.in_order)
    blocks = []
    for heading, pools in facets.items():
        styled = [(pool, styles[arrangement.names[pool.label]]) for pool in pools]
        panel = functools.partial(draw_panel, study, styled)
        blocks.append([Panel(key, panel, heading) for key in keys])
    legend = [*styles.values(), *marks.references(study, keys).values()]
    return Sheet(study, blocks, legend, arrangement.legend_title if "label" in legend[0] else "")


def _arrange(study: Study) -> _Arrangement:
    grid = layout.grid(study)
    if len(grid) > 1:  # The first setting has the colours, and the others have rows.
        first, *others = grid
        pools = sorted(study.pools, key=first.index)
        names = {pool.label: first.label(pool) for pool in pools}
        return _Arrangement(pools, names, words.setting(first.key), first.numeric, others)
    pools = layout.ordered(study)
    names = {
        pool.label: words.noted(pool.point.group or pool.point.label, pool.variant)
        for pool in pools
    }
    rows = []
    facet = study.sweep.facet
    if facet:  # Points that differ only in the facet share the colour and name of the first.
        rows.append(Axis.of(facet, pools))
        first_names: dict[tuple[object, ...], str] = {}
        for pool in pools:
            rest = (pool.variant, *(pool.values.get(key) for key in study.varied if key != facet))
            names[pool.label] = first_names.setdefault(rest, names[pool.label])
    in_order = layout.numeric_axis(study) is not None
    return _Arrangement(pools, names, layout.axis_label(study), in_order, rows)


def _as_run(study: Study, styled: Lines, ax: Axes, key: str) -> None:
    lines.draw(ax, study, key, styled)
    lines.time_axis(ax, study, key, styled)
    notes = {pool.label: marks.notes(study, key, pool, len(pool.having(key))) for pool, _ in styled}
    marks.footnote(ax, notes)
    for crossing in crossings.checked(study):
        if crossing.key == key:
            _mark_crossing(ax, crossing, styled)
    _mark_published(ax, study, key, styled)


def _aligned(study: Study, styled: Lines, ax: Axes, key: str) -> None:
    transitions = crossings.transitions(study, key)
    lines.draw(ax, study, key, styled, origins=transitions)
    notes = {}
    for pool, _ in styled:
        runs = pool.having(key)
        notes[pool.label] = marks.notes(study, key, pool, len(runs))
        left_out = sum(run.folder not in transitions for run in runs)
        if left_out:
            notes[pool.label].append(f"{left_out} of {len(pool.runs)} without a transition")
    marks.footnote(ax, notes)
    plots.step_axis(ax)
    ax.autoscale(axis="x")
    ax.set_xlabel(f"{study.sweep.time.capitalize()} since the transition")
    ax.axvline(0, color="0.8", linewidth=0.8, zorder=0)


def _mark_crossing(ax: Axes, crossing: crossings.Crossing, styled: Lines) -> None:
    """Draws the level that a check names, with a tick where each run first crosses it."""
    ax.axhline(crossing.level, color="0.6", linestyle=":", linewidth=0.8, zorder=0)
    for pool, style in styled:
        times = [crossing.time(run) for run in pool.having(crossing.key)]
        ax.plot(times, [crossing.level] * len(times), "|", color=style["color"], markersize=7)


def _mark_published(ax: Axes, study: Study, key: str, styled: Lines) -> None:
    """Draws published values to the right of the panel. Close values stand side by side."""
    published = {(study.published(pool, key), style["color"]) for pool, style in styled}
    drawn: list[float] = []
    for value, color in sorted(pair for pair in published if not math.isnan(pair[0])):
        neighbours = sum(abs(value - other) < 0.04 for other in drawn)
        place = 1.05 + 0.05 * neighbours
        ax.plot(place, value, color=color, transform=ax.get_yaxis_transform(), **marks.PUBLISHED)
        drawn.append(value)
