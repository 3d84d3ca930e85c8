"""Which settings span a study, and how their values are ordered and coloured."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib

from emergent_icl import plots
from emergent_icl.analysis.report import words
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.studies import Study

_MARKERS = ("", "o", "s", "^", "v", "x")  # They tell lines apart once the colours run out.
_MOST_NAMES = 40  # With more lines than this, a figure has no legend.


@dataclasses.dataclass(frozen=True)
class Axis:
    """A setting and its values: numbers in rising order, and others in the order of the points."""

    key: str
    values: Sequence[Any]

    @classmethod
    def of(cls, key: str, pools: Sequence[SeedPool]) -> "Axis":
        axis = cls(key, list(dict.fromkeys(pool.values.get(key) for pool in pools)))
        return cls(key, sorted(axis.values)) if axis.numeric else axis

    @property
    def numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @property
    def labels(self) -> list[str]:
        return list(map(words.value, self.values))

    def index(self, pool: SeedPool) -> int:
        """Returns the place of a point's value on this axis."""
        return self.values.index(pool.values.get(self.key))

    def label(self, pool: SeedPool) -> str:
        """Returns a point's value on this axis, as text."""
        return words.value(pool.values.get(self.key))


def grid(study: Study) -> list[Axis]:
    """Returns the study's axes if its points form a grid, and otherwise no axes."""
    if study.sweep.facet or any(pool.point.group or pool.variant for pool in study.pools):
        return []
    axes = _independent_axes(study)
    cells = {tuple(axis.index(pool) for axis in axes) for pool in study.pools}
    if len(cells) < len(study.pools):
        return []
    size = math.prod(len(axis.values) for axis in axes)
    if len(axes) > 1 and len(cells) < size:
        # A grid that later commands have extended can have gaps. It counts while a third is filled.
        is_declared = all(axis.key in _declared_keys(study) for axis in axes)
        return axes if is_declared and 3 * len(cells) >= size else []
    return axes


def numeric_axis(study: Study) -> Axis | None:
    """Returns the one number by which the points differ, if there is such a number."""
    axes = grid(study)
    if len(axes) != 1 or not axes[0].numeric:
        return None
    (axis,) = axes
    # If several settings change together, only the sweep can say which of them is the axis.
    sizes = [len(Axis.of(key, study.pools).values) for key in study.varied]
    is_the_only_one = sizes.count(len(axis.values)) == 1
    return axis if is_the_only_one or study.sweep.axis == axis.key else None


def ordered(study: Study) -> list[SeedPool]:
    """Returns the points along their numeric axis, or else in the sweep's order."""
    axis = numeric_axis(study)
    return sorted(study.pools, key=axis.index) if axis else list(study.pools)


def facets(pools: Sequence[SeedPool], by: Sequence[Axis]) -> dict[str, list[SeedPool]]:
    """Groups points by their values on some axes, under a heading that names those values."""
    groups: dict[str, list[SeedPool]] = {}
    for pool in sorted(pools, key=lambda pool: [axis.index(pool) for axis in by]):
        heading = ", ".join(f"{words.setting(axis.key)}: {axis.label(pool)}" for axis in by)
        groups.setdefault(heading, []).append(pool)
    return groups


def styles(names: Iterable[str], in_order: bool) -> dict[str, plots.Style]:
    """Returns a line style for each distinct name. All are solid, since dashes stand for chance.

    Args:
      names: The names of the lines.
      in_order: Whether they are values of a number, and so take their colours from a scale.
    """
    distinct = list(dict.fromkeys(names))
    found = {}
    for index, name in enumerate(distinct):
        style: plots.Style = {"linewidth": 0.9, "markevery": 0.15, "markersize": 3}
        if in_order:
            style["color"] = scale_color("viridis", index, len(distinct))
        else:
            turn, color = divmod(index, len(plots.COLORS))
            style["color"] = plots.COLORS[color]
            style["marker"] = _MARKERS[turn % len(_MARKERS)]
        if 1 < len(distinct) <= _MOST_NAMES:
            style["label"] = plots.plain(words.label(name), 60)
        found[name] = style
    return found


def scale_color(colormap: str, index: int, count: int) -> tuple[float, ...]:
    """Returns one of `count` colours along a colour map, short of its palest end."""
    return matplotlib.colormaps[colormap](0.85 * index / max(1, count - 1))


def heading(study: Study) -> str:
    """Returns the title of a study's figures."""
    keys = _declared_keys(study)
    if study.sweep.title or not set(keys) <= set(study.varied):
        return study.sweep.title or study.name
    first, *others = map(words.setting, keys)
    if not others:
        return first
    # Only the package's own settings are capitalised, so only they are put back in lower case.
    others = [name if name in keys else name.lower() for name in others]
    return f"{first} against {' and '.join(others)}"


def axis_label(study: Study) -> str:
    """Says what the points' labels are values of."""
    keys = _declared_keys(study)
    return ", ".join(words.setting(key) if key in study.varied else key for key in keys)


def _declared_keys(study: Study) -> list[str]:
    """Returns the parts of the sweep's `axis`, which are settings unless it was given in words."""
    return study.sweep.axis.split(", ")


def _independent_axes(study: Study) -> list[Axis]:
    """Returns the settings that vary, less those whose value follows from another's."""
    declared = [key for key in _declared_keys(study) if key in study.varied]
    axes = [Axis.of(key, study.pools) for key in dict.fromkeys([*declared, *study.varied])]
    kept: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -len(axis.values)):
        if len(axis.values) > 1 and not any(_follows(axis, other, study) for other in kept):
            kept.append(axis)
    return [axis for axis in axes if axis in kept]


def _follows(axis: Axis, other: Axis, study: Study) -> bool:
    """Whether each value of `other` goes with only one value of `axis`."""
    pairs = {(other.index(pool), axis.index(pool)) for pool in study.pools}
    return len(pairs) == len(other.values)
