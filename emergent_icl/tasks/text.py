"""Next-token prediction on a user's text, tested on held-out pieces of it.

Token 0 stands for everything outside the vocabulary. Every other token's number is its frequency
rank in the training part. Shapes: N sequences, S tokens in each.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import ClassVar

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data import corpus
from emergent_icl.data.corpus import Corpus, Part
from emergent_icl.data.sequences import per_class
from emergent_icl.errors import UserError, log, require
from emergent_icl.settings import If
from emergent_icl.storage import files
from emergent_icl.tasks.batch import Batch, Score, Targets
from emergent_icl.tasks.measures import LOSS, Measure
from emergent_icl.tasks.streams import Sequences, Stream
from emergent_icl.tasks.task import Facts, Measured, Reported
from emergent_icl.tasks.token_samples import OTHER

_UNK = "<unk>"  # How corpora such as WikiText write a word that they have left out.
_MOST_UNSEEN = 0.5  # The share of held-out tokens that training lacks. Real text has a few percent.


def training(rng: np.random.Generator, task: "Text", count: int) -> Sequences:
    """Draws windows of the training text."""
    return task.windows(task.training, task.training.starts(rng, task.data.length, count))


def held_out(rng: np.random.Generator, task: "Text", count: int) -> Sequences:
    """Draws windows of the held-out text in overlapping pairs.

    The tokens that come late in the first window come early in the second, so `_in_context` can
    compare their losses after a long and a short context.
    """
    early, late = _early_and_late(task.data.length)
    offsets = np.array([0, late.start - early.start])
    firsts = task.holdout.starts(rng, task.data.length + offsets[1], (count + 1) // 2)
    return task.windows(task.holdout, np.add.outer(firsts, offsets).ravel()[:count])


def repeats(rng: np.random.Generator, task: "Text", count: int) -> Sequences:
    """Draws random tokens followed by the same again, scored where copying could predict them."""
    places = np.arange(task.data.length + 1)
    half = len(places) // 2
    stream = rng.integers(1, task.size, size=(count, half))[:, places % half]
    return Sequences.shifted(stream, scored=places[:-1] >= half)


class Text(Stream):
    """Predicts each token of a text from the tokens before it."""

    reads = (
        *Stream.reads,
        "data.path",
        "data.unit",
        "data.holdout_share",
        "data.holdout_from",
        "data.shuffle",
        "data.common_classes",
        "data.score_unknown",
        "data.former_reading",
        {"data.fold_case": If("a data.unit of words", lambda c: c.data.unit != "characters")},
        {"data.split_seed": If("data.shuffle above 0", lambda config: config.data.shuffle)},
    )
    samplers: ClassVar = {
        "train": training,
        "text": held_out,
        "trained": training,
        "repeats": repeats,
    }

    @property
    def measures(self) -> Mapping[str, Measure]:
        declared = {
            "loss": LOSS,
            "rare.shown": Measure(better="lower", family="rare", label="shown"),
            "rare.new": Measure(better="lower", family="rare", label="new"),
            "in_context_score": Measure(better="lower"),
            "repeat_gain": Measure(better="higher"),
        }
        for name in ("loss", "rare.shown", "rare.new"):
            declared[f"{name}@unigram"] = Measure(reference_for=name, label="unigram")
        for span in _spans(self.data.length):
            declared[f"position.{span}"] = Measure(better="lower", family="position", label=span)
        return declared

    @functools.cached_property
    def corpus(self) -> Corpus:
        text = self.memo.get(Corpus.load, self.data)
        _require_enough(text, self.data)
        return text

    @functools.cached_property
    def size(self) -> int:
        return min(self.data.vocabulary, int(self.corpus.training.tokens.max()) + 2)

    @functools.cached_property
    def training(self) -> Part:
        part = self.corpus.training
        if not self.data.shuffle:
            return part
        rng = np.random.default_rng(self.data.split_seed)
        return Part.whole(corpus.shuffled(rng, part.tokens, self.data.shuffle))

    @functools.cached_property
    def holdout(self) -> Part:
        part = self.corpus.holdout
        return Part.whole(part.tokens) if self.data.holdout_from == "end" else part

    def windows(self, part: Part, starts: np.ndarray) -> Sequences:
        """Returns the sequences that begin at `starts` in a part of the text."""
        every = np.lib.stride_tricks.sliding_window_view(part.tokens, self.data.length + 1)
        return Sequences.shifted(self._in_vocabulary(every[starts]))

    def check(self) -> None:
        require(
            self.data.path,
            "task=text needs data.path: a file of text or JSON Lines, or a folder of them. The "
            "`text` config takes it from EMERGENT_ICL_WIKITEXT.",
        )

    def _statistics(self) -> dict[str, float | None]:
        """Describes the text. Unless its name says otherwise, a figure is of the whole text."""
        text = self.corpus
        held = self.holdout.tokens
        common = self.data.common_classes
        shuffled = corpus.shuffled(np.random.default_rng(0), text.tokens, 1)
        return {
            "tokens": len(text.tokens),
            "types": len(text.names),
            "zipf_slope": corpus.zipf_slope(text.tokens),
            "burstiness": corpus.burstiness(text.tokens, common),
            "burstiness_if_shuffled": corpus.burstiness(shuffled, common),
            "training_burstiness": corpus.burstiness(self.training.tokens, common),
            "holdout_tokens": len(held),
            "holdout_copies_dropped": int(text.held.sum()) - len(held),
            "holdout_outside_vocabulary": float(np.mean(self._in_vocabulary(held) == 0)),
        }

    def facts(self) -> Facts:
        data = self.data
        statistics = self._statistics()
        if data.common_classes >= self.size - 1:
            log(f"data.common_classes={data.common_classes} leaves none of {self.size:,} rare.")
        phrases = [
            f"{name.replace('_', ' ')} {round(value, 3):,}"
            for name, value in statistics.items()
            if value is not None
        ]
        return {
            **super().facts(),
            "summary": f"text in {data.unit}: {', '.join(phrases)}",
            "path": str(files.as_path(data.path)),
            "fingerprint": _fingerprint(self.corpus, self.size),
            "corpus": statistics,
            "names": [OTHER, *self.corpus.names[: self.size - 1]],
        }

    def require_heir(self, config: ConfigDict, facts: Facts, same_labels: bool) -> None:
        if facts["fingerprint"] == self.recorded["fingerprint"]:
            return
        require(
            not same_labels or facts["names"] == self.recorded["names"],
            "its vocabulary differs from this run's, so its tokens mean other things. Leave labels "
            "and head out of init_modules.",
        )
        # The other run's text is split into tokens as ours is, so that the two can be compared.
        changes = {f"data.{key}": self.data[key] for key in ("unit", "fold_case")}
        changes["data.path"] = facts["path"]
        try:
            found = Corpus.load(settings.changed(config, {"data.path": facts["path"]}).data)
            same = _fingerprint(found, facts["num_labels"]) == facts["fingerprint"]
            require(same, f"{facts['path']} is no longer what it was trained on.")
            theirs = Corpus.load(settings.changed(config, changes).data)
        except UserError as error:
            raise UserError(
                f"its text is needed, to rule out this run's holdout: {error}"
            ) from None
        seen = self.corpus.trained_in(theirs, self.corpus.holdout.tokens).mean()
        require(not seen, f"it was trained on {seen:.1%} of the text that this run holds out.")

    def targets(self, batch: Batch, training: bool) -> Targets:
        """Training scores unknown words. Evaluation leaves them out, since they test no skill."""
        if training or self.data.score_unknown:
            return super().targets(batch, training)
        names = self.recorded["names"]
        unk = "".join(corpus.split(_UNK, self.data.unit))
        unk_token = names.index(unk) if unk in names else 0
        known = (batch.targets > 0) & (batch.targets != unk_token)
        return super().targets(batch.replace(scored=batch.scored & known), training)

    def references(self, name: str, batch: Batch) -> Mapping[str, np.ndarray]:
        counts = np.bincount(self._in_vocabulary(self.training.tokens), minlength=self.size) + 1
        require(
            np.any(self.targets(batch, training=False).weights),
            f"None of the tokens to predict is among the data.vocabulary={self.size}.",
        )
        unigram = -np.log(counts / counts.sum())[batch.targets]
        return {**super().references(name, batch), "unigram": unigram}

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, jax.Array]:
        return {}

    def scores(self, name: str, batch: Batch, measured: Measured) -> Reported:
        losses = measured["loss"]
        counted = np.array(self.targets(batch, training=False).weights, bool)
        masks = {"loss": counted}  # For each of these measures, the tokens that it averages over.
        by_context = {}
        if batch.scored.all():  # True of running text, and false of `repeats`.
            shown = _shown(batch)
            rare = counted & (batch.targets > self.data.common_classes)
            masks["rare.shown"] = rare & shown
            masks["rare.new"] = rare & ~shown
            by_context = _in_context(losses, counted, rare, shown, batch)
            for span, places in _spans(losses.shape[1]).items():
                by_context[f"position.{span}"] = Score.over(losses[:, places], counted[:, places])
        scores = {key: Score.over(losses, mask) for key, mask in masks.items()} | by_context
        for key, mask in masks.items():
            scores[f"{key}@unigram"] = Score.over(batch.unigram, mask)
        return {key: score for key, score in scores.items() if np.any(score.count)}

    def _in_vocabulary(self, tokens: np.ndarray) -> np.ndarray:
        """Turns the corpus's tokens, which count from 0, into the model's."""
        return np.where(tokens + 1 < self.size, tokens + 1, 0)


def _fingerprint(text: Corpus, size: int) -> str:
    return hashlib.sha256(text.digest + str(size).encode()).hexdigest()


def _shown(batch: Batch) -> np.ndarray:
    """Says which targets have come before in their sequence."""
    stream = np.hstack([batch.tokens[:, :1], batch.targets])
    places = np.broadcast_to(np.arange(stream.shape[1]), stream.shape)
    return (per_class(places, stream) < places)[:, 1:]


def _in_context(
    losses: np.ndarray, counted: np.ndarray, rare: np.ndarray, shown: np.ndarray, batch: Batch
) -> dict[str, Score]:
    """Compares the same tokens late in one window of `held_out` and early in the next.

    Both windows of a pair get the pair's score. Sequences that are not such pairs get no score.
    """
    early, late = _early_and_late(losses.shape[1])
    pairs, unpaired = divmod(len(losses), 2)
    first = 2 * np.arange(pairs)
    second = first + 1
    if not pairs or (batch.targets[first, late] != batch.targets[second, early]).any():
        return {}
    change = losses[first, late] - losses[second, early]
    shown_only_late = shown[first, late] & ~shown[second, early]
    scores = {
        "in_context_score": Score.over(change, counted[first, late]),
        "repeat_gain": Score.over(-change, rare[first, late] & shown_only_late),
    }
    return jax.tree.map(lambda by_pair: np.pad(np.repeat(by_pair, 2), (0, unpaired)), scores)


def _spans(length: int) -> dict[str, slice]:
    """Groups a sequence's predictions by how many tokens of context they have.

    >>> list(_spans(12))
    ['1', '2', '3-4', '5-8', '9-12']
    """
    spans = {}
    start = 0
    while start < length:
        end = min(max(1, 2 * start), length)
        name = str(end) if end == start + 1 else f"{start + 1}-{end}"
        spans[name] = slice(start, end)
        start = end
    return spans


def _early_and_late(length: int) -> tuple[slice, slice]:
    """Returns the second sixteenth of the positions, and the last sixteenth."""
    width = max(1, length // 16)
    return slice(length // 16, length // 16 + width), slice(length - width, length)


def _require_enough(text: Corpus, data: ConfigDict) -> None:
    """Raises UserError unless the text has enough to train on, and enough new text to test on."""
    trained = text.training.tokens
    held = text.tokens[text.held]
    needed = 2 * data.length
    whose = f"data.path={data.path}"
    unseen = np.mean(held > trained.max(initial=0)) if len(held) else 0
    require(
        unseen <= _MOST_UNSEEN or data.score_unknown,
        f"{unseen:.0%} of the held-out {data.unit} of {whose} are never trained on, so they test "
        "nothing. If spaces do not part its words, set data.unit=characters.",
    )
    pieces = Part.at(text.tokens, np.flatnonzero(text.held)).pieces
    require(
        min(text.training.pieces.max(), pieces.max()) >= needed,
        f"{whose} gives {len(trained):,} {data.unit} to train on and {len(held):,} to hold out, in "
        f"pieces of {pieces.max():,}, and data.length={data.length} needs pieces of {needed:,}. "
        "Use a longer text, a lower data.length or another data.holdout_share.",
    )
    new = text.holdout.pieces
    require(
        (new.sum() if data.holdout_from == "end" else new.max()) >= needed,
        f"The held-out part of {whose} repeats its training part: only {new.sum():,} of "
        f"{len(held):,} {data.unit} are new. Remove the copies.",
    )
    require(
        data.shuffle <= len(trained) // 2,
        f"data.shuffle={data.shuffle} must be at most half of the {len(trained):,} to train on.",
    )
