"""An image's `Labels` as the objects that the annotator stores and its page edits."""

from collections.abc import Collection, Sequence
from typing import Any

import cv2
import numpy as np

from foveal.datasets.export import covered, same_place, unturned
from foveal.datasets.parsing.keypoints import box_around
from foveal.labels import boxes, masks, polygons
from foveal.labels.labels import UNLABELLED, VOID, Labels, Object

Fields = dict[str, Any]
"""The keys of a stored object but `id` and `accepted`.

Its class is still an index of the labels' own classes, and its keypoints go by their positions in the labels' skeleton.
"""
PointIds = dict[int, list[str | None]]
"""By the store's id of a class, its id of each point of a label file or a model, if it has one."""

_DIGITS = 6
"""A box is rounded to this many places, so that one that was given in fractions of the image has whole sides."""


def objects_in(labels: Labels, task: str, classes: Collection[int]) -> list[Fields]:
    """The objects of a project of `task`. `classes` are the indices of those that are no background."""
    if task == "classify":
        assert labels.classes is not None
        return [{"class": at} for at in np.flatnonzero(labels.classes).tolist() if at in classes]
    if task == "segment":
        regions = masks.from_ids(labels.class_map).items()
        return [{"class": at, "mask": rle} for at, rle in regions if at == VOID or at in classes]
    if task in ("detect", "keypoints"):
        boxed = [(each, fields) for each in labels.objects if min((fields := _box(each, labels.size))["box"][2:]) > 0]
        return [fields | {"keypoints": _keypoints(each)} if task == "keypoints" else fields for each, fields in boxed]
    return [_outline(each) for each in [*labels.objects, *_other_regions(labels, classes)]]


def _other_regions(labels: Labels, classes: Collection[int]) -> list[Object]:
    """What the objects leave: regions of a class, and void ones, which may lie over an object."""
    if labels.pixels is None and not labels.void:
        return []
    objects = list(labels.objects)
    crowded = covered([each for each in objects if each.crowd], labels.size)  # a crowd is void by itself
    is_taken = np.where(labels.class_map == VOID, crowded, covered(objects, labels.size))
    regions = masks.from_ids(np.where(is_taken, VOID - 1, labels.class_map)).items()
    return [Object.of_rle(at, rle, crowd=at == VOID) for at, rle in regions if at == VOID or at in classes]


def _box(item: Object, size: masks.Size) -> Fields:
    if item.corners is not None and polygons.are_turned(item.corners):
        *box, angle = np.round(unturned(item.corners.astype(float)), _DIGITS).tolist()
        return _fields(item, box=box, angle=angle)
    corner, opposite = boxes.clipped(item.xyxy.astype(float), (0, 0, *size)).reshape(2, 2)
    return _fields(item, box=np.concatenate([corner, opposite - corner]).round(_DIGITS).tolist())


def _keypoints(item: Object) -> dict[int, list[float]]:
    points = [] if item.keypoints is None else item.keypoints.astype(float).round(_DIGITS).tolist()
    return {at: [x, y, int(seen)] for at, (x, y, seen) in enumerate(points) if seen > UNLABELLED}


def with_point_ids(fields: Fields, ids: Sequence[str | None], size: masks.Size, follows: bool = False) -> Fields:
    """An object whose keypoints go by the `ids` of their positions. Those that have no id are left out.

    A box that was only made from the points goes, so that it follows them. With `follows`, any box does.
    """
    if not (given := fields.get("keypoints")):
        return fields
    points = {point: given[at] for at, point in enumerate(ids) if point and at in given}
    xyxy = np.reshape(fields["box"], (2, 2)).cumsum(axis=0).ravel()
    follows = bool(points) and (follows or same_place(xyxy, box_around(np.array([*given.values()]), size)))
    return {key: value for key, value in fields.items() if key != "box" or not follows} | {"keypoints": points}


def _outline(item: Object) -> Fields:
    if item.polygons:
        return _fields(item, parts=[part.tolist() for part in item.polygons])
    return _fields(item, parts=[part.tolist() for part in _traced(item.rle)], mask=item.rle)


def _fields(item: Object, **place: Any) -> Fields:
    optional = {"score": item.score, "crowd": item.crowd or None, "entries": list(item.entries) or None}
    return {"class": item.class_id, **place} | {name: value for name, value in optional.items() if value is not None}


def _traced(rle: masks.Rle) -> list[np.ndarray]:
    """A polygon for each part, within about a pixel of the mask, with holes reached by bridges."""
    patch, left, top = masks.patch(rle)
    count, numbers = cv2.connectedComponents(patch.astype(np.uint8))
    parts = []
    for number in range(1, count):
        rings = polygons.trace(numbers == number)
        thinned = [cv2.approxPolyDP(ring.astype(np.float32), 1.0, closed=True)[:, 0] for ring in rings]
        parts.append(polygons.bridge([new if len(new) > 2 else old for old, new in zip(rings, thinned, strict=True)]))
    return [part.astype(float) + np.array([left, top]) for part in parts]
