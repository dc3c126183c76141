"""What the parsers of COCO, LabelMe, YOLO, CVAT, VIA and VOC build before they know the classes or an image's size."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from foveal.datasets.parsing.documents import MALFORMED
from foveal.datasets.parsing.source import Source
from foveal.labels.labels import is_background
from foveal.labels.masks import Rle, Size
from foveal.labels.polygons import extent

IGNORE = "__ignore__"
"""LabelMe's name for a region that is left unlabelled."""
# Filling a polygon takes memory in proportion to its length, even where that lies outside the image.
_FARTHEST = 1e6


@dataclass(slots=True)
class Shape:
    """An `Object` that is being parsed. Its region is the union of `polygons`, `patches` and `rle`."""

    label: str = ""
    polygons: list[np.ndarray] = field(default_factory=list)
    patches: list[tuple[Rle, int, int]] = field(default_factory=list)
    """Masks of parts of the image, each with its left and top."""
    rle: Rle | None = None
    """A mask of the whole image."""
    is_rectangle: bool = False
    """Whether `polygons` was drawn as a box, which is filled for a task that needs masks."""
    box: np.ndarray | None = None
    """The top left and bottom right corners [2, 2], where the file states them."""
    corners: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    crowd: bool = False
    score: float | None = None
    entries: tuple[int, ...] = ()
    """The positions that it was read from, among the entries that the label file has for its image."""
    where: str = ""
    """How a warning names a shape that has no region."""

    @property
    def has_region(self) -> bool:
        return bool(self.polygons or self.patches or self.rle)

    @property
    def has_place(self) -> bool:
        """Whether it has a region, a box or a labelled keypoint."""
        is_marked = self.keypoints is not None and self.keypoints[:, 2].any()
        return self.has_region or self.box is not None or bool(is_marked)

    def xyxy(self, size: Size) -> np.ndarray:
        """The box [4] that is stated, or else that around its polygons or keypoints in an image of `size`."""
        if self.box is not None:
            return self.box.ravel()
        if self.polygons:
            return extent(np.concatenate(self.polygons)).clip(0, size).ravel()
        assert self.keypoints is not None, "a shape with no place is left out"
        return extent(self.keypoints[self.keypoints[:, 2] > 0, :2]).ravel()

    def unfilled(self) -> Self:
        """A rectangle as a plain box."""
        return replace(self, polygons=[], box=extent(np.concatenate(self.polygons)))

    def scaled(self, size: Size) -> Self:
        """The shape in pixels, where its coordinates go from 0 to 1."""
        return replace(
            self,
            polygons=[polygon * size for polygon in self.polygons],
            box=None if self.box is None else self.box * size,
            corners=None if self.corners is None else self.corners * size,
            keypoints=None if self.keypoints is None else self.keypoints * (*size, 1),
        )


def is_class(label: str) -> bool:
    """Whether the shapes with this label are objects, and not unlabelled regions or background."""
    return label != IGNORE and not is_background(label)


@contextlib.contextmanager
def reading_box(source: Source, where: str) -> Iterator[None]:
    """Inside this block, a malformed value costs one shape its box or keypoints, and does not refuse the file."""
    try:
        yield
    except MALFORMED:
        if not source.needs_masks:  # otherwise `narrowed` names every box as skipped
            source.warn("Boxes and keypoints that are malformed are skipped", where)


def points(coordinates: Any) -> np.ndarray:
    """Points [N, 2] from a flat list of x, y, x, y, ... or from pairs."""
    values = np.array(coordinates, float)
    if values.ndim not in (1, 2) or values.size % 2 or values.shape[1:] not in ((), (2,)):
        raise ValueError("its coordinates are not pairs of x and y")
    if not (np.abs(values) < _FARTHEST).all():
        raise ValueError("a coordinate is missing or far outside any image")
    return values.reshape(-1, 2)


def closed(source: Source, outlines: Iterable[np.ndarray], where: Path | str) -> list[np.ndarray]:
    """Those of `outlines` that can be filled. pycocotools would take two points for a box."""
    polygons = []
    for outline in outlines:
        if len(outline) >= 3:
            polygons.append(outline)
        else:
            source.warn("Polygons of fewer than three points are skipped", where)
    return polygons


def merge_groups(shapes: Iterable[tuple[Shape, object]]) -> list[Shape]:
    """Join the shapes that have the same label and group into one object. A group of None is no group."""
    merged: dict[object, Shape] = {}
    for position, (shape, group) in enumerate(shapes):
        whole = merged.setdefault(position if group is None else (shape.label, str(group)), shape)
        whole.entries += (position,)
        if whole is not shape:
            whole.polygons += shape.polygons
            whole.patches += shape.patches
            whole.is_rectangle &= shape.is_rectangle
            whole.corners = None
    return [shape for shape in merged.values() if shape.has_region]
