"""The models that the tables time, their shapes, and the arithmetic that their steps need."""

import math
from typing import Any, NamedTuple

from ml_collections import ConfigDict


class Case(NamedTuple):
    """A row of a table.

    Attributes:
      config: The name of a shipped config.
      changes: To its settings.
      turn: How many steps are timed at once. It divides 128.
      tuning: The peer's fastest options.
    """

    config: str
    changes: dict[str, Any]
    turn: int
    tuning: dict[str, Any]


_STATE_SPACE = {"model.core": "state_space", "model.positions": "none", "model.timescale": 30.0}
CASES = {
    "markov": Case("markov", {}, 64, {"band": 50}),
    "markov_512": Case("markov", {"data.length": 512}, 4, {"band": 128, "at_once": 4}),
    "recall": Case("recall", {}, 64, {}),
    "text": Case("text", {}, 32, {"flash": True}),
    "text_state_space": Case("text", _STATE_SPACE, 32, {}),
    "regression": Case("regression", {}, 64, {}),
    "quick": Case("quick", {}, 64, {}),
    "small": Case("small", {}, 32, {}),
    "paper": Case("paper", {}, 4, {}),
    # Neither the product nor the peer was tuned at these sizes.
    "recall_wide": Case("recall", {"model.width": 96, "batch_size": 48}, 32, {}),
    "text_96": Case("text", {"data.length": 96, "data.vocabulary": 3_000}, 32, {"flash": True}),
    "regression_long": Case("regression", {"data.context_length": 20, "batch_size": 24}, 64, {}),
    "small_28": Case("small", {"data.image_size": 28, "model.layers": 3, "batch_size": 24}, 32, {}),
}


def shape(config: ConfigDict) -> dict[str, Any]:
    """Describes a step. `rows` of each sequence's tokens are scored.

    It also has the defaults of the peer's tuning.
    """
    data = config.data
    found = config.model.to_dict() | {"task": config.task, "image_size": data.image_size}
    found |= {"length": data.length, "rows": data.length, "outputs": data.vocabulary}
    found |= {"batch_size": config.batch_size, "clip_norm": config.optimizer.clip_norm}
    if config.task == "recall":
        found["rows"] = data.pairs
    if config.task in ("regression", "pairs"):
        found["length"] = 2 * data.context_length + 1
    if config.task == "regression":
        found |= {"rows": data.context_length + 1, "outputs": 1, "dimensions": data.dimensions + 1}
    if config.task == "pairs":
        found |= {"rows": 1, "outputs": data.num_classes + data.holdout_classes}
    return {
        "onednn": True,
        "compile": True,
        "compile_encoder": False,
        "dimensions": 0,
        "flash": False,
        "band": found["length"],
        "at_once": config.batch_size,
    } | found


def flops(config: ConfigDict) -> float:
    """Counts the products that a step needs: no masked score, and no unscored row at the end."""
    model = config.model
    found = shape(config)
    length = found["length"]
    width = model.width
    if model.core == "state_space":
        every = width * (2 * width + 32)
        scored = 4 * width**2 + 64 * width
    else:
        every = 2 * width**2
        scored = (2 if model.attention_only else 10) * width**2
        scored += length * width * (1.5 if model.positions == "relative" else 1)
    products = (
        model.layers * length * every + ((model.layers - 1) * length + found["rows"]) * scored
    )
    products += found["rows"] * width * found["outputs"]
    if config.task == "pairs":
        products += (config.data.context_length + 1) * _encoder(config)
    return 6 * config.batch_size * products  # A multiplication and an addition, three times over.


def _encoder(config: ConfigDict) -> float:
    """An image needs no gradient, so the first product counts for two thirds."""
    side = config.data.image_size
    width = config.model.width
    if config.model.encoder == "linear":
        return side**2 * width * 2 / 3
    products = math.ceil(side / 2) ** 2 * 49 * 64 * 2 / 3
    side = math.ceil(side / 4)
    inputs = 64
    for channels, stride in zip((16, 32, 32, width), (1, 2, 2, 2)):
        narrow = channels // 4
        products += side**2 * inputs * narrow
        side = math.ceil(side / stride)
        products += side**2 * (inputs * channels + 18 * narrow**2 + 3 * narrow * channels)
        inputs = channels
    return products
