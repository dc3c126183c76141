"""Labelled images as training crops, and whole for validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from foveal.data.cache import ArrayCache
from foveal.data.labels import VOID, LabelledImage, Labels, largest_first
from foveal.geometry import masks
from foveal.tasks.dense.config import DenseConfig
from foveal.tasks.dense.network import Architecture, Size, on_grid
from foveal.tasks.dense.tiles import Box, tiles_of

_GREY = 114

cv2.setNumThreads(0)  # its thread pool does not survive the fork of a data worker


class Canvas(NamedTuple):
    """An image [H, W, 3] and its labels [H, W, 2]: each pixel's class, and its object counted from 1."""

    image: np.ndarray
    labels: np.ndarray

    def cut(self, box: Box) -> "Canvas":
        left, top, right, bottom = box
        return Canvas(*(each[top:bottom, left:right] for each in self))

    def resized(self, size: Size) -> "Canvas":
        if size == (self.image.shape[1], self.image.shape[0]):
            return self
        image = np.asarray(Image.fromarray(self.image).resize(size, Image.Resampling.BILINEAR))
        return Canvas(image, cv2.resize(self.labels, size, interpolation=cv2.INTER_NEAREST_EXACT))

    def mirrored(self) -> "Canvas":
        return Canvas(*(cv2.flip(each, 1) for each in self))


@dataclass
class Tiles:
    """The training images at their working size, cut into tiles if they are large."""

    images: list[LabelledImage]
    sizes: list[Size]
    architecture: Architecture
    with_objects: bool
    cache: ArrayCache

    def __post_init__(self) -> None:
        working = map(self.architecture.working_size, self.sizes)
        self.boxes = [(number, tile.box) for number, size in enumerate(working) for tile in tiles_of(size)]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> Canvas:
        number, box = self.boxes[index]
        image, labels = self.cache.get((number, "image")), self.cache.get((number, "labels"))
        if image is None or labels is None:
            image, labels = self._read(number)
            self.cache.put((number, "image"), image)
            self.cache.put((number, "labels"), labels)
        return Canvas(image, labels).cut(box)

    def _read(self, number: int) -> Canvas:
        image, labels = self.images[number].read()
        objects = largest_first([each for each in labels.objects if self.with_objects and not each.crowd])
        owners = masks.paint([each.rle for each in objects], range(1, len(objects) + 1), image.size)
        planes = np.dstack([labels.semantic, owners.astype(np.int16)])
        return Canvas(np.asarray(image), planes).resized(self.architecture.working_size(image.size))

    def name_of(self, index: int) -> str:
        return self.images[self.boxes[index][0]].name


@dataclass
class Views(Dataset[Tensor]):
    """Fixed variations of the tiles, for a frozen backbone to see once each. The first round is unvaried."""

    tiles: Tiles
    config: DenseConfig

    def __len__(self) -> int:
        return len(self.tiles) * (self.config.views or 0)

    def __getitem__(self, index: int) -> Tensor:
        image = self.canvas(index).image
        return _as_tensor(recoloured(image, self.config.colour) if index >= len(self.tiles) else image)

    def canvas(self, index: int) -> Canvas:
        round_, tile = divmod(index, len(self.tiles))
        canvas = self.tiles[tile]
        if round_ >= 2 or (round_ and not self.config.flip):
            zoom = self.config.zoom ** np.random.default_rng([self.config.seed, index]).uniform(-1, 0.5)
            canvas = canvas.resized((on_grid(canvas.image.shape[1] * zoom), on_grid(canvas.image.shape[0] * zoom)))
        return canvas.mirrored() if self.config.flip and round_ % 2 else canvas


@dataclass
class Crops(Dataset[dict[str, Tensor]]):
    """Random square crops: `image` [3, S, S], and `classes` and `owners` [S/2, S/2].

    `tokens` are a frozen backbone's maps of the first `Views`. With them, a crop is of a view, and has its tokens.
    """

    tiles: Tiles
    config: DenseConfig
    side: int
    tokens: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        # An epoch takes about as many crops of a tile as would cover it.
        areas = [(right - left) * (bottom - top) for _, (left, top, right, bottom) in self.tiles.boxes]
        usable = areas[: len(self.tokens)] if self.tokens else areas
        self._tile_of = [tile for tile, area in enumerate(usable) for _ in range(max(1, round(area / self.side**2)))]

    def __len__(self) -> int:
        return len(self._tile_of)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        canvas, extra = (self._of_a_view if self.tokens else self._of_a_tile)(self._tile_of[index])
        labels = torch.from_numpy(_padded(canvas.labels, self.side, VOID)[1::2, 1::2].astype(np.int64))
        image = _padded(recoloured(canvas.image, self.config.colour), self.side, _GREY)
        return {"image": _as_tensor(image), "classes": labels[..., 0], "owners": labels[..., 1], **extra}

    def _of_a_tile(self, tile: int) -> tuple[Canvas, dict[str, Tensor]]:
        canvas, zoom = self.tiles[tile], self.config.zoom ** np.random.uniform(-1, 1)
        canvas = canvas.cut(_window(canvas, math.ceil(self.side / zoom), step=1))
        height, width = (max(1, min(self.side, round(each * zoom))) for each in canvas.image.shape[:2])
        canvas = canvas.resized((width, height))
        return canvas.mirrored() if self.config.flip and np.random.random() < 0.5 else canvas, {}

    def _of_a_view(self, tile: int) -> tuple[Canvas, dict[str, Tensor]]:
        view = int(np.random.choice(range(tile, len(self.tokens), len(self.tiles))))
        canvas = Views(self.tiles, self.config).canvas(view)
        box = _window(canvas, self.side, step=16)
        left, top, right, bottom = (edge // 16 for edge in box)
        tokens = _padded(self.tokens[view].numpy()[top:bottom, left:right], self.side // 16, 0)
        return canvas.cut(box), {"tokens": torch.from_numpy(tokens)}

    def name_of(self, index: int) -> str:
        return self.tiles.name_of(self._tile_of[index])


def _window(canvas: Canvas, side: int, step: int) -> Box:
    """A random square. Draws past the edge are moved inside, or the edges would seldom be seen."""
    rooms = (max(0, each - side) // step for each in canvas.image.shape[:2])
    top, left = (int(np.clip(np.random.randint(-(room // 4), room + room // 4 + 1), 0, room)) * step for room in rooms)
    return left, top, left + side, top + side


def _padded(array: np.ndarray, side: int, value: int) -> np.ndarray:
    padded = np.full((side, side, array.shape[2]), value, array.dtype)
    padded[: array.shape[0], : array.shape[1]] = array
    return padded


def recoloured(image: np.ndarray, strength: float) -> np.ndarray:
    """Random brightness, contrast, saturation and tint, as one colour matrix."""
    brightness, contrast, saturation = 1 + strength * np.random.uniform(-1, 1, 3)
    tint = 1 + strength / 4 * np.random.uniform(-1, 1, (3, 1))
    mixing = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    matrix = brightness * tint * np.hstack([contrast * mixing, np.full((3, 1), (1 - contrast) * _GREY)])
    return cv2.transform(np.ascontiguousarray(image), matrix)


def _as_tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@dataclass(frozen=True)
class Whole:
    """A validation image at its own size."""

    index: int
    image: Image.Image
    labels: Labels


@dataclass
class WholeImages(Dataset[Whole]):
    images: list[LabelledImage]
    renumber: Any = None
    """Maps labels onto a model's classes, for data that numbers them otherwise."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Whole:
        image, labels = self.images[index].read()
        return Whole(index, image, self.renumber(labels) if self.renumber else labels)
