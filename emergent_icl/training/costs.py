"""What training a model takes, from its shapes alone."""

import math

from emergent_icl.errors import require
from emergent_icl.models import blocks
from emergent_icl.models.network import ENCODER
from emergent_icl.settings.catalog.model import CORE_MODULES
from emergent_icl.storage.memory import require_memory
from emergent_icl.tasks import draws
from emergent_icl.tasks.forward import Model
from emergent_icl.training import cores
from emergent_icl.training.devices import Devices

_COPIES_OF_PARAMETERS = 6  # They, their gradient, two moments, and two copies while saving.
_FLOPS_PER_PIXEL = 6_000  # Of the ResNet.
_FLOPS_PER_CORE = 5e10  # What a CPU reaches on a large step.
_LONGEST_STEP = 1_800  # Seconds.
_REMEDY = "Lower batch_size, model.width, model.layers, or the sequences' length or labels."


def memory(model: Model, devices: int = 1) -> int:
    """Estimates the bytes that training takes on one device, beside the data."""
    config = model.task.config
    sizes = model.layout.sizes()
    tokens = model.layout.activations["tokens"][0]
    # Long attention is computed in blocks, unless a hook sees it.
    share_held = 1 if config.hooks else min(1, blocks.LONG / tokens)
    values = 16 * config.model.layers * sizes["tokens"] + 2 * share_held * _attention(model)
    values += 3 * sizes["logits"] + _pixels(model) * (16 if config.model.encoder == "resnet" else 2)
    parameters = model.layout.parameters()
    return int(4 * (_COPIES_OF_PARAMETERS * parameters + values * config.batch_size / devices))


def flops(model: Model) -> float:
    """Estimates the arithmetic of one step."""
    config = model.task.config
    layout = model.layout
    tokens, width = layout.activations["tokens"]
    in_core = sum(
        leaf.size
        for path, group in layout.shapes.params.items()
        for name, leaf in group.items()
        if layout.modules[f"{path}/{name}"] in CORE_MODULES
    )
    each = 6 * tokens * in_core + 6 * width * model.layout.sizes()["logits"]
    each += 6 * _attention(model) * width / config.model.heads
    each += _pixels(model) * (_FLOPS_PER_PIXEL if config.model.encoder == "resnet" else 4 * width)
    return each * config.batch_size


def require_feasible(model: Model, devices: Devices) -> None:
    """Refuses a model that is far too large, or too slow, for its devices."""
    config = model.task.config
    needed = memory(model, devices.count)
    if devices.platform == "cpu":
        require_memory([needed * len(devices.local) // 2], 1, _REMEDY, "Training")
        seconds = flops(model) / (_FLOPS_PER_CORE * cores.available() * devices.hosts.count)
        require(
            seconds <= _LONGEST_STEP,
            f"One step would take this CPU {seconds / 3_600:,.1f} hours or more. {_REMEDY}",
        )
    else:
        limit = device_bytes(devices)
        require(
            needed <= 2 * limit,  # Compilers save much, so only what is far too large is refused.
            f"Training needs about {needed / 1e9:,.1f} GB on a device of {limit / 1e9:,.1f}. "
            f"{_REMEDY}",
        )
    size = config.batch_size
    draws.require_room(model.task, draws.BLOCK_STEPS * size, f"batch_size={size}")


def device_bytes(devices: Devices) -> float:
    """Returns the memory that JAX may use on one accelerator."""
    return (devices.local[0].memory_stats() or {}).get("bytes_limit", math.inf)


def _attention(model: Model) -> int:
    """Returns how many attention weights one sequence has."""
    return sum(size for name, size in model.layout.sizes().items() if name.endswith("/attention"))


def _pixels(model: Model) -> int:
    return model.layout.sizes().get(f"{ENCODER}input", 0)
