"""The skeletons of a project of keypoints.

An object stores each keypoint under the point's id, so no change of names or of their order moves a label. Classes
share the id of a point that they call alike, so an object that is relabelled keeps it.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from foveal.labels.labels import Skeleton

Point = tuple[str | None, str]
"""The id of a point, if it has one yet, and its name."""


@dataclass(frozen=True)
class StoredSkeleton:
    points: dict[str, str] = field(default_factory=dict)
    """The name of each point by its id, in their order."""
    edges: Sequence[Sequence[str]] = ()
    """Pairs of ids."""
    opposites: dict[str, str] = field(default_factory=dict)
    """The id that each id becomes in a mirror, where a label file said so."""
    former: dict[str, str] = field(default_factory=dict)
    """The id by each name that a point had before an edit. The labels of a point that was removed are still stored."""
    revision: int = 0
    """How often it has been edited."""

    @property
    def ids(self) -> set[str]:
        """Those of its points, and of the points that it had."""
        return {*self.points, *self.former.values()}

    @property
    def skeleton(self) -> Skeleton:
        """A label file's mirror order holds only while it pairs up all the points."""
        positions = {point: at for at, point in enumerate(self.points)}
        is_paired = bool(self.points) and all(self.opposites.get(point) in positions for point in self.points)
        return Skeleton(
            tuple(self.points.values()),
            tuple((positions[one], positions[other]) for one, other in self.edges),
            tuple(positions[self.opposites[point]] for point in self.points) if is_paired else None,
        )

    def ids_of(self, given: Skeleton) -> list[str | None]:
        """The id of each point of a label file or a model, by its name or a former one.

        Points that are only numbered go by their order, if there are as many as here.
        """
        known = self.former | _by_name(self.points)
        if given.names == Skeleton.numbered(len(self.points)).names and not known.keys() >= set(given.names):
            return list(self.points)
        claimed = {point: name for point, name in self.points.items() if name in given.names}
        for name in given.names:
            if name in known:
                claimed.setdefault(known[name], name)
        return list(map(_by_name(claimed).get, given.names))

    def edited(self, points: Sequence[Point], edges: Iterable[Sequence[int]], others: Collection[Self]) -> Self:
        """The skeleton with these points, and edges between these positions. `others` are those of the other classes.

        A point with no id is the one that last had its name here, or else the one of that name in another class.
        """
        former = self.former | _by_name(self.points)
        shared = {name: point for other in others for point, name in other.points.items() if point not in self.ids}
        fresh = map(str, itertools.count(max([0, *(int(at) for each in (self, *others) for at in each.ids)]) + 1))
        ids = [point for point, _ in points]
        for at, (point, name) in enumerate(points):
            candidates = itertools.chain([former.get(name), shared.get(name)], fresh)
            ids[at] = point or next(each for each in candidates if each and each not in ids)
        named = {str(point): name for point, (_, name) in zip(ids, points, strict=True)}
        pairs = [[str(ids[at]) for at in ends] for ends in edges]
        return replace(self, points=named, edges=pairs, former=former, revision=self.revision + 1)

    def extended(self, given: Skeleton, others: Collection[Self]) -> Self:
        """The skeleton with the points of a label file that it never had, and their edges. The first has its pairs."""
        found = self.ids_of(given)
        if all(found):
            return self
        new = [(None, name) for point, name in zip(found, given.names, strict=True) if not point]
        longer = self.edited([*self.points.items(), *new], self.skeleton.edges, others)
        ids = [str(point) for point in longer.ids_of(given)]
        added = [[ids[one], ids[other]] for one, other in given.edges if not (found[one] and found[other])]
        edges = [*longer.edges, *(ends for ends in added if longer.points.keys() >= set(ends))]
        opposites = {ids[at]: ids[other] for at, other in enumerate(given.mirrored or ())}
        return replace(longer, edges=edges, opposites=self.opposites | opposites)


def _by_name(points: dict[str, str]) -> dict[str, str]:
    return {name: point for point, name in points.items()}
