"""A decoded image: a PIL image in RGB, or several of those where the network sees more than three bands."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

FLAT_LEVELS = 2
"""Compression alone moves a flat colour by this much."""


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


def flat_colour(picture: Picture) -> tuple[int, ...] | None:
    """The one colour that a picture has throughout, or None if it shows anything."""
    lows, highs = _extremes(picture)
    return tuple(lows.tolist()) if (highs - lows).max() <= FLAT_LEVELS else None


def is_dark(picture: Picture) -> bool:
    """Whether a picture is as dark as 12 bits are when they are taken for 16."""
    return bool(_extremes(picture).max() <= 256 >> 4)


def _extremes(picture: Picture) -> np.ndarray:
    """The lowest and the highest value [2, channels]."""
    triples = picture.triples if isinstance(picture, BandStack) else [picture]
    return np.concatenate([each.getextrema() for each in triples]).T


def shrunk(picture: Picture, short_side: int | None) -> Picture:
    """The picture, shrunk to `short_side` if it is larger."""
    if not short_side or min(picture.size) <= short_side:
        return picture
    return picture.resize(fitting(picture.size, short_side), Image.Resampling.BICUBIC, reducing_gap=3)


def fitting(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    scale = short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)
