"""The shapes of each image: what a task's need leaves of them, and how they become `Labels` at the image's size."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from foveal.datasets.dataset import LabelledImage, LabelledSet, require_size
from foveal.datasets.originals import Original
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.shapes import IGNORE, Shape, is_class
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, Labels
from foveal.labels.masks import Rle, Size
from foveal.labels.objects import Object, Objects, Region, Skeleton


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
