"""A decoded image: a PIL image in RGB, or several of those where the network sees more than three bands."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from PIL import Image

FLAT_LEVELS = 2
"""Compression alone moves a flat colour by this much."""
_SAMPLE_SIZE = 16, 16


@dataclass(frozen=True)
class BandStack:
    """An image of many bands, as RGB images of three bands each. It is resized and read as a PIL image is."""

    triples: tuple[Image.Image, ...]

    @property
    def size(self) -> tuple[int, int]:
        return self.triples[0].size

    def resize(self, *arguments: Any, **options: Any) -> "BandStack":
        return BandStack(tuple(each.resize(*arguments, **options) for each in self.triples))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.dstack([np.asarray(each, dtype) for each in self.triples])


Picture = Image.Image | BandStack


class Resizable(Protocol):
    """A picture, or an image too large to hold that gives a picture of any `box` of itself."""

    @property
    def size(self) -> tuple[int, int]: ...

    def resize(
        self, size: tuple[int, int], resample: Any, box: tuple[float, float, float, float] | None = None, /
    ) -> Picture: ...


def picture_of(pixels: np.ndarray) -> Picture:
    """The picture of bytes [H, W, channels], where three divides the channels."""
    triples = tuple(Image.fromarray(pixels[..., at : at + 3]) for at in range(0, pixels.shape[2], 3))
    return triples[0] if len(triples) == 1 else BandStack(triples)


def shown(picture: Picture) -> Image.Image:
    """What people are shown of a picture: its first three bands."""
    return picture.triples[0] if isinstance(picture, BandStack) else picture


class Blankness(NamedTuple):
    """The ways in which a picture may show next to nothing."""

    flat: tuple[int, ...] | None = None
    """The one colour that it has throughout, if it shows nothing else."""
    is_dark: bool = False
    """Whether it is as dark as 12 bits are when they are taken for 16."""

    @classmethod
    def of(cls, picture: Picture) -> Self:
        """If a few of its pixels show something, so do all. That spares most pictures a scan of a millisecond."""
        sample = picture.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST)
        return cls._scanned(picture) if any(cls._scanned(sample)) else cls()

    @classmethod
    def _scanned(cls, picture: Picture) -> Self:
        triples = picture.triples if isinstance(picture, BandStack) else [picture]
        lows, highs = np.concatenate([each.getextrema() for each in triples]).T
        return cls(tuple(lows.tolist()) if (highs - lows).max() <= FLAT_LEVELS else None, bool(highs.max() <= 256 >> 4))


def shrunk(picture: Picture, short_side: int | None) -> Picture:
    """The picture, shrunk to `short_side` if it is larger."""
    if not short_side or min(picture.size) <= short_side:
        return picture
    return picture.resize(fitting(picture.size, short_side), Image.Resampling.BICUBIC, reducing_gap=3)


def fitting(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    scale = short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)
