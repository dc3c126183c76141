"""Decoding images to what a viewer shows: upright, 8-bit sRGB, on white."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from foveal.base.errors import UsageError

MAX_PIXELS = 170_000_000
"""The largest image that is read: half a gigabyte as RGB, and below the size at which Pillow itself gives up."""

ImageSource = str | Path | Image.Image | np.ndarray


class UnreadableImage(UsageError):
    """An image file that is empty, damaged, too large or of an unknown kind."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path} cannot be read: {self.cause}."


def read_file(path: Path) -> bytes:
    """The bytes of an image file."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(path, error.strerror or str(error)) from error


@contextlib.contextmanager
def opened(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    """An image whose pixels are not decoded yet, read from `content` if that is given.

    A failure to open it, or to decode it inside the block, raises `UnreadableImage`.
    """
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels; shrink it or cut it into tiles"
    try:
        with _large_images_allowed(), Image.open(path if content is None else io.BytesIO(content)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(path, too_large)
            yield image
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, too_large) from error
    except UnidentifiedImageError as error:
        empty = (path.stat().st_size if content is None else len(content)) == 0
        unknown = "it is damaged, or not in a known image format; save it again as JPEG or PNG"
        raise UnreadableImage(path, "the file is empty" if empty else unknown) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # decoders raise all five
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error


@contextlib.contextmanager
def _large_images_allowed() -> Iterator[None]:
    """Silence Pillow's warning about size. Threads may overlap here, which `catch_warnings` does not allow."""
    filters: Any = warnings.filters
    entry = "ignore", None, Image.DecompressionBombWarning, None, 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        if entry in filters:  # the program may have reset them
            filters.remove(entry)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and height as displayed, from the header alone."""
    # Pillow's TIFF reader reports the turned size already.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def read_image(source: ImageSource, short_side: int | None = None) -> Image.Image:
    """An RGB image from a path, a PIL image or an array [H, W] or [H, W, C].

    With `short_side`, a larger image is shrunk to it, and a large JPEG is never decoded in full.
    """
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        return _shrink(_as_displayed(source), short_side)
    if not isinstance(source, str | Path):
        raise UsageError(f"An image is a path, a PIL image or a NumPy array, not {type(source).__name__}.")
    with opened(Path(source)) as image:
        return decode(image, short_side)


def decode(image: Image.Image, short_side: int | None = None) -> Image.Image:
    """Do what `read_image` does, for an image that `opened` gave."""
    if short_side:
        image.draft(None, (short_side, short_side))
    return _shrink(_as_displayed(image), short_side)


def _shrink(image: Image.Image, short_side: int | None) -> Image.Image:
    if not short_side or min(image.size) <= short_side:
        return image
    scale = short_side / min(image.size)
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def _as_displayed(image: Image.Image) -> Image.Image:
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image, bits)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        image = _to_srgb(image, profile)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    rgb.info = {}  # all of it has been applied, and must not be applied twice
    return rgb


def _to_eight_bits(image: Image.Image, bits: int) -> Image.Image:
    """Scale deep grey by the range of its type. Pillow's own conversion clips it to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16"):
        white = 2.0 ** min(bits, 16) - 1
    else:  # 32-bit and float images declare no range: take the smallest usual one that holds them
        peak = float(values.max())
        usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        white = next((limit for limit in usual if peak <= limit), peak)
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if image.mode == "RGB" and "sRGB" in (source.profile.profile_description or ""):
            return image
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # viewers also show an image with a broken profile as if it had none


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise UsageError(f"An image array has the shape [H, W], [H, W, 3] or [H, W, 4], not {list(array.shape)}.")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    white = 65535 if array.dtype == np.uint16 else 255 if array.dtype.kind in "iu" else 1
    if not (array.min() >= 0 and array.max() <= white):
        raise UsageError(
            f"An image array of {array.dtype} holds values from 0 to {white}, and this one spans "
            f"{array.min()} to {array.max()}. Convert it to uint8."
        )
    return Image.fromarray((array * (255 / white)).round().astype(np.uint8))
