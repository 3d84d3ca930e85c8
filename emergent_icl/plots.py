"""The look and the wording of every figure.

Figures are made without pyplot, so they need no display and leave a notebook's state alone.
"""

import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
LINES = ("-", "--", ":", "-.")
CHANCE: dict[str, Any] = {"color": "0.45", "linestyle": (0, (4, 3)), "linewidth": 0.8, "zorder": 1}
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
_WORDS = TITLES | {
    "train": "Training",
    "trained": "Training data",
    "markov": "Markov chains",
    "fresh": "New tasks",
    "regression": "Training tasks",
    "recall": "Associative recall",
    "text": "Held-out text",
    "repeats": "Repeated random tokens",
    "kl": "KL divergence",
    "distance": "Distance from a predictor",
    "position": "Loss by position",
    "rare": "Loss on rare tokens",
    "in_context_score": "In-context score",
    "repeat_gain": "Gain on a repeated rare token",
    "p_bursty": "Burstiness",
    "p_relabel": "Share relabelled",
    "num_classes": "Training classes",
    "num_labels": "Labels",
    "path": "Data",
    "init_seed": "Seed of the first weights",
}


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook displays whether or not pyplot was ever imported."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=100)


def panels(rows: int, columns: int, width: float = 3.4, height: float = 2.8) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
        ax.locator_params(nbins=5)  # Ticks that followed a panel's size would outgrow its margin.
    return figure, axes


def blocks(count: int, size: int, width: float = 3.9, height: float = 3.3) -> tuple[Figure, Any]:
    """Returns `count` blocks of `size` panels, at most three to a row."""
    rows = math.ceil(size / 3)
    figure, grid = panels(rows * count, math.ceil(size / rows), width, height)
    axes = grid.reshape(count, -1)
    for unused in axes[:, size:].flat:
        unused.remove()
    return figure, axes[:, :size]


def style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINES[index // len(COLORS) % 4]}


def readable(name: str) -> str:
    """Puts the name of an evaluator, a measure or a setting into words.

    >>> [readable(name) for name in ("icl_rare", "rare.new", "query_loss")]
    ['In context: rare', 'Loss on rare tokens: new', 'Query loss']
    """
    whole, dot, part = name.partition(".")
    if dot:
        return f"{readable(whole)}: {part.replace('_', ' ')}"
    kind, _, pool = name.rpartition("_")
    own = f"{TITLES[kind]}: {pool}" if kind in TITLES else name.replace("_", " ")
    return _WORDS.get(name, own[:1].upper() + own[1:])


def setting(key: str) -> str:
    return readable(key.rpartition(".")[2])


def printable(text: str) -> str:
    """Spells out the bytes of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def plain(text: object, width: int = 0) -> str:
    """Keeps Matplotlib from reading a user's text as mathematics, and wraps it at any `width`."""
    lines = printable(str(text)).split("\n")
    wrapped = "\n".join(textwrap.fill(line, width) if width else line for line in lines)
    return wrapped.replace("$", r"\$")


def render(figure: matplotlib.figure.Figure, format: str, dpi: int = 160) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Journals refuse Type 3 fonts.
        figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()


def accuracy_axis(ax: Axes, title: str, chances: Iterable[float] = ()) -> None:
    ax.set_title(plain(title, 38), fontsize=10)
    ax.set(ylim=(-0.03, 1.03), ylabel="Accuracy")
    for chance in set(chances):
        ax.axhline(chance, **CHANCE)


def curve(ax: Axes, times: ArrayLike, values: ArrayLike, **look: Any) -> None:
    if np.size(times) < 3:
        look |= {"marker": look.get("marker") or "o", "markevery": None}
    ax.plot(times, values, markersize=4, **look)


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
    gaps, ratios = np.diff(positive), np.diff(np.log(positive))
    return bool(ratios.max() / ratios.min() < 0.75 * gaps.max() / gaps.min())


def mark_stages(ax: Axes, starts: Sequence[float]) -> None:
    """Draws a dotted line at each time after which a setting changes."""
    for start in set(starts):
        ax.axvline(start, color="0.3", linestyle=":", linewidth=0.9, zorder=0)
