"""Sequences that can be drawn. A task has its own subclass of `Shown`, or else uses `Arrays`.

Attention is [N sequences, L layers, H heads, S from, S to].
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from emergent_icl import plots
from emergent_icl.errors import UserError
from emergent_icl.tasks.batch import Batch

MOST_DRAWN = 32  # The most sequences in one picture.


class Shown:
    """Sequences that a notebook displays as a picture. Each subclass is a frozen dataclass.

    Attributes:
      batch: The arrays that the model reads.
      title: The title of the picture.
      evaluator: The evaluator that drew them, whose rule `Run.score` applies.
    """

    batch: Batch
    title: str
    evaluator: str

    def plot(self) -> plots.Figure:
        """Draws each array of the first sequences: numbers as dots, and vectors as a heat map."""
        arrays = {
            name: array
            for name, array in vars(self.batch).items()
            if name != "keys" and np.ndim(array) > 1
        }
        count = min(len(self.batch), MOST_DRAWN)
        figure, axes = plots.panels(count, len(arrays), width=2.8, height=1.4)
        for column, (name, array) in zip(axes.T, arrays.items()):
            column[0].set_title(plots.plain(name), fontsize=10)
            largest = np.abs(array[:count]).max()
            for ax, row in zip(column, array):
                if row.ndim == 1:
                    ax.plot(row, "o", color=plots.COLORS[0], markersize=4)
                else:
                    values = row.reshape(len(row), -1).T
                    ax.imshow(values, "PuOr", vmin=-largest, vmax=largest, aspect="auto")
        figure.suptitle(plots.plain(self.title), fontsize=10)
        return figure

    def head_scores(self, attention: np.ndarray) -> dict[str, np.ndarray]:
        """Returns scores [L, H] by name."""
        return {"previous_token": previous_token(attention, np.ones(attention.shape[-1]))}

    def token_texts(self, row: int, length: int) -> list[str]:
        """Returns a label for each of the `length` tokens of one sequence."""
        return [str(place) for place in range(length)]

    def plot_attention(
        self, patterns: Mapping[str, np.ndarray], row: int, token: int
    ) -> plots.Figure:
        """Shows where one token of one sequence looks, for each head."""
        attention = np.stack(list(patterns.values()))
        token %= attention.shape[-1]
        size = (min(0.13 * token + 3, 18), 0.24 * len(patterns) + 1.8)
        figure = plots.Figure(size, layout="constrained")
        ax = figure.subplots()
        weights = attention[:, token, : token + 1]
        image = ax.imshow(weights, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        ax.set_yticks(range(len(patterns)), list(patterns), fontsize=8)
        texts = self.token_texts(row, attention.shape[-1])[: token + 1]
        texts = [plots.plain(text) for text in texts]
        stride = math.ceil(len(texts) / 128)
        rotation = 90 if max(map(len, texts)) > 2 else 0
        ax.set_xticks(range(0, len(texts), stride), texts[::stride], fontsize=7, rotation=rotation)
        ax.set(ylabel="layer.head", xlabel="Token")
        ax.set_title(f"Attention from token {token}: {texts[-1]}", fontsize=10)
        figure.colorbar(image, ax=ax, pad=0.01)
        return figure

    def answer(self, logits: np.ndarray) -> Any:
        """Returns the model's answer to a prompt, in the user's terms."""
        raise UserError("This task has no answers by name. Use logits, for its outputs.")

    def require_targets(self) -> None:
        """Raises UserError if the right answers to these sequences are not known."""

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()


@dataclasses.dataclass(frozen=True)
class Arrays(Shown):
    """The sequences of a task that has no picture of its own."""

    batch: Batch = dataclasses.field(repr=False)
    title: str = ""
    evaluator: str = ""


def previous_token(attention: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Scores each head's attention to the previous token, less what uniform attention gives it.

    Args:
      attention: [N, L, H, S, S].
      where: Marks the tokens to average over, [N, S] or [S].

    Returns:
      Scores [L, H].
    """
    places = np.arange(1, attention.shape[-1])
    above_uniform = attention[..., places, places - 1] - 1 / (places + 1)
    weights = np.broadcast_to(where[..., 1:], (len(attention), len(places)))
    return np.einsum("nlhs,ns->lh", above_uniform, weights) / weights.sum()
