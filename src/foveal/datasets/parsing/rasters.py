"""The values in mask files, as they were painted, and a survey of which of them a data set uses."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps

from foveal.base.errors import UsageError, some
from foveal.base.images import opened, read_samples
from foveal.base.samples import DeepImage
from foveal.datasets.dataset import UnknownValue, require_size
from foveal.datasets.parsing import blurred
from foveal.labels.masks import Size
from foveal.labels.palette import MASK_COLOURS
from foveal.labels.palette import palette as class_colours

WHITES = (255, 65535)
BLACK_AND_WHITE = (0, 255)
_COLOURED = 1 << 24
"""The bit that tells the code of a colour from a grey level or an index."""
_FIRST_MASKS = 64
"""A survey looks at this many masks before it decides whether it needs the rest."""


def colour_code(red: int, green: int, blue: int) -> int:
    """One number for a colour. Since an index mask is often saved as RGB, the colours of indices give those.

    A grey is its own level, and a colour of a predicted mask is the index of its class.
    """
    return int(_codes(np.array([[red, green, blue]]))[0])


def _codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    packed = red << 16 | green << 8 | blue
    predicted = _predicted_classes()[packed].astype(np.int32) - 1
    return np.where((red == green) & (green == blue), red, np.where(predicted < 0, _COLOURED | packed, predicted))


@functools.cache
def _predicted_classes() -> np.ndarray:
    """For each 24-bit colour, 1 plus the class that has it in a predicted mask, or else 0."""
    classes = np.zeros(_COLOURED, np.uint8)
    classes[class_colours(MASK_COLOURS) @ np.array([1 << 16, 1 << 8, 1])] = np.arange(1, MASK_COLOURS + 1)
    return classes


VOC_OUTLINE = colour_code(224, 224, 192)
"""The colour of the unlabelled band that Pascal VOC draws around each object."""


def is_colour(value: int) -> bool:
    return value >= _COLOURED


def channels(code: int) -> tuple[int, ...]:
    """The red, green and blue that a code stands for."""
    return tuple(code.to_bytes(4)[1:]) if is_colour(code) else (code, code, code)


def describe(value: int) -> str:
    return str(channels(value)) if is_colour(value) else str(value)


def _colours(codes: np.ndarray | Sequence[int]) -> np.ndarray:
    """`channels` of many codes: [..., 3] of uint8."""
    codes = np.asarray(codes, np.int32)
    packed = np.where(codes >= _COLOURED, codes, codes * 0x010101)
    return np.stack([packed >> 16, packed >> 8, packed], axis=-1).astype(np.uint8)


def as_levels(values: Sequence[int]) -> tuple[int, ...]:
    """The values, if a mask that was painted in them can still be read once it is blurred. Otherwise none."""
    levels = tuple(dict.fromkeys(values))
    return levels if _are_eight_bit(np.array(levels)) and blurred.are_distinct(_colours(levels)) else ()


def _are_eight_bit(codes: np.ndarray) -> bool:
    return bool((((codes >= 0) & (codes <= 255)) | (codes >> 24 == 1)).all())


class Raster(NamedTuple):
    values: np.ndarray
    palette: np.ndarray | None = None
    """The code of each index's colour."""
    was_blurred: bool = False


def read_values(path: Path, size: Size, by_colour: bool = False, levels: Sequence[int] = ()) -> np.ndarray:
    """The values [H, W] of the mask for an image of `size`, with colours as `colour_code` gives them.

    A palette image gives its indices, unless `by_colour` or it is a predicted mask. A blurred mask gives `levels`.
    """
    values, palette, _ = read_raster(path, levels)
    require_size(path, (values.shape[1], values.shape[0]), size)
    return palette[values] if by_colour and palette is not None else values


def _inspect(path: Path, levels: Sequence[int]) -> Raster:
    """The distinct values in a mask and, if it has a palette, the colour of each."""
    values, palette, was_blurred = read_raster(path, levels)
    present = distinct(values)
    return Raster(present, None if palette is None else palette[present], was_blurred)


def distinct(values: np.ndarray) -> np.ndarray:
    flat = values.ravel()
    # Masks are long runs of one value, so this leaves little to sort.
    return np.unique(np.append(flat[:-1][flat[1:] != flat[:-1]], flat[-1]))


def read_raster(path: Path, levels: Sequence[int] = ()) -> Raster:
    """A mask of any size. `levels` are the values that it should have, as `as_levels` gives them."""
    image, is_lossy = _read(path)
    values, palette = _values_of(path, image)
    if not (levels or is_lossy):
        return Raster(values, palette)
    present = distinct(values) if palette is None else palette[distinct(values)]
    if set(present.tolist()) <= set(levels) or not (is_lossy or _are_eight_bit(present)):
        return Raster(values, palette)
    if levels and (is_lossy or blurred.looks_blurred(_colours(present), _colours(levels))):
        colours = np.asarray(image) if image.mode == "RGB" else _colours(values if palette is None else palette[values])
        nearest = blurred.sharpened(colours, _colours(levels), not is_lossy and len(present) <= blurred.MANY_VALUES)
        # Ripples come from edges. Several values and no edge are indices, which compression has mixed up.
        if nearest is not None and (len(present) == 1 or nearest.min() < nearest.max()):
            return Raster(np.array(levels, np.uint8 if max(levels) <= 255 else np.int32)[nearest], was_blurred=True)
    if is_lossy:
        raise UnknownValue(
            f"{path} is a JPEG, whose compression changes the values of a mask, and it is not just "
            f"{some(map(describe, levels or BLACK_AND_WHITE))} with blurred edges. If its classes are greys or colours "
            "that the eye can tell apart, list them all, with --mask-values or in classes.txt. Close values such as "
            "0, 1, 2 and the ids of objects are lost: export the masks again as PNG."
        )
    return Raster(values, palette)


def _read(path: Path) -> tuple[Image.Image, bool]:
    """A mask's image, and whether it was compressed as a JPEG."""
    with opened(path) as stored:
        if isinstance(stored, DeepImage):
            return _as_image(read_samples(stored).values), False
        is_lossy = stored.format in ("JPEG", "MPO") or "jpeg" in str(stored.info.get("compression"))
        return ImageOps.exif_transpose(stored), is_lossy


def _values_of(path: Path, image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(colours)] = colours
        codes = _codes(palette)
        # A predicted mask is read by its colours, which still hold once an editor has numbered them anew.
        if not is_colour(codes.max()) and (palette != palette[:, :1]).any():
            return codes.astype(np.uint8)[np.asarray(image)], None
        return np.asarray(image), codes
    if len(image.getbands()) > 1:
        return _from_channels(np.asarray(image.convert("RGBA"))), None
    values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if image.mode == "F" and not (np.isfinite(values).all() and (values == values.round()).all()):
        raise UsageError(f"{path} holds fractions. Save it with a whole number for each class.")
    return values if image.mode == "L" else values.astype(np.int32), None


def _as_image(values: np.ndarray) -> Image.Image:
    """A mask [H, W, bands] of a type that Pillow does not open, such as the 64 bits of NumPy's labels."""
    if values.shape[2] == 1:
        return Image.fromarray(values[..., 0].astype(np.float32 if values.dtype.kind == "f" else np.int32))
    if (values.shape[2], values.dtype) != (3, np.uint8):
        raise ValueError(f"it has {values.shape[2]} channels of {8 * values.itemsize} bits; save it with one channel")
    return Image.fromarray(values)


def _from_channels(rgba: np.ndarray) -> np.ndarray:
    codes, alpha = _codes(rgba), rgba[..., 3]
    if alpha.min() == alpha.max():
        return codes
    # Painted on a clear layer: what is clear is 0, and black paint shows in the alpha channel alone.
    strongest = cv2.dilate(np.ascontiguousarray(alpha), np.ones((5, 5), np.uint8))
    codes[alpha <= strongest // 2] = 0  # a stroke fades out at its edge
    return codes if codes.any() else alpha


@dataclass
class Survey:
    contents: dict[Path, set[int]] = field(default_factory=dict)
    """The values in each mask that was looked at."""
    colours: set[int] = field(default_factory=set)
    """The values as they look: with each palette index replaced by its colour."""
    palette: set[tuple[int, int]] = field(default_factory=set)
    """The pairs of an index that is in use and a colour that some file gives it."""
    blurred: list[Path] = field(default_factory=list)
    """The masks whose values had to be restored."""

    @property
    def values(self) -> set[int]:
        return set().union(*self.contents.values())

    @property
    def palettes_differ(self) -> bool:
        """Whether files give one index different colours. Image optimisers number each file's anew."""
        return len(self.palette) > len(dict(self.palette))

    def example(self, value: int) -> Path:
        return next((path for path, values in self.contents.items() if value in values), next(iter(self.contents)))


def white_of(values: set[int]) -> int | None:
    """255 or 65535 if these are the values of a black and white mask."""
    return next((white for white in WHITES if values - {0} == {white}), None)


def survey(paths: Sequence[Path], settled: Callable[[Survey], bool], levels: Sequence[int] = ()) -> Survey:
    """Look at the first masks, and at the rest unless those have `settled` the matter.

    A mask that cannot be read is passed over here, since reading its labels raises the same error.
    """
    result = Survey()
    failures: list[BaseException] = []
    with ThreadPoolExecutor(4) as pool:
        for batch in (paths[:_FIRST_MASKS], paths[_FIRST_MASKS:]):
            for path, job in [(path, pool.submit(_inspect, path, levels)) for path in batch]:
                if isinstance(error := job.exception(), UsageError) and not isinstance(error, UnknownValue):
                    failures.append(error)
                    continue
                present, palette, was_blurred = job.result()
                values, colours = present.tolist(), [] if palette is None else palette.tolist()
                result.contents[path] = set(values)
                result.colours.update(colours or values)
                result.palette.update(zip(values, colours, strict=False))
                result.blurred += [path] * was_blurred
            if not result.contents or settled(result):
                break
    if not result.contents:
        raise failures[0]
    return result
