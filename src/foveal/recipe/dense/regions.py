"""Thumbnails of labelled regions, from which `mirroring` learns whether classes differ by side."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from foveal.base.grouping import grouped
from foveal.datasets.splits import interleave
from foveal.labels.labels import VOID
from foveal.recipe.dense.data import Canvas, Tiles
from foveal.recipe.mirroring import MOST_THUMBNAILS, SIDE, Thumbnail

_IMAGES_OF_A_CLASS = 24
_TILES_OF_AN_IMAGE = 16
_REGIONS_OF_A_TILE = 3
_LEAST_PIXELS = 16
_MARGIN = 0.15
# A twin is sought at the scale where the region has this side, and this many of its sides around it.
_TEMPLATE_SIDE = 20
_REACH = 4


class _Region(NamedTuple):
    left: int
    top: int
    inside: np.ndarray
    """Which pixels [H, W] of its box belong to it."""


def region_thumbnails(tiles: Tiles, pixels: np.ndarray, canvas_of: Callable[[int], Canvas]) -> list[Thumbnail]:
    """Each class gets up to an equal share of them. `pixels` [images, classes] counts its pixels in each image."""
    thumbnails = []
    taken = Counter[int]()
    share = max(12, MOST_THUMBNAILS // pixels.shape[1])
    tiles_by_image = grouped(range(len(tiles)), lambda index: tiles.boxes[index][0])
    for label in np.argsort(pixels.sum(0), kind="stable").tolist():  # rare ones first, to find their twins
        images = np.flatnonzero(pixels[:, label])[:_IMAGES_OF_A_CLASS].tolist()
        sample = ((image, tile) for image in images for tile in _some_of(tiles_by_image[image]))
        for image, tile in sample:
            if taken[label] >= share:
                break
            for each in _of_tile(canvas_of(tile), label, image):
                if taken[each.label] < share:
                    taken[each.label] += 1
                    thumbnails.append(each)
    return thumbnails


def _some_of(tiles: list[int]) -> list[int]:
    """A stable sample of an image's tiles."""
    return [tiles[at] for at in interleave(list(map(str, tiles)))[:_TILES_OF_AN_IMAGE]]


def _of_tile(canvas: Canvas, label: int, image: int) -> Iterator[Thumbnail]:
    """Thumbnails of a class's largest regions. Each is followed by its twin, which may have no label of its own."""
    classes = canvas.labels[..., 0]
    _, owners, stats, _ = cv2.connectedComponentsWithStats((classes == label).astype(np.uint8))
    for number in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")[:_REGIONS_OF_A_TILE]:
        left, top, width, height, area = stats[number].tolist()
        if area >= _LEAST_PIXELS and width <= 0.9 * canvas.size[0]:  # one that spans the image has no side
            region = _Region(left, top, owners[top : top + height, left : left + width] == number)
            yield _thumbnail(canvas, region, label, image)
            if twin := _twin(canvas, region):
                under = classes[twin.top : twin.top + height, twin.left : twin.left + width][twin.inside]
                if (commonest := int(np.bincount(under - VOID).argmax()) + VOID) not in (VOID, label):
                    yield _thumbnail(canvas, twin, commonest, image)


def _twin(canvas: Canvas, region: _Region) -> _Region | None:
    """The place nearby that looks most like the region's mirror image."""
    sides, corner = np.array(region.inside.shape[::-1]), np.array([region.left, region.top])
    start, end = np.maximum(0, corner - _REACH * sides.max()), corner + sides + _REACH * sides.max()
    step = max(1, sides.max() // _TEMPLATE_SIDE)
    grey = cv2.cvtColor(canvas.image[start[1] : end[1], start[0] : end[0], :3], cv2.COLOR_RGB2GRAY)
    grey = cv2.blur(grey, (step, step))[::step, ::step]
    (x, y), (width, height) = (corner - start) // step, np.maximum(1, sides // step)
    distance = cv2.matchTemplate(grey, cv2.flip(grey[y : y + height, x : x + width], 1), cv2.TM_SQDIFF)
    distance[max(0, y - height // 2) : y + height // 2 + 1, max(0, x - width // 2) : x + width // 2 + 1] = np.inf
    if np.isinf(distance.min()):
        return None
    found = start + step * np.array(divmod(int(distance.argmin()), distance.shape[1])[::-1])
    left, top = np.minimum(found, canvas.size - sides).tolist()
    return _Region(left, top, region.inside[:, ::-1])


def _thumbnail(canvas: Canvas, region: _Region, label: int, image: int) -> Thumbnail:
    left, top = region.left, region.top
    height, width = region.inside.shape
    across, down = round(_MARGIN * width), round(_MARGIN * height)
    part = canvas.image[max(0, top - down) : top + height + down, max(0, left - across) : left + width + across]
    pixels = cv2.resize(part[..., :3], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    return Thumbnail(pixels, label, image, (2 * left + width) / canvas.size[0] - 1)
