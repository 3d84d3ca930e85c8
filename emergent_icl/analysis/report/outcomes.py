"""Where training ends up: as bars, against one numeric setting, or as a phase diagram."""

import functools
import math
from collections.abc import Sequence

import matplotlib.axis
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from emergent_icl import plots
from emergent_icl.analysis.report import emergence, layout, marks, sheets, words
from emergent_icl.analysis.report.layout import Axis
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.sheets import Panel, Sheet
from emergent_icl.analysis.report.studies import Study

_MOST_MAPS = 36  # A study with more rows of heat maps than this gets no phase diagram.
_MOST_NUMBERED = 8  # A heat map with a longer side than this has no numbers in its cells.
_MOST_TICKS = 45
_CHARACTER = 0.055  # The width of a character of a tick's label, in inches.
_SEED: plots.Style = {"marker": "o", "linestyle": "", "color": "black", "markersize": 1.8}
_MEAN: plots.Style = {"color": plots.COLORS[0], "linewidth": 1.1}


def bars(study: Study) -> Sheet:
    """Returns a bar chart of the points' scores for each metric."""
    pools = layout.ordered(study)
    labels = [words.label(pool.label) for pool in pools]
    places = np.arange(len(pools))

    def draw(ax: Axes, key: str) -> None:
        ax.bar(places, [pool.mean(key) for pool in pools], 0.7, color=plots.COLORS[4])
        _name_places(ax.xaxis, labels, layout.axis_label(study))
        _draw_seeds(ax, study, key, pools, places, spread=0.25)

    return Sheet(
        study,
        [[Panel(key, draw) for key in study.shown]],
        list(marks.references(study, study.shown).values()),
        panel_width=0.55 + _axis_length(labels),
        panel_height=2.05 + _label_depth(labels),
    )


def trend(study: Study) -> Sheet:
    """Returns each metric's score and time of emergence against the study's one numeric axis."""
    axis = layout.numeric_axis(study)
    pools = layout.ordered(study)
    if axis is None or not any(pool.scores(key) for pool in pools for key in study.shown):
        return Sheet(study)
    places = np.array(axis.values, float)

    def draw_score(ax: Axes, key: str) -> None:
        ax.plot(places, [pool.mean(key) for pool in pools], **_MEAN)
        _draw_seeds(ax, study, key, pools, places)
        _number_line(ax, places, layout.axis_label(study))

    draw_emergence = functools.partial(_draw_emergence, study, pools, places)
    blocks = [
        [Panel(key, draw_score) for key in study.shown],
        [Panel(key, draw_emergence) for key in study.shown if _emerges(study, key)],
    ]
    return Sheet(study, blocks, list(marks.references(study, study.shown).values()))


def phases(study: Study) -> Sheet:
    """Returns a heat map of each metric over two axes, with a row for each value of any others."""
    grid = sorted(layout.grid(study), key=lambda axis: not axis.numeric)
    facets = layout.facets(study.pools, grid[2:])
    if len(grid) < 2 or len(facets) > _MOST_MAPS:
        return Sheet(study)
    x, y = grid[:2]
    keys = [key for key in study.shown if any(pool.scores(key) for pool in study.pools)]
    blocks = []
    for heading, pools in facets.items():
        draw = functools.partial(_draw_heat_map, study, pools, x, y)
        blocks.append([Panel(key, draw, heading) for key in keys])
    width = 1.2 + _axis_length(x.labels) + _CHARACTER * max(map(len, y.labels))
    height = max(2.3, 1 + 0.12 * min(len(y.labels), _MOST_TICKS)) + _label_depth(x.labels)
    return Sheet(study, blocks, panel_width=width, panel_height=height)


def _draw_seeds(
    ax: Axes,
    study: Study,
    key: str,
    pools: Sequence[SeedPool],
    places: np.ndarray,
    spread: float = 0,
) -> None:
    """Draws each seed's score as a dot, with published values, chance, references and notes."""
    chances = []
    notes = {}
    for place, pool in zip(places, pools):
        scores = pool.scores(key)
        offsets = np.linspace(-spread, spread, len(scores) + 2)[1:-1]
        ax.plot(place + offsets, scores, **_SEED)
        chances.append(float(np.mean(marks.chances([pool], key) or math.nan)))
        notes[pool.label] = marks.notes(study, key, pool, len(scores))
    published = [study.published(pool, key) for pool in pools]
    ax.plot(places, published, color="black", **marks.PUBLISHED)
    _draw_levels(ax, places, chances, plots.CHANCE)
    for reference, style in marks.references(study, [key]).items():
        _draw_levels(ax, places, [pool.mean(reference) for pool in pools], style)
    marks.footnote(ax, notes)


def _draw_levels(ax: Axes, places: np.ndarray, levels: Sequence[float], style: plots.Style) -> None:
    """Draws a level for each point, as one line across the panel if they are all equal."""
    if np.ptp(levels) == 0:
        ax.axhline(levels[0], clip_on=False, **style)  # Its markers are at the panel's edges.
    else:
        marked: plots.Style = {"marker": "_", **style, "markevery": None}
        ax.plot(places, levels, **marked)


def _emerges(study: Study, key: str) -> bool:
    """Whether the metric has emerged in any finished run."""
    runs = [run for run in study.runs if key in run.curves and run.state == "finished"]
    return any(not math.isnan(emergence.of(run, key).step) for run in runs)


def _draw_emergence(
    study: Study, pools: Sequence[SeedPool], places: np.ndarray, ax: Axes, key: str
) -> None:
    unit = study.sweep.time
    end = max(run.time(run.values["steps"], unit) for run in study.runs)
    means = []
    notes = {}
    for place, pool in zip(places, pools):
        runs = [run for run in pool.having(key) if run.state == "finished"]
        if not marks.chances([pool], key):  # Without its starting value, a run cannot be dated.
            runs = [run for run in runs if not math.isnan(run.untrained(key))]
        times = np.array([run.time(emergence.of(run, key).step, unit) for run in runs], float)
        ax.plot(np.full(len(times), place), times, **_SEED)
        means.append(times.mean() if runs else math.nan)
        notes[pool.label] = marks.notes(study, key, pool, len(runs))
        never = np.isnan(times).sum()
        if never:
            ax.plot(place, 1.05 * end, "^", color=plots.COLORS[5], markersize=4)
            notes[pool.label].append(f"never in {never} of {len(runs)}")
    ax.plot(places, means, **_MEAN)
    _number_line(ax, places, layout.axis_label(study))
    ax.set_ylim(0, 1.1 * end)
    ax.set_ylabel(f"{unit.capitalize()} to emergence\n({ax.get_ylabel()})")
    ax.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    marks.footnote(ax, notes)


def _draw_heat_map(
    study: Study, pools: Sequence[SeedPool], x: Axis, y: Axis, ax: Axes, key: str
) -> None:
    is_accuracy = study.metrics[key].measure.is_accuracy
    # All the maps of one metric share a colour scale.
    means = np.ma.masked_invalid([pool.mean(key) for pool in study.pools])
    low = 0 if is_accuracy else means.min()
    high = 1 if is_accuracy else means.max()
    cells = np.full((len(y.values), len(x.values)), np.nan)
    notes = {}
    for pool in pools:
        mean = pool.mean(key)
        cells[y.index(pool), x.index(pool)] = mean
        notes[pool.label] = marks.notes(study, key, pool, len(pool.scores(key)))
        if max(cells.shape) <= _MOST_NUMBERED and not math.isnan(mean):
            star = "*" if notes[pool.label] else ""
            text = format(mean, ".2f" if is_accuracy else ".3g") + star
            color = "black" if mean > low + 0.6 * (high - low) else "white"
            ax.text(
                x.index(pool), y.index(pool), text, ha="center", va="center", size=5.5, color=color
            )
    x_edges = np.arange(len(x.values) + 1) - 0.5
    y_edges = np.arange(len(y.values) + 1) - 0.5
    image = ax.pcolormesh(
        x_edges, y_edges, cells, vmin=low, vmax=high, edgecolors="white", linewidth=0.3
    )
    bar = ax.figure.colorbar(image, ax=ax, label=ax.get_ylabel(), ticks=ticker.MaxNLocator(5))
    sheets.use_paper_fonts(bar.ax)
    for level in marks.chances(pools, key):
        bar.ax.axhline(level, color="white", linestyle=(0, (2, 1)), linewidth=1)
    ax.set(facecolor="0.9", ylim=y_edges[[0, -1]])
    _name_places(ax.xaxis, x.labels, words.setting(x.key))
    _name_places(ax.yaxis, y.labels, words.setting(y.key))
    marks.footnote(ax, notes)


def _axis_length(labels: Sequence[str]) -> float:
    """Returns the inches that an axis needs, if it has a bar or a cell for each label."""
    with_numbers = 0.46 * min(len(labels), _MOST_NUMBERED)
    with_ticks = 0.12 * min(len(labels), _MOST_TICKS)
    return max(1.7, with_numbers, with_ticks)


def _label_depth(labels: Sequence[str]) -> float:
    """Returns the inches that the labels take below an axis if they must be upright, or else 0."""
    longest = _CHARACTER * max(map(len, labels))
    fit_side_by_side = (longest + _CHARACTER) * len(labels) <= _axis_length(labels)
    return 0 if fit_side_by_side else longest


def _name_places(axis: matplotlib.axis.Axis, labels: Sequence[str], name: str) -> None:
    """Labels the places 0, 1, ... of an axis, or only some if there are very many."""
    places = range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
    upright = isinstance(axis, matplotlib.axis.XAxis) and _label_depth(labels)
    texts = [plots.plain(labels[place]) for place in places]
    axis.set_ticks(places, texts, rotation=90 if upright else 0)
    axis.set_label_text(plots.plain(name, 28))


def _number_line(ax: Axes, values: np.ndarray, name: str) -> None:
    """Scales x to suit some rising values, and labels as many of them as there is room for."""
    ax.update_datalim([(values[0], 0), (values[-1], 0)], updatey=False)
    if plots.is_geometric(values):
        plots.log_axis(ax, values)
        name += " (log scale)"
    places = ax.xaxis.get_transform().transform(values)
    # Positions and widths below are shares of the axis's length.
    positions = (places - places[0]) / np.ptp(places)
    ticks = {}
    taken_up_to = -math.inf
    for value, position in zip(values, positions):
        text = f"{value:,g}"
        half_width = (len(text) + 0.5) / 52
        if position - half_width > taken_up_to:
            ticks[value] = text
            taken_up_to = position + half_width
    ax.set_xticks(list(ticks), ticks.values())
    ax.set_xlabel(plots.plain(name, 30))
