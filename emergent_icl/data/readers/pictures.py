"""Turns pictures, however they were saved, into the same square bytes."""

import contextlib
import io
import warnings
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageOps

from emergent_icl.data.readers import pixel_range
from emergent_icl.errors import UserError, require
from emergent_icl.storage.memory import require_memory

# Pillow warns of every damaged EXIF tag, though only the orientation is used here.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def decode(content: bytes, name: str) -> Image.Image:
    """Returns a file's picture upright and without transparency. `name` is for errors."""
    return on_white(load(content, name))


def normalize(image: Image.Image) -> Image.Image:
    """Returns a picture as `decode` would give it from a file."""
    return on_white(_turn_upright(image.copy()))


def load(content: bytes, name: str) -> Image.Image:
    """Returns a file's picture upright, in the mode in which it is stored."""
    try:
        image = Image.open(io.BytesIO(content))
        image.load()
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not a readable image. Convert, repair or remove it.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{name} is not a readable image ({error}). Repair or remove it.") from None
    return _turn_upright(image)


def _turn_upright(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # Damaged EXIF data raises errors of many types.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def from_array(array: np.ndarray, scale: pixel_range.Range | None = None) -> Image.Image:
    """Reads [H, W] or [H, W, 1 to 4 channels] as a picture."""
    require(
        array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4),
        f"An image must be [height, width] or [height, width, channels], not {list(array.shape)}.",
    )
    array = pixel_range.as_bytes(array, scale or _own_scale(array))
    return on_white(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _own_scale(array: np.ndarray) -> pixel_range.Range:
    """Returns the range of a single picture, such as one in a prompt."""
    low = float(array.min())
    high = float(array.max())
    require(
        low >= 0 and np.isfinite(high),
        f"Pixels must be finite and not negative, such as floats in [0, 1] or integers in "
        f"[0, 255]; these are {array.dtype} from {low:g} to {high:g}.",
    )
    return pixel_range.usual(high)


def is_deep(image: Image.Image) -> bool:
    """Whether its values can exceed a byte, so that Pillow's conversions would clip them."""
    return image.mode.startswith(("I", "F"))


def on_white(image: Image.Image, scale: pixel_range.Range | None = None) -> Image.Image:
    """Returns the picture without transparency: mode L if it is grey, otherwise RGB.

    Args:
      image: In any of Pillow's modes.
      scale: The values of black and white in the data set that it belongs to, if any.
    """
    if is_deep(image):
        return from_array(np.asarray(image), scale)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode != "L":
        image = image if image.mode == "RGB" else image.convert("RGB")
        red, green, blue = image.split()
        if red.tobytes() == green.tobytes() == blue.tobytes():
            image = red
    return image if scale in (None, pixel_range.BYTES) else from_array(np.asarray(image), scale)


def resize(image: Image.Image, size: int) -> np.ndarray:
    """Returns [size, size, 1 or 3] bytes, each the mean of the area it covers."""
    return np.asarray(image.resize((size, size), Image.Resampling.BOX)).reshape(size, size, -1)


def require_room(count: int, size: int, channels: int) -> None:
    """Raises UserError unless so many square pictures fit in memory."""
    remedy = f"Lower data.image_size={size}: there are {count:,} images."
    require_memory((count, size, size, channels), 1, remedy)


def stack(images: Iterable[Image.Image], count: int, size: int) -> np.ndarray:
    """Resizes pictures into one array, which has colour channels only if a picture needs them."""
    require_room(count, size, channels=1)
    # Aligned to 64 bytes, so that JAX on a CPU uses this memory and makes no copy.
    length = count * size * size
    buffer = np.empty(length + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    items = buffer[offset : offset + length].reshape(count, size, size, 1)
    index = -1
    for index, image in enumerate(images):
        pixels = resize(image, size)
        if pixels.shape[-1] > items.shape[-1]:
            require_room(count, size, channels=3)
            items = np.repeat(items, 3, axis=-1)
        items[index] = pixels
    require(index + 1 == count, f"The data should hold {count:,} images, but has {index + 1:,}.")
    return items
