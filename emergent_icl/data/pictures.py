"""Turns pictures, however they were saved, into the same square bytes."""

import hashlib
import io
from collections.abc import Callable, Iterable

import numpy as np
import tqdm
from PIL import Image, ImageOps

from emergent_icl import cache
from emergent_icl.data.bank import Bank, require_memory
from emergent_icl.errors import UserError, require

_DECODING_VERSION = 1  # Part of the cache key: raise it when the same files give other bytes.

Encoded = tuple[str, str, bytes]  # A picture's class, its own name and its file's content.


def decode(content: bytes, name: str) -> Image.Image:
    try:
        return normalize(Image.open(io.BytesIO(content)))
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not a readable image. Convert it or remove it.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{name} is not a readable image ({error}). Repair or remove it.") from None


def from_array(array: np.ndarray) -> Image.Image:
    """Reads [H, W] or [H, W, 1 to 4 channels] as a picture."""
    array = as_bytes(array)
    require(
        array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4),
        f"An image must be [height, width] or [height, width, channels], not {list(array.shape)}.",
    )
    return normalize(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Scales pixels to 0-255. Floats, booleans and zero-or-one integers have white at 1."""
    low, high = array.min(), array.max()
    white = 1 if array.dtype.kind == "f" or high <= 1 else 255
    require(
        low >= 0 and high <= white,
        f"Pixels must be floats in [0, 1] or integers in [0, 255]; these are {array.dtype} "
        f"from {low} to {high}.",
    )
    if white == 255:
        return array.astype(np.uint8, copy=False)
    return np.rint(array * np.float32(255)).astype(np.uint8)


def normalize(image: Image.Image) -> Image.Image:
    """Returns the picture upright and on white: mode L if it is grey, otherwise RGB."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip.
        image = Image.fromarray(as_bytes(np.asarray(image) / 65535))
    elif image.mode == "F":
        image = Image.fromarray(as_bytes(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode in ("1", "L"):
        return image.convert("L")
    image = image.convert("RGB")
    red, green, blue = image.split()
    return red if red.tobytes() == green.tobytes() == blue.tobytes() else image


def resize(image: Image.Image, size: int) -> np.ndarray:
    """Returns [size, size, 1 or 3] bytes, each the mean of the area it covers."""
    return np.asarray(image.resize((size, size), Image.Resampling.BOX)).reshape(size, size, -1)


def require_room(count: int, size: int, channels: int) -> None:
    remedy = f"Lower data.image_size={size}: there are {count:,} images."
    require_memory((count, size, size, channels), 1, remedy)


def stack(images: Iterable[Image.Image], count: int, size: int) -> np.ndarray:
    """Resizes pictures into one array, which has colour channels only if a picture needs them."""
    require_room(count, size, 1)
    # Aligned to 64 bytes, so that JAX on a CPU uses this memory and makes no copy.
    spare = np.empty(count * size * size + 64, np.uint8)
    items = spare[-spare.ctypes.data % 64 :][: count * size * size].reshape(count, size, size, 1)
    for index, image in enumerate(images):
        pixels = resize(image, size)
        if pixels.shape[-1] > items.shape[-1]:
            require_room(count, size, 3)
            items = np.repeat(items, 3, axis=-1)
        items[index] = pixels
    return items


def bank_of(read: Callable[[], tuple[int, Iterable[Encoded]]], digest: str, size: int) -> Bank:
    """Builds a bank from encoded pictures, or takes it from the cache.

    Args:
      read: Returns the number of pictures, and the pictures in any order.
      digest: A hash of the files that `read` reads.
      size: The side of the resized images.
    """
    key = f"{digest}-{size}-v{_DECODING_VERSION}-pillow{Image.__version__}"
    arrays = cache.arrays(key, lambda: _decode_all(*read(), size))
    return Bank(arrays["items"], arrays["sizes"], arrays["names"].tolist())


def _decode_all(count: int, encoded: Iterable[Encoded], size: int) -> cache.Arrays:
    """Orders exemplars and characters by hashes of their full-size pixels.

    So neither file names, nor the order of reading, nor `size` decides which characters are held
    out or which exemplar comes first.
    """
    members: dict[str, list[tuple[bytes, int]]] = {}

    def images() -> Iterable[Image.Image]:
        shown = tqdm.tqdm(encoded, "Reading images", count, leave=False, disable=None)
        for index, (character, name, content) in enumerate(shown):
            image = decode(content, name)
            pixels = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
            members.setdefault(character, []).append((pixels, index))
            yield image

    items = stack(images(), count, size)
    by_content: dict[bytes, str] = {}
    for character, exemplars in members.items():
        exemplars.sort()
        twin = by_content.setdefault(b"".join(pixels for pixels, _ in exemplars), character)
        require(
            twin == character,
            f"Classes {twin} and {character} hold the same pictures, so one could be trained on "
            "and the other held out. Remove one.",
        )
    names = [by_content[content] for content in sorted(by_content)]
    order = np.array([index for name in names for _, index in members[name]])
    sizes = [len(members[name]) for name in names]
    for row in range(size):  # A row of pixels at a time, which needs no second bank.
        items[:, row] = items[order, row]
    return {"items": items, "sizes": np.array(sizes), "names": np.array(names)}
