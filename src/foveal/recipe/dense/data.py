"""Labelled images as training crops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from foveal.base.pictures import picture_of
from foveal.base.reading import ArrayCache
from foveal.datasets import BOXED, Need
from foveal.datasets.dataset import LabelledImage
from foveal.labels import masks
from foveal.labels.labels import VOID, back_to_front
from foveal.labels.masks import Size
from foveal.nn.augment import GREY, colour_matrix
from foveal.nn.backbones import TOKEN_STRIDE
from foveal.nn.encoders import NO_TOKENS
from foveal.predict.network import DenseArchitecture, on_grid
from foveal.predict.tiles import Box, tiles_of
from foveal.recipe.config import DenseConfig

_FOCUS = 0.5
"""The share of the crops that are cut around a thin or rare class. Few of the others show any."""


class Canvas(NamedTuple):
    """An image [H, W, channels] and its labels [H, W, 2]: each pixel's class, and its object counted from 1."""

    image: np.ndarray
    labels: np.ndarray

    def cut(self, box: Box) -> "Canvas":
        left, top, right, bottom = box
        return Canvas(*(each[top:bottom, left:right] for each in self))

    def resized(self, size: Size) -> "Canvas":
        if size == self.size:
            return self
        image = np.asarray(picture_of(self.image).resize(size, Image.Resampling.BILINEAR))
        return Canvas(image, cv2.resize(self.labels, size, interpolation=cv2.INTER_NEAREST_EXACT))

    def turned(self, quarters: int) -> "Canvas":
        """The canvas after so many quarter turns against the clock."""
        return Canvas(*(np.ascontiguousarray(np.rot90(each, quarters)) for each in self)) if quarters else self

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[0]

    def window(self, view: "View", corner: tuple[int, int], side: int, stride: int) -> "Canvas":
        """A square of the canvas as `view` shows it, padded, with a label for every `stride` pixels."""
        x, y = np.divide(self.size, view.size) * (-1 if view.is_mirrored else 1, 1)
        left, top = corner[0] * x + view.is_mirrored * self.size[0], corner[1] * y
        flags = cv2.WARP_INVERSE_MAP
        pixels = np.array([[x, 0, left + x / 2 - 0.5], [0, y, top + y / 2 - 0.5]])
        image = cv2.warpAffine(self.image, pixels, (side, side), None, flags | cv2.INTER_LINEAR, 0, (GREY,) * 4)
        cells = pixels @ [[stride, 0, stride // 2], [0, stride, stride // 2], [0, 0, 1]]
        shape = (side // stride,) * 2
        labels = cv2.warpAffine(self.labels, cells, shape, None, flags | cv2.INTER_NEAREST, 0, (VOID,) * 2)
        return Canvas(image, labels)


class View(NamedTuple):
    """How a tile is resized and mirrored."""

    size: Size
    is_mirrored: bool


class Crop(NamedTuple):
    """A square training crop, or with a first axis more a batch of them."""

    image: Tensor
    """The bytes [channels, S, S]. The matrix `colour` [3, 4] is still to change the first three."""
    colour: Tensor
    classes: Tensor
    owners: Tensor
    """Each pixel's class and its object counted from 1, as [S/2, S/2] each, or [S, S] for thin classes."""
    tokens: Tensor
    """The frozen backbone's cached tokens [S/16, S/16, C], or none."""
    hint: Tensor
    """The teacher's features [S/16, S/16, D], which are zero where it gave none, or none without a teacher."""
    object_pixels: Sequence[np.ndarray] = ()
    """In a batch of `instances`, how often each crop has each value of `owners`. Arrays stay on the host."""


@dataclass
class Tiles:
    """The training images at their working size, cut into tiles if they are large."""

    images: list[LabelledImage]
    sizes: list[Size]
    working: list[Size]
    """Each image's own size, and the size that it is resized to."""
    architecture: DenseArchitecture
    need: Need
    """With `Need.BOXES` a canvas's labels have no planes, and only with `Need.MASKS` do they tell objects apart."""
    cache: ArrayCache

    def __post_init__(self) -> None:
        self.boxes = [(number, tile.box) for number, size in enumerate(self.working) for tile in tiles_of(size)]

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
        if self.need in BOXED:
            image = self.images[number].read_image()
            pixels = np.asarray(image.resize(self.working[number], Image.Resampling.BILINEAR))
            return Canvas(pixels, pixels[..., :0])
        image, labels = self.images[number].read()
        objects = back_to_front([each for each in labels.objects if self.need is Need.MASKS and not each.crowd])
        owners = masks.paint([each.rle for each in objects], range(1, len(objects) + 1), image.size)
        planes = np.dstack([labels.class_map, owners.astype(np.int16)])
        return Canvas(np.asarray(image), planes).resized(self.working[number])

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
        canvas = self.tiles[index % len(self.tiles)].turned(self.quarters(index))
        view = self.view(index, canvas)
        pixels = np.asarray(picture_of(canvas.image).resize(view.size, Image.Resampling.BILINEAR))
        pixels = cv2.flip(pixels, 1) if view.is_mirrored else pixels
        colours = cv2.transform(pixels[..., :3], colour_matrix(self.config.colour * (index >= len(self.tiles))).numpy())
        return torch.from_numpy(np.dstack([colours, pixels[..., 3:]])).permute(2, 0, 1)

    def quarters(self, index: int) -> int:
        """The quarter turns of its tile, which come before the `view`. Each is shown plain and then mirrored."""
        return index // len(self.tiles) // 2 % 4 if self.config.turns_views else 0

    def view(self, index: int, canvas: Canvas) -> View:
        round_ = index // len(self.tiles)
        width, height = canvas.size
        is_zoomed = round_ >= 2 or (round_ and not self.config.flip)
        zoom = self.config.zoom ** np.random.default_rng([self.config.seed, index]).uniform(-1, 0.5) if is_zoomed else 1
        return View((on_grid(width * zoom), on_grid(height * zoom)), bool(self.config.flip) and round_ % 2 == 1)


@dataclass
class Crops(Dataset[Crop]):
    """Random crops. Given the cached `tokens` of the first `Views`, each is cut from one of those."""

    tiles: Tiles
    config: DenseConfig
    side: int
    tokens: Sequence[Tensor] = ()
    hints: Sequence[Tensor] = ()
    """The teacher's features of the first tiles."""
    focus: np.ndarray | None = None
    """For each class, the whole-number odds that a crop is cut around one of its pixels, if some crops are to be."""
    turns: bool = False
    """Whether crops are also turned sideways and upside down. Cached tokens then only approximate the true ones."""
    left_out: Collection[int] = ()
    """The tiles that no crop is cut from."""
    suits_any_threads = True

    def __post_init__(self) -> None:
        # An epoch takes about as many crops of a tile as would cover it.
        areas = [(right - left) * (bottom - top) for _, (left, top, right, bottom) in self.tiles.boxes]
        usable = areas[: len(self.tokens)] if self.tokens else areas
        counts = {tile: max(1, round(area / self.side**2)) for tile, area in enumerate(usable)}
        self._tile_of = [tile for tile, count in counts.items() if tile not in self.left_out for _ in range(count)]

    def __len__(self) -> int:
        return len(self._tile_of)

    def __getitem__(self, index: int) -> Crop:
        crop = self._crop(index)
        if self.config.mosaic and np.random.random() < self.config.mosaic:
            return _mosaic(crop, self._crop(np.random.randint(len(self))))
        return crop

    def _crop(self, index: int) -> Crop:
        config = self.config
        colour = colour_matrix(config.colour)
        tile = self._tile_of[index]
        canvas = self.tiles[tile]
        if self.tokens:
            cached = range(tile, len(self.tokens), len(self.tiles))
            number = cached[np.random.randint(len(cached))]
            view = Views(self.tiles, config).view(number, canvas)
            corner = self._corner(canvas, view, step=TOKEN_STRIDE)
            tokens = window_of(self.tokens[number], *(each // TOKEN_STRIDE for each in (*corner, self.side, self.side)))
        else:
            zoom = config.zoom ** np.random.uniform(-1, 1)
            width, height = canvas.size
            view = View((round(width * zoom), round(height * zoom)), bool(config.flip) and np.random.random() < 0.5)
            corner = self._corner(canvas, view, step=1)
            tokens = NO_TOKENS
        image, labels = map(torch.from_numpy, canvas.window(view, corner, self.side, self._label_stride))
        shown = np.add(corner, [[0], [self.side]]) / view.size
        shown = shown * (-1, 1) + (1, 0) if view.is_mirrored else shown
        hint = hint_window(self.hints, tile, shown, (self.side, self.side))
        if self.turns:
            turn = np.random.randint(4)
            image, labels, tokens, hint = (_turned(each, turn) for each in (image, labels, tokens, hint))
        return Crop(image.permute(2, 0, 1), colour, labels[..., 0].long(), labels[..., 1], tokens, hint)

    @property
    def _label_stride(self) -> int:
        return min(2, self.tiles.architecture.cell)

    def _corner(self, canvas: Canvas, view: View, step: int) -> tuple[int, int]:
        if self.focus is not None and np.random.random() < _FOCUS:
            classes = canvas.labels[::2, ::2, 0]
            odds = np.cumsum(self.focus[classes] * (classes != VOID))
            if odds[-1]:
                place = odds.searchsorted(np.random.randint(odds[-1]), side="right")
                y, x = np.divide(np.unravel_index(place, classes.shape), classes.shape)
                centre = np.multiply((1 - x if view.is_mirrored else x, y), view.size)
                return corner_around(centre, view.size, np.full(2, self.side), step)
        return random_corner(view.size, (self.side, self.side), step)

    def name_of(self, index: int) -> str:
        return self.tiles.name_of(self._tile_of[index])

    def unvaried(self) -> "Crops":
        """Crops of the tiles as prediction would see them."""
        config = replace(self.config, zoom=1, flip=False, mosaic=0)
        return replace(self, config=config, tokens=self.tokens[: len(self.tiles)], focus=None, turns=False)


def _turned(square: Tensor, turn: int) -> Tensor:
    """A map [S, S, C]. The bits of `turn` put it upside down, and swap its axes."""
    if not square.numel():
        return square
    square = square.flip(0) if turn & 1 else square
    return square.transpose(0, 1) if turn & 2 else square


def _mosaic(one: Crop, other: Crop) -> Crop:
    """Two crops that meet at a random seam, as the parts of a stitched image do. The seam lies between tokens."""
    axis = np.random.randint(2)
    seam = TOKEN_STRIDE * np.random.randint(1, one.image.shape[-1] // TOKEN_STRIDE)

    def joined(first: Tensor, second: Tensor, dim: int, stride: int) -> Tensor:
        (before, _), (_, after) = (each.tensor_split([seam // stride], dim) for each in (first, second))
        return torch.cat([before, after], dim)

    label_stride = one.image.shape[-1] // one.classes.shape[-1]
    renumbered = torch.where(other.owners > 0, other.owners + one.owners.max().clamp_min(0), other.owners)
    return one._replace(
        image=joined(one.image, other.image, axis + 1, 1),
        classes=joined(one.classes, other.classes, axis, label_stride),
        owners=joined(one.owners, renumbered, axis, label_stride),
        tokens=joined(one.tokens, other.tokens, axis, TOKEN_STRIDE) if one.tokens.numel() else NO_TOKENS,
        hint=joined(one.hint, other.hint, axis, TOKEN_STRIDE) if one.hint.numel() else NO_TOKENS,
    )


def random_corner(size: Size, window: Size, step: int) -> tuple[int, int]:
    """The corner of a random window. Draws past the edge are moved inside, or the edges would seldom be seen."""
    rooms = (max(0, whole - part) // step for whole, part in zip(size, window, strict=True))
    left, top = (min(room, max(0, np.random.randint(-(room // 4), room + room // 4 + 1))) * step for room in rooms)
    return left, top


def corner_around(centre: np.ndarray, size: Size, window: np.ndarray, step: int) -> tuple[int, int]:
    """The corner of a random window that has `centre` well inside it."""
    corner = (centre - window * np.random.uniform(0.15, 0.85, 2)).clip(0, np.maximum(0, size - window))
    left, top = (corner / step).round().astype(int) * step
    return left, top


def hint_window(hints: Sequence[Tensor], tile: int, shown: np.ndarray, size: Size, quarters: int = 0) -> Tensor:
    """The teacher's features for a crop of `size`, whose first and last corner lie at `shown` [2, 2] in the tile.

    Those are x, y in shares of the sides of the tile, after it is turned by `quarters`. Features move with the image,
    so one pass serves every crop.
    """
    if not hints:
        return NO_TOKENS
    columns, rows = (side // TOKEN_STRIDE for side in size)
    if tile >= len(hints):
        return torch.zeros(rows, columns, hints[0].shape[2])
    (left, top), (right, bottom) = (2 * shown - 1).tolist()
    x = left + (right - left) * (torch.arange(columns) + 0.5) / columns
    y = top + (bottom - top) * (torch.arange(rows) + 0.5) / rows
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)
    whole = hints[tile].rot90(quarters).float().permute(2, 0, 1)[None]
    window = F.grid_sample(whole, grid[None], padding_mode="border", align_corners=False)[0].permute(1, 2, 0)
    return window * (grid.abs() < 1).all(2, keepdim=True)


def window_of(tokens: Tensor, left: int, top: int, width: int, height: int) -> Tensor:
    """A window of a map [H, W, C], padded where it reaches past the map."""
    part = tokens[top : top + height, left : left + width]
    if part.shape[:2] == (height, width):
        return part
    return F.pad(part, (0, 0, 0, width - part.shape[1], 0, height - len(part)))
