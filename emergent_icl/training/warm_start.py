"""Warm starts: a run's first weights, taken from another run."""

import hashlib
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from emergent_icl.errors import UserError, log, require
from emergent_icl.models.network import Weights
from emergent_icl.runs import arrays, migrations, saved
from emergent_icl.settings.catalog.model import MODULES
from emergent_icl.storage import files
from emergent_icl.tasks.forward import Model

_NORMS_AND_BIASES = ("model.norms", "model.biases")
# By module: settings that change what its weights mean, though not their shapes.
_MUST_AGREE = {
    "encoder": ("data.standardize",),
    "labels": ("model.tied_head", "model.joined_tokens"),
    "attention": (
        "model.heads",
        "model.positions",
        "model.timescale",
        "model.joined_tokens",
        "model.attention",
        *_NORMS_AND_BIASES,
    ),
    "mlp": _NORMS_AND_BIASES,
    "head": _NORMS_AND_BIASES,
}


def takes(config: ConfigDict, module: str) -> bool:
    """Whether a run takes this module's first weights from another run."""
    return bool(config.init_from) and module in (config.init_modules or MODULES)


def inherit(model: Model, fresh: Weights) -> tuple[Weights, dict[str, Any]]:
    """Takes a run's first weights from the run that `init_from` names.

    Args:
      model: The new run's model.
      fresh: Its weights as initialised, which stay for the modules that are not taken.

    Returns:
      The first weights, and the record of where they came from.
    """
    try:
        return _inherit(model, fresh)
    except UserError as error:
        raise UserError(
            f"Cannot start from init_from={model.task.config.init_from}: {error}"
        ) from None


def _inherit(model: Model, fresh: Weights) -> tuple[Weights, dict[str, Any]]:
    config = model.task.config
    parent = saved.open(config.init_from)
    step, theirs = parent.at(None if config.init_step < 0 else config.init_step)
    present = set(model.layout.modules.values())
    modules = set(config.init_modules) or present
    require(modules <= present, f"this model has no {', '.join(sorted(modules - present))}.")
    must_agree = [key for module in sorted(modules) for key in _MUST_AGREE.get(module, ())]
    for key in ("task", *must_agree):
        require(
            parent.config[key] == config[key],
            f"{key} is {parent.config[key]!r} there and {config[key]!r} here.",
        )

    if parent.config.hooks != config.hooks:
        log(f"{config.init_from} had hooks={parent.config.hooks}, and this run has {config.hooks}.")
    ours = arrays.flat({"weights": fresh})
    names = [name for name in ours if _module(model, name) in modules]
    _require_same_shapes({name: ours[name] for name in names}, theirs)
    if not config.init_modules:
        for name in theirs:
            is_left_over = name.startswith("weights/params/") and name not in ours
            require(not is_left_over, f"this model has no {name}. Choose init_modules.")

    # No run that trained these weights may have seen this run's holdout set.
    ancestors = [{"config": parent.config.to_dict(), "data": parent.record["data"]}] if step else []
    ancestors += parent.record.get("origin", {}).get("trained_by", [])
    for index, ancestor in enumerate(ancestors):
        same_labels = index == 0 and bool(modules & {"labels", "head"})
        model.task.require_heir(
            migrations.of_ancestor(ancestor["config"]), ancestor["data"], same_labels
        )

    taken = {name: theirs[name] for name in names}
    origin = {
        "path": config.init_from if files.is_pretrained(config.init_from) else str(parent.path),
        "step": step,
        "modules": [module for module in MODULES if module in modules],
        "digest": hashlib.sha256(b"".join(map(np.ndarray.tobytes, taken.values()))).hexdigest(),
        "trained_by": ancestors,
    }
    weights = arrays.fill({"weights": fresh}, ours | taken, config.init_from)["weights"]
    return weights, origin


def _module(model: Model, name: str) -> str:
    """Returns the module of a saved array, which is a parameter or a running statistic."""
    modules = model.layout.modules
    path = name.split("/", 2)[2]
    if path in modules:
        return modules[path]
    for parameter, module in reversed(modules.items()):
        layer = parameter.rpartition("/")[0]
        if path.startswith(f"{layer}/"):
            return module  # A statistic belongs with the parameters of its layer.
    return "encoder"  # The statistics that standardise the pixels have no layer.


def _require_same_shapes(ours: arrays.Arrays, theirs: arrays.Arrays) -> None:
    for name, array in ours.items():
        label = name.split("/", 2)[2]
        require(name in theirs, f"it has no {label}. Match its model, or choose init_modules.")
        require(
            theirs[name].shape == array.shape,
            f"{label} has shape {list(theirs[name].shape)} there and {list(array.shape)} here. "
            "Match its model and classes, or choose init_modules.",
        )
