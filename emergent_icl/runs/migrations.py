"""What format 2 records, worked out for a run of format 1."""

import contextlib

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.data import drawings, sampling
from emergent_icl.data.dataset import Dataset
from emergent_icl.data.sequences import Batch
from emergent_icl.errors import UserError
from emergent_icl.runs.checkpoints import Row
from emergent_icl.runs.directory import Record
from emergent_icl.tasks import answers


def chances(config: ConfigDict, record: Record) -> dict[str, float | None]:
    """Returns each evaluator's chance level. That of a plugin's kind is None without the plugin."""
    if "chances" in record:
        return record["chances"]
    task, rng = Dataset.blank(config.data).task, np.random.default_rng(0)
    found: dict[str, float | None] = dict.fromkeys(config.evaluators)
    for name in found:
        with contextlib.suppress(UserError):
            batch = Batch.of(rng, sampling.evaluation_sequences(rng, task, name, 1_000))
            found[name] = answers.chance(task, name, batch)
    return found


def look(config: ConfigDict, facts: Record) -> drawings.Look | None:
    """Returns how the training drawings look, which for the package's own sources is known."""
    if "look" not in facts:
        facts["look"] = drawings.known_look(config.data.source, config.data.image_size)
    return facts["look"]


def rows(record: Record, written: list[Row]) -> list[Row]:
    """Puts the share of copied `icl` queries beside each accuracy."""
    share = record["data"].get("copied_queries")
    return [row | {"icl/copied_queries": share} if share else row for row in written]
