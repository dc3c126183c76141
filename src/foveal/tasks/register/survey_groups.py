"""Scans that share a frame, with the links that hold them. Units are the survey's cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from foveal.clouds import geometry, pose_graph
from foveal.tasks.register.survey_pairs import Estimate, Link, Pair, Pairs, ordered

_NEIGHBOURS, _NEAREST = 6, 16
"""A scan is linked with up to so many others at a time, which are picked from those whose middles are nearest."""
_LEAST_NEARNESS = 0.12
_MOST_LINKS_IN_A_MERGE = 24
_LONGEST_SLIDE = 4.0
"""A link that ICP took farther than this from its guess is another pose, and does not confirm the guess."""
_TOLERANCES = (3.0, 1.5, 1.5)
_SCANS_AROUND = 3


@dataclass(eq=False)
class Group:
    poses: dict[int, np.ndarray]
    links: dict[Pair, Link] = field(default_factory=dict)
    bridges: list[Estimate] = field(default_factory=list)
    """The estimates along which the merges were made, each with the merge's confidence. They are a spanning tree."""

    @classmethod
    def of(cls, scan: int) -> "Group":
        return cls({scan: np.eye(4)})

    def between(self, source: int, target: int) -> np.ndarray:
        return np.linalg.inv(self.poses[target]) @ self.poses[source]

    def motion_onto(self, other: "Group", estimate: Estimate) -> np.ndarray:
        """The transform into the other group's frame, by an estimate from a scan of this one to one of that."""
        return other.poses[estimate.target] @ estimate.transform @ np.linalg.inv(self.poses[estimate.source])

    def around(self, scan: int, place: np.ndarray) -> dict[int, np.ndarray]:
        """The poses, in a scan's own frame, of itself and of the few whose middles are nearest to a place in it."""
        place = geometry.moved(place[None], self.poses[scan])[0]
        nearest = sorted(self.poses, key=lambda at: np.linalg.norm(self.poses[at][:3, 3] - place))[:_SCANS_AROUND]
        return {at: self.between(at, scan) for at in (scan, *nearest)}

    def optimise(self, tolerances: Sequence[float]) -> dict[Pair, float]:
        """Move the poses to agree best with the links, and return how far each link's surfaces are left apart."""
        rows = {scan: row for row, scan in enumerate(self.poses)}
        edges = [link.constraint.between(rows[source], rows[target]) for (source, target), link in self.links.items()]
        poses, lifts = pose_graph.optimised(np.array(list(self.poses.values())), edges, tolerances)
        self.poses = dict(zip(rows, poses, strict=True))
        return dict(zip(self.links, lifts.tolist(), strict=True))

    def confidences(self, root: int) -> dict[int, float]:
        """For each scan, the weakest merge between it and the root."""
        found = {root: 1.0}
        while len(found) < len(self.poses):
            for a, b, _, confidence in self.bridges:
                if (a in found) != (b in found):
                    known, new = (a, b) if a in found else (b, a)
                    found[new] = min(found[known], confidence)
        return found

    def meeting(self, pairs: Pairs, scans: Iterable[int], others: Sequence[int]) -> list[Pair]:
        """Each of `scans` with those of `others` that its pose lays most of it on. The nearest pairs come first."""
        middles = geometry.tree_of(np.array([self.poses[at][:3, 3] for at in others]))
        nearness = {}
        for scan in scans:
            nearest = np.atleast_1d(middles.query(self.poses[scan][:3, 3], min(_NEAREST, len(others)))[1])
            partners = [others[row] for row in nearest if others[row] != scan]
            shares = {other: pairs.nearness(scan, other, self.between(scan, other)) for other in partners}
            for other in sorted(partners, key=lambda at: -shares[at])[:_NEIGHBOURS]:
                if shares[other] >= _LEAST_NEARNESS:
                    nearness[ordered(scan, other)] = shares[other]
        return sorted(nearness, key=lambda pair: -nearness[pair])

    def fitting(self, pairs: Pairs, which: Iterable[Pair]) -> dict[Pair, Link]:
        """The links of those pairs whose scans fit each other near where the group has them."""
        guesses = ((pair, self.between(*pair)) for pair in which)
        return {
            pair: link
            for pair, guess in guesses
            if (link := pairs.link(*pair, guess))
            and link.is_clean
            and link.distance_to(guess) < _LONGEST_SLIDE * pairs.zoom(*pair)
        }


def laid_together(pairs: Pairs, own: Group, other: Group, bridge: Estimate) -> tuple[Group, list[Pair]]:
    """Two groups in one frame, by an estimate from a scan of `own` to one of `other`, and the pairs that meet."""
    motion = own.motion_onto(other, bridge)
    poses = other.poses | {at: motion @ pose for at, pose in own.poses.items()}
    group = Group(poses, other.links | own.links, [*other.bridges, *own.bridges, bridge])
    smaller, larger = sorted((own, other), key=lambda each: len(each.poses))
    return group, group.meeting(pairs, smaller.poses, list(larger.poses))


def merged(pairs: Pairs, own: Group, other: Group, bridge: Estimate) -> Group:
    """Two groups as one, with links between the scans that meet."""
    group, meeting = laid_together(pairs, own, other, bridge)
    pair = ordered(bridge.source, bridge.target)
    links = group.fitting(pairs, [*meeting[:_MOST_LINKS_IN_A_MERGE], pair])
    group.links |= links or {pair: pairs.fixed_link(*pair, group.between(*pair))}
    group.optimise(_TOLERANCES)
    return group
