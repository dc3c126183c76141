"""Labels that are drawn: the shapes of COCO, LabelMe, YOLO, CVAT and VIA, and how they become pixels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from foveal.datasets.dataset import require_size
from foveal.datasets.originals import Original
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, Labels, is_background
from foveal.labels.masks import Rle, Size
from foveal.labels.objects import Object, Objects, Region
from foveal.labels.polygons import bridge

IGNORE = "__ignore__"
"""LabelMe's name for a region that is left unlabelled."""
BOX_SKIPPED = "Boxes are not masks, so objects with only a box are skipped"
# Filling a polygon takes memory in proportion to its length, even where that lies outside the image.
_FARTHEST = 1e6


@dataclass(frozen=True)
class Patch:
    """A mask of a part of the image."""

    rle: Rle
    left: int
    top: int


@dataclass
class Shape:
    """One object: the union of its parts."""

    label: str
    polygons: list[np.ndarray] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    rle: Rle | None = None
    """A mask of the whole image."""
    crowd: bool = False
    score: float | None = None
    entries: tuple[int, ...] = ()
    """The positions that it was read from, among the entries that the label file has for its image."""

    @property
    def has_parts(self) -> bool:
        return bool(self.polygons or self.patches or self.rle)


@dataclass(frozen=True)
class Drawing:
    """The shapes of one image. Called with the image's size, it gives its labels."""

    path: Path
    shapes: Sequence[Shape]
    indices: Mapping[str, int]
    size: Size | None = None
    """The size of the image according to the label file."""
    relative: bool = False
    """Whether coordinates go from 0 to 1."""
    erases: bool = False
    """Whether a background shape cuts a hole in those before it."""
    key: str = ""
    """The image's id, in a label file of many images."""
    original: Original | None = None
    """What the shapes were imported from, for an export in the same format."""

    def __call__(self, size: Size) -> Labels:
        objects, void = self._filled(size)
        visible = Objects.of(item for item in objects if masks.area(item.rle))
        return Labels(size, objects=visible, void=tuple(void), empty_objects=len(objects) - len(visible))

    def _filled(self, size: Size) -> tuple[list[Object], list[Region]]:
        require_size(self.path, self.size or size, size)
        objects: list[Object] = []
        void = []
        for shape in self.shapes:
            polygons = [polygon * size if self.relative else polygon for polygon in shape.polygons]
            rle = self.fill(shape, polygons, size)
            if shape.label == IGNORE:
                void.append(Region.of_rle(rle))
            elif not is_background(shape.label):
                region = Region(size, () if shape.patches or shape.rle else tuple(polygons), rle)
                index = self.indices[shape.label]
                objects.append(
                    Object.of_region(index, region, crowd=shape.crowd, score=shape.score, entries=shape.entries)
                )
            elif self.erases:
                objects = [_without(item, rle) for item in objects]
        return objects, void

    def fill(self, shape: Shape, polygons: list[np.ndarray], size: Size) -> Rle:
        parts = [masks.from_patch(masks.decode(part.rle), part.left, part.top, size) for part in shape.patches]
        if polygons:
            parts.append(masks.from_polygons(polygons, size))
        if shape.rle:
            require_size(self.path, tuple(shape.rle["size"][::-1]), size)
            parts.append(shape.rle)
        return masks.union(parts)


def _without(item: Object, hole: Rle) -> Object:
    mask, cut = masks.decode(item.rle), masks.decode(hole)
    if not (mask & cut).any():
        return item
    region = Region.of_rle(masks.encode(mask & ~cut))
    return replace(item, region=region, xyxy=region.xyxy)


def points(coordinates: Any) -> np.ndarray:
    """[N, 2] from x, y, x, y, ... or from pairs."""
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


def clipped(rings: Iterable[np.ndarray], size: Size) -> list[np.ndarray]:
    """The pieces of polygons that lie in an image of `size`."""
    pieces = []
    for ring in rings:
        if np.array_equal(ring, ring.clip(0, size)):
            pieces.append(ring)
            continue
        inside = shapely.make_valid(shapely.Polygon(ring)).intersection(shapely.box(0, 0, *size))
        for piece in shapely.get_parts(inside):
            if piece.area:
                pieces.append(bridge([np.array(each.coords[:-1]) for each in shapely.get_rings(piece)]))
    return pieces


def merge_groups(shapes: Iterable[tuple[Shape, object]]) -> list[Shape]:
    """Join the shapes that have the same label and group into one object. A group of None is no group."""
    merged: dict[object, Shape] = {}
    for position, (shape, group) in enumerate(shapes):
        whole = merged.setdefault(position if group is None else (shape.label, str(group)), Shape(shape.label))
        whole.polygons += shape.polygons
        whole.patches += shape.patches
        whole.entries += (position,)
    return [shape for shape in merged.values() if shape.has_parts]


class Categories:
    """The classes of a drawn format: the background, and then each name in the order given."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        names = [name for name in ids if name != IGNORE and not is_background(name)]
        self.classes = [BACKGROUND, *names]
        self.indices = {name: index for index, name in enumerate(names, 1)}
        self.ids = {index: ids[name] for name, index in self.indices.items()}

    @classmethod
    def numbered(cls, names: Iterable[str]) -> "Categories":
        """For a format without ids of its own: they count from 1."""
        things = cls(dict.fromkeys(names, 0)).indices
        return cls(things)
