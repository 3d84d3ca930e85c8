"""The Cloud TPU slices that can be requested."""

import re
from typing import NamedTuple

from emergent_icl.errors import UserError

# Generation -> (runtime image, how many of the name's N make one chip).
_GENERATIONS = {
    "v4": ("tpu-ubuntu2204-base", 2),
    "v5p": ("v2-alpha-tpuv5", 2),
    "v5litepod": ("v2-alpha-tpuv5-lite", 1),
    "v6e": ("v2-alpha-tpuv6e", 1),
}


class Slice(NamedTuple):
    accelerator: str
    runtime: str
    chips: int  # JAX makes one device of each.
    spot: bool = False
    service_account: str = ""  # By default, the project's own.


def named(accelerator: str, spot: bool = False, service_account: str = "") -> Slice:
    """Reads an accelerator type.

    >>> named("v4-32").chips, named("v5litepod-16").chips
    (16, 16)
    """
    parts = re.fullmatch(r"(\w+)-([1-9][0-9]*)", accelerator)
    if parts and parts[1] in _GENERATIONS:
        runtime, per_chip = _GENERATIONS[parts[1]]
        size = int(parts[2])
        if size % 8 == 0 if per_chip == 2 else size in (1, 4, 8, 16, 32, 64, 128, 256):
            return Slice(accelerator, runtime, size // per_chip, spot, service_account)
    raise UserError(
        f"--accelerator={accelerator} is not a slice. Use v4-N or v5p-N with N a multiple of 8, "
        "or v5litepod-N or v6e-N with N = 1, 4, 8, 16, ... 256."
    )
