"""Next-token prediction on a user's text, tested on held-out pieces of it.

Token 0 stands for all that is outside the vocabulary. Any other's number is its rank in the
training part. Shapes: N sequences, S tokens in each.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data import corpus
from emergent_icl.data.corpus import Corpus, Part
from emergent_icl.data.sequences import per_class
from emergent_icl.errors import UserError, require, tell
from emergent_icl.settings import If
from emergent_icl.storage import files
from emergent_icl.tasks.batch import Batch, Score, Targets
from emergent_icl.tasks.streams import Sequences, Stream
from emergent_icl.tasks.task import Facts
from emergent_icl.tasks.token_samples import OTHER

_UNK = "<unk>"  # How corpora such as WikiText write a word that they have left out.
_MOST_UNSEEN = 0.5  # Of the held-out tokens. Real text has a few percent.


def training(rng: np.random.Generator, task: "Text", count: int) -> Sequences:
    return task.windows(task.training, task.training.starts(rng, task.data.length, count))


def held_out(rng: np.random.Generator, task: "Text", count: int) -> Sequences:
    """Draws windows in twos: the tokens that come late in the first come early in the second."""
    early, late = _early_and_late(task.data.length)
    offsets = np.array([0, late.start - early.start])
    firsts = task.holdout.starts(rng, task.data.length + offsets[1], (count + 1) // 2)
    return task.windows(task.holdout, np.add.outer(firsts, offsets).ravel()[:count])


def repeats(rng: np.random.Generator, task: "Text", count: int) -> Sequences:
    """Random tokens and then the same again, scored where copying could predict them."""
    places, half = np.arange(task.data.length + 1), (task.data.length + 1) // 2
    stream = rng.integers(1, task.size, size=(count, half))[:, places % half]
    return Sequences.shifted(stream, scored=places[:-1] >= half)


class Text(Stream):
    reads = (
        *Stream.reads,
        *("data.path", "data.unit", "data.holdout_share", "data.holdout_from", "data.shuffle"),
        *("data.common_classes", "data.score_unknown"),
        {"data.fold_case": If("a data.unit of words", lambda c: c.data.unit != "characters")},
        {"data.split_seed": If("data.shuffle above 0", lambda config: config.data.shuffle)},
    )
    samplers: ClassVar = {
        "train": training,
        "text": held_out,
        "trained": training,
        "repeats": repeats,
    }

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
        every = np.lib.stride_tricks.sliding_window_view(part.tokens, self.data.length + 1)
        return Sequences.shifted(self._in_vocabulary(every[starts]))

    def check(self) -> None:
        require(
            self.data.path,
            "task=text needs data.path: a UTF-8 file, or a folder of .txt files. The `text` config "
            "takes it from EMERGENT_ICL_WIKITEXT.",
        )

    def _figures(self) -> dict[str, Any]:
        """Of the whole text before any token is replaced, but for those that name a part."""
        text, held, common = self.corpus, self.holdout.tokens, self.data.common_classes
        mixed = corpus.shuffled(np.random.default_rng(0), text.tokens, 1)
        return {
            "tokens": len(text.tokens),
            "types": len(text.names),
            "zipf_slope": corpus.zipf_slope(text.tokens),
            "burstiness": corpus.burstiness(text.tokens, common),
            "burstiness_if_shuffled": corpus.burstiness(mixed, common),
            "training_burstiness": corpus.burstiness(self.training.tokens, common),
            "holdout_tokens": len(held),
            "holdout_copies_dropped": int(text.held.sum()) - len(held),
            "holdout_outside_vocabulary": float(np.mean(self._in_vocabulary(held) == 0)),
        }

    def facts(self) -> Facts:
        data, figures = self.data, self._figures()
        if data.common_classes >= self.size - 1:
            tell(f"data.common_classes={data.common_classes} leaves none of {self.size:,} rare.")
        said = [
            f"{k.replace('_', ' ')} {round(v, 3):,}" for k, v in figures.items() if v is not None
        ]
        return {
            **super().facts(),
            "summary": f"text in {data.unit}: {', '.join(said)}",
            "path": str(files.as_path(data.path)),
            "fingerprint": _fingerprint(self.corpus, self.size),
            "corpus": figures,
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
        """Training needs unknown words, for their share of the probability. They test no skill."""
        if training or self.data.score_unknown:
            return super().targets(batch, training)
        names, unk = self.recorded["names"], "".join(corpus.split(_UNK, self.data.unit))
        known = (batch.targets > 0) & (batch.targets != (names.index(unk) if unk in names else 0))
        return super().targets(batch.replace(scored=batch.scored & known), training)

    def references(self, name: str, batch: Batch) -> Mapping[str, np.ndarray]:
        counts = np.bincount(self._in_vocabulary(self.training.tokens), minlength=self.size) + 1
        require(
            np.any(self.targets(batch, training=False).weights),
            f"None of the tokens to predict is among the data.vocabulary={self.size}.",
        )
        unigram = -np.log(counts / counts.sum())[batch.targets]
        return {**super().references(name, batch), "unigram": unigram}

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, Any]:
        return {}

    def scores(self, name: str, batch: Batch, measured: Mapping[str, Any]) -> Mapping[str, Any]:
        losses, counted = measured["loss"], np.array(self.targets(batch, False).weights, bool)
        kinds, more = {"loss": counted}, {}
        if batch.scored.all():  # Running text.
            shown, rare = _shown(batch), counted & (batch.targets > self.data.common_classes)
            kinds |= {"rare.shown": rare & shown, "rare.new": rare & ~shown}
            more = _in_context(losses, counted, rare, shown, batch) | _by_position(losses, counted)
        scores = {kind: Score.over(losses, where) for kind, where in kinds.items()} | more
        scores |= {f"{kind}@unigram": Score.over(batch.unigram, w) for kind, w in kinds.items()}
        return {key: score for key, score in scores.items() if score.count.any()}

    def _in_vocabulary(self, tokens: np.ndarray) -> np.ndarray:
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

    The two windows share each score. Other sequences have none.
    """
    (early, late), twos = _early_and_late(losses.shape[1]), len(losses) // 2
    first, second = np.arange(2 * twos).reshape(twos, 2).T
    if not twos or (batch.targets[first, late] != batch.targets[second, early]).any():
        return {}
    change = losses[first, late] - losses[second, early]
    shown_only_late = shown[first, late] & ~shown[second, early]
    scores = {
        "in_context_score": Score.over(change, counted[first, late]),
        "repeat_gain": Score.over(-change, rare[first, late] & shown_only_late),
    }
    return jax.tree.map(lambda part: np.pad(np.repeat(part, 2), (0, len(losses) % 2)), scores)


def _by_position(losses: np.ndarray, counted: np.ndarray) -> dict[str, Score]:
    """The loss after 1, 2, 3 to 4, 5 to 8 and so on tokens of context."""
    length, scores, start = losses.shape[1], {}, 0
    while start < length:
        end = min(max(1, 2 * start), length)
        span = str(end) if end == start + 1 else f"{start + 1}-{end}"
        scores[f"position.{span}"] = Score.over(losses[:, start:end], counted[:, start:end])
        start = end
    return scores


def _early_and_late(length: int) -> tuple[slice, slice]:
    """The second sixteenth of the positions, and the last."""
    width = max(1, length // 16)
    return slice(length // 16, length // 16 + width), slice(length - width, length)


def _require_enough(text: Corpus, data: ConfigDict) -> None:
    trained, held = text.training.tokens, text.tokens[text.held]
    needed, whose = 2 * data.length, f"data.path={data.path}"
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
