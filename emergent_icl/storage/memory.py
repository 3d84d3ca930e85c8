"""How much memory this process may still use, and a refusal of data that needs more."""

import math
import pathlib
import re
from collections.abc import Iterator, Sequence

import psutil

from emergent_icl.errors import require


def require_memory(
    shape: Sequence[int], item_bytes: int, remedy: str, what: str = "The data"
) -> None:
    """Raises UserError unless an array fits in memory twice, since a device may need a copy.

    Args:
      shape: The shape of the array.
      item_bytes: The size of one of its elements.
      remedy: A sentence that tells the user which setting to lower.
      what: The subject of the message.

    >>> require_memory((100, 64), 4, "Lower data.num_classes.")
    """
    needed = 2 * math.prod(map(int, shape)) * item_bytes
    available = free_bytes()
    require(
        needed <= available,
        f"{what} needs {needed / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB is free. "
        f"{remedy}",
    )


def free_bytes(root: str = "/") -> int:
    """Measures the memory that this process can still take.

    Args:
      root: The folder that holds `proc` and `sys`.

    Returns:
      The fewest bytes that the machine, `ulimit -v`, a container or a Slurm job leaves.

    >>> free_bytes() > 0
    True
    """
    limits = [psutil.virtual_memory().available, *_free_in_cgroups(pathlib.Path(root))]
    if hasattr(psutil, "RLIMIT_AS"):  # Only systems that enforce `ulimit -v` have this.
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
    return max(0, min(limits))


def _free_in_cgroups(root: pathlib.Path) -> Iterator[int]:
    """Yields the bytes left under each Linux control group that limits this process.

    The file cache counts as free, because the kernel gives it up on demand.
    """
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    # A line is "4:memory:/group" in version 1 of cgroups, and "0::/group" in version 2.
    for controller, own_group in re.findall(r"(?m)^\d+:(memory)?:/(.*)", membership.read_text()):
        limit_file = "memory.limit_in_bytes" if controller else "memory.max"
        usage_key = "total_rss" if controller else "anon"
        # Slurm sets the limit on the job, which is an ancestor of this process's group.
        for group in (own_group, *pathlib.PurePath(own_group).parents):
            folder = root / "sys/fs/cgroup" / controller / group
            try:
                limit = int((folder / limit_file).read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int(usage[usage_key])
            except (OSError, ValueError, KeyError):  # This group has no limit.
                continue
            yield limit - used
