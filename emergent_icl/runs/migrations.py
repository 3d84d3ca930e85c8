"""Reads what earlier releases wrote as if this one had.

Nothing else knows of earlier formats but `recomputed`, which holds the part that needs JAX.

When a default changes, a run or sweep that began before keeps the former one. Its record lists
those under `kept`, so that the command which began it still resumes it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import tell
from emergent_icl.runs import identity

FORMAT = 3
ASKED = "test"  # What format 2 digested of an evaluator is a part of its own.
Record = dict[str, Any]
Row = dict[str, float]
Arrays = dict[str, np.ndarray]

# The defaults of formats 1 and 2 that have changed since, by task. Every task but `pairs` then
# predicted tokens.
_TOKEN_DEFAULTS = {"loss": "cross_entropy", "model.embedding_std": 0.02}
_FORMAT_2_DEFAULTS: dict[str, dict[str, Any]] = {
    "pairs": {"loss": "cross_entropy", "data.icl_labels": "first", "data.fresh_shots": True},
    "text": {
        **_TOKEN_DEFAULTS,
        "data.holdout_from": "end",
        "data.fold_case": True,
        "data.score_unknown": True,
    },
}
# In formats 1 and 2 these sweeps had other points, and their bases set the keys below.
REDEFINED_SWEEPS = ("burstiness", "classes", "polysemy", "variation", "zipf", "architecture")
SWEEP_BASES = (
    "steps",
    "evaluators",
    "eval_every",
    "checkpoint_every",
    "optimizer.learning_rate",
    "data.augment",
    "data.num_classes",
    "data.holdout_classes",
    "data.exemplars",
)


def values(record: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Brings a saved config up to date.

    Args:
      record: The run's record, as `record` returns it.
      saved: The content of its config.json.

    Returns:
      Its values by dotted key. Settings that were added since are missing.
    """
    return settings.flatten(saved) | record.get("kept", {})


def config(record: Mapping[str, Any], saved: Mapping[str, Any]) -> ConfigDict:
    """As `values`, but returns a whole config."""
    return settings.restored(values(record, saved))


def of_ancestor(saved: Mapping[str, Any]) -> ConfigDict:
    """Returns the config of a run that a warm start descends from.

    Its format was not recorded. If it lacks a setting, it had that setting's former default.
    """
    return config({"kept": _format_2_defaults(saved)}, saved)


def continued(given: ConfigDict, kept: Mapping[str, Any]) -> ConfigDict:
    return settings.changed(given, kept, as_defaults=True)


def _format_2_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the former defaults that a config of format 1 or 2 did not override."""
    values = settings.flatten(saved)
    former = _FORMAT_2_DEFAULTS.get(values.get("task", "pairs"), _TOKEN_DEFAULTS)
    found = {key: value for key, value in former.items() if values.get(key, value) == value}
    if values["data.source"] == "folder" and not values["data.label"]:
        found["data.label"] = "path"  # This reads a tree of folders as those releases did.
    return found


def record(old: Record, saved: Mapping[str, Any]) -> Record:
    """Brings the content of run.json up to date, given that of config.json."""
    if old["emergent_icl_format"] == FORMAT:
        return _without_seeded_digests(old, saved)
    from emergent_icl.runs import recomputed

    new = {**old, "emergent_icl_format": FORMAT, "kept": _format_2_defaults(saved)}
    new["began"] = old["emergent_icl_format"]
    values = settings.flatten(saved)
    task = values.get("task", "pairs")
    source = values["data.source"] if task == "pairs" else task
    new["data"] = {"source": source} | old["data"]
    if task == "pairs" and "look" not in new["data"]:
        new["data"]["look"] = recomputed.look(values)
    if "chances" not in old:  # Format 1, which had only pairs.
        new["chances"] = recomputed.pairs_chances(new["kept"] | values)
    elif task == "recall":
        new["chances"] = recomputed.recall_chances(config(new, saved), list(old["chances"]))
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


def asked(task: Any, name: str, batch: Any) -> Any:
    """Returns what format 2 digested of an evaluator's sequences."""
    from emergent_icl.data import kinds
    from emergent_icl.tasks.pairs.task import Pairs

    references = dict(task.references(name, batch))
    if isinstance(task, Pairs):
        return batch, references["answers"], "closed" if kinds.evaluator(name)[0].closed else "open"
    references.pop("rank")
    return batch, references if task.config.task == "markov" else None, ""


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    """Brings the content of a sweep's manifest up to date."""
    if "kept" not in old:
        old = _manifest_of_format_3(old)
    if "common" in old:
        return old
    return old | {"common": _common_values(old["points"]), "dropped": []}


def _manifest_of_format_3(old: dict[str, Any]) -> dict[str, Any]:
    configs = [settings.flatten(point["config"]) for point in old["points"]]
    first = configs[0]
    kept = _format_2_defaults(first)
    varied = [key for key in first if any(other.get(key) != first[key] for other in configs)]
    points = []
    for point, values in zip(old["points"], configs):
        changes = {key: values[key] for key in varied}  # Format 1 did not record them.
        points.append({"changes": changes, **point, "config": values | kept})
    new = {**old, "kept": kept, "points": points}
    if old.get("source", "").startswith("Chan et al."):
        # Those runs had another split and test than the paper's, so its values do not apply.
        new |= {"published": {}, "source": ""}
    return new


def _common_values(points: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the value of each setting in the points that do not set it, or None if it varies."""
    configs = [settings.flatten(settings.restored(point["config"])) for point in points]
    common = {}
    for key in configs[0]:
        seen = [own.get(key) for point, own in zip(points, configs) if key not in point["changes"]]
        agree = seen and all(value == seen[0] for value in seen)
        common[key] = seen[0] if agree else None
    return common


def began_before_format_3(former_defaults: Mapping[str, Any]) -> bool:
    """Whether a sweep with these former defaults was begun in format 1 or 2."""
    return bool(former_defaults)


def rows(record: Record, written: list[Row]) -> list[Row]:
    """Adds the share of copied `icl` queries, which format 1 recorded once, to every row."""
    share = record["data"].get("copied_queries")
    return [row | {"icl/copied_queries": share} if share else row for row in written]


def state(saved: Arrays, step: int, evaluations: Sequence[Row]) -> Arrays:
    """Brings the arrays of a checkpoint or an export up to date."""
    loss_steps = step - (evaluations[-1]["step"] if evaluations else 0)
    renamed = {
        name.replace("weights/stat", "weights/norms/stat"): array for name, array in saved.items()
    }
    return {"loss_steps": np.array(loss_steps, np.int32), **renamed}


def initial(config: ConfigDict, facts: Record, latest: Arrays) -> Arrays:
    """Returns the initial weights of a run of format 1, which did not save them."""
    from emergent_icl.runs import recomputed

    return recomputed.initial_weights(config, facts, latest)


def mention(former_defaults: Mapping[str, Any], subject: object) -> None:
    """Tells the user which former defaults a run or a sweep goes on with."""
    listed = ", ".join(f"{key}={value}" for key, value in former_defaults.items() if key != "loss")
    tell(f"An earlier release began {subject}, which keeps its {listed}.")
