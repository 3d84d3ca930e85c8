"""Reads what earlier releases wrote as if this one had. Nothing else knows of earlier formats."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.data import drawings, kinds, sampling
from emergent_icl.data.dataset import Dataset
from emergent_icl.errors import UserError, tell
from emergent_icl.models.layers import Mode
from emergent_icl.runs import arrays, identity
from emergent_icl.runs.arrays import Arrays
from emergent_icl.tasks.batch import Batch, random_keys
from emergent_icl.tasks.forward import Model
from emergent_icl.tasks.pairs import answers
from emergent_icl.tasks.pairs.task import Pairs
from emergent_icl.tasks.task import Task

FORMAT = 3
ASKED = "test"  # What format 2 digested of an evaluator is a part of its own.
Record = dict[str, Any]
Row = dict[str, float]

# The defaults of formats 1 and 2 that have changed since, by task. Any other had a token table.
_OF_TOKENS = {"loss": "cross_entropy", "model.embedding_std": 0.02}
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "pairs": {"loss": "cross_entropy", "data.icl_labels": "first", "data.fresh_shots": True},
    "text": {
        **_OF_TOKENS,
        "data.holdout_from": "end",
        "data.fold_case": True,
        "data.score_unknown": True,
    },
}
# The paper's sweeps had other points in formats 1 and 2, and bases that set these.
REDEFINED_SWEEPS = ("burstiness", "classes", "polysemy", "variation", "zipf", "architecture")
SWEEP_BASES = (
    *("steps", "evaluators", "eval_every", "checkpoint_every", "optimizer.learning_rate"),
    *("data.augment", "data.num_classes", "data.holdout_classes", "data.exemplars"),
)


def former_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those that a config of format 1 or 2 had."""
    values = settings.flatten(saved)
    former = _FORMER_DEFAULTS.get(values.get("task", "pairs"), _OF_TOKENS)
    found = {key: value for key, value in former.items() if values.get(key, value) == value}
    if values["data.source"] == "folder" and not values["data.label"]:
        found["data.label"] = "path"  # It reads every tree that was accepted then, as then.
    return found


def config(record: Mapping[str, Any], saved: Mapping[str, Any]) -> ConfigDict:
    """Returns a saved config, given the record that `record` has brought up to date."""
    return settings.restored(settings.flatten(saved) | record.get("kept", {}))


def of_ancestor(saved: Mapping[str, Any]) -> ConfigDict:
    """Returns a config from a record's `origin`. One that lacks a setting is older than that."""
    return config({"kept": former_defaults(saved)}, saved)


def continued(given: ConfigDict, kept: Mapping[str, Any]) -> ConfigDict:
    """Returns a command's config for what an earlier release began, which keeps its defaults."""
    chosen = settings.chosen(given)
    return settings.changed(given, {key: value for key, value in kept.items() if key not in chosen})


def record(old: Record, saved: Mapping[str, Any]) -> Record:
    """Brings run.json up to date. Its `kept` are the former defaults that the run goes on with."""
    if old["emergent_icl_format"] == FORMAT:
        return _without_seeded_digests(old, saved)
    new = {**old, "emergent_icl_format": FORMAT, "kept": former_defaults(saved)}
    new["began"] = old["emergent_icl_format"]
    values = settings.flatten(saved)
    task = values.get("task", "pairs")
    source = values["data.source"] if task == "pairs" else task
    new["data"] = facts = {"source": source} | old["data"]
    if task == "pairs" and "look" not in facts:
        facts["look"] = drawings.known_look(source, values["data.image_size"])
    if "chances" not in old:  # Format 1, which had only pairs.
        needed = {k: v for k, v in (new["kept"] | values).items() if k.startswith(("data", "eval"))}
        new["chances"] = _chances(json.dumps(needed))
    elif task == "recall":
        recall = tasks.of(config(new, saved))
        new["chances"] = {name: recall.chance(name, Batch()) for name in old["chances"]}
    length = values["data.context_length" if task == "pairs" else "data.length"]
    computation = {"digests": {}, **old.get("computation", {}), "draws": max(64, 2**15 // length)}
    renamed = {"model, hooks, loss or metrics": identity.STEP, "evaluator": ASKED}
    for before, after in renamed.items():
        digests = computation["digests"].items()
        computation["digests"] = {part.replace(before, after): digest for part, digest in digests}
    return new | {"computation": computation}


def _without_seeded_digests(old: Record, saved: Mapping[str, Any]) -> Record:
    """0.3.0 digested a step with scores that could depend on the seed, which kept seeds apart."""
    digests = old["computation"]["digests"]
    if identity.SCORING in digests or saved.get("task", "pairs") in ("pairs", "recall"):
        return old
    blank = {part: "" for part in digests if part.startswith(identity.STEP)}
    return old | {"computation": old["computation"] | {"digests": digests | blank}}


def asked(task: Task, name: str, batch: Batch) -> Any:
    """Returns what format 2 digested of an evaluator's sequences."""
    references = dict(task.references(name, batch))
    if isinstance(task, Pairs):
        return batch, references["answers"], "closed" if kinds.evaluator(name)[0].closed else "open"
    references.pop("rank")
    return batch, references if task.config.task == "markov" else None, ""


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    """Brings a sweep's description up to date."""
    if "kept" in old:
        return old
    configs = [settings.flatten(point["config"]) for point in old["points"]]
    kept = former_defaults(configs[0])
    varied = [
        key for key in configs[0] if any(other.get(key) != configs[0][key] for other in configs)
    ]
    points = [
        {"changes": {key: values[key] for key in varied}, **point, "config": values | kept}
        for point, values in zip(old["points"], configs)
    ]
    new = {**old, "kept": kept, "points": points}
    if old.get("source", "").startswith("Chan et al."):  # Ours had another split and test.
        new |= {"published": {}, "source": ""}
    return new


def rows(record: Record, written: list[Row]) -> list[Row]:
    """Puts the share of copied `icl` queries, which format 1 recorded once, beside each score."""
    share = record["data"].get("copied_queries")
    return [row | {"icl/copied_queries": share} if share else row for row in written]


def state(saved: Arrays, step: int, evaluations: Sequence[Row]) -> Arrays:
    """Brings the arrays of a checkpoint or an export up to date."""
    summed = step - (evaluations[-1]["step"] if evaluations else 0)
    moved = {name.replace("weights/stat", "weights/norms/stat"): a for name, a in saved.items()}
    return {"loss_steps": np.array(summed, np.int32), **moved}


def initial(config: ConfigDict, facts: Record, latest: Arrays) -> Arrays:
    """Format 1 did not save the initial weights, which follow from the seed."""
    task, length = Pairs(config), config.data.context_length + 1
    task.recorded = facts
    blank = np.zeros((1, length), np.int32)
    items = np.zeros((1, length, *facts["item_shape"]), "i4" if facts["num_symbols"] else "f4")
    keys = random_keys(np.random.default_rng(0), 1)
    batch = Batch(classes=blank, exemplars=blank, labels=blank, keys=keys, items=items)
    mode = Mode(store=arrays.weights(latest).norms.get("statistics"))
    weights = jax.jit(lambda key: Model(task).init(key, batch, mode))(jax.random.key(config.seed))
    return arrays.flat({"weights": weights})


def mention(kept: Mapping[str, Any], holder: object) -> None:
    said = ", ".join(f"{key}={value}" for key, value in kept.items() if key != "loss")
    tell(f"An earlier release began {holder}, which keeps its {said}.")


@functools.lru_cache(maxsize=256)  # A sweep's runs share theirs.
def _chances(described: str) -> dict[str, float | None]:
    """That of a plugin's kind is None without the plugin."""
    config = settings.restored(json.loads(described))
    sampler, rng = Dataset.blank(config.data).sampler, np.random.default_rng(0)
    found: dict[str, float | None] = dict.fromkeys(config.evaluators)
    for name in found:
        with contextlib.suppress(UserError):
            batch = Batch(**sampling.evaluation_sequences(rng, sampler, name, 1_000)._asdict())
            batch = batch.replace(answers=answers.right(sampler, name, batch))
            found[name] = answers.chance(sampler, name, batch)
    return found
