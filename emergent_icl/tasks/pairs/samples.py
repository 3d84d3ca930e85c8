"""Sequences of pairs as the model sees them, with their items written out."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from emergent_icl import plots
from emergent_icl.errors import require
from emergent_icl.tasks import own_arrays
from emergent_icl.tasks.batch import Batch, random_keys
from emergent_icl.tasks.pairs import figures, head_scores
from emergent_icl.tasks.shown import MOST_DRAWN, Shown


@dataclasses.dataclass(frozen=True)
class Samples(Shown):
    """N sequences of T items, the query last. A notebook displays them as a picture.

    Attributes:
      items: [N, T, ...], before standardising. Pixels are floats with white at 1, or bytes.
      labels: [N, T]. The query's is the right answer, or -1 if that is unknown.
      classes: [N, T]. Items of one class have the same number; an unknown one has -1.
      title: The title of the picture.
      names: What the labels 0, 1, ... stand for, if they are a user's.
      evaluator: The evaluator that drew them, whose rule `Run.score` applies.
      drawn: If a sampler drew them, its batch of indices and random keys.

    Example:
      >>> items = np.zeros((1, 3, 28, 28, 1))
      >>> Samples(items, labels=[[4, 7, 4]], classes=[[0, 1, 0]]).labels.shape
      (1, 3)
    """

    items: np.ndarray = dataclasses.field(repr=False)
    labels: np.ndarray
    classes: np.ndarray
    title: str = ""
    names: Sequence[object] = ()
    evaluator: str = ""
    drawn: Batch | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        labels = own_arrays.as_array("labels", self.labels)
        classes = own_arrays.as_array("classes", self.classes)
        items = own_arrays.as_array("items", self.items)
        require(
            labels.ndim == 2
            and items.shape[:2] == labels.shape == classes.shape
            and {labels.dtype.kind, classes.dtype.kind} <= {"i", "u"},
            "Samples need items [sequence, item, ...], and whole labels and classes [sequence, "
            f"item], not {list(items.shape)}, {list(labels.shape)} and {list(classes.shape)}.",
        )
        require(
            len(labels) and labels.shape[1] > 1,
            "Samples need a sequence or more, each with an example or more and then the query.",
        )
        if items.ndim == 5 and items.dtype.kind in "iu":  # Pictures, as bytes.
            own_arrays.require_indices("items", items, 256)
            items = items / np.float32(255)
        for name, array in (("items", items), ("labels", labels), ("classes", classes)):
            object.__setattr__(self, name, array)

    @property
    def batch(self) -> Batch:  # type: ignore[override]
        """The arrays that the model reads."""
        classes = self.classes.astype(np.int32)
        labels = self.labels.astype(np.int32)
        if self.drawn is not None and np.array_equal(self.drawn.classes, classes):
            return self.drawn.replace(labels=labels, items=self.items)
        # A user's own items have no exemplar numbers, so each takes the first place that shows it.
        is_traced = own_arrays.is_traced(self.items)
        same = np.indices(labels.shape)[1] if is_traced else numbered(self.items)
        exemplars = (same[:, :, None] == same[:, None]).argmax(-1).astype(np.int32)
        keys = random_keys(np.random.default_rng(0), len(labels))
        return Batch(
            classes=classes, exemplars=exemplars, labels=labels, keys=keys, items=self.items
        )

    def require_targets(self) -> None:
        require(
            own_arrays.is_traced(self.labels) or self.labels.min() >= 0,
            "To be scored, every query needs its label, from 0.",
        )

    def answer(self, logits: np.ndarray) -> dict[object, float]:
        """Averages each name's logit over a prompt's sequences, and normalises over the names."""
        require(self.names, "This run labels items. Use predict.")
        by_name = [np.roll(row[: len(self.names)], turn) for turn, row in enumerate(logits)]
        mean = np.mean(by_name, axis=0, dtype=np.float64)
        odds = np.exp(mean - mean.max())
        return dict(zip(self.names, (odds / odds.sum()).tolist()))

    def head_scores(self, attention: np.ndarray) -> dict[str, np.ndarray]:
        return head_scores.score(attention, self.classes)

    def plot(self) -> plots.Figure:
        """Draws the first 32 sequences. A class that repeats within one has a coloured frame."""
        rows = range(min(len(self.items), MOST_DRAWN))
        texts = [self._label_texts(row) for row in rows]
        return figures.sequences(self.items[rows], self.classes[rows], texts, self.title)

    def plot_attention(
        self, patterns: Mapping[str, np.ndarray], row: int, token: int
    ) -> plots.Figure:
        """Shows where one token of one sequence looks, for each head, under the actual items."""
        return figures.attention(patterns, token, self.items[row], self._label_texts(row))

    def label_text(self, row: int, place: int) -> str:
        """Returns an item's label as a picture writes it."""
        label = self.labels[row, place]
        if label < 0:
            return "?"
        return plots.plain(self.names[self.classes[row, place]] if self.names else label)

    def _label_texts(self, row: int) -> list[str]:
        return [self.label_text(row, place) for place in range(self.labels.shape[1])]


def numbered(items: np.ndarray) -> np.ndarray:
    """Gives items [N, T, ...] numbers [N, T], which are equal for equal items."""
    seen: dict[bytes, int] = {}
    return np.array([[seen.setdefault(one.tobytes(), len(seen)) for one in row] for row in items])
