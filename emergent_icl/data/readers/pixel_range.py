"""Which stored values are black and white, judged from a whole data set's values."""

from collections.abc import Sequence

import numpy as np

from emergent_icl.errors import require

Range = tuple[float, float]  # The values of black and of white.

BYTES: Range = (0, 255)
DIM_FACTOR = 8  # If every value is this many times below a usual white, that white does not apply.
_BLANK_FACTOR = 64  # A picture whose values span this many times less than the range looks blank.
_USUAL_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))


def usual(high: float) -> Range:
    """Returns the narrowest usual range that holds `high`.

    >>> usual(0.5), usual(200), usual(3000)
    ((0, 1), (0, 255), (0, 4095))
    """
    return 0, next((white for white in _USUAL_WHITES if high <= white), high)


def of(lows: np.ndarray, highs: np.ndarray, names: Sequence[str], stretch: bool = True) -> Range:
    """Chooses one range for a set of pictures.

    Args:
      lows: Each picture's lowest value.
      highs: Each picture's highest value.
      names: Their names, for errors.
      stretch: Whether these are the whole data set. Then, if all are dim, the highest value counts
        as white.

    Returns:
      The values of black and of white.
    """
    finite = np.isfinite(lows) & np.isfinite(highs)
    require(finite.all(), f"{names[int(finite.argmin())]} holds NaN or infinite pixels.")
    low = float(lows.min())
    high = float(highs.max())
    black, white = usual(high)
    if low < 0:
        black = low
        white = max(high, 0)
    elif stretch and 0 < high < white / DIM_FACTOR:
        white = high
    spans = highs.astype(float) - lows
    blank = np.count_nonzero((spans > 0) & (spans < (white - black) / _BLANK_FACTOR))
    require(
        not stretch or highs.dtype == np.uint8 or blank <= len(spans) / 2,
        f"Pixels run from {low:g} in {names[int(lows.argmin())]} to {high:g} in "
        f"{names[int(highs.argmax())]}, and on that scale {blank:,} of {len(spans):,} pictures are "
        "blank. Save them all on one scale, or remove the outliers.",
    )
    return black, white


def as_bytes(array: np.ndarray, scale: Range) -> np.ndarray:
    """Maps the range `scale` to the bytes 0 to 255."""
    if scale == BYTES and array.dtype == np.uint8:
        return array
    black, white = scale
    values = array.astype(np.result_type(array, np.float32) if array.dtype.kind == "f" else float)
    scaled = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    return np.rint(scaled * np.float32(255)).astype(np.uint8)


def note(scale: Range) -> str:
    """Returns a sentence that tells the user which range was chosen."""
    return f"Pixel values are read from {scale[0]:g} (black) to {scale[1]:g} (white)."
