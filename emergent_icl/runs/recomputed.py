"""Computes what runs of formats 1 and 2 did not record.

This is the part of `migrations` that needs the tasks and the model, and so imports JAX.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.data import drawings, sampling
from emergent_icl.data.dataset import Dataset
from emergent_icl.errors import UserError
from emergent_icl.models.layers import Mode
from emergent_icl.runs import arrays
from emergent_icl.runs.arrays import Arrays
from emergent_icl.tasks.batch import Batch, random_keys
from emergent_icl.tasks.forward import Model
from emergent_icl.tasks.pairs import answers
from emergent_icl.tasks.pairs.task import Pairs


def look(values: Mapping[str, Any]) -> object:
    """Returns how the pictures of a format 1 run were drawn, if its source says so."""
    return drawings.known_look(values["data.source"], values["data.image_size"])


def pairs_chances(values: Mapping[str, Any]) -> dict[str, float | None]:
    """Returns each evaluator's chance level, or None for a kind whose plugin is not loaded."""
    needed = {key: value for key, value in values.items() if key.startswith(("data", "eval"))}
    return _pairs_chances(json.dumps(needed))


def recall_chances(config: ConfigDict, names: list[str]) -> dict[str, float | None]:
    """Returns the chance levels of a format 2 `recall` run, as they are defined now."""
    task = tasks.of(config)
    return {name: task.chance(name, Batch()) for name in names}


def initial_weights(config: ConfigDict, facts: Mapping[str, Any], latest: Arrays) -> Arrays:
    """Derives the initial weights of a format 1 run from its seed.

    Args:
      config: The run's settings.
      facts: What it recorded of its data.
      latest: Any of its checkpoints, for the statistics that standardise its items.
    """
    task = Pairs(config)
    task.recorded = facts
    length = config.data.context_length + 1
    blank = np.zeros((1, length), np.int32)
    items = np.zeros((1, length, *facts["item_shape"]), "i4" if facts["num_symbols"] else "f4")
    keys = random_keys(np.random.default_rng(0), 1)
    batch = Batch(classes=blank, exemplars=blank, labels=blank, keys=keys, items=items)
    mode = Mode(store=arrays.weights(latest).norms.get("statistics"))
    weights = jax.jit(lambda key: Model(task).init(key, batch, mode))(jax.random.key(config.seed))
    return arrays.flat({"weights": weights})


@functools.lru_cache(maxsize=256)  # The seeds of a point have the same settings.
def _pairs_chances(settings_json: str) -> dict[str, float | None]:
    config = settings.restored(json.loads(settings_json))
    sampler = Dataset.blank(config.data).sampler
    rng = np.random.default_rng(0)
    found: dict[str, float | None] = dict.fromkeys(config.evaluators)
    for name in found:
        with contextlib.suppress(UserError):
            batch = Batch(**sampling.evaluation_sequences(rng, sampler, name, 1_000)._asdict())
            batch = batch.replace(answers=answers.right(sampler, name, batch))
            found[name] = answers.chance(sampler, name, batch)
    return found
