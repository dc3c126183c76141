"""Images of any size as overlapping tiles, and the tiles' logits as one seamless map."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from foveal.labels.masks import Size
from foveal.predict.architectures import GRID

TILE = 640
OVERLAP = 160
_STRIP_VALUES = 1 << 24

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""


@dataclass(frozen=True)
class Tile:
    box: Box
    core: Box
    """The part that is nearer this tile's middle than any other's. Cores cover the image once."""


def tiles_of(size: Size) -> list[Tile]:
    return [
        Tile((left, top, right, bottom), (core_left, core_top, core_right, core_bottom))
        for top, bottom, core_top, core_bottom in _spans(size[1])
        for left, right, core_left, core_right in _spans(size[0])
    ]


def _spans(side: int) -> list[tuple[int, int, int, int]]:
    """As few and as short spans as cover a side with the overlap, each with its core."""
    count = 1 if side <= TILE else math.ceil((side - OVERLAP) / (TILE - OVERLAP))
    length = math.ceil((side + (count - 1) * OVERLAP) / count / GRID) * GRID
    starts = [(side - length) // GRID * at // max(1, count - 1) * GRID for at in range(count)]
    borders = [0, *((starts[at] + starts[at - 1] + length) // 2 for at in range(1, count)), side]
    return [(start, start + length, borders[at], borders[at + 1]) for at, start in enumerate(starts)]


def tile_pixels(image: Image.Image, working: Size) -> Iterator[tuple[Tile, Tensor]]:
    """Each tile as bytes [1, 3, H, W] at the working size. The image is never resized whole."""
    x, y = image.width / working[0], image.height / working[1]
    for tile in tiles_of(working):
        left, top, right, bottom = tile.box
        source = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
        pixels = np.array(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source))
        yield tile, torch.from_numpy(pixels).permute(2, 0, 1)[None]


class Mosaic:
    """Logits at stride 4 of the working size. A tile's weight fades towards its edges, so no seam shows."""

    def __init__(self, working: Size) -> None:
        self._sums, self._weights = torch.zeros(0), torch.zeros(working[1] // 4, working[0] // 4)

    def add(self, tile: Tile, logits: Tensor) -> None:
        if not len(self._sums):
            dtype = torch.float32 if len(logits) * self._weights.numel() < 1 << 27 else torch.float16
            self._sums = torch.zeros(len(logits), *self._weights.shape, dtype=dtype)
        left, top, right, bottom = (edge // 4 for edge in tile.box)
        weight = _fade(bottom - top)[:, None] * _fade(right - left)
        self._sums[:, top:bottom, left:right] += logits.cpu() * weight
        self._weights[top:bottom, left:right] += weight

    def logits(self) -> Tensor:
        """[classes, H/4, W/4]. Call it once, after the last tile."""
        return self._sums.div_(self._weights)


def _fade(length: int) -> Tensor:
    inward = torch.minimum(torch.arange(length), torch.arange(length).flip(0)) + 1
    return (inward / (OVERLAP / 4)).clamp(max=1)


def class_map(logits: Tensor, size: Size) -> np.ndarray:
    """The likeliest class [H, W] at an image's own size, enlarging the logits a strip at a time."""
    (classes, rows, _), (width, height) = logits.shape, size
    result = np.empty((height, width), np.uint8 if classes <= 256 else np.uint16)
    strip = max(1, _STRIP_VALUES // (classes * width))
    for top in range(0, height, strip):
        position = ((torch.arange(top, min(height, top + strip)) + 0.5) * rows / height - 0.5).clamp(0, rows - 1)
        above = position.long()
        below = (above + 1).clamp(max=rows - 1)
        band = logits[:, above].float().lerp(logits[:, below].float(), (position - above)[:, None])
        band = band[None].contiguous(memory_format=torch.channels_last)
        result[top : top + strip] = (
            F.interpolate(band, (len(position), width), mode="bilinear")[0].max(0).indices.numpy()
        )
    return result
