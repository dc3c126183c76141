"""Labelled images as training crops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from foveal.base.cache import ArrayCache
from foveal.datasets.dataset import LabelledImage
from foveal.labels import masks
from foveal.labels.labels import VOID
from foveal.labels.masks import Size
from foveal.labels.objects import largest_first
from foveal.nn.augment import GREY, colour_matrix
from foveal.predict.architectures import DenseArchitecture, on_grid
from foveal.predict.tiles import Box, tiles_of
from foveal.recipe.dense.config import DenseConfig


class Canvas(NamedTuple):
    """An image [H, W, 3] and its labels [H, W, 2]: each pixel's class, and its object counted from 1."""

    image: np.ndarray
    labels: np.ndarray

    def cut(self, box: Box) -> "Canvas":
        left, top, right, bottom = box
        return Canvas(*(each[top:bottom, left:right] for each in self))

    def resized(self, size: Size) -> "Canvas":
        if size == self.size:
            return self
        image = np.asarray(Image.fromarray(self.image).resize(size, Image.Resampling.BILINEAR))
        return Canvas(image, cv2.resize(self.labels, size, interpolation=cv2.INTER_NEAREST_EXACT))

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[0]

    def window(self, look: "Look", corner: tuple[int, int], side: int) -> "Canvas":
        """A square of the canvas as `look` shows it, padded, with the labels of every second pixel."""
        x, y = np.divide(self.size, look.size) * (-1 if look.is_mirrored else 1, 1)
        left, top = corner[0] * x + look.is_mirrored * self.size[0], corner[1] * y
        flags = cv2.WARP_INVERSE_MAP
        pixels = np.array([[x, 0, left + x / 2 - 0.5], [0, y, top + y / 2 - 0.5]])
        image = cv2.warpAffine(self.image, pixels, (side, side), None, flags | cv2.INTER_LINEAR, 0, (GREY,) * 3)
        cells = pixels @ [[2, 0, 1], [0, 2, 1], [0, 0, 1]]
        labels = cv2.warpAffine(self.labels, cells, (side // 2,) * 2, None, flags | cv2.INTER_NEAREST, 0, (VOID,) * 2)
        return Canvas(image, labels)


class Look(NamedTuple):
    """How a tile is varied."""

    size: Size
    is_mirrored: bool


@dataclass
class Tiles:
    """The training images at their working size, cut into tiles if they are large."""

    images: list[LabelledImage]
    sizes: list[Size]
    architecture: DenseArchitecture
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
        planes = np.dstack([labels.class_map, owners.astype(np.int16)])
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
        image, look = Image.fromarray((canvas := self.tiles[index % len(self.tiles)]).image), self.look(index, canvas)
        pixels = np.asarray(image.resize(look.size, Image.Resampling.BILINEAR))
        pixels = cv2.flip(pixels, 1) if look.is_mirrored else pixels
        pixels = cv2.transform(pixels, colour_matrix(self.config.colour * (index >= len(self.tiles))).numpy())
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def look(self, index: int, canvas: Canvas) -> Look:
        round_, (width, height) = index // len(self.tiles), canvas.size
        is_zoomed = round_ >= 2 or (round_ and not self.config.flip)
        zoom = self.config.zoom ** np.random.default_rng([self.config.seed, index]).uniform(-1, 0.5) if is_zoomed else 1
        return Look((on_grid(width * zoom), on_grid(height * zoom)), bool(self.config.flip) and round_ % 2 == 1)


@dataclass
class Crops(Dataset[dict[str, Tensor]]):
    """Random square crops: `image` [3, S, S] with its `colour` matrix, and `classes` and `owners` [S/2, S/2].

    `tokens` are a frozen backbone's maps of the first `Views`. With them, a crop is of a view, and has its tokens.
    """

    tiles: Tiles
    config: DenseConfig
    side: int
    tokens: Sequence[Tensor] = ()
    suits_any_threads = True

    def __post_init__(self) -> None:
        # An epoch takes about as many crops of a tile as would cover it.
        areas = [(right - left) * (bottom - top) for _, (left, top, right, bottom) in self.tiles.boxes]
        usable = areas[: len(self.tokens)] if self.tokens else areas
        self._tile_of = [tile for tile, area in enumerate(usable) for _ in range(max(1, round(area / self.side**2)))]

    def __len__(self) -> int:
        return len(self._tile_of)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        crop = self._crop(index)
        if self.config.mosaic and np.random.random() < self.config.mosaic:
            return _mosaic(crop, self._crop(np.random.randint(len(self))))
        return crop

    def _crop(self, index: int) -> dict[str, Tensor]:
        tile, config, sample = self._tile_of[index], self.config, {"colour": colour_matrix(self.config.colour)}
        canvas = self.tiles[tile]
        if self.tokens:
            view = tile + len(self.tiles) * np.random.randint(len(range(tile, len(self.tokens), len(self.tiles))))
            look = Views(self.tiles, config).look(view, canvas)
            corner = _corner(look.size, self.side, step=16)
            sample["tokens"] = _square_of(self.tokens[view], corner[0] // 16, corner[1] // 16, self.side // 16)
        else:
            zoom, (width, height) = config.zoom ** np.random.uniform(-1, 1), canvas.size
            look = Look((round(width * zoom), round(height * zoom)), bool(config.flip) and np.random.random() < 0.5)
            corner = _corner(look.size, self.side, step=1)
        image, labels = map(torch.from_numpy, canvas.window(look, corner, self.side))
        return sample | {"image": image.permute(2, 0, 1), "classes": labels[..., 0].long(), "owners": labels[..., 1]}

    def name_of(self, index: int) -> str:
        return self.tiles.name_of(self._tile_of[index])

    def unvaried(self) -> "Crops":
        """Crops of the tiles as prediction would see them."""
        config = replace(self.config, zoom=1, flip=False, mosaic=0)
        return replace(self, config=config, tokens=self.tokens[: len(self.tiles)])


def _mosaic(one: dict[str, Tensor], other: dict[str, Tensor]) -> dict[str, Tensor]:
    """Two crops that meet at a random seam, as the parts of a stitched image do. The seam lies between tokens."""
    axis, seam = np.random.randint(2), 16 * np.random.randint(1, one["image"].shape[-1] // 16)
    owners = other["owners"]
    other = other | {"owners": torch.where(owners > 0, owners + one["owners"].max().clamp_min(0), owners)}
    joined = dict(one)
    for name, dim, stride in (("image", axis + 1, 1), ("classes", axis, 2), ("owners", axis, 2), ("tokens", axis, 16)):
        if name in one:
            (before, _), (_, after) = (each[name].tensor_split([seam // stride], dim) for each in (one, other))
            joined[name] = torch.cat([before, after], dim)
    return joined


def _corner(size: Size, side: int, step: int) -> tuple[int, int]:
    """Of a random square. Draws past the edge are moved inside, or the edges would seldom be seen."""
    rooms = (max(0, each - side) // step for each in size)
    left, top = (min(room, max(0, np.random.randint(-(room // 4), room + room // 4 + 1))) * step for room in rooms)
    return left, top


def _square_of(tokens: Tensor, left: int, top: int, side: int) -> Tensor:
    """Of a map [H, W, C], padded."""
    part = tokens[top : top + side, left : left + side]
    return part if part.shape[:2] == (side, side) else F.pad(part, (0, 0, 0, side - part.shape[1], 0, side - len(part)))
