"""A text as tokens: its split into training and holdout, its skew and its burstiness."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data.readers.texts import read, read_as_before
from emergent_icl.data.words import split
from emergent_icl.errors import require
from emergent_icl.storage import files

WINDOW = 128  # How many tokens back `burstiness` looks.
_SLOPE_RANKS = 1_000
# A run of this many tokens that occurs twice is a copy, and not just a common phrase.
# Both must be powers of two.
_PASSAGE_WORDS = 32
_PASSAGE_CHARACTERS = 256


@dataclasses.dataclass(frozen=True)
class Part:
    """Some pieces of a text, joined end to end.

    Attributes:
      tokens: The tokens of all the pieces.
      pieces: The length of each piece.
    """

    tokens: np.ndarray
    pieces: np.ndarray

    @classmethod
    def at(cls, tokens: np.ndarray, places: np.ndarray) -> "Part":
        """Takes the tokens at some increasing positions. Each gap starts a new piece."""
        boundaries = np.flatnonzero(np.diff(places) > 1) + 1
        return cls(tokens[places], np.diff([0, *boundaries, len(places)]))

    @classmethod
    def whole(cls, tokens: np.ndarray) -> "Part":
        """Takes all the tokens as one piece."""
        return cls(tokens, np.array([len(tokens)]))

    def starts(self, rng: np.random.Generator, span: int, count: int) -> np.ndarray:
        """Draws `count` positions, uniformly among those with `span` more tokens in their piece."""
        # Number the valid positions from 0, draw among those, and add back the invalid ones.
        valid_so_far = np.cumsum(np.maximum(self.pieces - span, 0))
        drawn = rng.integers(valid_so_far[-1], size=count)
        piece = np.searchsorted(valid_so_far, drawn, side="right")
        invalid_before = np.cumsum(self.pieces) - span - valid_so_far
        return drawn + invalid_before[piece]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text whose tokens are numbered from 0 by their frequency in the training part.

    Attributes:
      names: Each token's text. Those that the training part lacks come last.
      tokens: The whole text.
      held: For each position, whether it is held out of training.
      passage: How many equal tokens in a row count as a copy.
    """

    names: list[str]
    tokens: np.ndarray
    held: np.ndarray
    passage: int

    @classmethod
    @settings.reads(
        "data.path",
        "data.unit",
        "data.fold_case",
        "data.holdout_share",
        "data.holdout_from",
        "data.former_reading",
    )
    def load(cls, data: ConfigDict) -> "Corpus":
        """Reads, cuts and splits the text that `config.data` describes."""
        path = files.as_path(data.path)
        require(path.exists(), f"data.path={data.path} does not exist.")
        text = read_as_before(path) if data.former_reading else read(path)
        units = split(text, data.unit, data.fold_case, data.former_reading)

        # Number the tokens in order of first appearance, then again by their training frequency.
        numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        tokens = np.fromiter(map(numbers.__getitem__, units), np.int32)
        require(numbers, f"data.path={data.path} holds no {data.unit}.")
        held = _holdout_mask(len(tokens), data)
        counts = np.bincount(tokens[~held], minlength=len(numbers))
        commonest_first = np.argsort(-counts, kind="stable")
        ranks = np.argsort(commonest_first).astype(np.int32)
        names = list(numbers)
        return cls(
            names=[names[number] for number in commonest_first],
            tokens=ranks[tokens],
            held=held,
            passage=_PASSAGE_CHARACTERS if data.unit == "characters" else _PASSAGE_WORDS,
        )

    @functools.cached_property
    def training(self) -> Part:
        """The text that is not held out."""
        return Part.at(self.tokens, np.flatnonzero(~self.held))

    @functools.cached_property
    def holdout(self) -> Part:
        """The held-out text, without the passages that the training part has too."""
        places = np.flatnonzero(self.held)
        copied = self.trained_in(self, self.tokens[places])
        return Part.at(self.tokens, places[~copied])

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of the tokens and their split, which does not depend on how files were saved."""
        training = self.training.tokens
        held_out = self.tokens[self.held]
        header = repr((self.names, len(training))).encode()
        return hashlib.sha256(header + training.tobytes() + held_out.tobytes()).digest()

    def trained_in(self, other: "Corpus", tokens: np.ndarray) -> np.ndarray:
        """Marks those `tokens` of this text that lie in a passage of `other`'s training part."""
        ours = self._passage_hashes(tokens)
        theirs = other._passage_hashes(other.training.tokens)
        if not len(ours) or not len(theirs):
            return np.zeros(len(tokens), bool)
        theirs.sort()
        starts_a_copy = theirs[np.searchsorted(theirs[:-1], ours)] == ours
        return np.convolve(starts_a_copy, np.ones(self.passage, bool))

    def _passage_hashes(self, tokens: np.ndarray) -> np.ndarray:
        """Hashes every run of `passage` tokens, by joining the hashes of runs half as long."""
        digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in self.names)
        hashes = np.frombuffer(digests, np.uint64)[tokens]
        span = 1
        while span < self.passage:
            hashes = hashes[:-span] * np.uint64(0x9E3779B97F4A7C15) + hashes[span:]
            hashes ^= hashes >> np.uint64(32)
            span *= 2
        return hashes


def shuffled(rng: np.random.Generator, tokens: np.ndarray, run: int) -> np.ndarray:
    """Cuts a text into runs of `run` tokens, and shuffles those. Token frequencies do not change.

    >>> shuffled(np.random.default_rng(0), np.arange(7), run=2).tolist()
    [4, 5, 0, 1, 2, 3, 6]
    """
    end = len(tokens) // run * run
    runs = tokens[:end].reshape(-1, run)
    return np.concatenate([runs[rng.permutation(len(runs))].ravel(), tokens[end:]])


def zipf_slope(tokens: np.ndarray) -> float | None:
    """Fits a line to log frequency against log rank, over the 1,000 commonest tokens.

    Returns:
      The slope, or None if all the tokens are the same.

    >>> round(zipf_slope(np.repeat([0, 1, 2], [6, 3, 2])), 3)
    -1.0
    """
    _, counts = np.unique(tokens, return_counts=True)
    counts = np.sort(counts)[::-1][:_SLOPE_RANKS]
    if len(counts) < 2:
        return None
    ranks = np.arange(1, len(counts) + 1)
    slope, _ = np.polyfit(np.log(ranks), np.log(counts), 1)
    return float(slope)


def burstiness(tokens: np.ndarray, common: int) -> float | None:
    """Measures how often a rare token has already occurred among the `WINDOW` tokens before it.

    Args:
      tokens: A text.
      common: How many of the commonest tokens are not rare.

    Returns:
      A share of the rare tokens' occurrences, or None if there are none.

    >>> burstiness(np.array([0, 0, 0, 1, 1, 2, 3]), common=1)
    0.25
    """
    ranks = np.argsort(np.argsort(-np.bincount(tokens), kind="stable"))
    places = np.flatnonzero((ranks >= common)[tokens])
    if not len(places):
        return None
    places = places[np.argsort(tokens[places], kind="stable")]  # Each token's positions in a row.
    recurs = (np.diff(tokens[places]) == 0) & (np.diff(places) <= WINDOW)
    return float(recurs.sum() / len(places))


def _holdout_mask(count: int, data: ConfigDict) -> np.ndarray:
    """Marks which of `count` positions are held out.

    The text is cut into equal sections, and the middle of each is held out. Both the number of
    pieces and their length grow with the square root of the text's length.
    """
    total = round(data.holdout_share * count)
    held = np.zeros(count, bool)
    if data.holdout_from == "end":
        held[count - total :] = True
        return held
    pieces = max(1, math.isqrt(total) // 16)
    length = total // pieces
    for section in np.array_split(held, pieces):
        start = (len(section) - length) // 2
        section[start : start + length] = True
    return held
