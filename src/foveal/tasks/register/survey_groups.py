"""From the transforms of pairs to groups of scans that share a frame. Units are the survey's cells.

Groups merge along the most confident pair first, as in Kruskal's algorithm. So a doubtful pair comes up when the groups
at its ends are large, and is judged by all the scans that it would lay on each other.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foveal.base.grouping import grouped
from foveal.clouds import geometry, pose_graph
from foveal.tasks.register.confidence import TRUSTED, odds_not_crossing
from foveal.tasks.register.survey_pairs import Link, Pairs, scaled
from foveal.tasks.register.survey_merges import DEBUG, Proposal, best_merge

NEIGHBOURS = 6
"""A scan is linked with up to so many others at a time."""
_NEAREST = 16
"""They are picked from those whose middles are nearest."""
_LEAST_NEARNESS = 0.12
_MOST_LINKS_IN_A_MERGE = 24
_SURE = 0.9
_SCANS_AROUND = 8
_KEPT_UNIONS = 32
SAME_POSE = 6.0
"""Two transforms agree if they put a scan this near to the same place."""
_LONGEST_SLIDE = 4.0
"""A link that ICP took farther than this from its guess is another pose, and does not confirm the guess."""
_TOLERANCES = (3.0, 1.5, 1.0)
MERGED: list = []


Pair = tuple[int, int]
"""A source and a target."""


class Estimate(NamedTuple):
    """The network's transform for a pair."""

    transform: np.ndarray
    confidence: float


Estimates = Mapping[Pair, Estimate]


@dataclass(eq=False)
class Group:
    poses: dict[int, np.ndarray]
    links: dict[Pair, Link] = field(default_factory=dict)
    bridges: list[tuple[int, int, float]] = field(default_factory=list)
    """The pair along which each merge was made, and the confidence in it. They are a spanning tree."""

    def between(self, source: int, target: int) -> np.ndarray:
        return np.linalg.inv(self.poses[target]) @ self.poses[source]

    def around(self, scan: int, incoming: np.ndarray) -> dict[int, np.ndarray]:
        """The poses in a scan's frame of itself and of the few nearest to where `incoming` brings another's middle."""
        place = (self.poses[scan] @ incoming)[:3, 3]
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
            for a, b, confidence in self.bridges:
                if (a in found) != (b in found):
                    known, new = (a, b) if a in found else (b, a)
                    found[new] = min(found[known], confidence)
        return found


class _Verdict(NamedTuple):
    """How two groups would merge, as the transform between the scans of one pair."""

    confidence: float
    pair: Pair
    transform: np.ndarray


class Assembler:
    """Builds the groups anew from all estimates so far. It remembers its verdicts, so that doing so again is cheap."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._union = functools.lru_cache(_KEPT_UNIONS)(lambda group, zoom: pairs.union(group.poses, zoom))

    def groups(self, estimates: Estimates, has_time: Callable[[], bool]) -> list[Group]:
        """All scans in groups, the largest first."""
        groups = {at: Group({at: np.eye(4)}) for at in range(len(self._pairs.scans))}

        def merge(verdict: _Verdict) -> None:
            source, target = verdict.pair
            merged = self._merged(groups[source], groups[target], verdict)
            groups.update(dict.fromkeys(merged.poses, merged))

        for source, target in sorted(estimates, key=lambda pair: (-estimates[pair].confidence, pair)):
            own, other, estimate = groups[source], groups[target], estimates[source, target]
            if own is not other and estimate.confidence > _SURE:
                verdict = self._on_one_pair(own, other, (source, target), estimate)
                if verdict.confidence > _SURE:
                    merge(verdict)
        while True:
            crossing = (pair for pair in sorted(estimates) if groups[pair[0]] is not groups[pair[1]])
            between = grouped(crossing, lambda pair: frozenset(groups[at] for at in pair))
            verdicts = [
                self._on_all_pairs(groups, {pair: estimates[pair] for pair in each}, has_time)
                for each in between.values()
            ]
            best = max(filter(None, verdicts), key=lambda each: each.confidence, default=None)
            if not best or best.confidence <= TRUSTED:
                return sorted(dict.fromkeys(groups.values()), key=lambda group: -len(group.poses))
            merge(best)

    def _on_one_pair(self, own: Group, other: Group, pair: Pair, estimate: Estimate) -> _Verdict:
        """Judge a sure estimate by the scans around it alone, which costs the same in a survey of any size."""
        source, target = pair
        around = own.around(source, np.linalg.inv(estimate.transform)), other.around(target, estimate.transform)
        key = pair, *map(frozenset, around)
        if key not in self._verdicts:
            zoom = self._pairs.zoom(*pair)
            proposal = Proposal(scaled(estimate.transform, 1 / zoom), estimate.confidence, np.zeros((1, 3)))
            unions = (self._pairs.union(poses, zoom) for poses in around)
            found = best_merge(*unions, [proposal], may_be_symmetric=False)
            DEBUG[-1] |= dict(pair=pair, sizes=(len(own.poses), len(other.poses)), pc=round(estimate.confidence, 2))
            self._verdicts[key] = _Verdict(found.confidence, pair, scaled(found.motion, zoom))
        return self._verdicts[key]

    def _on_all_pairs(self, groups: Mapping[int, Group], estimates: Estimates, has_time: Callable[[], bool]) -> _Verdict | None:
        """Judge two groups by all the estimates between them, however doubtful each is."""
        own, other = sorted((groups[at] for at in next(iter(estimates))), key=lambda group: len(group.poses))
        key = frozenset(own.poses), frozenset(other.poses), len(estimates)
        if key not in self._verdicts and has_time():
            zoom = max(self._pairs.zoom(*own.poses), self._pairs.zoom(*other.poses))
            ends, proposals = [], []
            for (source, target), (transform, confidence) in estimates.items():
                if source not in own.poses:
                    source, target, transform = target, source, np.linalg.inv(transform)
                motion = other.poses[target] @ transform @ np.linalg.inv(own.poses[source])
                sketch = geometry.moved(self._pairs.sketches[source][::8], own.poses[source]) / zoom
                ends.append((source, target))
                proposals.append(Proposal(scaled(motion, 1 / zoom), confidence, sketch))
            found = best_merge(self._union(own, zoom), self._union(other, zoom), proposals, may_be_symmetric=True)
            source, target = ends[found.proposal]
            transform = np.linalg.inv(other.poses[target]) @ scaled(found.motion, zoom) @ own.poses[source]
            DEBUG[-1] |= dict(pair=(source, target), sizes=(len(own.poses), len(other.poses)), pc=round(proposals[found.proposal].confidence, 2))
            self._verdicts[key] = _Verdict(found.confidence, (source, target), transform)
        return self._verdicts.get(key)

    def _merged(self, own: Group, other: Group, verdict: _Verdict) -> Group:
        """The two groups as one, with links between the scans that meet."""
        pairs = self._pairs
        source, target = verdict.pair
        motion = other.poses[target] @ verdict.transform @ np.linalg.inv(own.poses[source])
        group = Group(other.poses | {at: motion @ pose for at, pose in own.poses.items()}, other.links | own.links)
        smaller, larger = sorted((own, other), key=lambda each: len(each.poses))
        met = meeting(pairs, group, smaller.poses, list(larger.poses))[:_MOST_LINKS_IN_A_MERGE]
        bridge = max(source, target), min(source, target)
        links = confirming(pairs, group, linked(pairs, group, [*met, bridge]))
        group.links |= links or {bridge: pairs.fixed_link(*bridge, group.between(*bridge))}
        group.bridges = [*own.bridges, *other.bridges, (source, target, verdict.confidence)]
        group.optimise(_TOLERANCES)
        MERGED.append(verdict)
        return group


def meeting(pairs: Pairs, group: Group, scans: Iterable[int], others: Sequence[int]) -> list[Pair]:
    """Each of `scans` with those of `others` that its pose lays most of it on. The nearest pairs come first."""
    middles = geometry.tree_of(np.array([group.poses[at][:3, 3] for at in others]))
    nearness = {}
    for scan in scans:
        nearest = np.atleast_1d(middles.query(group.poses[scan][:3, 3], min(_NEAREST, len(others)))[1])
        partners = [others[row] for row in nearest if others[row] != scan]
        shares = {other: pairs.nearness(scan, other, group.between(scan, other)) for other in partners}
        for other in sorted(partners, key=lambda at: -shares[at])[:NEIGHBOURS]:
            if shares[other] >= _LEAST_NEARNESS:
                nearness[max(scan, other), min(scan, other)] = shares[other]
    return sorted(nearness, key=lambda pair: -nearness[pair])


def linked(pairs: Pairs, group: Group, which: Iterable[Pair]) -> dict[Pair, Link]:
    return {pair: link for pair in which if (link := pairs.link(*pair, group.between(*pair)))}


def confirming(pairs: Pairs, group: Group, links: Mapping[Pair, Link]) -> dict[Pair, Link]:
    """The links whose scans fit each other near where the group has them."""
    return {
        pair: link
        for pair, link in links.items()
        if odds_not_crossing(link.clash.crossing) > 1
        and link.distance_to(group.between(*pair)) < _LONGEST_SLIDE * pairs.zoom(*pair)
    }
