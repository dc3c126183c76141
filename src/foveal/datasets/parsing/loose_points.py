"""Points that were drawn one at a time, as in LabelMe, and the objects whose keypoints they are.

A point belongs to the shape of its group, or else to the shape that holds it. Points with no such shape are an object
of their own: one for each group, or one for the image.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from foveal.base.folders import natural_key
from foveal.base.grouping import grouped
from foveal.datasets import Need
from foveal.datasets.parsing.drawn import MALFORMED_BOXES, Drawing, Shape, is_class
from foveal.datasets.parsing.keypoints import Keypoint, Skeletons
from foveal.datasets.parsing.source import Source
from foveal.labels.labels import UNLABELLED, Skeleton
from foveal.labels.polygons import extent

CLASS_OF_POINTS = "object"
_SLACK = 0.1
"""A point that no shape holds may miss its own by this share of that shape's longer side."""
_MOSTLY = 0.8
"""Unasked, points are taken for keypoints if this share of them is in objects that look as poses do."""
_AMBIGUOUS = "Points that could be of several objects, or of none, are skipped; give them their object's group id"


class Point(NamedTuple):
    name: str
    keypoint: Keypoint
    group: str | None = None
    entries: tuple[int, ...] = ()
    """Its position in its file, if that lists shapes in the order of drawing."""


class Sheet(NamedTuple):
    """An image's shapes, and apart from them its points."""

    drawing: Drawing
    points: list[Point]


@dataclass
class _Sorting:
    """Where the points of an image belong."""

    owned: dict[int, list[Point]] = field(default_factory=dict)
    """The points of shapes, by the shapes' positions."""
    loose: list[list[Point]] = field(default_factory=list)
    unplaced: list[Point] = field(default_factory=list)


def points_of(label: str, keypoints: np.ndarray, group: str | None, position: int) -> list[Point]:
    """The points of one shape. Several [K, 3] are numbered, and belong together."""
    if len(keypoints) == 1:
        return [Point(label, tuple(keypoints[0]), group, (position,))]
    key = group or f"shape {position}"
    return [Point(f"{label} {at}", tuple(each), key, (position,)) for at, each in enumerate(keypoints, 1)]


def as_keypoints(
    source: Source, sheets: Sequence[Sheet], order: Sequence[str], skeletons: Skeletons
) -> list[Drawing] | None:
    """The drawings with their points as keypoints, unless the points are not that. `skeletons` gains their names.

    Names are in the `order` that the project declares, and then in natural order.
    """
    if source.needs_masks or not any(sheet.points for sheet in sheets):
        return None
    sortings = _sorted(sheets)
    if source.need is not Need.KEYPOINTS and not _look_like_poses(sheets, sortings):
        return None
    drawings, objects = [], []
    for (drawing, _), sorting in zip(sheets, sortings, strict=True):
        shapes = [replace(shape) for shape in drawing.shapes]
        objects += [(shapes[at], own) for at, own in sorting.owned.items()]
        where = drawing.image_name or source.name(drawing.path)
        for own in sorting.loose:
            shapes.append(shape := Shape(CLASS_OF_POINTS, where=where))
            if twice := _repeated(own):
                source.warn(MALFORMED_BOXES, f"{where} (it has several {twice[0]}: give each object a group id)")
            else:
                objects.append((shape, own))
        source.warn(_AMBIGUOUS, *(f"{point.name} in {where}" for point in sorting.unplaced))
        drawings.append(replace(drawing, shapes=shapes))

    ranks = {name: at for at, name in enumerate(order)}
    for label, pairs in grouped(objects, lambda pair: pair[0].label).items():
        names = sorted({point.name for _, own in pairs for point in own}, key=natural_key)
        names.sort(key=lambda name: ranks.get(name, len(ranks)))
        skeletons.by_label.setdefault(label, Skeleton(tuple(names)))
        for shape, own in pairs:
            shape.keypoints = skeletons.arranged(label, {point.name: point.keypoint for point in own})
            shape.entries += tuple(sorted({at for point in own for at in point.entries}))
    return drawings


def _look_like_poses(sheets: Sequence[Sheet], sortings: Sequence[_Sorting]) -> bool:
    """Whether points share groups with shapes of other names, or come several to an object among nothing but boxes."""
    shapes = [shape for sheet in sheets for shape in sheet.drawing.shapes]
    has_only_boxes = all(shape.is_rectangle or not shape.has_region for shape in shapes)
    fitting = 0
    for sheet, sorting in zip(sheets, sortings, strict=True):
        for at, own in sorting.owned.items():
            owner = sheet.drawing.shapes[at]
            is_tied = all(point.group and point.group == owner.group and point.name != owner.label for point in own)
            fitting += len(own) * (is_tied or (has_only_boxes and len(own) > 1))
        fitting += sum(len(own) for own in sorting.loose if has_only_boxes and len(own) > 1 and not _repeated(own))
    return fitting >= max(1, _MOSTLY * sum(len(_labelled(sheet.points)) for sheet in sheets))


def _sorted(sheets: Sequence[Sheet]) -> list[_Sorting]:
    choices = [[(point, _owners(point, sheet.drawing.shapes)) for point in _labelled(sheet.points)] for sheet in sheets]
    certain = {
        (sheet.drawing.shapes[owners[0]].label, point.name)
        for sheet, own in zip(sheets, choices, strict=True)
        for point, owners in own
        if len(owners) == 1
    }
    has_one_name = len({point.name for sheet in sheets for point in sheet.points}) == 1
    sortings = []
    for sheet, own in zip(sheets, choices, strict=True):
        shapes = sheet.drawing.shapes
        # A point in a person's box and in a chair's is of the class that has such points elsewhere.
        held = [
            (point, [at for at in owners if (shapes[at].label, point.name) in certain] or owners)
            for point, owners in own
            if owners
        ]
        sorting = _by_order(held, shapes) or _by_elimination(held)
        for group, points in grouped((point for point, owners in own if not owners), lambda each: each.group).items():
            if any(point.group == group for point, _ in held):
                sorting.unplaced += points
            else:
                sorting.loose += [[point] for point in points] if has_one_name else [points]
        sortings.append(sorting)
    return sortings


def _labelled(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if point.keypoint[2] != UNLABELLED]


def _repeated(points: Sequence[Point]) -> list[str]:
    return [name for name, count in Counter(point.name for point in points).items() if count > 1]


def _owners(point: Point, shapes: Sequence[Shape]) -> list[int]:
    """The positions of the shapes that a point may belong to."""
    objects = [at for at, shape in enumerate(shapes) if shape.has_place and is_class(shape.label)]
    of_group = [at for at in objects if point.group and shapes[at].group == point.group]
    if len(of_group) == 1:
        return of_group
    free = [at for at in objects if not (point.group and shapes[at].group)]
    misses = {at: _miss(point, shapes[at]) for at in of_group or free}
    reach = _SLACK if all(misses.values()) else 0
    return [at for at, miss in misses.items() if miss <= reach] or of_group


def _miss(point: Point, shape: Shape) -> float:
    """How far a point lies outside the box around a shape, as a share of that box's longer side."""
    outlines = shape.polygons if shape.box is None else [shape.box]
    if not outlines:
        return np.inf
    start, end = extent(np.concatenate(outlines))
    place = np.array(point.keypoint[:2])
    return float(np.abs(place - place.clip(start, end)).max() / max(*(end - start), 1))


def _by_order(held: list[tuple[Point, list[int]]], shapes: Sequence[Shape]) -> _Sorting | None:
    """Each point with the shape that was drawn last before it, if that fits all of them."""
    owned: dict[int, list[Point]] = {}
    for point, owners in held:
        before = [at for at, shape in enumerate(shapes) if () < shape.entries < point.entries]
        if not before or before[-1] not in owners:
            return None
        owned.setdefault(before[-1], []).append(point)
    return None if any(map(_repeated, owned.values())) else _Sorting(owned)


def _by_elimination(held: list[tuple[Point, list[int]]]) -> _Sorting:
    """Each point with the one shape that is left for it, since no object has two points of one name."""
    sorting = _Sorting()
    for rivals in grouped(held, lambda each: each[0].name).values():
        while sure := grouped((each for each in rivals if len(each[1]) == 1), lambda each: each[1][0]):
            for at, ((point, _), *others) in sure.items():
                if others:
                    sorting.unplaced += [point, *(each for each, _ in others)]
                else:
                    sorting.owned.setdefault(at, []).append(point)
            rivals = [(point, [at for at in own if at not in sure]) for point, own in rivals if len(own) != 1]
        sorting.unplaced += [point for point, _ in rivals]
    return sorting
