"""Pictures of sequences of pairs (the paper's Figure 1), and of attention over one of them.

Shapes: N sequences, T items in each, S tokens.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from emergent_icl import plots


def sequences(
    items: np.ndarray, classes: np.ndarray, labels: Sequence[Sequence[str]], title: str
) -> plots.Figure:
    """Draws a row for each sequence. A class that repeats within a row has a coloured frame.

    Args:
      items: [N, T, ...], with the query last.
      classes: [N, T].
      labels: The text to write under each item.
      title: The title of the figure.

    Returns:
      The figure.
    """
    count, length = classes.shape
    figure = plots.Figure((0.85 * length + 0.3, 0.98 * count + 0.55), layout="constrained")
    figure.suptitle(plots.plain(title), fontsize=10)
    axes = figure.subplots(count, length, squeeze=False)
    for row in range(count):
        shown = classes[row].tolist()
        # Going backwards gives the query's class the first colour.
        repeated = [each for each in dict.fromkeys(shown[::-1]) if shown.count(each) > 1]
        for place, ax in enumerate(axes[row]):
            _draw_item(ax, items[row, place])
            text = labels[row][place]
            is_query = place == length - 1
            ax.set_xlabel(f"? = {text}" if is_query and text != "?" else text, fontsize=8)
            if shown[place] in repeated:
                color = plots.style(repeated.index(shown[place]))["color"]
                ax.spines[:].set(color=color, linewidth=2.5)
    axes[0, 0].set_title("context", fontsize=9, loc="left")
    axes[0, -1].set_title("query", fontsize=9)
    return figure


def attention(
    patterns: Mapping[str, np.ndarray], token: int, items: np.ndarray, labels: Sequence[str]
) -> plots.Figure:
    """Draws where one token looks, with a row for each head, under a strip of the items.

    Args:
      patterns: Each head's attention [S from, S to], by the head's name.
      token: The token that attends.
      items: The items of the sequence, [T, ...].
      labels: The text of each item's label.

    Returns:
      The figure.
    """
    weights = np.stack([pattern[token] for pattern in patterns.values()])
    length = weights.shape[-1]
    height = 0.24 * len(patterns)
    figure = plots.Figure((0.55 * length + 1.6, height + 1.2), layout="constrained")
    strip, ax = figure.subplots(2, sharex=True, height_ratios=[0.55, height])
    image = ax.imshow(weights, cmap="Blues", vmin=0, aspect="auto")
    ax.set_yticks(range(len(patterns)), list(patterns), fontsize=8)
    ax.set_xticks(range(length), map(str, range(length)), fontsize=8)
    ax.set(ylabel="layer.head", xlabel="Token")
    source = "the query" if token % length == length - 1 else f"token {token % length}"
    figure.colorbar(image, ax=ax, label=f"Attention from {source}", pad=0.01)

    strip.axis("off")
    joined = length == len(items)  # Each token holds both an item and its label.
    for place, item in enumerate(items):
        column = place if joined else 2 * place
        _draw_item(strip.inset_axes((column / length, 0, 1 / length, 1)), item)
        if place < len(items) - 1:
            position = (column, 1.15) if joined else (column + 1, 0.5)
            strip.text(*position, labels[place], ha="center", va="center", fontsize=8)
    return figure


def _draw_item(ax: Axes, item: np.ndarray) -> None:
    if item.ndim == 0:  # A symbol.
        ax.text(0.5, 0.5, f"#{item}", ha="center", va="center", fontsize=7, transform=ax.transAxes)
        ax.set_aspect("equal")
    elif item.ndim == 1:  # A vector, folded into a square.
        side = math.ceil(len(item) ** 0.5)
        square = np.pad(item, (0, side * side - len(item))).reshape(side, side)
        ax.imshow(square, cmap="PuOr", vmin=-np.abs(item).max(), vmax=np.abs(item).max())
    else:
        pixels = item if item.shape[-1] == 3 else item[..., 0]
        ax.imshow(pixels.clip(0, 1), cmap="gray", vmin=0, vmax=1)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(color="0.8", visible=True)
