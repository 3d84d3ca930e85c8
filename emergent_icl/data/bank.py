"""The bank: every item of a source, held once."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from emergent_icl.errors import require


@dataclasses.dataclass(frozen=True)
class Bank:
    """Items grouped by character, which is a source's own class before any augmentation.

    Attributes:
      items: uint8 images [N, H, W, C], float32 vectors [N, D] or int32 symbols [N].
      sizes: How many consecutive items each character has.
      names: The characters' names, where the source has any.
      spread: The standard deviation of noise that the source adds each time an item is shown.
      generated: Whether the characters are random draws, which the split need not shuffle.
      notes: Measurements of the items, kept so that the next run on this bank can reuse them.
    """

    items: np.ndarray
    sizes: np.ndarray
    names: Sequence[str] = ()
    spread: float = 0.0
    generated: bool = False
    notes: dict[str, object] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, items: np.ndarray, spread: float = 0.0, generated: bool = False) -> "Bank":
        """Makes a bank in which every character has the same number of exemplars.

        Args:
          items: An array [characters, exemplars, ...] of square uint8 images [H, W, C], of
            vectors [D] or of non-negative integers.
          spread: The standard deviation of noise to add each time an item is shown.
          generated: Whether the characters are random draws, which the split need not shuffle.

        Returns:
          The bank, for a source to return.

        >>> bank = Bank.of(np.zeros((5, 3, 64)))
        >>> bank.form, bank.items.shape, bank.sizes.tolist()
        ('vectors', (15, 64), [3, 3, 3, 3, 3])
        """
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
        """The index of each character's first item."""
        return np.cumsum(self.sizes) - self.sizes

    @property
    def form(self) -> str:
        """What the items are: "symbols", "vectors" or "images"."""
        return {1: "symbols", 2: "vectors", 4: "images"}[self.items.ndim]
