"""The paper's task: a context of items and their labels, and then a query to be labelled.

Shapes: N sequences, T items in each, M different items, D width.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data import classes, drawings, kinds, leaks, presentation, sampling
from emergent_icl.data.dataset import Dataset
from emergent_icl.errors import LeftOutError, UnsolvableError, require
from emergent_icl.models import ends, network
from emergent_icl.models.layers import Mode
from emergent_icl.settings import If, stages
from emergent_icl.storage import files
from emergent_icl.storage.memory import require_memory
from emergent_icl.tasks.batch import LAST, Batch, Targets, joined
from emergent_icl.tasks.measures import COPIES, Measure
from emergent_icl.tasks.pairs import answers
from emergent_icl.tasks.pairs.samples import Samples, numbered
from emergent_icl.tasks.task import Distinct, Facts, Measured, Reported, Task

# The `data` settings that every run of this task reads, and then those that only some runs read.
_ALWAYS = """source exemplars noise standardize random_rare augment separate_exemplars num_classes
holdout_classes common_classes protocol labels_per_class num_labels context_length mix p_relabel
grouped"""
_BURSTS = If("bursty sequences: data.p_bursty above 0", lambda c: sampling.uses(c, "bursty"))
_FEW_SHOTS = If(
    "a few-shot kind in data.mix or, outside stages, among the evaluators",
    lambda c: sampling.uses(c, "icl", "icl_any_labels", "icl_published", "flip"),
)
_SOMETIMES = {
    **dict.fromkeys(("data.shots", "data.ways", "data.fresh_shots"), _FEW_SHOTS),
    "data.icl_labels": If("an `icl` evaluator", lambda c: sampling.uses(c, "icl")),
    "data.burst_pattern": _BURSTS,
    "data.exact_repeats": _BURSTS,
    "data.p_bursty": If("a share that data.mix leaves", lambda c: sampling.rest(c.data)),
    "data.bursty_pool": If(
        "data.p_bursty above 0", lambda c: sampling.rest(c.data) * c.data.p_bursty
    ),
    "data.non_bursty_pool": If(
        "data.p_bursty below 1", lambda c: sampling.rest(c.data) * (1 - c.data.p_bursty)
    ),
    "data.zipf_exponent": If(
        "training sequences from the zipf pool",
        lambda c: any(pool == "zipf" for _, pool, _ in sampling.mixture(c.data)),
    ),
    "data.split_seed": If("data.protocol=shuffled", lambda c: c.data.protocol == "shuffled"),
}


class Pairs(Task):
    """Item-label pairs, followed by a query.

    A batch has `classes`, `exemplars` and `labels`, each [N, T]. Those are indices into the items
    that are stored on the device. A batch from `show` or from a user also has the `items`.
    """

    reads = (
        *(f"data.{key}" for key in _ALWAYS.split()),
        *("context_loss", "model.encoder"),
        *("model.joined_tokens", "model.tied_head"),
        _SOMETIMES,
    )

    usual = ("icl", "iwl")

    @property
    def measures(self) -> Mapping[str, Measure]:
        return answers.MEASURES

    @functools.cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset.load(self.data, self.memo)
        require(
            dataset.bank.form == "images" or self.config.model.encoder != "resnet",
            f"data.source={self.data.source} gives {dataset.bank.form}, not images. "
            "Set model.encoder=linear.",
        )
        return dataset

    def check(self) -> None:
        classes.check(self.data)
        sampling.check(self.data)
        require(
            not (self.config.model.joined_tokens and self.config.context_loss),
            "With model.joined_tokens a context token holds its own label, so context_loss would "
            "reward copying it. Use one or the other.",
        )

    def require_evaluator(self, name: str) -> None:
        kinds.evaluator(name)

    def facts(self) -> Facts:
        path = self.data.path
        bank = self.dataset.bank
        table = self.dataset.sampler.classes
        if "look" not in bank.notes:
            bank.notes["look"] = drawings.look(bank.items)
        return {
            "source": self.data.source,
            "summary": self.dataset.describe(),
            "path": str(files.as_path(path)) if path else "",
            "fingerprint": self.dataset.fingerprint,
            "item_shape": bank.items.shape[1:],
            "num_symbols": int(bank.items.max()) + 1 if bank.form == "symbols" else 0,
            "num_labels": table.num_labels,
            "training_labels": table.training_labels,
            "look": bank.notes["look"],
        }

    def require_heir(self, config: ConfigDict, facts: Facts, same_labels: bool) -> None:
        leaks.check(self.dataset, config.data, facts, same_labels, self.memo)

    def sample(self, rng: np.random.Generator, name: str, count: int) -> Batch:
        sampler = self.dataset.sampler
        if name == "train":
            return Batch(**sampling.training_sequences(rng, sampler, count)._asdict())
        self._require_taught(name)
        batch = Batch(**sampling.evaluation_sequences(rng, sampler, name, count)._asdict())
        unseen = np.isin(batch.classes[:, -1], sampler.classes.holdout) & ~self._copied(batch)
        if self.recorded["num_symbols"] and unseen.any():
            raise UnsolvableError(
                f"Evaluator {name} cannot be solved: its query is a holdout symbol that is neither "
                "trained nor in the context, so nothing links it to its synonyms. Use "
                "data.exemplars=1, or evaluators on training classes, such as icl_trained."
            )
        return batch

    # The model.

    def store(self) -> Any:
        return presentation.store(self.dataset)

    def encode(self, mode: Mode, items: Batch) -> jax.Array:
        config = self.config
        x = self._items(mode.store, items)
        if symbols := self.recorded["num_symbols"]:  # A lookup equals a linear map of one-hots.
            with hk.name_scope("encoder"):
                shape = (symbols, config.model.width)
                table = hk.get_parameter("embedding", shape, init=hk.initializers.RandomNormal())
            return network.narrow(config, jnp.asarray(table)[x])
        if self.data.standardize:
            with hk.name_scope("statistics"):
                mean = hk.get_state("mean", x.shape[2:], init=lambda *_: mode.store["mean"])
                std = hk.get_state("std", (), init=lambda *_: mode.store["std"])
            x = (x - mean) / std
        return network.encode(config, mode, x)

    def embed(self, mode: Mode, batch: Batch) -> jax.Array:
        items = mode.tap("items", batch.encoded if "encoded" in batch else self.encode(mode, batch))
        count = self.recorded["num_labels"]
        labels = ends.labels_in(self.config, mode, batch.labels[:, :-1], count, std=0.02)
        return ends.interleave(items, labels, self.config.model.joined_tokens)

    def read_out(self, mode: Mode, states: jax.Array) -> jax.Array:
        return ends.labels_out(self.config, states, self.recorded["num_labels"])

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return ends.cross_entropy(outputs, targets)

    def targets(self, batch: Batch, training: bool) -> Targets:
        """The query is predicted. With `context_loss`, training also predicts the context."""
        share = self.config.context_loss
        if not training or not share:
            return Targets(batch.labels[:, -1:], jnp.ones((len(batch), 1)), LAST)
        context = batch.labels.shape[1] - 1
        weights = jnp.append(jnp.full(context, share / context), 1 - share)
        item_tokens = slice(0, None, 2)
        return Targets(batch.labels, jnp.broadcast_to(weights, batch.labels.shape), item_tokens)

    # Evaluation.

    def distinct(self, batches: Sequence[Batch]) -> Distinct:
        whole = joined(batches)
        count, length = whole.classes.shape
        # Two items have the same `identity` if they are sure to look the same.
        if "items" in whole:
            identity = numbered(whole.items)
        elif presentation.is_random(self.dataset):
            identity = np.arange(count * length)
        else:
            identity = whole.classes * self.dataset.sampler.classes.size.max() + whole.exemplars
        _, first, inverse = np.unique(identity, return_index=True, return_inverse=True)
        # The sequence and the place at which each distinct item first appears, both [M, 1].
        rows, places = np.divmod(first[:, None], length)
        if "items" in whole:
            items = Batch(items=whole.items[rows, places])
        else:
            items = Batch(
                classes=whole.classes[rows, places],
                exemplars=whole.exemplars[rows, places],
                places=places,
                keys=whole.keys[rows[:, 0]],
            )
        values = math.prod(self.recorded["item_shape"])
        return Distinct(items, inverse.reshape(count, length), values)

    def references(self, name: str, batch: Batch) -> Mapping[str, np.ndarray]:
        sampler = self.dataset.sampler
        return {"answers": answers.right(sampler, name, batch), **answers.columns(sampler, batch)}

    def measure(self, outputs: jax.Array, batch: Batch) -> Mapping[str, jax.Array]:
        return answers.measure(outputs[:, -1], batch.labels[:, :-1], batch.answers)

    def scores(self, name: str, batch: Batch, measured: Measured) -> Reported:
        scores = answers.reported(name, measured)
        copied = self._copied(batch)
        if copied.any():
            scores[COPIES] = copied
        return scores

    def chance(self, name: str, batch: Batch) -> float:
        return answers.chance(self.dataset.sampler, name, batch)

    # Display.

    def show(self, batch: Batch) -> Samples:
        shape = (*batch.labels.shape, *self.recorded["item_shape"])
        require_memory(shape, 4, f"Draw fewer than {len(batch):,}.")
        items = np.array(jax.jit(self._items)(self.store(), batch))
        return Samples(items, batch.labels, batch.classes, drawn=batch)

    def prompt(self, *given: Any) -> Samples:
        # Imported here, so that training does not wait for SciPy.
        from emergent_icl.tasks.pairs import prompts

        if len(given) == 3:
            return prompts.build(self.recorded, self.data.context_length, *given)
        require(
            len(given) == 1 and isinstance(given[0], Samples),
            "Give the result of run.sample(...), or as to predict: context_images, context_labels "
            "and query.",
        )
        prompts.require_fit(self.recorded, given[0])
        return given[0]

    def _items(self, store: Any, batch: Batch) -> jax.Array:
        """Returns the batch's items [N, T, ...], looked up in the store and with their noise."""
        if "items" in batch:
            return batch.items
        shape = batch.classes.shape
        places = batch.places if "places" in batch else np.broadcast_to(np.arange(shape[1]), shape)
        keys = batch.keys.repeat(shape[1], 0)
        showings = presentation.Showing(
            batch.classes.ravel(), batch.exemplars.ravel(), places.ravel(), keys
        )
        items = jax.vmap(lambda one: presentation.present(self.dataset, store, one))(showings)
        return items.reshape(*shape, *items.shape[1:])

    def _copied(self, batch: Batch) -> np.ndarray:
        """Says for each sequence whether its query is an item that its context also shows."""
        if "items" in batch:
            numbers = numbered(batch.items)
            return (numbers[:, :-1] == numbers[:, -1:]).any(1)
        same_class = batch.classes[:, :-1] == batch.classes[:, -1:]
        same_exemplar = batch.exemplars[:, :-1] == batch.exemplars[:, -1:]
        # Where items are drawn around their class's mean, the query is always a new draw.
        return (same_class & same_exemplar).any(1) & (not self.dataset.bank.spread)

    def _require_taught(self, name: str) -> None:
        """Leaves out an evaluator that asks for what no stage of training teaches."""
        kind, pool = kinds.evaluator(name)
        config = self.config
        sampler = self.dataset.sampler
        inherits_labels = config.init_from and (
            not config.init_modules or {"labels", "head"} & set(config.init_modules)
        )
        if not kind.needs_memory or inherits_labels:
            return
        taught = [
            sampling.taught(dataclasses.replace(sampler, data=stage.data))
            for stage in stages.configs(config).values()
        ]
        asked = sampler.classes.pools[pool].members
        untaught = len(np.setdiff1d(asked, np.concatenate(taught)))
        if untaught:
            raise LeftOutError(
                f"Evaluator {name} cannot be solved: training never shows {untaught:,} of its "
                f"{len(asked):,} classes with their own labels."
            )
