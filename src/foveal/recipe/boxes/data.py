"""Images with boxes as training crops, most of which are cut around an object."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from foveal.labels import boxes, rectangles
from foveal.labels.labels import Objects
from foveal.labels.masks import Size
from foveal.nn.augment import GREY, colour_matrix
from foveal.nn.backbones import TOKEN_STRIDE
from foveal.nn.encoders import NO_TOKENS
from foveal.predict.network import BoxArchitecture
from foveal.recipe.config import BoxConfig
from foveal.recipe.dense.data import Canvas, Tiles, View, Views, corner_around, hint_window, random_corner, window_of

IGNORED = -1
"""The class of a box that is neither to be found nor background: a crowd, or the sliver that a crop cut off."""
_FOCUS = 0.7
"""The share of crops that are cut around an object. The rest teach the background."""
_LEAST_FILLED = 0.3
"""An object that fills this share of a crop is to be found, however little of it that is."""
_UNZOOMED = 0.3
"""The share of crops of cached tokens that keep their scale, since resampling blurs them."""


class BoxCrop(NamedTuple):
    """A training crop, or with a first axis more a batch of them."""

    image: Tensor
    """The bytes [3, H, W], which the matrix `colour` [3, 4] is still to change."""
    colour: Tensor
    xyxy: Tensor
    class_id: Tensor
    """The boxes [N, 4], or turned ones [N, 5], and their classes [N], with those that are `IGNORED` last."""
    points: Tensor
    """[N, P, 3] of what else each object has, as `BoxCrops.points_of` gives it."""
    tokens: Tensor
    """The frozen backbone's cached tokens [H/16, W/16, C], or none."""
    hint: Tensor
    """The teacher's features [H/16, W/16, D], or none."""


def tile_objects(tiles: Tiles, numbers: np.ndarray) -> list[Objects]:
    """The objects that reach into each tile, whole and in its pixels. `numbers` has the model's for each class."""
    by_image = []
    for image, size, working in zip(tiles.images, tiles.sizes, tiles.working, strict=True):
        objects = image.labels_for(size).objects
        class_id = np.where(False if objects.crowd is None else objects.crowd, IGNORED, numbers[objects.class_id])
        by_image.append(replace(objects, class_id=class_id).moved(np.divide(working, size)))
    found = []
    for number, box in tiles.boxes:
        own = by_image[number].taken(boxes.areas(boxes.clipped(by_image[number].xyxy, box)) > 0)
        found.append(own.moved(shift=np.negative(box[:2])))
    return found


def painted(canvas: Canvas, objects: Objects) -> Canvas:
    """The canvas with each box filled with its class, counted from 1. Small boxes lie on top."""
    labels = np.zeros((*canvas.image.shape[:2], 1), np.int16)
    for each in objects.taken(np.argsort(-boxes.areas(objects.xyxy), kind="stable")):
        left, top, right, bottom = each.xyxy.clip(min=0).round().astype(int)
        labels[top:bottom, left:right] = each.class_id + 1
    return canvas._replace(labels=labels)


@dataclass
class BoxCrops(Dataset[BoxCrop]):
    """Random crops. Given the cached `tokens` of the first `Views`, each is resampled from one of those."""

    tiles: Tiles
    objects: Sequence[Objects]
    class_weights: np.ndarray
    """How much likelier each class's objects are to have a crop cut around them."""
    config: BoxConfig
    side: int
    tokens: Sequence[Tensor] = ()
    hints: Sequence[Tensor] = ()
    """The teacher's features of the first tiles."""
    left_out: Collection[int] = ()
    """The tiles that no crop is cut from."""
    suits_any_threads = True

    def __post_init__(self) -> None:
        # An epoch takes about as many crops as would cover the tiles, and more of those that have many objects.
        usable = len(self.tokens) or None
        areas = boxes.areas(np.array([box for _, box in self.tiles.boxes[:usable]]))
        interest = np.sqrt([self._weights_of(each).sum() for each in self.objects[:usable]])
        shares = 1 - _FOCUS + _FOCUS * interest / (interest.mean() or 1)
        counts = np.maximum(1, (shares * areas / self.side**2).round().astype(int))
        self._tile_of = np.arange(len(areas)).repeat(counts * ~np.isin(range(len(areas)), list(self.left_out)))

    def __len__(self) -> int:
        return len(self._tile_of)

    def __getitem__(self, index: int) -> BoxCrop:
        cells = self.side // TOKEN_STRIDE
        if not self.config.mosaic or np.random.random() >= self.config.mosaic:
            return self._crop(index, (self.side, self.side))
        axis = np.random.randint(2)
        seam = TOKEN_STRIDE * np.random.randint(max(1, cells // 4), cells - max(1, cells // 4) + 1)
        sizes = [(self.side, length) if axis else (length, self.side) for length in (seam, self.side - seam)]
        return _joined(self._crop(index, sizes[0]), self._crop(np.random.randint(len(self)), sizes[1]), axis, seam)

    def name_of(self, index: int) -> str:
        return self.tiles.name_of(self._tile_of[index])

    def points_of(self, objects: Objects, size: Size, is_mirrored: bool) -> np.ndarray:
        """[N, P, 3] of x, y and a flag, for objects in the pixels of a crop of `size`. Plain boxes have no points."""
        return np.zeros((len(objects), 0, 3))

    def _weights_of(self, objects: Objects) -> np.ndarray:
        return self.class_weights[objects.class_id] * (objects.class_id != IGNORED)

    def _crop(self, index: int, size: Size) -> BoxCrop:
        tile, config = int(self._tile_of[index]), self.config
        canvas, objects = self.tiles[tile], self.objects[tile]
        is_mirrored = bool(config.flip) and np.random.random() < 0.5
        if self.tokens:
            cached = range(tile, len(self.tokens), len(self.tiles))
            number = cached[np.random.randint(len(cached))]
            views = Views(self.tiles, config)
            canvas, objects = _turned(canvas, objects, quarters := views.quarters(number))
            view = views.view(number, canvas)
            zoom = config.zoom ** (np.random.uniform(-0.5, 0.5) * (np.random.random() >= _UNZOOMED))
            is_mirrored &= len(cached) == 1  # mirrored tokens only approximate those of a mirrored view
            step = TOKEN_STRIDE
        else:
            canvas, objects = _turned(canvas, objects, quarters := np.random.randint(4) if config.turns_views else 0)
            view, zoom, step = View(canvas.size, False), config.zoom ** np.random.uniform(-1, 1), 1

        # Each step from the canvas to the view, and from there to the crop, is `position * scale + shift`.
        scale, shift = _mirrored(np.divide(view.size, canvas.size), np.zeros(2), view.size[0], view.is_mirrored)
        shown = np.maximum(1, (np.divide(size, zoom * step)).round().astype(int)) * step
        corner = self._corner(boxes.centres(objects.xyxy) * scale + shift, objects, view.size, shown, step)
        scale, shift = _mirrored(scale * size / shown, (shift - corner) * size / shown, size[0], is_mirrored)

        to_crop = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])  # OpenCV counts from pixels' centres
        image = cv2.warpAffine(canvas.image, to_crop, size, borderValue=(GREY,) * 4)
        objects = objects.moved(scale, shift)
        points = self.points_of(objects, size, is_mirrored=scale[0] < 0)
        tokens = _resampled(self.tokens[number], corner, shown, size, is_mirrored) if self.tokens else NO_TOKENS
        is_rotated = cast(BoxArchitecture, self.tiles.architecture).rotated
        xyxy = rectangles.as_turned(rectangles.corners_of(objects)) if is_rotated else objects.xyxy
        visible = _visible(xyxy, objects.class_id, points, size, config.visible or _LEAST_FILLED)
        hint = hint_window(self.hints, tile, (np.array([(0, 0), size]) - shift) / scale / canvas.size, size, quarters)
        return BoxCrop(torch.from_numpy(image).permute(2, 0, 1), colour_matrix(config.colour), *visible, tokens, hint)

    def _corner(self, centres: np.ndarray, objects: Objects, size: Size, shown: np.ndarray, step: int) -> np.ndarray:
        """The corner of the part that is `shown` of a view of this `size`, in which the objects have these centres."""
        weights = self._weights_of(objects)
        if not weights.any() or np.random.random() >= _FOCUS:
            return np.array(random_corner(size, (shown[0], shown[1]), step))
        centre = centres[np.random.choice(len(weights), p=weights / weights.sum())]
        return np.array(corner_around(centre, size, shown, step))


def _turned(canvas: Canvas, objects: Objects, quarters: int) -> tuple[Canvas, Objects]:
    """Both after quarter turns against the clock. Each swaps x and y, and then puts the image upside down."""
    for quarter in range(quarters):
        corners = None if objects.corners is None else objects.corners[..., ::-1]
        swapped = replace(objects, xyxy=objects.xyxy[:, [1, 0, 3, 2]], corners=corners)
        objects = swapped.moved((1, -1), (0, canvas.size[quarter % 2]))
    return canvas.turned(quarters), objects


def _mirrored(scale: np.ndarray, shift: np.ndarray, width: int, is_mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    return (scale * (-1, 1), shift * (-1, 1) + (width, 0)) if is_mirrored else (scale, shift)


def _resampled(tokens: Tensor, corner: np.ndarray, shown: np.ndarray, size: Size, is_mirrored: bool) -> Tensor:
    """The tokens of a crop of `size`, from the part of a view's that it shows. All are given in pixels."""
    part = window_of(tokens, *np.concatenate([corner, shown]) // TOKEN_STRIDE).float().permute(2, 0, 1)[None]
    part = F.interpolate(part, (size[1] // TOKEN_STRIDE, size[0] // TOKEN_STRIDE), mode="bilinear")[0].permute(1, 2, 0)
    return part.flip(1) if is_mirrored else part


def _visible(
    xyxy: np.ndarray, class_id: np.ndarray, points: np.ndarray, size: Size, least_visible: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of the boxes that lie in a crop, their classes and their points."""
    inside = (boxes.clipped if xyxy.shape[1] == 4 else rectangles.cut)(xyxy, (0, 0, *size))
    areas = boxes.areas(inside[:, :4])
    is_sliver = areas < np.minimum(least_visible * boxes.areas(xyxy[:, :4]), _LEAST_FILLED * size[0] * size[1])
    class_id = np.where(is_sliver, IGNORED, class_id)
    columns = inside.astype(np.float32), class_id.astype(np.int64), points.astype(np.float32)
    return _ignored_last(*(torch.from_numpy(each[areas > 0]) for each in columns))


def _ignored_last(xyxy: Tensor, class_id: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    order = (class_id == IGNORED).argsort(stable=True)
    return xyxy[order], class_id[order], points[order]


def _joined(one: BoxCrop, other: BoxCrop, axis: int, seam: int) -> BoxCrop:
    """Two crops side by side along x or y. The first is `seam` pixels long."""
    shift = seam * torch.eye(3)[axis]
    objects = _ignored_last(
        torch.cat([one.xyxy, other.xyxy + shift[[0, 1, 0, 1, 2][: other.xyxy.shape[1]]]]),
        torch.cat([one.class_id, other.class_id]),
        torch.cat([one.points, other.points + shift]),
    )
    pairs = (one.tokens, other.tokens), (one.hint, other.hint)
    maps = (torch.cat(pair, dim=1 - axis) if pair[0].numel() else NO_TOKENS for pair in pairs)
    return BoxCrop(torch.cat([one.image, other.image], dim=2 - axis), one.colour, *objects, *maps)


def padded(crops: Sequence[BoxCrop]) -> list[BoxCrop]:
    """The crops with as many boxes each, and at least one, so that they stack."""
    most = max(1, *(len(each.xyxy) for each in crops))
    return [
        each._replace(
            xyxy=F.pad(each.xyxy, (0, 0, 0, most - len(each.xyxy))),
            class_id=F.pad(each.class_id, (0, most - len(each.xyxy)), value=IGNORED),
            points=F.pad(each.points, (0, 0, 0, 0, 0, most - len(each.xyxy))),
        )
        for each in crops
    ]
