"""The bank: every item of a source, held once."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from emergent_icl.errors import require
from emergent_icl.storage.memory import free_bytes, require_memory  # noqa: F401


@dataclasses.dataclass(frozen=True)
class Bank:
    """Items grouped by character, which is a source's own class before any augmentation.

    Attributes:
      items: uint8 images [N, H, W, C], float32 vectors [N, D] or int32 symbols [N].
      sizes: How many consecutive items each character has.
      names: The characters' names, where the source has any.
      spread: The standard deviation of noise that belongs to the source, fresh at every showing.
      generated: The characters are random draws, so the split need not shuffle them.
      notes: What has been measured of the items, for the next run that has this bank.
    """

    items: np.ndarray
    sizes: np.ndarray
    names: Sequence[str] = ()
    spread: float = 0.0
    generated: bool = False
    notes: dict[str, object] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, items: np.ndarray, spread: float = 0.0, generated: bool = False) -> "Bank":
        """Makes a bank from an array [characters, exemplars, ...]."""
        items = np.asarray(items)
        require(items.ndim >= 2, f"A bank needs [characters, exemplars, ...], not {items.shape}.")
        flat = items.reshape(-1, *items.shape[2:])
        if flat.ndim == 2:
            flat = flat.astype(np.float32, copy=False)
            require(np.isfinite(flat).all(), "The feature vectors hold NaN or infinite values.")
        elif flat.ndim == 1 and flat.dtype.kind in "iu" and flat.min() >= 0:
            flat = flat.astype(np.int32)
        else:
            require(
                flat.ndim == 4 and flat.dtype == np.uint8 and flat.shape[1] == flat.shape[2],
                "Items must be square uint8 images [H, W, C], vectors [D] or non-negative "
                f"integers, not {flat.dtype} {list(flat.shape[1:])}.",
            )
        return cls(flat, np.full(len(items), items.shape[1]), (), spread, generated)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def form(self) -> str:
        return {1: "symbols", 2: "vectors", 4: "images"}[self.items.ndim]
