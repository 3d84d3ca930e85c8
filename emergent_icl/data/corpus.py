"""A text as tokens: its split into training and holdout, its skew and its burstiness."""

import collections
import dataclasses
import functools
import hashlib
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError, require
from emergent_icl.storage import files

WINDOW = 128  # How far back `burstiness` looks.
_SLOPE_RANKS = 1_000
_JOINERS = "\u200c\u200d"  # Part of the spelling in Persian and in Indian scripts.
_INVISIBLE = "\u00ad\u2060\ufeff"  # Say only where a line may break.


def words(text: str) -> Iterator[str]:
    """Whatever stands between spaces. It suits text that is already tokenised."""
    return map(re.Match.group, re.finditer(r"\S+", text))


def bare_words(text: str) -> Iterator[str]:
    """Runs of letters, without punctuation or digits.

    >>> list(bare_words("the cat’s hat, 2 'mats'."))
    ['the', "cat's", 'hat', 'mats']
    """
    found = (c for c in set(text) if unicodedata.category(c)[0] in "LM")
    run = f"[a{''.join(found)}]+"  # With `a`, since a class of characters cannot be empty.
    matches = re.finditer(f"{run}(?:['{_JOINERS}]+{run})*", text.replace("’", "'"))
    return map(re.Match.group, matches)


UNITS: dict[str, Callable[[str], Iterable[str]]] = {
    "words": words,
    "bare_words": bare_words,
    "characters": iter,
}
settings.offer("data.unit", UNITS)


def read(path: files.Path) -> str:
    """Reads a UTF-8 file, whatever its line ends."""
    try:
        text = io.TextIOWrapper(io.BytesIO(path.read_bytes()), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def split(text: str, unit: str, fold_case: bool = False) -> Iterable[str]:
    """Cuts a text into tokens. Words are in lower case."""
    text = unicodedata.normalize("NFC", text)
    if unit == "characters":
        return text
    if not fold_case:
        return UNITS[unit](re.sub(f"[{_INVISIBLE}]", "", text).lower())
    if unit == "bare_words":
        text = re.sub(f"[{_JOINERS}]", " ", text)
    return UNITS[unit](text.casefold())


@dataclasses.dataclass(frozen=True)
class Part:
    """Tokens, and the lengths of the unbroken pieces of text that they were joined from."""

    tokens: np.ndarray
    pieces: np.ndarray

    @classmethod
    def at(cls, tokens: np.ndarray, places: np.ndarray) -> "Part":
        seams = np.flatnonzero(np.diff(places) > 1) + 1
        return cls(tokens[places], np.diff([0, *seams, len(places)]))

    @classmethod
    def whole(cls, tokens: np.ndarray) -> "Part":
        return cls(tokens, np.array([len(tokens)]))

    def starts(self, rng: np.random.Generator, span: int, count: int) -> np.ndarray:
        """Draws places that have `span` more tokens of their own piece after them."""
        room = np.cumsum(np.maximum(self.pieces - span, 0))
        drawn = rng.integers(room[-1], size=count)
        passed_over = np.cumsum(self.pieces) - span - room
        return drawn + passed_over[np.searchsorted(room, drawn, side="right")]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens are numbered from 0 by their frequency in the training part alone.

    Attributes:
      names: Each token's text. Those that the training part lacks come last.
      tokens: The whole text.
      held: Which of its tokens are not trained on.
      passage: How many tokens in a row make a copy, and not a common phrase.
    """

    names: list[str]
    tokens: np.ndarray
    held: np.ndarray
    passage: int

    @classmethod
    def load(cls, data: ConfigDict) -> "Corpus":
        numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        text = "\n".join(read(path).strip() for path in _files(data.path))
        units = split(text, data.unit, data.fold_case)
        tokens = np.fromiter(map(numbers.__getitem__, units), np.int32)
        require(numbers, f"data.path={data.path} holds no {data.unit}.")
        held = _held(len(tokens), data)
        order = np.argsort(-np.bincount(tokens[~held], minlength=len(numbers)), kind="stable")
        names, ranked = list(numbers), np.argsort(order).astype(np.int32)[tokens]
        return cls(
            [names[i] for i in order], ranked, held, 256 if data.unit == "characters" else 32
        )

    @functools.cached_property
    def training(self) -> Part:
        return Part.at(self.tokens, np.flatnonzero(~self.held))

    @functools.cached_property
    def holdout(self) -> Part:
        """The rest of the text, without the passages that the training part has too."""
        places = np.flatnonzero(self.held)
        return Part.at(self.tokens, places[~self.trained_in(self, self.tokens[places])])

    @functools.cached_property
    def digest(self) -> bytes:
        training, rest = self.training.tokens, self.tokens[self.held]
        described = repr((self.names, len(training))).encode()
        return hashlib.sha256(described + training.tobytes() + rest.tobytes()).digest()

    def trained_in(self, other: "Corpus", tokens: np.ndarray) -> np.ndarray:
        """Says which of some tokens of this text lie in a passage of `other`'s training part."""
        ours, theirs = self._passages(tokens), other._passages(other.training.tokens)
        if not len(ours) or not len(theirs):
            return np.zeros(len(tokens), bool)
        theirs.sort()
        copied = theirs[np.searchsorted(theirs[:-1], ours)] == ours
        return np.convolve(copied, np.ones(self.passage, bool))

    def _passages(self, tokens: np.ndarray) -> np.ndarray:
        """Hashes every run of `passage` tokens, by joining runs of half the length."""
        digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in self.names)
        hashes, span = np.frombuffer(digests, np.uint64)[tokens], 1
        while span < self.passage:
            hashes = hashes[:-span] * np.uint64(0x9E3779B97F4A7C15) + hashes[span:]
            hashes ^= hashes >> np.uint64(32)
            span *= 2
        return hashes


def shuffled(rng: np.random.Generator, tokens: np.ndarray, run: int) -> np.ndarray:
    """Cuts a text into runs of tokens, and shuffles those. Every frequency stays."""
    whole = len(tokens) // run * run
    runs = tokens[:whole].reshape(-1, run)
    return np.concatenate([runs[rng.permutation(len(runs))].ravel(), tokens[whole:]])


def zipf_slope(tokens: np.ndarray) -> float | None:
    """Fits log frequency to log rank, over the 1,000 commonest tokens."""
    counts = np.sort(np.unique(tokens, return_counts=True)[1])[::-1][:_SLOPE_RANKS]
    if len(counts) < 2:
        return None
    return float(np.polyfit(np.log(np.arange(1, len(counts) + 1)), np.log(counts), 1)[0])


def burstiness(tokens: np.ndarray, common: int) -> float | None:
    """How often a token beyond the `common` commonest occurs among the WINDOW before it."""
    ranks = np.argsort(np.argsort(-np.bincount(tokens), kind="stable"))
    places = np.flatnonzero((ranks >= common)[tokens])
    if not len(places):
        return None
    places = places[np.argsort(tokens[places], kind="stable")]
    recurs = (np.diff(tokens[places]) == 0) & (np.diff(places) <= WINDOW)
    return float(recurs.sum() / len(places))


def _held(count: int, data: ConfigDict) -> np.ndarray:
    """Marks the middle of each of some equal parts. A longer text has more, and longer ones."""
    total, held = round(data.holdout_share * count), np.zeros(count, bool)
    if data.holdout_from == "end":
        held[count - total :] = True
        return held
    pieces = max(1, math.isqrt(total) // 16)
    for part in np.array_split(held, pieces):
        start = (len(part) - total // pieces) // 2
        part[start : start + total // pieces] = True
    return held


def _files(given: str) -> list[files.Path]:
    path = files.as_path(given)
    require(path.exists(), f"data.path={given} does not exist.")
    if not path.is_dir():
        return [path]
    visible = [child for child in files.children(path) if not child.name.startswith(".")]
    found = [child for child in visible if child.suffix.lower() == ".txt" and not child.is_dir()]
    require(found, f"data.path={given} holds no .txt file. Give a text file, or a folder of them.")
    return found
