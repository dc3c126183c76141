"""Images of any size as overlapping tiles, and the tiles' logits as one seamless map."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from foveal.labels.masks import Size
from foveal.predict.network import GRID, STRIDES, Network

TILE = 640
OVERLAP = 160
CELL = STRIDES[-1]
"""The side of one cell of the logits, in working pixels."""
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


def tile_pixels(image: Image.Image, working: Size) -> Iterator[tuple[Tile, np.ndarray]]:
    """Each tile as bytes [1, 3, H, W] at the working size. The image is never resized whole."""
    x, y = image.width / working[0], image.height / working[1]
    for tile in tiles_of(working):
        left, top, right, bottom = tile.box
        source = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
        pixels = np.array(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source))
        yield tile, pixels.transpose(2, 0, 1)[None]


def in_cells(box: Box) -> Box:
    left, top, right, bottom = (edge // CELL for edge in box)
    return left, top, right, bottom


class Mosaic:
    """The logits of a whole image. A tile's weight fades towards its edges, so no seam shows."""

    def __init__(self, working: Size) -> None:
        self._weights = np.zeros((working[1] // CELL, working[0] // CELL), np.float32)
        self._sums = np.zeros(0)

    def add(self, tile: Tile, logits: np.ndarray) -> None:
        if not len(self._sums):
            dtype = np.float32 if len(logits) * self._weights.size < _MOST_FLOAT32_LOGITS else np.float16
            self._sums = np.zeros((len(logits), *self._weights.shape), dtype)
        left, top, right, bottom = in_cells(tile.box)
        weight = np.outer(_fade(bottom - top), _fade(right - left))
        self._sums[:, top:bottom, left:right] += np.multiply(logits, weight, order="C")
        self._weights[top:bottom, left:right] += weight

    def logits(self) -> np.ndarray:
        """The blended logits [C, h, w]. Call it once, after the last tile."""
        self._sums /= self._weights
        return self._sums


def _fade(cells: int) -> np.ndarray:
    from_start = np.arange(1, cells + 1, dtype=np.float32)
    return (np.minimum(from_start, from_start[::-1]) / (OVERLAP / CELL)).clip(max=1)


def image_logits(network: Network, image: Image.Image, working: Size) -> np.ndarray:
    """The logits [C, h, w] of an image of any size, with one cell to `CELL` pixels of the working size."""
    mosaic = Mosaic(working)
    for tile, pixels in tile_pixels(image, working):
        mosaic.add(tile, network(pixels)[0][0])
    return mosaic.logits()


def class_map(logits: np.ndarray, size: Size) -> np.ndarray:
    """The likeliest class [H, W] at an image's own size. Logits are enlarged one class and one strip at a time."""
    width, height = size
    columns = logits.shape[2]
    classes = np.zeros((height, width), np.uint8 if len(logits) <= 256 else np.uint16)
    positions = ((np.arange(width) + 0.5) * columns / width - 0.5).clip(0, columns - 1)
    for left in range(0, width, _STRIP_WIDTH):
        share, before = np.modf(positions[left : left + _STRIP_WIDTH])
        planes = (_enlarged(plane, before.astype(int), share.astype(np.float32), height) for plane in logits)
        classes[:, left : left + _STRIP_WIDTH] = _argmax(planes, classes.dtype)
    return classes


def _enlarged(plane: np.ndarray, before: np.ndarray, share: np.ndarray, height: int) -> np.ndarray:
    """Bilinear samples [height, N] of a plane [h, w], at the columns `before + share`."""
    columns = plane.take(before, axis=1) * (1 - share) + plane.take(before + 1, axis=1, mode="clip") * share
    return cv2.resize(columns, (len(share), height))


def _argmax(planes: Iterator[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The number of the highest plane at each pixel, with only two planes in memory."""
    highest = next(planes)
    winners = np.zeros(highest.shape, dtype)
    for number, plane in enumerate(planes, start=1):
        np.maximum(winners, (plane > highest) * dtype.type(number), out=winners)
        np.maximum(highest, plane, out=highest)
    return winners
