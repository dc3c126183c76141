"""Thumbnails of labelled regions, from which `mirroring` learns whether classes differ by side."""

from collections import Counter
from collections.abc import Iterator

import cv2
import numpy as np

from foveal.data.labels import VOID
from foveal.engine.evaluation import spread
from foveal.tasks.dense.data import Canvas, Tiles
from foveal.tasks.dense.tiles import Box
from foveal.tasks.mirroring import MOST_THUMBNAILS, SIDE, Thumbnail

_MOST_TILES = 96
_REGIONS_OF_A_CLASS = 2
"""In one tile: the largest ones."""
_SEARCH_SIDE = 128
_LEAST_PIXELS = 16
_MARGIN = 0.15


def region_thumbnails(tiles: Tiles, classes: int) -> list[Thumbnail]:
    """As many of each class as the sample of tiles has, up to an equal share."""
    thumbnails, taken, share = [], Counter[int](), max(8, MOST_THUMBNAILS // classes)
    for number, index in enumerate(spread(len(tiles), _MOST_TILES)):
        canvas = tiles[index]
        for label, box in _regions(canvas, [label for label in range(classes) if taken[label] < share]):
            if label != VOID and taken[label] < share:
                taken[label] += 1
                place = (box[0] + box[2]) / canvas.size[0] - 1
                thumbnails.append(Thumbnail(_surroundings(canvas.image, box), label, number, place))
    return thumbnails


def _regions(canvas: Canvas, wanted: list[int]) -> Iterator[tuple[int, Box]]:
    """Connected regions with their classes. Each is followed by its twin, which may have no label of its own."""
    reduction = min(1, _SEARCH_SIDE / max(canvas.size))
    small = canvas.resized((max(1, round(canvas.size[0] * reduction)), max(1, round(canvas.size[1] * reduction))))
    grey, classes = cv2.cvtColor(small.image, cv2.COLOR_RGB2GRAY), small.labels[..., 0]
    for label in np.intersect1d(classes, wanted).tolist():
        _, owners, facts, _ = cv2.connectedComponentsWithStats((classes == label).astype(np.uint8))
        for region in 1 + np.argsort(-facts[1:, cv2.CC_STAT_AREA], kind="stable")[:_REGIONS_OF_A_CLASS]:
            left, top, width, height, area = facts[region].tolist()
            if area < _LEAST_PIXELS or width > 0.9 * small.size[0]:  # one that spans the image has no side
                continue
            inside = owners[top : top + height, left : left + width] == region
            for own, x, y in [(label, left, top), *_twin(grey, classes, inside, left, top)]:
                box = np.array([x, y, x + width, y + height]) / reduction
                yield own, tuple(box.round().astype(int).tolist())


def _twin(
    grey: np.ndarray, classes: np.ndarray, inside: np.ndarray, left: int, top: int
) -> Iterator[tuple[int, int, int]]:
    """The class and the corner of the place elsewhere that looks most like a region's mirror image."""
    height, width = inside.shape
    distance = cv2.matchTemplate(grey, cv2.flip(grey[top : top + height, left : left + width], 1), cv2.TM_SQDIFF)
    rows, columns = (slice(max(0, at - side // 2), at + side // 2 + 1) for at, side in ((top, height), (left, width)))
    distance[rows, columns] = np.inf
    if np.isfinite(distance.min()):
        y, x = divmod(int(distance.argmin()), distance.shape[1])
        labels, counts = np.unique(classes[y : y + height, x : x + width][inside[:, ::-1]], return_counts=True)
        yield int(labels[counts.argmax()]), x, y


def _surroundings(image: np.ndarray, box: Box) -> np.ndarray:
    left, top, right, bottom = box
    across, down = round(_MARGIN * (right - left)), round(_MARGIN * (bottom - top))
    part = image[max(0, top - down) : bottom + down, max(0, left - across) : right + across]
    return cv2.resize(part, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
