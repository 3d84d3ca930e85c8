"""Token sequences as a model sees them, their pictures, and the head scores that they allow.

Attention is [N sequences, L layers, H heads, S from, S to].
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from emergent_icl import plots
from emergent_icl.data import corpus
from emergent_icl.errors import log, require
from emergent_icl.tasks import own_arrays
from emergent_icl.tasks.batch import Batch, random_keys
from emergent_icl.tasks.shown import MOST_DRAWN, Shown, previous_token
from emergent_icl.tasks.task import Facts

if TYPE_CHECKING:
    import pandas as pd

# The name of token 0. No token of a text has this name, since none has a space inside it.
OTHER = "<any other>"
_MAX_WRITTEN = 256  # The most tokens of one sequence in a picture.
_COLUMNS = 110  # The characters in a line of a picture.


@dataclasses.dataclass(frozen=True)
class TokenSamples(Shown):
    """N sequences of S tokens. A notebook displays them as a picture.

    Attributes:
      batch: Their `tokens`, their `targets`, and which of those are `scored`.
      names: Each token's text, if the task has any.
      title: The title of the picture.
      evaluator: The evaluator that drew them.
    """

    batch: Batch = dataclasses.field(repr=False)
    names: Sequence[str] = dataclasses.field(default=(), repr=False)
    title: str = ""
    evaluator: str = ""

    @property
    def tokens(self) -> np.ndarray:
        return self.batch.tokens

    @property
    def is_sparse(self) -> bool:
        """Whether only some predictions are scored, apart from the last, which prompts lack."""
        return bool(self.batch.scored.any() and not self.batch.scored[:, :-1].all())

    def require_targets(self) -> None:
        scored = self.batch.scored
        require(own_arrays.is_traced(scored) or scored.any(), "These have no token to predict.")

    def text(self, token: int) -> str:
        """Returns a token as a picture writes it, with spaces and control characters visible."""
        name = self.names[token] if self.names else str(token)
        if name == " ":
            return "␣"
        return name if name.isprintable() else repr(name)[1:-1]

    def plot(self) -> plots.Figure:
        """Writes out the first 256 tokens of the first 32 sequences.

        Where only some predictions are scored, those are coloured and followed by their target.
        """
        is_sparse = self.is_sparse
        placed = []
        line = 0.0
        for row in range(min(len(self.tokens), MOST_DRAWN)):
            column = 0
            for place, token in enumerate(self.tokens[row, :_MAX_WRITTEN]):
                text = self.text(token)
                color = "black"
                if is_sparse and self.batch.scored[row, place]:
                    text += f"→{self.text(self.batch.targets[row, place])}"
                    color = plots.COLORS[5]
                if column + len(text) > _COLUMNS:
                    line += 1
                    column = 0
                placed.append((column, line, text, color))
                column += len(text) + 1
            line += 1.8
        figure = plots.Figure((0.068 * _COLUMNS + 0.2, 0.16 * line + 0.45), layout="constrained")
        ax = figure.subplots()
        ax.set(xlim=(0, _COLUMNS), ylim=(line, 0))
        ax.set_title(plots.plain(self.title), fontsize=10)
        ax.axis("off")
        style: plots.Style = {"family": "monospace", "fontsize": 8, "clip_on": True}
        for column, line, text, color in placed:
            ax.text(column, line + 1, plots.plain(text), color=color, **style)
        return figure

    def token_texts(self, row: int, length: int) -> list[str]:
        return [self.text(token) for token in self.tokens[row]]

    def plot_attention(
        self, patterns: Mapping[str, np.ndarray], row: int, token: int
    ) -> plots.Figure:
        """Shows where one token looks. If only some tokens are scored, -1 is the last of those."""
        scored = np.flatnonzero(self.batch.scored[row])
        if token == -1 and self.is_sparse and len(scored):
            token = scored[-1]
        return super().plot_attention(patterns, row, token)

    def answer(self, logits: np.ndarray) -> "pd.Series":
        """Turns one sequence's logits [1, S, V] into a Series by token, the likeliest first."""
        import pandas as pd  # Imported here, so that training does not wait for it.

        require(len(logits) == 1, f"next_token takes one sequence, not {len(logits)}. Use logits.")
        odds = np.exp(logits[0, -1].astype(np.float64) - logits[0, -1].max())
        probabilities = pd.Series(odds / odds.sum(), list(self.names) or None, name="probability")
        return probabilities.sort_values(ascending=False, kind="stable")

    def head_scores(self, attention: np.ndarray) -> dict[str, np.ndarray]:
        """Scores the two steps of induction, each less what uniform attention would give.

        At a scored token that has come before, an induction head attends to what followed it then.
        A previous-token head attends from those followers to the token before them.
        """
        visible = np.tri(attention.shape[-1], dtype=bool)
        previous = np.pad(self.tokens[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        # [N, S from, S to]: whether `to` follows an earlier occurrence of the token at `from`.
        follows = (self.tokens[:, :, None] == previous[:, None]) & visible
        followers = follows.sum(2, keepdims=True)
        usable = (followers > 0) & self.batch.scored[..., None]
        require(usable.any(), "Induction needs sequences in which a scored token has come before.")
        uniform_share = followers / visible.sum(1, keepdims=True)
        weights = (follows - uniform_share) * (visible & usable)
        induction = np.einsum("nlhst,nst->lh", attention, weights.astype(np.float32))
        return {
            "previous_token": previous_token(attention, (follows & usable).any(1)),
            "induction": induction / usable.sum(),
        }


def prompt(config: ConfigDict, facts: Facts, given: TokenSamples | str | ArrayLike) -> TokenSamples:
    """Turns what a user gives to a loaded run into sequences.

    Args:
      config: The run's settings.
      facts: What the run recorded of its data.
      given: A text, a sequence of token numbers, several of one length, or `TokenSamples`.

    Returns:
      The sequences, in which every token but the last has the next as its target.
    """
    names = facts.get("names", ())
    size = facts["num_labels"]
    if isinstance(given, TokenSamples):
        return dataclasses.replace(given, batch=_checked(given.batch, size))
    require(
        not isinstance(given, Shown), f"These sequences are not of task={config.task}, but another."
    )
    if isinstance(given, str):
        require(names, f"task={config.task} has no text. Give its tokens as numbers.")
        given = _tokenize(given, names, config.data)
    tokens = np.atleast_2d(np.array(given, object))
    require(
        tokens.size
        and tokens.ndim == 2
        and all(isinstance(t, int | np.integer) and 0 <= t < size for t in tokens.flat),
        f"A prompt is one token or more, as numbers from 0 to {size - 1}, not {given!r:.80}.",
    )
    tokens = tokens.astype(np.int32)
    count = len(tokens)
    batch = Batch(
        tokens=tokens,
        targets=np.roll(tokens, -1, axis=1),
        scored=np.tile(np.arange(tokens.shape[1]) < tokens.shape[1] - 1, (count, 1)),
        rank=np.zeros(count, np.int32),
        truth=None,
        keys=random_keys(np.random.default_rng(0), count),
    )
    return TokenSamples(batch, names, "prompt")


def _checked(given: Batch, size: int) -> Batch:
    """Checks a user's batch against a vocabulary of `size` tokens."""
    batch = own_arrays.checked(given, ("tokens", "targets", "scored", "rank"))
    shape = batch.tokens.shape
    require(
        len(shape) == 2 and shape[1], f"`tokens` must have shape [sequence, token], not {[*shape]}."
    )
    own_arrays.require_shape("targets", batch.targets, shape, "sequence, token")
    own_arrays.require_shape("scored", batch.scored, shape, "sequence, token")
    own_arrays.require_shape("rank", batch.rank, shape[:1], "sequence")
    own_arrays.require_indices("tokens", batch.tokens, size)
    own_arrays.require_indices("targets", batch.targets, size)
    require(batch.scored.dtype == bool, f"`scored` must be booleans, not {batch.scored.dtype}.")
    truth = getattr(batch, "truth", None)
    if truth is not None:
        own_arrays.require_shape("truth", truth, (shape[0], size), "sequence, vocabulary")
        require(
            own_arrays.is_traced(truth)
            or (truth.min() >= 0 and np.allclose(truth.sum(1), 1, atol=1e-4)),
            "Each row of `truth` must be probabilities that add up to 1.",
        )
    # In a narrower or unsigned type, arithmetic on tokens could wrap around.
    tokens = batch.tokens.astype(np.int32)
    return batch.replace(tokens=tokens, targets=batch.targets.astype(np.int32), truth=truth)


def _tokenize(text: str, names: Sequence[str], data: ConfigDict) -> list[int]:
    """Returns a text's token numbers. The text may hold `OTHER`, which is token 0."""
    units: list[str] = []
    for index, part in enumerate(text.split(OTHER)):
        if index:
            units.append(OTHER)
        units += corpus.split(part, data.unit, data.fold_case, data.former_reading)
    numbers = {name: number for number, name in enumerate(names)}
    unknown = [unit for unit in dict.fromkeys(units) if unit not in numbers]
    if unknown:
        log(f"Outside the vocabulary, and read as {OTHER}: {', '.join(map(repr, unknown[:10]))}.")
    return [numbers.get(unit, 0) for unit in units]
