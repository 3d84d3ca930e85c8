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
from emergent_icl.errors import log

FORMAT = 4
Record = dict[str, Any]
Row = dict[str, float]
Arrays = dict[str, np.ndarray]

# The defaults of formats 1 and 2 that have changed since, by task. Every task but `pairs` then
# predicted tokens.
_TOKEN_DEFAULTS = {"model.embedding_std": 0.02}
_FORMAT_2_DEFAULTS: dict[str, dict[str, Any]] = {
    "pairs": {"data.icl_labels": "first", "data.fresh_shots": True},
    "text": {
        **_TOKEN_DEFAULTS,
        "data.holdout_from": "end",
        "data.fold_case": True,
        "data.score_unknown": True,
    },
}
# The default evaluators up to format 3.
FORMER_EVALUATORS = (
    "icl", "icl_trained", "icl_any_labels", "iwl", "iwl_common", "iwl_rare", "flip", "ciwl"
)  # fmt: skip
# Every config of formats 1 to 3 has this setting, and no later one. That dates a config wherever it
# is found, even if a kill left it beside a newer record.
_FROZEN_ENCODER = "model.frozen_encoder"
_TOKEN_TASKS = ("markov", "recall", "text")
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
    former_defaults = record.get("kept", {})
    found = settings.flatten(saved)
    # The saved evaluators stand, since data.protocol may have added one to the default.
    found |= {key: value for key, value in former_defaults.items() if key != "evaluators"}
    if _FROZEN_ENCODER not in found:
        return found
    task = found.get("task", "pairs")
    if task == "text":  # Also for the ancestor of a warm start, which has no record of its own.
        found["data.former_reading"] = True
    # A user's task of format 3 may have another loss of its own. Its `loss` is left as it was.
    if task in ("pairs", *_TOKEN_TASKS) or began_before_format_3(former_defaults):
        found = _without_cross_entropy(found)
    if task in _TOKEN_TASKS:  # They have no encoder, and ignored the setting.
        found[_FROZEN_ENCODER] = False
    return _without_frozen_encoder(found)


def _without_cross_entropy(old: dict[str, Any]) -> dict[str, Any]:
    """`loss=cross_entropy` was a second name for the task's own loss."""

    def renamed(key: str, value: Any) -> Any:
        return "task" if (key, value) == ("loss", "cross_entropy") else value

    new = {key: renamed(key, value) for key, value in old.items()}
    new["stages"] = [(step, key, renamed(key, value)) for step, key, value in old.get("stages", ())]
    return new


def _without_frozen_encoder(old: dict[str, Any]) -> dict[str, Any]:
    """`model.frozen_encoder` was a second name for `encoder` in `optimizer.frozen`."""
    both = (_FROZEN_ENCODER, "optimizer.frozen")
    stages = old.get("stages", ())

    def frozen_after(step: int) -> list[str]:
        ordered = sorted(stages, key=lambda stage: stage[0])
        current = old | {key: value for start, key, value in ordered if start <= step}
        modules = list(current.get("optimizer.frozen", ()))
        if current[_FROZEN_ENCODER] and "encoder" not in modules:
            modules.append("encoder")
        return modules

    new_stages = []
    for step, key, value in stages:
        stage = (
            (step, "optimizer.frozen", frozen_after(step)) if key in both else (step, key, value)
        )
        if stage not in new_stages:
            new_stages.append(stage)
    new = old | {"optimizer.frozen": frozen_after(0), "stages": new_stages}
    del new[_FROZEN_ENCODER]
    return new


def _with_format_3_defaults(
    former_defaults: Mapping[str, Any], configs: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Brings the `kept` of format 3 up to date, given the saved configs that it applies to."""
    new = {key: value for key, value in former_defaults.items() if key != "loss"}
    defaults = (FORMER_EVALUATORS, (*FORMER_EVALUATORS, "icl_published"))
    if all(tuple(config["evaluators"]) in defaults for config in configs):
        new["evaluators"] = FORMER_EVALUATORS
    if all(config.get("task") == "text" for config in configs):
        new["data.former_reading"] = True
    if all(config["data.source"] == "folder" and not config["data.label"] for config in configs):
        new["data.label"] = "path"  # Format 3 read owlTrain beside owlTest, which is now refused.
    return new


def config(record: Mapping[str, Any], saved: Mapping[str, Any]) -> ConfigDict:
    """As `values`, but returns a whole config."""
    return settings.restored(values(record, saved))


def of_ancestor(saved: Mapping[str, Any]) -> ConfigDict:
    """Returns the config of a run that a warm start descends from.

    Its format was not recorded. If it lacks a setting, it had that setting's former default.
    """
    return config({"kept": _format_2_defaults(saved)}, saved)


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
    new = _record_of_current_format(old, saved)
    flat = settings.flatten(saved)
    if _FROZEN_ENCODER not in flat:
        return new
    return new | {"kept": _with_format_3_defaults(new.get("kept", {}), [flat])}


def _record_of_current_format(old: Record, saved: Mapping[str, Any]) -> Record:
    # Formats 2 and 3 recorded digests of programs, which no release since can compute.
    new = {key: value for key, value in old.items() if key != "computation"}
    new["emergent_icl_format"] = FORMAT
    if old["emergent_icl_format"] >= 3:
        return new
    from emergent_icl.runs import recomputed

    new["kept"] = _format_2_defaults(saved)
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
    return new


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    """Brings the content of a sweep's manifest up to date."""
    if "kept" not in old:
        old = _manifest_of_format_3(old)
    configs = [settings.flatten(point["config"]) for point in old["points"]]
    if _FROZEN_ENCODER not in configs[0]:
        return old
    kept = _with_format_3_defaults(old["kept"], configs)
    renamed = {_FROZEN_ENCODER: "optimizer.frozen"}
    points = []
    for point, saved in zip(old["points"], configs):
        new = values({"kept": kept}, saved)
        changed = [renamed.get(key, key) for key in point["changes"]]
        points.append(point | {"config": new, "changes": {key: new[key] for key in changed}})
    facet = old.get("facet", "")
    return old | {
        "points": points,
        "facet": renamed.get(facet, facet),
        "kept": kept,
        "common": _common_values(points),
        "dropped": old.get("dropped", []),
    }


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
    """Whether a run or sweep with these former defaults was begun in format 1 or 2."""
    return "data.icl_labels" in former_defaults or "model.embedding_std" in former_defaults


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
    listed = ", ".join(f"{key}={value}" for key, value in former_defaults.items())
    log(f"An earlier release began {subject}, which keeps its {listed}.")
