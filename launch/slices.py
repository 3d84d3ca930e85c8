"""The Cloud TPU slices that can be requested."""

import re
from typing import NamedTuple

from emergent_icl.errors import UserError, require

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5p": "v2-alpha-tpuv5",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v6e": "v2-alpha-tpuv6e",
}
_COUNTED_IN_CORES = ("v4", "v5p")  # Their N counts cores, two to a chip. The others' counts chips.
_CHIP_COUNTS = (1, 4, 8, 16, 32, 64, 128, 256)
_FLEX_START_HOURS = 168


class Slice(NamedTuple):
    """A slice to request. The fields from `spot` to `service_account` are flags of `launch`."""

    accelerator: str  # Its type, such as v4-32.
    runtime: str  # The image that its VMs boot.
    chips: int  # JAX makes one device of each.
    spot: bool = False
    reserved: bool = False
    flex_start: bool = False
    network: str = ""
    subnetwork: str = ""
    internal_ips: bool = False
    service_account: str = ""  # By default, the project's own.
    max_seconds: int = 0  # How long it may be held; 0 for no limit.


def named(accelerator: str, **options: bool | int | str) -> Slice:
    """Describes a slice, and refuses one that cannot be requested.

    Args:
      accelerator: Its type, as GENERATION-N.
      **options: Values for the fields of `Slice` that have a default.

    Returns:
      The slice.

    >>> named("v4-32").chips, named("v5litepod-16").chips
    (16, 16)
    """
    generation, _, size = accelerator.partition("-")
    chips = _chips(generation, size)
    if chips is None:
        raise UserError(
            f"--accelerator={accelerator} is not a slice that launch can request. Use v4-N or "
            "v5p-N with N a multiple of 8, or v5litepod-N or v6e-N with N = 1, 4, 8, 16, ... 256. "
            "The Cloud TPU API does not offer TPU7x or later generations."
        )
    tpu = Slice(accelerator, _RUNTIMES[generation], chips, **options)  # type: ignore[arg-type]
    require(
        tpu.spot + tpu.reserved + tpu.flex_start <= 1,
        "Give one of --spot, --reserved and --flex_start.",
    )
    require(
        not tpu.flex_start or 0 < tpu.max_seconds <= _FLEX_START_HOURS * 3600,
        f"--flex_start needs --max_hours, of up to {_FLEX_START_HOURS}.",
    )
    return tpu


def _chips(generation: str, size: str) -> int | None:
    """Returns how many chips the type GENERATION-SIZE has, or None if there is no such type."""
    if generation not in _RUNTIMES or not re.fullmatch(r"[1-9][0-9]*", size):
        return None
    count = int(size)
    if generation in _COUNTED_IN_CORES:
        return count // 2 if count % 8 == 0 else None
    return count if count in _CHIP_COUNTS else None
