"""Any labels as the boxes that a detector can learn from and be scored on."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from foveal.datasets.conventions import PIXEL_CORNERS, Convention, overshoots
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing.drawn import Drawing
from foveal.labels import boxes
from foveal.labels.labels import VOID, Labels, Objects
from foveal.labels.masks import Size

_THINNEST = 0.01
"""A side of fewer pixels is what rounding leaves of no side at all."""


@dataclass(frozen=True)
class Boxed:
    """Called with an image's size, it gives labels whose objects are the usable boxes among those of `read`."""

    read: Callable[[Size], Labels]
    region_classes: frozenset[int] = frozenset()
    """Where the labels do not tell objects apart, the classes of which each connected region is one object."""

    def __call__(self, size: Size) -> Labels:
        written = self.as_written(size)
        usable = screen(written.objects, size).usable
        objects = _rows(written.objects, usable)
        objects = dataclasses.replace(objects, xyxy=boxes.clipped(objects.xyxy, (0, 0, *size)))
        return dataclasses.replace(written, objects=objects)

    @property
    def knows_size(self) -> bool:
        """Whether the labels say what size their image has, as masks always do."""
        return not isinstance(self.read, Drawing) or self.read.size is not None

    def as_written(self, size: Size) -> Labels:
        """The labels with every box that their file has, and with no map of pixels."""
        labels = self.read(size)
        objects = _around_regions(labels.class_map, self.region_classes) if self.region_classes else labels.objects
        return dataclasses.replace(labels, objects=objects, pixels=None)


def as_boxes(data: LabelledSet) -> LabelledSet:
    """The data set with only the usable boxes of each image."""
    region_classes = frozenset(() if data.category_ids else data.object_ids)
    if region_classes:
        data.findings.notes.append(
            "The masks do not tell objects apart, so each connected region of a class gets one box. "
            "Objects that touch share it."
        )
    images = [dataclasses.replace(image, labels_for=Boxed(image.labels_for, region_classes)) for image in data.images]
    return dataclasses.replace(data, images=images, category_ids=data.object_ids)


@dataclass(frozen=True, eq=False)
class Screening:
    """The N boxes of one image as its labels give them, and what is wrong with each."""

    size: Size
    class_id: np.ndarray
    xyxy: np.ndarray
    crowd: np.ndarray
    faults: Mapping[str, np.ndarray]
    """[N] of bool for each of "empty", "outside" and "doubled", which are skipped, and "clipped", which is not."""
    convention: Convention = PIXEL_CORNERS
    """How the label file's numbers were taken."""

    @property
    def usable(self) -> np.ndarray:
        return ~(self.faults["empty"] | self.faults["outside"] | self.faults["doubled"])

    @property
    def inside(self) -> np.ndarray:
        """The part [N, 4] of each box that lies in the image."""
        return boxes.clipped(self.xyxy, (0, 0, *self.size))


def screen(objects: Objects, size: Size, read: Callable[[Size], Labels] | None = None) -> Screening:
    """Find the faults of each box. `read` is what gave the objects, and knows the convention of their file."""
    inside = boxes.clipped(objects.xyxy, (0, 0, *size))
    crowd = np.zeros(len(objects), bool) if objects.crowd is None else objects.crowd
    spans_a_pixel = boxes.sides(objects.xyxy).max(axis=1) >= 1 - _THINNEST
    empty = ~(np.isfinite(objects.xyxy).all(axis=1) & _has_area(objects.xyxy) & spans_a_pixel)
    outside = ~empty & ~_has_area(inside)
    present = ~(empty | outside)
    first: dict[bytes, int] = {}
    rows = np.column_stack([inside, objects.class_id, crowd]) + 0.0  # adding 0 turns -0 into 0
    is_repeat = np.array([first.setdefault(row.tobytes(), at) != at for at, row in enumerate(rows)], bool)
    clipped = present & ~is_repeat & overshoots(objects.xyxy, np.array(size)).any(axis=1)
    faults = {"empty": empty, "outside": outside, "doubled": present & is_repeat, "clipped": clipped}
    read = read.read if isinstance(read, Boxed) else read
    convention = read.convention if isinstance(read, Drawing) else PIXEL_CORNERS
    return Screening(size, objects.class_id, objects.xyxy, crowd, faults, convention)


def _has_area(xyxy: np.ndarray) -> np.ndarray:
    return boxes.sides(xyxy).min(axis=1) >= _THINNEST


def _rows(objects: Objects, wanted: np.ndarray) -> Objects:
    """The objects for which `wanted` [N] is true."""
    return objects if wanted.all() else Objects.of(objects[at] for at in np.flatnonzero(wanted).tolist())


def _around_regions(class_map: np.ndarray, classes: frozenset[int]) -> Objects:
    """A box for each connected region of each of `classes`. Pixels that meet at a corner are connected."""
    present = np.flatnonzero(np.bincount(class_map.ravel() - VOID)) + VOID
    rows = [np.zeros((0, 5))]
    for class_id in sorted(classes.intersection(present.tolist())):
        _, _, stats, _ = cv2.connectedComponentsWithStats((class_map == class_id).view(np.uint8), connectivity=8)
        corners, sides = stats[1:, :2], stats[1:, 2:4]
        rows.append(np.column_stack([np.full(len(corners), class_id), corners, corners + sides]))
    table = np.concatenate(rows)
    return Objects(table[:, 0].astype(int), table[:, 1:])
