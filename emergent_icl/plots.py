"""The look and the wording of every figure.

Figures are made without pyplot, so they need no display and leave a notebook's state alone.
"""

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

Style = dict[str, Any]  # Keyword arguments for Matplotlib.

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
LINES = ("-", "--", ":", "-.")
CHANCE: Style = {"color": "0.45", "linestyle": (0, (4, 3)), "linewidth": 0.8, "zorder": 1}
_TRUETYPE = 42  # A PDF font type. Journals refuse Matplotlib's default, Type 3.
# The paper's evaluators, and those that followed it.
TITLES = {
    "icl": "In context",
    "icl_published": "In context: the authors' test",
    "icl_trained": "In context: training classes",
    "icl_any_labels": "In context: any labels",
    "flip": "Context over weights (flip)",
    "ciwl": "In weights, with the label in context",
    "iwl": "In weights",
    "iwl_common": "In weights: common classes",
    "iwl_rare": "In weights: rare classes",
    "iwl_top10": "In weights: top 10 classes",
}
_POOLS = ("zipf", "trained", "common", "rare", "top10", "holdout")  # As in `icl_rare`.
# The package's own evaluators and measures, in words.
_WORDS = {
    **{f"{kind}_{pool}": f"{title}: {pool}" for kind, title in TITLES.items() for pool in _POOLS},
    **TITLES,
    "train": "Training",
    "trained": "Training data",
    "markov": "Markov chains",
    "fresh": "New tasks",
    "regression": "Training tasks",
    "recall": "Associative recall",
    "text": "Held-out text",
    "repeats": "Repeated random tokens",
    "accuracy": "Accuracy",
    "open_accuracy": "Accuracy among all labels",
    "from_context": "Answers from the context",
    "loss": "Loss",
    "query_loss": "Loss on the query",
    "kl": "KL divergence",
    "distance": "Distance from predictor",
    "position": "Loss by position",
    "rare": "Loss on rare tokens",
    "in_context_score": "In-context score",
    "repeat_gain": "Gain on a repeated rare token",
}


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook displays whether or not pyplot was ever imported."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=100)


def panels(
    rows: int, columns: int, width: float = 3.4, height: float = 2.8
) -> tuple[Figure, np.ndarray]:
    """Returns a figure and its axes [rows, columns]. The sizes are of one panel, in inches."""
    figure = Figure((width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
        # A fixed number of ticks, since the layout leaves no room for labels that appear later.
        ax.locator_params(nbins=5)
    return figure, axes


def style(index: int) -> Style:
    """Returns the colour and line style of a panel's line number `index`."""
    turn, color = divmod(index, len(COLORS))
    return {"color": COLORS[color], "linestyle": LINES[turn % len(LINES)]}


def readable(name: str) -> str:
    """Puts one of the package's evaluators or measures into words. A user's name stays as it is.

    >>> [readable(name) for name in ("icl_rare", "kl", "ood", "weight_norm")]
    ['In context: rare', 'KL divergence', 'ood', 'weight_norm']
    """
    return _WORDS.get(name, name)


def printable(text: str) -> str:
    """Escapes the bytes of a file name that is not UTF-8, so that it can be written as text."""
    return text.encode(errors="backslashreplace").decode()


def plain(text: object, width: int = 0) -> str:
    """Keeps Matplotlib from reading a user's text as mathematics, and wraps it at `width`."""
    lines = printable(str(text)).split("\n")
    wrapped = "\n".join(textwrap.fill(line, width) if width else line for line in lines)
    return wrapped.replace("$", r"\$")


def render(figure: matplotlib.figure.Figure, format: str, dpi: int = 160) -> bytes:
    """Returns a figure as the content of a `png` or `pdf` file."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE}):
        figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()


def render_pages(figures: Iterable[matplotlib.figure.Figure]) -> bytes:
    """Returns a PDF file with a page for each figure."""
    from matplotlib.backends.backend_pdf import PdfPages  # Training does not wait for this import.

    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE}), PdfPages(buffer) as pdf:
        for figure in figures:
            pdf.savefig(figure)
    return buffer.getvalue()


def accuracy_axis(ax: Axes, title: str, chances: Iterable[float] = ()) -> None:
    """Makes y an accuracy from 0 to 1, with a dashed line at each level of chance."""
    ax.set_title(plain(title, 38), fontsize=10)
    ax.set(ylim=(-0.03, 1.03), ylabel="Accuracy")
    for chance in set(chances):
        ax.axhline(chance, **CHANCE)


def curve(ax: Axes, times: ArrayLike, values: ArrayLike, **style: Any) -> None:
    """Draws a line, with markers if it has too few points to be seen without them."""
    if np.size(times) < 3:
        style |= {"marker": style.get("marker") or "o", "markevery": None}
    ax.plot(times, values, **style)


def step_axis(ax: Axes, log_over: ArrayLike = ()) -> None:
    """Makes x the training step, on a logarithmic scale if given the steps that it must span."""
    steps = np.unique(log_over)
    if np.count_nonzero(steps) > 1:
        first, last = steps[steps > 0][[0, -1]]
        locator = ticker.LogLocator(subs=(1,) if last > 100 * first else (1, 2, 5), numticks=8)
        ticks = [tick for tick in locator.tick_values(first, last) if first <= tick <= last]
        log_axis(ax, steps)
        ax.set_xticks([*steps[steps == 0], *ticks])
    else:
        ax.set_xlim(left=0)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.set_xlabel("Training step")


def log_axis(ax: Axes, values: np.ndarray) -> None:
    """Makes x logarithmic over rising values. A zero, such as step 0, stands apart at the left."""
    first, last = values[values > 0][[0, -1]]
    ax.set_xscale("symlog", linthresh=first, linscale=np.log10(last / first) / 6)
    ax.minorticks_off()
    ax.autoscale(axis="x")


def is_geometric(values: np.ndarray) -> bool:
    """Whether rising values span a wide range, and are more evenly spaced as logarithms."""
    positive = values[values > 0]
    if len(positive) < 3 or values[0] < 0 or positive[-1] < 4 * positive[0]:
        return False
    gaps = np.diff(positive)
    ratios = np.diff(np.log(positive))
    return bool(ratios.max() / ratios.min() < 0.75 * gaps.max() / gaps.min())


def mark_stages(ax: Axes, starts: Sequence[float]) -> None:
    """Draws a dotted line at each time after which a setting changes."""
    for start in set(starts):
        ax.axvline(start, color="0.3", linestyle=":", linewidth=0.9, zorder=0)
