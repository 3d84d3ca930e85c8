"""Sequences as a model sees them, and the picture of them: the paper's Figure 1."""

import dataclasses
import io
import math
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.axes import Axes
from ml_collections import ConfigDict

from emergent_icl import files, validation
from emergent_icl.analysis import plots
from emergent_icl.data import sampling
from emergent_icl.data.dataset import Dataset, Statistics
from emergent_icl.data.presentation import Presenter, Showings, Store
from emergent_icl.data.sequences import Batch
from emergent_icl.errors import require

_MAX_DRAWN = 32


@dataclasses.dataclass(frozen=True)
class Samples:
    """N sequences of T items, the query last. A notebook displays them as a picture.

    Attributes:
      items: [N, T, ...], before standardising.
      labels: [N, T]. The query's is the right answer, or -1 if that is unknown.
      classes: [N, T]. Items of one class have the same number; an unknown one has -1.
      title: What they are.
      names: What the classes 0, 1, ... stand for, if they are a user's.
    """

    items: np.ndarray = dataclasses.field(repr=False)
    labels: np.ndarray
    classes: np.ndarray
    title: str = ""
    names: Sequence[object] = ()

    def label_text(self, row: int, place: int) -> str:
        label = self.labels[row, place]
        if label < 0:
            return "?"
        return plots.plain(self.names[self.classes[row, place]] if self.names else label)

    def plot(self) -> plots.Figure:
        """Draws the first 32 sequences. A class that repeats within one has a coloured frame."""
        rows, length = min(len(self.items), _MAX_DRAWN), self.labels.shape[1]
        figure = plots.Figure((0.85 * length + 0.3, 0.98 * rows + 0.55), layout="constrained")
        figure.suptitle(plots.plain(self.title), fontsize=10)
        axes = figure.subplots(rows, length, squeeze=False)
        for row, classes in enumerate(self.classes[:rows].tolist()):
            repeated = [c for c in dict.fromkeys(classes[::-1]) if classes.count(c) > 1]
            for place, ax in enumerate(axes[row]):
                draw_item(ax, self.items[row, place])
                text = self.label_text(row, place)
                is_query = place == length - 1
                ax.set_xlabel(f"? = {text}" if is_query and text != "?" else text, fontsize=8)
                if classes[place] in repeated:
                    color = plots.style(repeated.index(classes[place]))["color"]
                    ax.spines[:].set(color=color, linewidth=2.5)
        axes[0, 0].set_title("context", fontsize=9, loc="left")
        axes[0, -1].set_title("query", fontsize=9)
        return figure

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()


def draw_item(ax: Axes, item: np.ndarray) -> None:
    if item.ndim == 0:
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


def indices(config: ConfigDict, dataset: Dataset, name: str, count: int) -> Batch:
    """Returns the first sequences that a run of `config` trains on, or that an evaluator scores."""
    require(count >= 1, f"count={count} must be 1 or more.")
    if name == "train":
        return sampling.first_training_sequences(
            dataset.task, config.seed, config.batch_size, count
        )
    drawn = max(count, config.eval_sequences)
    batch = sampling.evaluation_set(dataset.task, config.seed, name, drawn)
    return Batch(*(array[:count] for array in batch))


def present(dataset: Dataset, statistics: Statistics, batch: Batch, name: str) -> Samples:
    items = jax.jit(Presenter.of(dataset))(Store.of(dataset), statistics, Showings.of(batch))
    items = np.asarray(items).reshape(*batch.labels.shape, *items.shape[1:])
    return Samples(items, batch.labels, batch.classes, f"{name} sequences")


def save(config: ConfigDict, name: str, count: int, output: files.PathLike) -> None:
    path = files.as_path(output)
    kind = path.suffix.lower().lstrip(".")
    require(kind in ("png", "pdf", "npz"), f"--output={output} must end in .png, .pdf or .npz.")
    require(
        kind == "npz" or count <= _MAX_DRAWN,
        f"--count={count} is too many to draw. Use at most {_MAX_DRAWN}, or an .npz --output.",
    )
    validation.validate(config)
    dataset = Dataset.load(config.data)
    batch = indices(config, dataset, name, count)
    if kind == "npz":
        buffer = io.BytesIO()
        np.savez(buffer, classes=batch.classes, exemplars=batch.exemplars, labels=batch.labels)
        files.write(path, buffer.getvalue())
    else:
        figure = present(dataset, dataset.statistics(), batch, name).plot()
        files.write(path, plots.render(figure, kind))
