"""Images of any size as overlapping tiles, and the tiles' logits as one seamless map."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from foveal.base.pictures import Picture, Resizable
from foveal.labels.masks import Size
from foveal.predict.network import GRID, STRIDES, Network

TILE = 640
OVERLAP = 160
CELL = STRIDES[-1]
"""The side of a cell of the finest feature map, in working pixels."""
_MOST_FLOAT32_LOGITS = 1 << 27  # half a gigabyte; more are kept as float16
_STRIP_WIDTH = 256  # pixels; a strip of a photo then stays in the CPU's cache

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


def tile_pixels(image: Resizable, working: Size) -> Iterator[tuple[Tile, np.ndarray]]:
    """Each tile as bytes [1, C, H, W] at the working size, row by row. The image is never resized whole."""
    width, height = image.size
    x, y = width / working[0], height / working[1]
    for tile in tiles_of(working):
        left, top, right, bottom = tile.box
        source = (left * x, top * y, min(right * x, width), min(bottom * y, height))
        pixels = np.asarray(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source))
        yield tile, np.stack(cv2.split(pixels))[None]  # several times as quick as NumPy's transposing copy


def tile_outputs(network: Network, image: Resizable, working: Size) -> Iterator[tuple[Tile, list[np.ndarray]]]:
    """Each tile with the network's outputs. A map's tile that is like the last, as its empty margin is, is not run."""
    last = np.zeros(0)
    for tile, pixels in tile_pixels(image, working):
        if isinstance(image, Picture) or not np.array_equal(pixels, last):
            last, outputs = pixels, [each[0] for each in network(pixels)]
        yield tile, outputs


def in_cells(box: Box, cell: int = CELL) -> Box:
    left, top, right, bottom = (edge // cell for edge in box)
    return left, top, right, bottom


class Mosaic:
    """The logits of a `box` of an image. A tile's weight fades towards its edges, so no seam shows."""

    def __init__(self, box: Box, cell: int = CELL) -> None:
        self._cell = cell
        self._left, self._top, right, bottom = in_cells(box, cell)
        self._weights = np.zeros((bottom - self._top, right - self._left), np.float32)
        self._sums = np.zeros(0)

    def add(self, tile: Tile, logits: np.ndarray) -> None:
        """Add the rows of a tile that lie in the box."""
        if not len(self._sums):
            dtype = np.float32 if len(logits) * self._weights.size < _MOST_FLOAT32_LOGITS else np.float16
            self._sums = np.zeros((len(logits), *self._weights.shape), dtype)
        left, top, right, bottom = np.subtract(in_cells(tile.box, self._cell), (self._left, self._top) * 2)
        start, stop = np.clip((top, bottom), 0, len(self._weights))
        own = slice(start - top, max(0, stop - top))
        weight = np.outer(self._fade(bottom - top)[own], self._fade(right - left))
        self._sums[:, start:stop, left:right] += np.multiply(logits[:, own], weight, order="C")
        self._weights[start:stop, left:right] += weight

    def logits(self) -> np.ndarray:
        """The blended logits [C, h, w]. Call it once, after the last tile."""
        self._sums /= self._weights
        return self._sums

    def _fade(self, cells: int) -> np.ndarray:
        from_start = np.arange(1, cells + 1, dtype=np.float32)
        return (np.minimum(from_start, from_start[::-1]) / (OVERLAP / self._cell)).clip(max=1)


def image_logits(network: Network, image: Resizable, working: Size, cell: int = CELL) -> np.ndarray:
    """The logits [C, h, w] of an image, with one to `cell` pixels a side of the working size."""
    mosaic = Mosaic((0, 0, *working), cell)
    for tile, (logits,) in tile_outputs(network, image, working):
        mosaic.add(tile, logits)
    return mosaic.logits()


def class_map(logits: np.ndarray, size: Size) -> np.ndarray:
    """The likeliest class [H, W] at an image's own size. Logits are enlarged one class and one strip at a time."""
    width, height = size
    columns = logits.shape[2]
    classes = np.zeros((height, width), np.min_scalar_type(len(logits) - 1))
    positions = ((np.arange(width) + 0.5) * columns / width - 0.5).clip(0, columns - 1)
    for left in range(0, width, _STRIP_WIDTH):
        share, before = np.modf(positions[left : left + _STRIP_WIDTH])
        planes = (_enlarged(plane, before.astype(int), share.astype(np.float32), height) for plane in logits)
        classes[:, left : left + _STRIP_WIDTH] = argmax(planes, len(logits))
    return classes


def _enlarged(plane: np.ndarray, before: np.ndarray, share: np.ndarray, height: int) -> np.ndarray:
    """Bilinear samples [height, N] of a plane [h, w], at the columns `before + share`."""
    columns = plane.take(before, axis=1) * (1 - share) + plane.take(before + 1, axis=1, mode="clip") * share
    return cv2.resize(columns, (len(share), height))


def argmax(planes: Iterator[np.ndarray], count: int) -> np.ndarray:
    """The number of the highest of `count` planes at each pixel, with only two in memory."""
    dtype = np.min_scalar_type(count - 1)
    highest = next(planes)
    winners = np.zeros(highest.shape, dtype)
    for number, plane in enumerate(planes, start=1):
        np.maximum(winners, (plane > highest) * dtype.type(number), out=winners)
        np.maximum(highest, plane, out=highest)
    return winners
