"""Refuses settings that cannot work, before any data is read."""

import math

from ml_collections import ConfigDict

from emergent_icl import config as settings
from emergent_icl.data import classes, kinds, sampling, sources
from emergent_icl.errors import choose, require
from emergent_icl.models import network, resnet, transformer
from emergent_icl.training import optimizer

_AT_LEAST = {
    0: "seed keep_checkpoints data.exemplars data.noise data.epsilon data.holdout_classes "
    "data.common_classes data.split_seed data.zipf_exponent data.num_labels "
    "optimizer.warmup_steps optimizer.clip_norm optimizer.weight_decay",
    1: "steps batch_size eval_every eval_sequences checkpoint_every data.image_size "
    "data.dimensions data.labels_per_class data.context_length data.shots "
    "model.layers model.width model.heads",
    2: "data.num_classes data.ways",
}
_SHARES = ("data.p_bursty", "data.p_relabel", "context_loss", "model.dropout")
_TRAINING_POOLS = tuple(pool for pool in classes.POOLS if pool != "holdout")
# Settings that only some sources read. Another source would ignore them in silence.
_READ_ONLY_BY = {
    "path": ("omniglot", "folder", "array", "tfds"),
    "name": ("tfds",),
    "split": ("tfds",),
    "dimensions": ("gaussian",),
    "epsilon": ("gaussian",),
}
_OWN = " One from your own file needs --plugin=FILE, or in Python an import."
_RECURRENT = ("lstm", "gru", "rnn")
_BUILT_IN_SOURCES = ("omniglot", "glyphs", "folder", "array", "tfds", "gaussian", "symbols")


def validate(config: ConfigDict) -> None:
    validate_ranges(config)
    validate_data(config.data)
    _sequences(config.data)
    validate_model(config)
    _decay(config)
    for name in config.evaluators:
        kinds.evaluator(name)


def validate_ranges(config: ConfigDict) -> None:
    flat = settings.flatten(config)
    for least, keys in _AT_LEAST.items():
        for key in keys.split():
            require(least <= flat[key] < math.inf, f"{key}={flat[key]} must be {least} or more.")
    for key in ("seed", "steps"):
        require(flat[key] < 2**31, f"{key}={flat[key]} must be under {2**31}.")
    for key in _SHARES:
        require(0 <= flat[key] <= 1, f"{key}={flat[key]} must be between 0 and 1.")
    require(config.model.dropout < 1, "model.dropout=1 drops everything. Use a value under 1.")
    rate = config.optimizer.learning_rate
    require(0 < rate < math.inf, f"optimizer.learning_rate={rate} must be above 0.")
    choices = {
        "recipe": settings.SHIPPED,
        "data.bursty_pool": _TRAINING_POOLS,
        "data.non_bursty_pool": _TRAINING_POOLS,
        "model.positions": transformer.POSITIONS,
        "model.dtype": ("float32", "bfloat16"),
        "optimizer.name": optimizer.OPTIMIZERS,
        "optimizer.schedule": optimizer.SCHEDULES,
    }
    for key, options in choices.items():
        choose(dict.fromkeys(options), flat[key], key)
    for module in config.optimizer.decay_modules:
        choose(dict.fromkeys(optimizer.MODULES), module, "optimizer.decay_modules")


def validate_data(data: ConfigDict) -> None:
    choose(sources.SOURCES, data.source, "data.source", _OWN)
    default = settings.defaults().data
    for key, readers in _READ_ONLY_BY.items():
        require(
            data.source in readers
            or data.source not in _BUILT_IN_SOURCES
            or data[key] == default[key],
            f"data.source={data.source} does not read data.{key}={data[key]}. Leave it unset, or "
            f"use data.source={' or '.join(readers)}.",
        )
    require(
        data.source != "gaussian" or data.exemplars <= 1,
        f"data.exemplars={data.exemplars}: every Gaussian item is new. Use 0, and data.epsilon.",
    )
    require(
        not data.num_labels or (2 <= data.num_labels <= data.num_classes),
        f"data.num_labels={data.num_labels} must be between 2 and data.num_classes="
        f"{data.num_classes}, or 0 to give each class its own.",
    )
    require(
        not data.num_labels or data.labels_per_class == 1,
        "data.num_labels shares labels and data.labels_per_class multiplies them. Use one.",
    )
    require(
        not data.random_rare or data.common_classes < data.num_classes,
        f"data.random_rare needs rare classes: lower data.common_classes={data.common_classes}.",
    )
    labels = data.num_labels or data.num_classes * data.labels_per_class
    require(
        not data.p_relabel or labels > data.context_length,
        f"data.p_relabel needs {data.context_length + 1} labels to deal out; there are {labels}.",
    )
    require(data.ways <= labels, f"data.ways={data.ways} is more than the {labels} labels.")


def _sequences(data: ConfigDict) -> None:
    for part in data.mix:
        require(
            isinstance(part, tuple) and len(part) == 3 and isinstance(part[2], int | float),
            f"data.mix={data.mix} must hold (kind, pool, share) triples, such as "
            "(('icl', 'trained', 0.1),).",
        )
        choose(kinds.KINDS, part[0], "data.mix's kind")
        choose(dict.fromkeys(_TRAINING_POOLS), part[1], "data.mix's pool")
    shares = [share for _, _, share in data.mix]
    require(
        all(share >= 0 for share in shares) and sum(shares) <= 1 + 1e-9,
        f"The shares in data.mix={data.mix} must be 0 or more and add up to at most 1.",
    )
    pattern = data.burst_pattern
    require(
        pattern
        and all(type(repeats) is int and repeats > 0 for repeats in pattern)
        and sum(pattern) <= data.context_length,
        f"data.burst_pattern={pattern} must be positive counts that add up to at most "
        f"data.context_length={data.context_length}.",
    )
    require(
        not data.zipf_exponent or "zipf" in {pool for _, pool, _ in sampling.mixture(data)},
        f"data.zipf_exponent={data.zipf_exponent} does nothing, since no training sequence draws "
        "from the zipf pool. Change data.bursty_pool, data.non_bursty_pool or data.mix.",
    )
    bursts = data.p_bursty or any(kind == "bursty" for kind, _, _ in data.mix)
    require(bursts or not data.exact_repeats, "data.exact_repeats needs data.p_bursty above 0.")


def _decay(config: ConfigDict) -> None:
    model, chosen = config.model, config.optimizer.decay_modules
    recurrent = model.core in _RECURRENT
    lacking = {
        "encoder": model.frozen_encoder,
        "attention": recurrent,
        "mlp": recurrent or model.attention_only,
        "recurrent": model.core == "transformer",
        "head": model.tied_head,
    }
    present = [module for module in optimizer.MODULES if not lacking.get(module)]
    require(
        not config.optimizer.weight_decay or set(chosen) & set(present),
        f"optimizer.decay_modules={chosen} has no trained matrix in this model, so nothing would "
        f"decay. Choose from: {', '.join(present)}.",
    )


def validate_model(config: ConfigDict) -> None:
    model = config.model
    choose(network.ENCODERS, model.encoder, "model.encoder", _OWN)
    choose(network.CORES, model.core, "model.core", _OWN)
    if model.core == "transformer":
        require(
            model.width % model.heads == 0,
            f"model.width={model.width} must be a multiple of model.heads={model.heads}.",
        )
        paired = {"sinusoidal": model.width, "rotary": model.width // model.heads}
        require(
            paired.get(model.positions, 0) % 2 == 0,
            f"model.positions={model.positions} needs an even width"
            f"{' per head' * (model.positions == 'rotary')}; change model.width={model.width}.",
        )
    elif model.core in _RECURRENT:
        require(
            not model.attention_only and model.positions in ("sinusoidal", "none"),
            f"model.core={model.core} has no attention and no positions. Leave "
            "model.attention_only and model.positions unset.",
        )
    require(
        model.encoder != "resnet" or model.width >= resnet.BOTTLENECK,
        f"model.width={model.width} is too narrow for the ResNet's bottleneck. Use 4 or more.",
    )
    require(
        not (model.joined_tokens and config.context_loss),
        "With model.joined_tokens a context token holds its own label, so context_loss would "
        "reward copying it. Use one or the other.",
    )
