"""Settings: their defaults, and how configs are found, changed and compared."""

import copy
import importlib
import json
import os
import runpy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from emergent_icl.errors import UserError, require, suggestion

SHIPPED = ("quick", "paper")


def defaults() -> ConfigDict:
    """Every setting, at the paper's value. docs/settings.md explains each.

    A saved run takes these values for settings added since it was written, so the default of a
    new setting must change nothing.
    """
    config = ConfigDict()
    config.recipe = "paper"  # Chooses the scale of the shipped sweeps.
    config.seed = 0
    config.steps = 500_000
    config.batch_size = 32
    config.context_loss = 0.0
    config.eval_every = 5_000
    config.eval_sequences = 1_000
    config.evaluators = (
        *("icl", "icl_trained", "icl_any_labels"),
        *("iwl", "iwl_common", "iwl_rare", "flip", "ciwl"),
    )
    config.checkpoint_every = 5_000
    config.keep_checkpoints = 0  # All.

    config.data = data = ConfigDict()
    # Items.
    data.source = "omniglot"
    data.path = ""
    data.name = ""
    data.split = "train"
    data.label = ""
    data.image_size = 105
    data.dimensions = 63
    data.epsilon = 0.1
    data.exemplars = 0  # All: 20 in Omniglot.
    data.noise = 0.0
    data.standardize = False
    data.random_rare = False
    # Classes and labels.
    data.augment = False
    data.separate_exemplars = False
    data.num_classes = 1_600
    data.holdout_classes = 23
    data.common_classes = 100
    data.split_seed = 0
    data.zipf_exponent = 0.0
    data.labels_per_class = 1
    data.num_labels = 0  # No sharing.
    # Sequences.
    data.context_length = 8
    data.p_bursty = 0.9
    data.burst_pattern = (3, 3)
    data.bursty_pool = "zipf"
    data.non_bursty_pool = "zipf"
    data.mix = ()
    data.p_relabel = 0.0
    data.exact_repeats = False
    data.grouped = False
    data.shots = 4
    data.ways = 2

    config.model = model = ConfigDict()
    model.encoder = "resnet"
    model.frozen_encoder = False
    model.core = "transformer"
    model.layers = 12
    model.width = 64
    model.heads = 8
    model.attention_only = False
    model.positions = "sinusoidal"
    model.joined_tokens = False
    model.tied_head = False
    model.dropout = 0.0
    model.dtype = "float32"

    config.optimizer = optimizer = ConfigDict()
    optimizer.name = "adam"
    optimizer.learning_rate = 3e-4
    optimizer.warmup_steps = 4_000
    optimizer.schedule = "inverse_sqrt"
    optimizer.clip_norm = 0.0  # Off.
    optimizer.weight_decay = 0.0
    optimizer.decay_modules = ("encoder", "labels", "attention", "mlp", "recurrent", "head")
    return config.lock()


def get_config(name: str = "quick", changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a shipped config or a file's, with `changes` such as `{"data.p_bursty": 0.5}`.

    A file is either Python that defines `get_config()` or the `config.json` of a run.
    """
    name = os.fspath(name)
    if name in SHIPPED:
        config = importlib.import_module(f"emergent_icl.configs.{name}").get_config()
    elif not os.path.isfile(name):
        raise UserError(f"--config={name} is neither a file nor one of: {', '.join(SHIPPED)}.")
    elif name.lower().endswith(".json"):
        from emergent_icl import files

        config = files.read_json(files.as_path(name))
    else:
        function = run_file(name).get("get_config")
        if function is None:
            raise UserError(f"{name} must define get_config().")
        try:
            config = function()
        except (AttributeError, KeyError, TypeError) as error:  # A misspelt or mistyped setting.
            raise UserError(f"get_config() in {name} failed: {error}") from error
    require(isinstance(config, dict | ConfigDict), f"{name} must give a config, not {config!r}.")
    return changed(complete(config), changes or {})


def run_file(path: str) -> dict[str, Any]:
    """Executes a user's Python file, which may add sources, kinds, encoders, cores or sweeps."""
    require(os.path.isfile(path), f"{path} does not exist.")
    try:
        return runpy.run_path(path)
    except (SyntaxError, ImportError, NameError) as error:
        raise UserError(f"{path} cannot be run: {error}") from error


def complete(settings: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """Returns a fresh, locked config: `settings` over the defaults."""
    return changed(defaults(), flatten(settings))


def changed(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with dotted keys replaced, refusing unknown keys and bad types."""
    config = copy.deepcopy(config)
    known = flatten(config)
    for key, value in changes.items():
        require_setting(key, known)
        config.update_from_flattened_dict({key: _typed(key, value, type(known[key]))})
    return config


def require_setting(key: str, known: Mapping[str, Any]) -> None:
    if key not in known:
        raise UserError(f"There is no setting {key}.{suggestion(key, known)}")


def flatten(settings: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update({f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old), flatten(new)
    return {key: (before[key], value) for key, value in after.items() if before[key] != value}


def _typed(key: str, value: Any, kind: type) -> Any:
    try:  # Through JSON, so that a config in memory equals the same one read back from a run.
        value = json.loads(json.dumps(value, default=_plain))
    except TypeError:
        raise UserError(f"{key}={value!r} must be of type {kind.__name__}.") from None
    if kind is tuple and isinstance(value, list):
        return _tuples(value)
    if kind is float and type(value) is int:
        return float(value)
    require(type(value) is kind, f"{key}={value!r} must be of type {kind.__name__}.")
    return value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
