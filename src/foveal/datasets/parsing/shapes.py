"""What the parsers of COCO, LabelMe, YOLO, CVAT, VIA and VOC share.

A parser builds a `Drawing` of `Shape`s for each image, since it knows neither the classes nor the image's size yet.
`narrowed` leaves of them what the task needs, and a drawing gives its `Labels` once the size is known.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from foveal.datasets.dataset import LabelledImage, LabelledSet, require_size
from foveal.datasets.originals import Original
from foveal.datasets.parsing.documents import MALFORMED
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, Labels, Object, Objects, Region, Skeleton, is_background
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


class Categories:
    """The classes of a drawn format: the background, and then each name in the order given."""

    def __init__(self, ids: Mapping[str, int], skeletons: Mapping[str, Skeleton] | None = None) -> None:
        names = list(filter(is_class, ids))
        self.classes = [BACKGROUND, *names]
        self.indices = {name: index for index, name in enumerate(names, 1)}
        self.ids = {index: ids[name] for name, index in self.indices.items()}
        self.skeletons = {self.indices[name]: each for name, each in (skeletons or {}).items() if name in names}

    @classmethod
    def numbered(cls, names: Iterable[str], skeletons: Mapping[str, Skeleton] | None = None) -> Self:
        """The classes of a format that has no ids of its own. They count from 1."""
        return cls(cls(dict.fromkeys(names, 0)).indices, skeletons)


@dataclass(frozen=True)
class Drawing:
    """The shapes of one image. Called with the image's size, it gives its labels."""

    path: Path
    shapes: Sequence[Shape]
    size: Size | None = None
    """The size of the image according to the label file."""
    image_name: str = ""
    """The image's path as the label file gives it."""
    split: str | None = None
    """The image's split according to the label file."""
    key: str = ""
    """The image's id, in a label file of many images."""
    categories: Categories = field(default_factory=lambda: Categories({}))
    relative: bool = False
    """Whether coordinates go from 0 to 1."""
    erases: bool = False
    """Whether a background shape cuts a hole in those before it."""
    fills: bool = False
    """Whether polygons are filled at once, so that each box is that of a mask and empty masks are left out."""
    original: Original | None = None
    """What the shapes were imported from, for an export in the same format."""

    def __call__(self, size: Size) -> Labels:
        require_size(self.path, self.size or size, size)
        objects: list[Object] = []
        void = []
        for shape in self.shapes:
            shape = shape.scaled(size) if self.relative else shape
            region = self._region(shape, size)
            if is_class(shape.label):
                objects.append(self._object(shape, region, size))
            elif region and shape.label == IGNORE:
                void.append(region)
            elif region and self.erases:
                objects = [_without(item, region.rle) for item in objects]
        labels = Labels(size, objects=Objects.of(objects), void=tuple(void))
        return labels.without_empty_masks() if self.fills else labels

    def _region(self, shape: Shape, size: Size) -> Region | None:
        parts = [masks.from_patch(masks.decode(rle), left, top, size) for rle, left, top in shape.patches]
        if shape.rle:
            require_size(self.path, tuple(shape.rle["size"][::-1]), size)
            parts.append(shape.rle)
        if not parts:
            return Region(size, tuple(shape.polygons)) if shape.polygons else None
        if shape.polygons:
            parts.append(masks.from_polygons(shape.polygons, size))
        return Region.of_rle(masks.union(parts))

    def _object(self, shape: Shape, region: Region | None, size: Size) -> Object:
        is_only_mask = shape.box is None and bool(shape.patches or shape.rle)
        xyxy = region.xyxy if region and (self.fills or is_only_mask) else shape.xyxy(size)
        keypoints = shape.keypoints
        if keypoints is not None:
            most = max(len(skeleton.names) for skeleton in self.categories.skeletons.values())
            keypoints = np.pad(keypoints, [(0, most - len(keypoints)), (0, 0)])
        class_id = self.categories.indices[shape.label]
        return Object(class_id, xyxy, shape.corners, region, keypoints, shape.score, shape.crowd, entries=shape.entries)


def _without(item: Object, hole: Rle) -> Object:
    if not item.region or not masks.iou([item.rle], hole).any():
        return item
    region = Region.of_rle(masks.encode(masks.decode(item.rle) & ~masks.decode(hole)))
    return replace(item, region=region, xyxy=region.xyxy)


def narrowed(source: Source, drawings: list[Drawing]) -> list[Drawing]:
    """What the need of `source` leaves of all the drawings of a data set. Every drawn format passes through here."""
    shapes = [shape for drawing in drawings for shape in drawing.shapes]
    has_only_rectangles = bool(shapes) and all(shape.is_rectangle for shape in shapes)
    if has_only_rectangles and source.needs_masks:
        source.findings.warnings.append(
            "The labels have boxes and no masks: every shape is a rectangle, and is filled as one."
        )
    elif has_only_rectangles and all(is_class(shape.label) for shape in shapes):
        drawings = [replace(each, shapes=[shape.unfilled() for shape in each.shapes]) for each in drawings]
    masked = _files_with_masks(drawings)
    box_files = dict.fromkeys(each.path for each in drawings if each.shapes and each.path not in masked)
    if not masked:
        source.box_file = next(iter(box_files), None)
    if not source.needs_masks:
        return [replace(each, shapes=[shape for shape in each.shapes if shape.has_place]) for each in drawings]

    boxes = [shape.where for shape in shapes if not shape.has_region]
    source.warn("Boxes are not masks, so objects with only a box are skipped", *boxes)
    source.warn("Files with boxes and no masks are skipped", *box_files)  # their images are no background
    return [
        replace(each, shapes=[shape for shape in each.shapes if shape.has_region], fills=True)
        for each in drawings
        if each.path not in box_files
    ]


def _files_with_masks(drawings: Iterable[Drawing]) -> set[Path]:
    return {each.path for each in drawings if any(shape.has_region for shape in each.shapes)}


def labels_in(drawings: Iterable[Drawing]) -> set[str]:
    return {shape.label for drawing in drawings for shape in drawing.shapes}


def pair_with_images(source: Source, format: str, drawings: list[Drawing], categories: Categories) -> LabelledSet:
    """The data set of label files that each name many images."""
    finder = ImageFinder(source)
    pairs = [(photo, each) for each in drawings if (photo := finder.find(each.image_name, each.path, each.split))]
    # A file of boxes often lies beside a file of masks for the same images, which says more.
    masked = _files_with_masks(drawings)
    has_masks = {photo for photo, drawing in pairs if drawing.path in masked}
    boxed = {each.path for each in drawings if each.shapes} - masked
    images = [
        LabelledImage(
            source.name(photo),
            drawing.split or source.split(photo),
            (photo, drawing.path),
            replace(drawing, categories=categories),
        )
        for photo, drawing in pairs
        if drawing.path not in boxed or photo not in has_masks
    ]
    return source.finish(format, categories.classes, categories.ids, images, skeletons=categories.skeletons)
