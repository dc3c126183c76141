"""The values in mask files, exactly as they were saved, and a survey of which of them a data set uses."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from foveal.base.errors import UsageError
from foveal.base.images import opened
from foveal.datasets.dataset import require_size
from foveal.labels.masks import Size
from foveal.labels.palette import MASK_COLOURS
from foveal.labels.palette import palette as class_colours

WHITES = (255, 65535)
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


def read_values(path: Path, size: Size, by_colour: bool = False) -> np.ndarray:
    """The values [H, W] of the mask for an image of `size`, with colours as `colour_code` gives them.

    A palette image gives its indices, unless `by_colour` or it is a predicted mask.
    """
    values, palette = _read(path)
    require_size(path, (values.shape[1], values.shape[0]), size)
    return palette[values] if by_colour and palette is not None else values


def _inspect(path: Path) -> tuple[list[int], list[int] | None]:
    """The distinct values in a mask and, if it has a palette, the colour of each."""
    values, palette = _read(path)
    flat = values.ravel()
    # Masks are long runs of one value, so this leaves little to sort.
    distinct = np.unique(np.append(flat[:-1][flat[1:] != flat[:-1]], flat[-1]))
    return distinct.tolist(), None if palette is None else palette[distinct].tolist()


def _read(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    with opened(path) as stored:
        _require_exact(path, stored)
        image = ImageOps.exif_transpose(stored)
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


def _require_exact(path: Path, image: Image.Image) -> None:
    if image.format in ("JPEG", "MPO"):
        raise UsageError(
            f"{path} is a JPEG, whose compression changes the values of a mask along every edge. Export the "
            "masks again as PNG; if only JPEGs are left, threshold them and save the result as PNG."
        )
    # Pillow would keep the high byte alone, which is 0 for every small value.
    if len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
        raise UsageError(f"{path} has several channels of 16 bits. Save it with one channel.")


def _from_channels(rgba: np.ndarray) -> np.ndarray:
    codes, alpha = _codes(rgba), rgba[..., 3]
    if alpha.min() == alpha.max():
        return codes
    # Painted on a clear layer: what is clear is 0, and black paint shows in the alpha channel alone.
    codes[alpha == 0] = 0
    return codes if codes.any() else alpha


@dataclass
class Survey:
    contents: dict[Path, set[int]] = field(default_factory=dict)
    """The values in each mask that was looked at."""
    colours: set[int] = field(default_factory=set)
    """The values as they look: with each palette index replaced by its colour."""
    palette: set[tuple[int, int]] = field(default_factory=set)
    """The pairs of an index that is in use and a colour that some file gives it."""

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


def survey(paths: Sequence[Path], settled: Callable[[Survey], bool]) -> Survey:
    """Look at the first masks, and at the rest unless those have `settled` the matter.

    A mask that cannot be read is passed over here, since reading its labels raises the same error.
    """
    result = Survey()
    failures: list[BaseException] = []
    with ThreadPoolExecutor(4) as pool:
        for batch in (paths[:_FIRST_MASKS], paths[_FIRST_MASKS:]):
            for path, job in [(path, pool.submit(_inspect, path)) for path in batch]:
                if isinstance(error := job.exception(), UsageError):
                    failures.append(error)
                    continue
                values, colours = job.result()
                result.contents[path] = set(values)
                result.colours.update(colours or values)
                result.palette.update(zip(values, colours or (), strict=False))
            if not result.contents or settled(result):
                break
    if not result.contents:
        raise failures[0]
    return result
