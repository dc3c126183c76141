"""The labels of one image. Readers, predictors, metrics and writers all take or give this one value.

Positions are x, y in pixels of the image as displayed.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from foveal.labels import masks
from foveal.labels.masks import Rle, Size

VOID = -1
"""The class of a pixel that no one labelled."""
UNLABELLED, HIDDEN, VISIBLE = range(3)
"""COCO's visibility of a keypoint."""
BACKGROUND = "background"
LEAST_FAMILIARITY = 0.5
"""A classifier marks an image as unfamiliar below it."""
THRESHOLD_DIGITS = 3
"""The threshold of a class has this many decimals."""
JOINER = "|"
"""What stands between the labels of an image that has several, where they are written as one text."""


@dataclass(frozen=True, eq=False)
class Region:
    """A part of an image, given as polygons or as a mask. Polygons are filled only when `rle` is asked for."""

    size: Size
    polygons: tuple[np.ndarray, ...] = ()
    """The vertices [N, 2] of each part. The region is their union."""
    given_rle: Rle | None = None

    @classmethod
    def of_rle(cls, rle: Rle) -> Self:
        height, width = rle["size"]
        return cls((width, height), given_rle=rle)

    @functools.cached_property
    def rle(self) -> Rle:
        return self.given_rle or masks.from_polygons(self.polygons, self.size)

    @property
    def xyxy(self) -> np.ndarray:
        """The smallest box [4] that holds its pixels."""
        left, top, width, height = masks.box_xywh(self.rle)
        return np.array([left, top, left + width, top + height], float)


@dataclass(frozen=True)
class Skeleton:
    """The keypoints that the objects of a class have."""

    names: tuple[str, ...]
    edges: tuple[tuple[int, int], ...] = ()
    """The pairs of keypoints that a line joins, as indices into `names`."""
    mirrored: tuple[int, ...] | None = None
    """For each keypoint, the one that it becomes in a mirror, if the label file says so."""

    @classmethod
    def numbered(cls, count: int) -> Self:
        """Keypoints that their file does not name are called 1, 2 and so on."""
        return cls(tuple(map(str, range(1, count + 1))))


@dataclass(frozen=True, eq=False)
class Object:
    """One row of `Objects`."""

    class_id: int
    xyxy: np.ndarray
    corners: np.ndarray | None = None
    region: Region | None = None
    keypoints: np.ndarray | None = None
    score: float | None = None
    crowd: bool = False
    track_id: int | None = None
    entries: tuple[int, ...] = ()
    layer: int = 0
    keypoint_score: np.ndarray | None = None

    @classmethod
    def of_region(cls, class_id: int, region: Region, **others: Any) -> Self:
        return cls(class_id, region.xyxy, region=region, **others)

    @classmethod
    def of_rle(cls, class_id: int, rle: Rle, **others: Any) -> Self:
        return cls.of_region(class_id, Region.of_rle(rle), **others)

    @property
    def rle(self) -> Rle:
        """The mask of an object that has a region."""
        assert self.region, "a task that needs masks is given only objects that have them"
        return self.region.rle

    @property
    def polygons(self) -> tuple[np.ndarray, ...]:
        """The parts of its region, if that was given as polygons."""
        return self.region.polygons if self.region else ()


@dataclass(frozen=True, eq=False)
class Objects:
    """N objects, as columns. A column is None if no object has it, and holds NaN or None for one that lacks it."""

    class_id: np.ndarray
    """[N] indices into the classes of the data set or of the model."""
    xyxy: np.ndarray
    """[N, 4] of left, top, right and bottom."""
    corners: np.ndarray | None = None
    """[N, 4, 2] of a rotated box, in order around it. `xyxy` is then the upright box around them."""
    regions: Sequence[Region | None] | None = None
    keypoints: np.ndarray | None = None
    """[N, K, 3] of x, y and COCO's visibility: 0 for not labelled, 1 for hidden and 2 for visible.

    K is the length of the longest skeleton. A class with a shorter one ends in keypoints that are not labelled.
    """
    score: np.ndarray | None = None
    """[N] from 0 to 1. Only predictions have it."""
    crowd: np.ndarray | None = None
    """[N] of bool: the row covers many objects that were not told apart."""
    track_id: np.ndarray | None = None
    """[N], the same for one object in every frame, or -1."""
    entries: Sequence[tuple[int, ...]] | None = None
    """For each object, the positions that it was read from among the label file's entries for the image."""
    layer: np.ndarray | None = None
    """[N]. Where masks overlap, the higher layer shows, and within a layer the smaller object."""
    keypoint_score: np.ndarray | None = None
    """[N, K] from 0 to 1: how sure a prediction is that each keypoint shows, and at that place."""

    @classmethod
    def of(cls, rows: Iterable[Object]) -> Self:
        rows = list(rows)
        regions = [each.region for each in rows]
        crowd = np.array([each.crowd for each in rows])
        entries = [each.entries for each in rows]
        layer = np.array([each.layer for each in rows])
        return cls(
            class_id=np.array([each.class_id for each in rows], int),
            xyxy=np.array([each.xyxy for each in rows], float).reshape(-1, 4),
            corners=_column([each.corners for each in rows], np.nan),
            regions=regions if any(regions) else None,
            keypoints=_column([each.keypoints for each in rows], np.nan),
            score=_column([each.score for each in rows], np.nan),
            crowd=crowd if crowd.any() else None,
            track_id=_column([each.track_id for each in rows], -1),
            entries=entries if any(entries) else None,
            layer=layer if layer.any() else None,
            keypoint_score=_column([each.keypoint_score for each in rows], np.nan),
        )

    def __len__(self) -> int:
        return len(self.class_id)

    def __iter__(self) -> Iterator[Object]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, at: int) -> Object:
        score = _cell(self.score, at)
        return Object(
            class_id=int(self.class_id[at]),
            xyxy=self.xyxy[at],
            corners=_cell(self.corners, at),
            region=self.regions[at] if self.regions else None,
            keypoints=_cell(self.keypoints, at),
            score=None if score is None else float(score),
            crowd=self.crowd is not None and bool(self.crowd[at]),
            track_id=None if self.track_id is None or self.track_id[at] < 0 else int(self.track_id[at]),
            entries=self.entries[at] if self.entries else (),
            layer=0 if self.layer is None else int(self.layer[at]),
            keypoint_score=_cell(self.keypoint_score, at),
        )

    def taken(self, rows: np.ndarray) -> "Objects":
        """The objects that an array of indices or of bool picks."""
        indices = np.arange(len(self))[rows]

        def picked(column: Any) -> Any:
            return column[indices] if isinstance(column, np.ndarray) else column and [column[at] for at in indices]

        return Objects(*(picked(getattr(self, each.name)) for each in fields(self)))

    def moved(self, scale: ArrayLike = 1, shift: ArrayLike = 0) -> "Objects":
        """The objects with every x, y at `position * scale + shift`, and without regions. A negative scale mirrors."""
        xyxy = np.sort(self.xyxy.reshape(-1, 2, 2) * scale + shift, axis=1).reshape(-1, 4)
        corners = None if self.corners is None else self.corners * scale + shift
        keypoints = self.keypoints
        if keypoints is not None:
            keypoints = np.dstack([keypoints[..., :2] * scale + shift, keypoints[..., 2]])
        return replace(self, xyxy=xyxy, corners=corners, keypoints=keypoints, regions=None)

    def without_crowds(self) -> "Objects":
        return self if self.crowd is None else replace(self.taken(~self.crowd), crowd=None)

    def scoring_at_least(self, score: float) -> "Objects":
        return self if self.score is None else self.taken(~(self.score < score))

    @property
    def rles(self) -> list[Rle]:
        """The mask of each object. All must have regions."""
        return [each.rle for each in self]


NO_OBJECTS = Objects(np.zeros(0, int), np.zeros((0, 4)))


@dataclass(frozen=True, eq=False)
class Labels:
    """The truth or a prediction. A task reads the fields that it needs."""

    size: Size
    """The width and height of the image as displayed."""
    classes: np.ndarray | None = None
    """[C] for the whole image: 1 for each class that it has, or a prediction's probabilities."""
    objects: Objects = NO_OBJECTS
    pixels: np.ndarray | None = None
    """[H, W] of each pixel's class or `VOID`, where that was given and does not follow from the objects."""
    void: tuple[Region, ...] = ()
    """Where there are no `pixels`, the parts of the image that no one labelled."""
    logits: np.ndarray | None = None
    """[C, h, w] over the whole image: the coarse scores that a prediction's pixels follow from."""
    empty_objects: int = 0
    """How many objects of the label file were left out because they cover no pixel of any class."""
    thresholds: np.ndarray | None = None
    """[C] in a prediction that may give several classes or none: the probability from which each is given."""
    familiarity: float = 1.0
    """How like its training images a classifier finds this one, from 0 to 1."""

    @property
    def predicted_classes(self) -> list[int]:
        """The classes that a prediction gives, in their order: the likeliest, or all that reach their `thresholds`."""
        assert self.classes is not None
        if self.thresholds is None:
            return [int(self.classes.argmax())]
        return np.flatnonzero(self.classes >= self.thresholds).tolist()

    @property
    def confidence(self) -> float:
        """The probability that the image has just the `predicted_classes`."""
        assert self.classes is not None
        if self.thresholds is None:  # familiarity has tempered these probabilities already
            return float(self.classes.max())
        return self.familiarity * float(
            np.where(self.classes >= self.thresholds, self.classes, 1 - self.classes).prod()
        )

    @property
    def is_unfamiliar(self) -> bool:
        return self.familiarity < LEAST_FAMILIARITY

    @functools.cached_property
    def class_map(self) -> np.ndarray:
        """[H, W] of each pixel's class: `pixels`, or else the objects' regions on class 0, with crowds as `VOID`."""
        if self.pixels is not None:
            return self.pixels
        ordered = back_to_front(each for each in self.objects if each.region)
        rles = [each.rle for each in ordered] + [each.rle for each in self.void]
        values = [VOID if each.crowd else each.class_id for each in ordered] + [VOID] * len(self.void)
        return masks.paint(rles, values, self.size).astype(np.int16)

    def without_empty_masks(self) -> Self:
        """These labels without the objects whose regions cover no pixel. It fills every polygon."""
        kept = Objects.of(each for each in self.objects if not each.region or masks.area(each.rle))
        return replace(self, objects=kept, empty_objects=self.empty_objects + len(self.objects) - len(kept))


def joined(names: Iterable[str]) -> str:
    """The labels of an image as one text, which is empty if it has none."""
    return JOINER.join(names)


def is_background(name: str) -> bool:
    return re.sub(r"[\W_]", "", name).casefold() in (BACKGROUND, "bg")


def back_to_front(objects: Iterable[Object]) -> list[Object]:
    """The order in which masks are painted: by layer, and then the largest first, so that a cup shows on its table."""
    return sorted(objects, key=lambda each: (each.layer, -masks.area(each.rle) if each.region else 0))


def _column(cells: list[Any], missing: float) -> np.ndarray | None:
    if (given := next((cell for cell in cells if cell is not None), None)) is None:
        return None
    return np.array([np.full(np.shape(given), missing) if cell is None else cell for cell in cells])


def _cell(column: np.ndarray | None, at: int) -> Any:
    return None if column is None or np.isnan(column[at]).all() else column[at]
