"""The tokens at which a layer's output is needed.

Nothing reads the last layer's output at a token that makes no prediction, so that layer skips
those tokens. Shapes: B sequences, S tokens, R rows.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rows:
    """R of the S tokens of each sequence.

    Attributes:
      positions: Where they are: [1, R] if the same in every sequence, and otherwise [B, R].
      length: S.
    """

    positions: np.ndarray | jax.Array
    length: int

    @classmethod
    def last(cls, count: int, length: int) -> "Rows":
        return cls(np.arange(length - count, length)[None], length)

    @classmethod
    def every(cls, length: int) -> "Rows":
        return cls.last(length, length)

    @property
    def count(self) -> int:
        return self.positions.shape[1]

    @property
    def are_last(self) -> bool:
        """Whether they are known to be the last R tokens, in order."""
        last = np.arange(self.length - self.count, self.length)[None]
        return isinstance(self.positions, np.ndarray) and np.array_equal(self.positions, last)

    def pick(self, x: jax.Array) -> jax.Array:
        """Takes these rows of [B, S, D]."""
        if self.are_last:
            return x[:, -self.count :]
        return jnp.take_along_axis(x, self.positions[..., None], 1, mode="promise_in_bounds")

    def distances(self) -> jax.Array:
        """Returns how far each row lies after each token, as [1 or B, R, S].

        >>> Rows.last(2, 3).distances().tolist()
        [[[1, 0, -1], [2, 1, 0]]]
        """
        return jnp.asarray(self.positions)[..., None] - jnp.arange(self.length)
