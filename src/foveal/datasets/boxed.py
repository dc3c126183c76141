"""Any labels as the boxes that a detector can learn from and be scored on."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely

from foveal.datasets.conventions import PIXEL_CORNERS, Convention, overshoots
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing.drawn import Drawing
from foveal.datasets.parsing.keypoints import box_around
from foveal.labels import boxes, masks, polygons, rectangles
from foveal.labels.labels import UNLABELLED, VOID, Labels, Object, Objects
from foveal.labels.masks import Size

_THINNEST = 0.01
"""A side of fewer pixels is what rounding leaves of no side at all."""


@dataclass(frozen=True)
class Boxed:
    """Called with an image's size, it gives labels whose objects are the usable boxes among those of `read`."""

    read: Callable[[Size], Labels]
    region_classes: frozenset[int] = frozenset()
    """Where the labels do not tell objects apart, the classes of which each connected region is one object."""
    rotated: bool = False
    """Whether every object has the corners of a rectangle, which is not clipped to the image. If not, none has."""
    keypoint_count: int = 0
    """If keypoints are needed, how many every object has. One that is not labelled is three zeros."""

    def __call__(self, size: Size) -> Labels:
        written = self.as_written(size)
        usable = screen(written.objects, size, self).usable
        objects = written.objects if usable.all() else written.objects.taken(usable)
        if not self.rotated:
            objects = dataclasses.replace(objects, xyxy=boxes.clipped(objects.xyxy, (0, 0, *size)))
        return dataclasses.replace(written, objects=objects)

    @property
    def knows_size(self) -> bool:
        """Whether the labels say what size their image has, as masks always do."""
        return not isinstance(self.read, Drawing) or self.read.size is not None

    def as_written(self, size: Size) -> Labels:
        """The labels with every box that their file has, and with no map of pixels."""
        labels = self.read(size)
        objects = labels.objects
        if self.region_classes:
            objects = _around_regions(labels.class_map, self.region_classes, self.rotated)
        objects = _as_rectangles(objects) if self.rotated else dataclasses.replace(objects, corners=None)
        if self.keypoint_count:
            objects = _with_keypoints(objects, self.keypoint_count, size)
        return dataclasses.replace(labels, objects=objects, pixels=None)


def as_boxes(data: LabelledSet, rotated: bool | None = None) -> LabelledSet:
    """The data set with only the usable boxes of each image. By default they are `rotated` if its labels are."""
    region_classes = frozenset(() if data.category_ids else data.object_ids)
    if region_classes:
        data.findings.notes.append(
            "The masks do not tell objects apart, so each connected region of a class gets one box. "
            "Objects that touch share it."
        )
    rotated = data.rotated if rotated is None else rotated
    return dataclasses.replace(_read_as(data, region_classes=region_classes, rotated=rotated), rotated=rotated)


def as_keypoints(data: LabelledSet) -> LabelledSet:
    """A data set that has skeletons, with only the usable boxes of each image, and keypoints for all of them."""
    count = max(len(skeleton.names) for skeleton in data.skeletons.values())
    return dataclasses.replace(_read_as(data, keypoint_count=count), rotated=False)


def _read_as(data: LabelledSet, **how: Any) -> LabelledSet:
    images = [dataclasses.replace(image, labels_for=Boxed(image.labels_for, **how)) for image in data.images]
    return dataclasses.replace(data, images=images, category_ids=data.object_ids)


def _as_rectangles(objects: Objects) -> Objects:
    corners = np.full((len(objects), 4, 2), np.nan) if objects.corners is None else objects.corners.astype(float)
    for at in np.flatnonzero(~polygons.are_rectangles(corners)).tolist():
        corners[at] = rectangle_of(objects[at])
    return dataclasses.replace(objects, corners=corners, xyxy=rectangles.around(corners))


def rectangle_of(item: Object) -> np.ndarray:
    """The smallest rectangle [4, 2] around an object's corners, or else its region, or else its box."""
    if item.corners is not None:
        return polygons.smallest_rectangle(item.corners)
    if item.polygons:
        return polygons.smallest_rectangle(np.concatenate(item.polygons))
    if item.region and masks.area(item.rle):
        patch, *corner = masks.patch(item.rle)
        return polygons.rectangle_around(patch) + corner
    return polygons.rectangle(item.xyxy[:2], item.xyxy[:2] + boxes.sides(item.xyxy))


def _with_keypoints(objects: Objects, count: int, size: Size) -> Objects:
    """Tools that write the bare extent of the points give one point, or a row of them, a flat box. That is replaced."""
    given = np.zeros((len(objects), count, 3)) if objects.keypoints is None else objects.keypoints
    is_labelled = given[..., 2] > UNLABELLED
    keypoints = np.where(is_labelled[..., None], given, 0)
    xyxy = objects.xyxy.copy()
    is_flat = np.abs(xyxy[:, 2:] - xyxy[:, :2]).min(axis=1) <= 1
    for at in np.flatnonzero(is_flat & is_labelled.any(axis=1)):
        xyxy[at] = box_around(keypoints[at], size)
    return dataclasses.replace(objects, xyxy=xyxy, keypoints=keypoints)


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
    corners: np.ndarray | None = None
    """[N, 4, 2] if the boxes are rotated."""
    keypoints: np.ndarray | None = None
    """[N, K, 3] if keypoints are needed."""

    @property
    def usable(self) -> np.ndarray:
        return ~(self.faults["empty"] | self.faults["outside"] | self.faults["doubled"])

    @property
    def inside(self) -> np.ndarray:
        """The part [N, 4] of each box that lies in the image."""
        return boxes.clipped(self.xyxy, (0, 0, *self.size))

    @property
    def areas(self) -> np.ndarray:
        """The area [N] of each box as a task gets it."""
        return boxes.areas(self.inside) if self.corners is None else _sides_of(self.corners).prod(axis=1)

    @property
    def rows(self) -> np.ndarray:
        """A row of numbers for each object, with all that a task learns from."""
        points = [each for each in (self.corners, self.keypoints) if each is not None]
        flat = [each.reshape(len(each), np.prod(each.shape[1:])) for each in points]
        return np.column_stack([self.class_id, self.crowd, self.inside, *flat])


def screen(objects: Objects, size: Size, read: Callable[[Size], Labels] | None = None) -> Screening:
    """Find the faults of each box. `read` is what gave the objects, and knows the convention of their file."""
    boxed = read if isinstance(read, Boxed) else None
    read = boxed.read if boxed else read
    found = Screening(
        size,
        objects.class_id,
        objects.xyxy,
        crowd=np.zeros(len(objects), bool) if objects.crowd is None else objects.crowd,
        faults={},
        convention=read.convention if isinstance(read, Drawing) else PIXEL_CORNERS,
        corners=objects.corners if boxed else None,
        keypoints=objects.keypoints if boxed and boxed.keypoint_count else None,
    )
    return dataclasses.replace(found, faults=_faults(found))


def _faults(found: Screening) -> dict[str, np.ndarray]:
    sides = boxes.sides(found.xyxy) if found.corners is None else _sides_of(found.corners)
    spans_a_pixel = sides.max(axis=1) >= 1 - _THINNEST
    empty = ~(np.isfinite(found.xyxy).all(axis=1) & (sides.min(axis=1) >= _THINNEST) & spans_a_pixel)
    outside = ~empty & (boxes.sides(found.inside).min(axis=1) < _THINNEST)
    overshooting = overshoots(found.xyxy, np.array(found.size)).any(axis=1)
    if found.corners is not None:
        reaching = ~empty & overshooting
        outside[reaching] |= ~shapely.intersects(
            shapely.polygons(found.corners[reaching]), shapely.box(0, 0, *found.size)
        )
    present = ~(empty | outside)
    first: dict[bytes, int] = {}
    rows = found.rows + 0.0  # adding 0 turns -0 into 0
    is_repeat = np.array([first.setdefault(row.tobytes(), at) != at for at, row in enumerate(rows)], bool)
    clipped = present & ~is_repeat & overshooting & (found.corners is None)
    return {"empty": empty, "outside": outside, "doubled": present & is_repeat, "clipped": clipped}


def _sides_of(corners: np.ndarray) -> np.ndarray:
    """The lengths [N, 2] of the sides of rectangles [N, 4, 2]."""
    return np.linalg.norm(np.diff(corners[:, :3], axis=1), axis=2)


def _around_regions(class_map: np.ndarray, classes: frozenset[int], rotated: bool) -> Objects:
    """A box for each connected region of each of `classes`. Pixels that meet at a corner are connected."""
    present = np.flatnonzero(np.bincount(class_map.ravel() - VOID)) + VOID
    rows = [np.zeros((0, 5))]
    turned = []
    for class_id in sorted(classes.intersection(present.tolist())):
        _, ids, stats, _ = cv2.connectedComponentsWithStats((class_map == class_id).view(np.uint8), connectivity=8)
        corners, sides = stats[1:, :2], stats[1:, 2:4]
        rows.append(np.column_stack([np.full(len(corners), class_id), corners, corners + sides]))
        for number, (x, y, width, height) in enumerate(stats[1:, :4] if rotated else (), 1):
            turned.append(polygons.rectangle_around(ids[y : y + height, x : x + width] == number) + np.array([x, y]))
    table = np.concatenate(rows)
    return Objects(table[:, 0].astype(int), table[:, 1:], np.array(turned) if turned else None)
