"""Lays a study's panels out as one figure, or as pages that fit a paper. Sizes are in inches."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from emergent_icl import plots
from emergent_icl.analysis.report import layout, marks, words
from emergent_icl.analysis.report.studies import Study

PAGE_WIDTH = 6.75  # The text area of a two-column paper.
PAGE_HEIGHT = 9.0
FONT = 7  # Points.
SMALL_FONT = 6
_LEAST_WIDTH = 3.25  # One column of such a paper.
_MOST_COLUMNS = 3
_LINE_HEIGHT = 0.14


class Panel(NamedTuple):
    """One metric, and the function that draws it on some axes."""

    key: str
    draw: Callable[[Axes, str], None]
    heading: str = ""  # A second line of the title, such as the value of a facet.


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The plan of a figure. It is false if it has no panels.

    Attributes:
      blocks: Groups of panels, each of which starts a new row.
      legend_styles: The style and label of each entry of the legend.
      legend_title: What those labels are values of.
      panel_width: The width that a panel needs.
      panel_height: The height that a panel needs.
    """

    study: Study
    blocks: Sequence[Sequence[Panel]] = ()
    legend_styles: Sequence[plots.Style] = ()
    legend_title: str = ""
    panel_width: float = PAGE_WIDTH / _MOST_COLUMNS
    panel_height: float = 2.05

    def __bool__(self) -> bool:
        return any(self.blocks)

    def figure(self) -> plots.Figure:
        """Draws every panel in one figure, which is no wider than a page."""
        return self._draw(self._rows())

    def pages(self, whole: plots.Figure) -> list[plots.Figure]:
        """Splits `whole`, the result of `figure`, by rows into figures no taller than a page."""
        if whole.get_figheight() <= PAGE_HEIGHT:
            return [whole]
        rows = self._rows()
        title_and_legend = whole.get_figheight() - len(rows) * self.panel_height
        count = max(1, int((PAGE_HEIGHT - title_and_legend) / self.panel_height))
        pages = [self._draw(rows[start : start + count]) for start in range(0, len(rows), count)]
        for page in pages:  # A single row may be too tall, and is then squeezed.
            page.set_figheight(min(page.get_figheight(), PAGE_HEIGHT))
        return pages

    def _rows(self) -> list[Sequence[Panel]]:
        blocks = [block for block in self.blocks if block]
        if all(len(block) == 1 for block in blocks):  # Side by side, and not in one tall column.
            blocks = [[panel for (panel,) in blocks]]
        most_columns = max(1, int(PAGE_WIDTH / self.panel_width))
        longest = max(map(len, blocks))
        columns = math.ceil(longest / math.ceil(longest / most_columns))  # Four panels go 2 by 2.
        return [
            block[start : start + columns]
            for block in blocks
            for start in range(0, len(block), columns)
        ]

    def _draw(self, rows: Sequence[Sequence[Panel]]) -> plots.Figure:
        columns = max(map(len, rows))
        width = min(max(self.panel_width * columns, _LEAST_WIDTH), PAGE_WIDTH)
        figure, axes = panels(len(rows), columns, width / columns, self.panel_height)
        for row, row_axes in zip(rows, axes):
            for panel, ax in zip(row, row_axes):
                self._draw_panel(panel, ax)
            for unused in row_axes[len(row) :]:
                unused.remove()
        markers = {line.get_marker() for ax in figure.axes for line in ax.lines}
        credit = ""
        if self.study.sweep.published and marks.PUBLISHED["marker"] in markers:
            credit = f"◇ Published: {self.study.sweep.source}"
        legend(figure, self.legend_styles, f"{credit}\n{self.legend_title}".strip())
        title = f"{layout.heading(self.study)}\n{self.study.departed}".strip()
        title = plots.plain(title, int(14.5 * figure.get_figwidth()))
        figure.suptitle(title, fontsize=FONT + 1)
        figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * (1 + title.count("\n")))
        return figure

    def _draw_panel(self, panel: Panel, ax: Axes) -> None:
        metric = self.study.metrics[panel.key]
        title = f"{words.title(metric)}\n{panel.heading}".strip()
        ax.set_title(plots.plain(title, 30), fontsize=FONT)
        ax.set_ylabel(plots.plain(words.measure(metric), 24))
        if metric.measure.is_accuracy:
            ax.set_ylim(-0.03, 1.03)
        panel.draw(ax, panel.key)


def panels(rows: int, columns: int, width: float, height: float) -> tuple[plots.Figure, np.ndarray]:
    """As `plots.panels`, with text of the size that a paper prints."""
    figure, axes = plots.panels(rows, columns, width, height)
    for ax in axes.flat:
        use_paper_fonts(ax)
    return figure, axes


def use_paper_fonts(ax: Axes) -> None:
    """Sets the sizes of the axes' labels and ticks."""
    ax.tick_params(which="both", labelsize=SMALL_FONT, pad=2)
    ax.tick_params(length=2.5)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(FONT)
        axis.get_offset_text().set_fontsize(SMALL_FONT)


def legend(figure: plots.Figure, styles: Iterable[plots.Style], title: str) -> None:
    """Adds a legend of the styles that have a label below the panels, and makes room for it."""
    handles = {style["label"]: Line2D([], [], **style) for style in styles if "label" in style}
    if not handles and not title:
        return
    lines = [line for label in handles for line in label.splitlines()]
    column_width = (9 + max(map(len, lines), default=0)) / 19
    figure.set_figwidth(max(figure.get_figwidth(), column_width))
    columns = int(figure.get_figwidth() // column_width)
    title = plots.plain(title, int(19 * figure.get_figwidth()))
    rows = math.ceil(len(lines) / columns) + len(title.splitlines())
    figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * rows)
    box = figure.legend(
        handles.values(),
        handles.keys(),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=SMALL_FONT,
        title=title,
        title_fontsize=SMALL_FONT,
        handlelength=3,
    )
    box.get_title().set_multialignment("center")
