"""What a panel shows beside the model's scores: chance, references, published values and notes."""

import collections
import math
import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from emergent_icl import plots
from emergent_icl.analysis.report import words
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.studies import Study
from emergent_icl.tasks import measures

PUBLISHED: plots.Style = {
    "marker": "D",
    "linestyle": "",
    "markersize": 4,
    "markerfacecolor": "white",
    "markeredgewidth": 1,
    "clip_on": False,
    "zorder": 4,
}
_REFERENCE: plots.Style = {
    "color": "0.3",
    "linestyle": "-.",
    "linewidth": 0.6,
    "markersize": 3,
    "markevery": 0.2,
}
_REFERENCE_MARKERS = "x+*v^s"


def chances(pools: Sequence[SeedPool], key: str) -> list[float]:
    """Returns the runs' levels of chance, leaving out those too close for a figure to show."""
    levels = {run.chance(key) for pool in pools for run in pool.having(key)}
    return list({round(level, 3): level for level in levels if not math.isnan(level)}.values())


def references(study: Study, keys: Sequence[str]) -> dict[str, plots.Style]:
    """Returns the style of each reference for these metrics, by the reference's own key."""
    markers: dict[str, str] = {}  # A predictor has the same marker in every panel.
    styles = {}
    for key, metric in study.metrics.items():
        if not metric.reference_for:
            continue
        name = metric.measure.label or metric.name
        markers.setdefault(name, _REFERENCE_MARKERS[len(markers) % len(_REFERENCE_MARKERS)])
        if metric.reference_for in keys:
            label = plots.plain(f"Reference: {name}")
            styles[key] = _REFERENCE | {"marker": markers[name], "label": label}
    return styles


def notes(study: Study, key: str, pool: SeedPool, seeds: int) -> list[str]:
    """Returns the caveats of a point's metric, when it is drawn from this many seeds."""
    found = [measures.copies_note(pool.copies(key)), pool.diverged]
    if seeds < study.seeds and not pool.diverged:
        found.append({0: "no result", 1: "1 seed"}.get(seeds, f"{seeds} seeds"))
    return [note for note in found if note]


def footnote(ax: Axes, notes_by_point: Mapping[str, Sequence[str]]) -> None:
    """Writes each note once under a panel. Unless it is true of all points, it names them."""
    points_by_note = collections.defaultdict(list)
    for point, own in notes_by_point.items():
        for note in own:
            points_by_note[note].append(words.label(point).replace(" ", "\N{NO-BREAK SPACE}"))
    lines = []
    for note, points in points_by_note.items():
        line = note if len(points) == len(notes_by_point) else f"{note} at {'; '.join(points)}"
        lines += textwrap.wrap(line, 36, max_lines=3, placeholder=" ...")
    if lines:
        below: plots.Style = {"xycoords": ax.xaxis.label, "ha": "center", "va": "top"}
        ax.annotate(plots.plain("\n".join(lines)), (0.5, -0.3), size=5.5, color="0.25", **below)
