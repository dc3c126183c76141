"""What the parsers of keypoints share: one skeleton a class across files, and a box for an object that has none."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from foveal.datasets.parsing.documents import whole
from foveal.datasets.parsing.source import Source
from foveal.labels.labels import HIDDEN, UNLABELLED, VISIBLE, Skeleton
from foveal.labels.masks import Size
from foveal.labels.polygons import extent

Keypoint = tuple[float, float, float]
"""Its x, y and visibility."""
NO_KEYPOINT: Keypoint = (0, 0, UNLABELLED)
FARTHEST = 1e6
"""No coordinate is larger. Filling a polygon takes memory in proportion to its length, even outside the image."""
_MARGIN = 0.15
"""A body reaches past its outermost keypoints by about this share of the diagonal of their extent."""
_LEAST_MARGIN = 0.015
"""This share of the image's longer side leaves a single point a box that a detector can see."""


def box_around(keypoints: np.ndarray, size: Size) -> np.ndarray:
    """The box [4] of an object that has only keypoints [K, 3]: the extent of the labelled ones, and a margin."""
    start, end = extent(keypoints[keypoints[:, 2] > UNLABELLED, :2])
    margin = max(_MARGIN * float(np.hypot(*(end - start))), _LEAST_MARGIN * max(size), 1)
    return np.array([start - margin, end + margin]).clip(0, size).ravel()


def keypoints_of(values: Any) -> np.ndarray:
    """Keypoints [K, 3] from rows of x, y and any visibility. One that lacks a number is not labelled.

    Without visibilities, neither is a point at or before the origin. A visibility below 1 is a confidence.
    """
    values = np.array(values, float)
    values[~np.isfinite(values).all(axis=1)] = 0
    if (np.abs(values) >= FARTHEST).any():
        raise ValueError("a keypoint is far outside any image")
    visibility = values[:, 2].clip(min=0) if values.shape[1] == 3 else VISIBLE * (values > 0).any(axis=1)
    visibility = np.where(visibility < HIDDEN, VISIBLE * visibility.round(), visibility)
    if not np.isin(visibility, (UNLABELLED, HIDDEN, VISIBLE)).all():
        raise ValueError("the visibility of a keypoint should be 0, 1 or 2")
    return np.column_stack([values[:, :2], visibility])


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """The names of a skeleton's points, where one that is repeated gets a number: `leg` and `leg (2)`."""
    seen = Counter[str]()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return tuple(found)


def mirrored_by(source: Source, path: Path, listed: Any, count: int) -> tuple[int, ...] | None:
    """A file's `flip_idx` as `Skeleton.mirrored`, if it has one that pairs the points up."""
    if not listed:
        return None
    order = tuple(map(whole, listed))
    if sorted(order) == list(range(count)) and all(order[other] == at for at, other in enumerate(order)):
        return order
    source.warn(f"A `flip_idx` that does not swap pairs among the keypoints 0 to {count - 1} is not used", path)
    return None


class Skeletons:
    """The skeleton of each class. Files may list its points in any order, since those are matched by name."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.by_label: dict[str, Skeleton] = {}

    def declare(self, label: str, own: Skeleton, path: Path) -> None:
        """Take in the skeleton that a file gives a class. The first gives the order, and later points are appended."""
        first = self.by_label.setdefault(label, own)
        if first.names == own.names:
            self.by_label[label] = Skeleton(first.names, first.edges or own.edges, first.mirrored or own.mirrored)
            return
        odd = [name for name in first.names + own.names if (name in first.names) != (name in own.names)]
        difference = f"differs in {self._source.findings.some(odd)}" if odd else "has them in another order"
        self._source.warn(
            "Skeletons differ between files, so their keypoints are matched by name",
            f"{label} in {self._source.name(path)} {difference}",
        )
        names = tuple(dict.fromkeys(first.names + own.names))
        edges = tuple((names.index(own.names[one]), names.index(own.names[other])) for one, other in own.edges)
        self.by_label[label] = Skeleton(names, first.edges or edges, first.mirrored if names == first.names else None)

    def arranged(self, label: str, named: Mapping[str, Any]) -> np.ndarray:
        """Keypoints [K, 3] in the order of a class's skeleton, which gains any names that it lacks."""
        skeleton = self.by_label.get(label, Skeleton(()))
        if new := tuple(name for name in named if name not in skeleton.names):
            skeleton = self.by_label[label] = Skeleton(skeleton.names + new, skeleton.edges)
        return np.array([named.get(name, NO_KEYPOINT) for name in skeleton.names], float).reshape(-1, 3)
