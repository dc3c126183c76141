"""Opening and decoding images. A photo becomes what a viewer shows: upright, 8-bit sRGB, on white."""

import contextlib
import functools
import io
import os
import re
import struct
import threading
import warnings
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from foveal.base import image_kinds
from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import UsageError, counted, import_extra
from foveal.base.pictures import Picture, picture_of, shrunk
from foveal.base.samples import DeepImage, Dicom, Png, Samples, Tiff, is_deep, samples_of

MAX_PIXELS = 170_000_000
"""The largest image that is read: half a gigabyte as RGB, and below the size at which Pillow itself gives up."""
MAX_SAMPLES = 1_000_000_000
"""The most values in all the bands of one image."""
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels; shrink it or cut it into tiles"
_STACK_SUFFIXES = (".tif", ".tiff", ".dcm", ".dicom")
_OPEN_STACKS = 16
_STACKS_IN_USE = threading.Lock()
_PAGE = re.compile(r"(.+)\[([1-9][0-9]{0,8})\]")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEEP_COLOUR_PNGS = (b"\x10\x02", b"\x10\x04", b"\x10\x06")
"""The bit depth and the colour type in their headers."""
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_DECODERS_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, struct.error, zlib.error)
_NAMELESS = Path("The image")
"""What messages call an image that was given as bytes."""

ImageSource = str | Path | bytes | bytearray | memoryview | Image.Image | np.ndarray
Stored = Image.Image | DeepImage
"""An open image whose pixels are not decoded yet."""


class UnreadableImage(UsageError):
    """An image file that is empty, damaged, too large or of an unknown kind."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path} cannot be read: {self.cause}."


def read_file(path: Path) -> bytes:
    """The bytes of an image file. Those of a stack's page are a TIFF of that page alone."""
    if page := page_named(path):
        stack, number = page
        with _failures_named(stack), _STACKS_IN_USE:
            stored = _open_stack(stack, stack.stat().st_mtime_ns, os.getpid())
            if not isinstance(stored, DeepImage) or number > stored.pages:
                pages = counted(stored.pages if isinstance(stored, DeepImage) else 1, "page")
                raise UnreadableImage(path, f"{stack.name} has {pages}")
            return stored.page_as_tiff(number - 1)
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(path, error.strerror or str(error)) from error


@functools.lru_cache(maxsize=_OPEN_STACKS)
def _open_stack(path: Path, modified: int, process: int) -> Stored:
    """Listing a long stack's pages takes longer than reading one. A forked process must not share the open file."""
    stored = _open(path, file := path.open("rb"))
    weakref.finalize(stored, file.close)
    return stored


def pages_of(path: Path, contrast: Contrast = PHOTOS) -> list[Path]:
    """A name for each page of a stack, as `scan[1].tif` is of `scan.tif`, or else just `path`.

    A stack stays whole if its pages are the bands of `contrast`. So does a damaged file, which reading will name.
    """
    if path.suffix.lower() not in _STACK_SUFFIXES or contrast.guesses or page_named(path):
        return [path]
    with contextlib.suppress(UnreadableImage), opened(path) as stored:
        if isinstance(stored, DeepImage) and stored.pages > 1 and stored.pages * stored.bands != contrast.count:
            return [path.with_stem(f"{path.stem}[{number + 1}]") for number in range(stored.pages)]
    return [path]


def tiff_header(path: Path) -> Tiff | None:
    """The header of a TIFF of any size. None for any other file, and for a damaged one, which reading will name."""
    with contextlib.suppress(*_DECODERS_ERRORS), path.open("rb") as file:
        return Tiff(file) if file.read(4) in _TIFF_STARTS else None
    return None


def page_named(path: Path) -> tuple[Path, int] | None:
    """The stack and the page, from 1, that a name from `pages_of` stands for. A file of that very name goes first."""
    if (found := _PAGE.fullmatch(path.stem)) and not path.exists() and path.with_stem(found[1]).is_file():
        return path.with_stem(found[1]), int(found[2])
    return None


@contextlib.contextmanager
def opened(path: Path, content: bytes | None = None) -> Iterator[Stored]:
    """An image, read from `content` if that is given.

    A failure to open it, or to decode it inside the block, raises `UnreadableImage`.
    """
    if kind := image_kinds.unread_kind(path):
        raise UnreadableImage(path, f"foveal does not read {kind} files; {image_kinds.FIX}")
    content = read_file(path) if content is None and page_named(path) else content
    with (
        _failures_named(path),
        _large_images_allowed(),
        path.open("rb") if content is None else io.BytesIO(content) as file,
    ):
        yield _open(path, file)


@contextlib.contextmanager
def _failures_named(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, _TOO_LARGE) from error
    except UnidentifiedImageError as error:
        unknown = "it is damaged, or not in a known image format; save it again as JPEG or PNG"
        raise UnreadableImage(path, unknown) from error
    except _DECODERS_ERRORS as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error).rstrip(".")) from error


def _open(path: Path, file: BinaryIO) -> Stored:
    if not (start := file.read(132)):
        raise UnreadableImage(path, "the file is empty")
    file.seek(0)
    stored: Stored
    if start[128:] == b"DICM":
        stored = Dicom(file)
    elif start[:4] in _TIFF_STARTS and not (tiff := Tiff(file)).suits_pillow:
        stored = tiff
    elif start[1:4] == b"PNG" and start[24:26] in _DEEP_COLOUR_PNGS:
        stored = Png(file)
    elif start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start[:40]:
        stored = import_extra("pi_heif", "heic", "HEIC").HeifImageFile(file)  # registering it would be process-wide
    else:
        stored = Image.open(file)
    if stored.size[0] * stored.size[1] > MAX_PIXELS:
        raise UnreadableImage(path, _TOO_LARGE)
    return stored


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


def upright_size(image: Stored) -> tuple[int, int]:
    """The width and height as displayed, from the header alone."""
    if isinstance(image, DeepImage) or image.format == "TIFF":  # Pillow's TIFF reader reports the turned size too
        return image.size
    return image.size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size


def read_image(source: ImageSource, short_side: int | None = None, contrast: Contrast = PHOTOS) -> Picture:
    """The picture of a path, a file's bytes, a PIL image or an array [H, W] or [H, W, bands].

    With `short_side`, a larger image is shrunk to it, and a large JPEG is never decoded in full.
    """
    if isinstance(source, str | Path):
        with opened(Path(source)) as image:
            return decode(image, short_side, contrast)
    if isinstance(source, bytes | bytearray | memoryview):
        with opened(_NAMELESS, bytes(source)) as image:
            return decode(image, short_side, contrast)
    if not isinstance(source, Image.Image | np.ndarray):
        raise UsageError(f"An image is a path, a file's bytes, a PIL image or an array, not {type(source).__name__}.")
    try:
        picture = _from_array(source, contrast) if isinstance(source, np.ndarray) else _decoded(source, contrast)
    except ValueError as error:
        kind = "An image array" if isinstance(source, np.ndarray) else "A PIL image"
        raise UsageError(f"{kind} cannot be read: {error}.") from error
    return shrunk(picture, short_side)


def decode(image: Stored, short_side: int | None = None, contrast: Contrast = PHOTOS) -> Picture:
    """Do what `read_image` does, for an image that `opened` gave."""
    if short_side and isinstance(image, Image.Image):
        image.draft(None, (short_side, short_side))
    return shrunk(_decoded(image, contrast), short_side)


def read_samples(image: Stored, first_page_only: bool = False) -> Samples:
    """The numbers of an image that `opened` gave. The pages of a stack are its bands."""
    if not isinstance(image, DeepImage):
        return samples_of(image)
    if image.size[0] * image.size[1] * image.bands * (1 if first_page_only else image.pages) > MAX_SAMPLES:
        raise ValueError(f"its bands have more than the limit of {MAX_SAMPLES:,} values; cut it into tiles")
    return image.samples(0 if first_page_only else None)


def verified_size(image: Stored) -> tuple[int, int]:
    """The `upright_size` of an image that `opened` gave, once all of it has been decoded."""
    size = upright_size(image)
    if isinstance(image, DeepImage):
        read_samples(image, first_page_only=True)
    else:
        image.load()
    return size


def _decoded(image: Stored, contrast: Contrast) -> Picture:
    if (contrast.guesses and isinstance(image, Tiff)) or (isinstance(image, Png) and not contrast.bands):
        image = Image.open(image.file)
    if isinstance(image, DeepImage) or contrast.bands or (is_deep(image) and not contrast.guesses):
        is_one_page = isinstance(image, DeepImage) and contrast.count in (0, image.bands)
        return picture_of(contrast.applied(read_samples(image, first_page_only=is_one_page)))
    if image.format == "TIFF" and image.mode in ("LA", "RGBA") and not contrast.guesses:
        image = image if samples_of(image).has_alpha else image.convert("RGB")
    return _as_displayed(image)


def _as_displayed(image: Image.Image) -> Image.Image:
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _by_guessed_range(image, bits)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        image = _to_srgb(image, profile)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    rgb.info = {}  # all of it has been applied, and must not be applied twice
    return rgb


def _by_guessed_range(image: Image.Image, bits: int) -> Image.Image:
    """Deep grey as a model of format 1 saw it."""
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


def _from_array(array: np.ndarray, contrast: Contrast) -> Picture:
    bands = {contrast.count, contrast.count + 1} if contrast.bands else {1, 3, 4}
    values = np.atleast_3d(array)
    if array.size == 0 or array.ndim not in (2, 3) or values.shape[2] not in bands:
        shapes = f"[H, W, {contrast.count}]" if contrast.bands else "[H, W], [H, W, 3] or [H, W, 4]"
        raise ValueError(f"it has the shape {list(array.shape)}, and this model takes {shapes}")
    if contrast.bands:
        return picture_of(contrast.applied(Samples(values, claims_alpha=values.shape[2] > contrast.count)))
    if array.dtype != np.uint8:
        values = np.dstack([contrast.applied(Samples(plane))[..., 0] for plane in np.dsplit(values, values.shape[2])])
    return _as_displayed(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values))
