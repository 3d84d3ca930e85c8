"""The plain code that the faster forms were written for.

Comparing numbers misses an edit that only trained weights bring out, such as a cap on large scores.
So a form is used only while the text of the code whose work it does is unchanged.

After bringing a form into line with an edit, put the new checksum here. A failing test gives it.
"""

import inspect
import zlib
from collections.abc import Callable

from emergent_icl.models import blocks, ops, positions, resnet, transformer
from emergent_icl.models.layers import BatchNorm

CHECKSUMS: dict[Callable, str] = {
    ops.matmul: "9227a87a",
    ops.multiply: "2f3ba9e2",
    ops.standardize: "95e8b067",
    ops.dropout_mask: "f3f2ddb9",
    ops.unembed: "ed0058d0",
    ops.cross_entropy: "179da4a5",
    ops.convolve: "d02690cf",
    ops.channel_moments: "5228ef5f",
    ops.scale_and_shift: "712dfb21",
    resnet.stem: "8b0853ed",
    transformer.attention: "fd852488",
    transformer.attend_to_tokens: "d7d59c3e",
    blocks.attend_in_blocks: "268f25a7",
    positions.relative_scores: "2d450090",
    ops.max_pool: "5ed37799",
    BatchNorm.__call__: "feaeb109",
    transformer.Layer.project: "aca249e8",
}

# These forms also do the work of some functions that their own plain function calls.
ABSORBED: dict[Callable, tuple[Callable, ...]] = {
    resnet.stem: (
        ops.convolve,
        ops.max_pool,
        ops.channel_moments,
        ops.scale_and_shift,
        BatchNorm.__call__,
    ),
    transformer.attend_to_tokens: (
        transformer.attention,
        transformer.Layer.project,
        blocks.attend_in_blocks,
    ),
}


def checksum(function: Callable) -> str:
    return f"{zlib.crc32(inspect.getsource(function).encode()):08x}"


# The files are read now, since they may be edited again while this process runs.
EDITED = {function for function, usual in CHECKSUMS.items() if checksum(function) != usual}


def is_edited(operation: Callable) -> bool:
    """Whether any code has been edited whose work the form of this operation does."""
    return not EDITED.isdisjoint([operation, *ABSORBED.get(operation, ())])
