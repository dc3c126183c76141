"""From the network's estimates for pairs to groups of scans. Units are the survey's cells.

Groups merge along the surest estimates first, as in Kruskal's algorithm. So a doubtful one comes up when the groups at
its ends are large, and is judged with each of them as one cloud. That shows more than a pair does: the overlap is
larger, and a wrong pose puts things where some other scan saw empty space.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from foveal.base.grouping import grouped
from foveal.clouds import geometry, icp, shapes
from foveal.clouds.shapes import TOUCHING, Contact, Shape
from foveal.tasks.register.confidence import TRUSTED, Overlap
from foveal.tasks.register.matching import FEW_POINTS
from foveal.tasks.register.survey_groups import Group, merged
from foveal.tasks.register.survey_pairs import Pair, Pairs, scaled

_SURE = 0.9
_RADII = (2.5, 1.5, 1.5)
_PROBES = 2000
_FINALISTS = 4
_SAME_MOTION = 10.0
"""Two estimates agree if they put a scan this near to one place. It is wide, since groups are a little bent."""
_ENOUGH = 27.5
"""With so much evidence the odds are even. It is 1 more than the fit to right and wrong merges of real scans gives."""
_CLEAR_LEAD = 2.0
"""In a bare room a wrong pose can lead its rivals by this much, since it overlaps more."""
_BY_CHANCE, _ORDER_WEIGHT = 0.2, 3.0
"""If more of the consecutive scans than this share fit each other, they are in order, and such pairs count more."""
_KEPT_UNIONS = 32


class Estimate(NamedTuple):
    """A transform from the source of a pair to its target."""

    source: int
    target: int
    transform: np.ndarray
    confidence: float

    @property
    def is_consecutive(self) -> bool:
        return abs(self.source - self.target) == 1

    def reversed(self) -> "Estimate":
        return Estimate(self.target, self.source, np.linalg.inv(self.transform), self.confidence)


class Assembly(NamedTuple):
    groups: list[Group]
    """All scans in groups, the largest first."""
    refused: list[Estimate]
    """For two of them, the best way to merge that is known. The likeliest come first."""


class _Seam(NamedTuple):
    """An estimate after ICP between the few scans around its ends, which a bend of the groups hardly affects."""

    transform: np.ndarray
    contact: Contact
    evidence: float


class Assembler:
    """Builds the groups anew from all estimates so far. It remembers its findings, so that doing so again is cheap."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._union = functools.lru_cache(_KEPT_UNIONS)(lambda group, zoom: pairs.union(group.poses, zoom))
        self._seams: dict[Hashable, _Seam] = {}
        self._rivals: dict[Hashable, float] = {}
        self._verdicts: dict[Hashable, Estimate] = {}
        self._order_weight = 0.0

    def assemble(self, estimates: Mapping[Pair, Estimate], has_time: Callable[[], bool]) -> Assembly:
        groups = {at: Group.of(at) for at in range(len(self._pairs.scans))}

        def merge(verdict: Estimate) -> None:
            source, target, transform, confidence = verdict
            group = merged(self._pairs, groups[source], groups[target], (source, target), transform, confidence)
            groups.update(dict.fromkeys(group.poses, group))

        consecutive = [each.confidence > TRUSTED for each in estimates.values() if each.is_consecutive]
        self._order_weight = _ORDER_WEIGHT * max(0, sum(consecutive) / len(groups) - _BY_CHANCE)
        ranked = sorted(estimates.values(), key=lambda each: (-each.confidence, each.source, each.target))
        for estimate in ranked:
            own, other = groups[estimate.source], groups[estimate.target]
            if own is not other and estimate.confidence > _SURE:
                verdict = self._by_its_seam(own, other, estimate)
                if verdict.confidence > _SURE:
                    merge(verdict)
        while True:
            across = (each for each in ranked if groups[each.source] is not groups[each.target])
            between = grouped(across, lambda each: frozenset((groups[each.source], groups[each.target])))
            found = (self._remembered(groups, each, has_time) for each in between.values())
            verdicts = sorted(filter(None, found), key=lambda each: -each.confidence)
            if not verdicts or verdicts[0].confidence <= TRUSTED:
                return Assembly(sorted(dict.fromkeys(groups.values()), key=lambda each: -len(each.poses)), verdicts)
            merge(verdicts[0])

    def _by_its_seam(self, own: Group, other: Group, estimate: Estimate) -> Estimate:
        """Judge a sure estimate by the scans around it alone, which costs the same in a survey of any size."""
        seam = self._seam(own, other, estimate)
        evidence = seam.evidence + _wide_evidence(seam.contact) + _votes(np.sqrt(estimate.confidence))
        return estimate._replace(transform=seam.transform, confidence=float(expit(evidence - _ENOUGH)))

    def _remembered(
        self, groups: Mapping[int, Group], estimates: list[Estimate], has_time: Callable[[], bool]
    ) -> Estimate | None:
        ends = groups[estimates[0].source], groups[estimates[0].target]
        key = frozenset(frozenset(group.poses) for group in ends), len(estimates)
        if key not in self._verdicts and has_time():
            own, other = sorted(ends, key=lambda group: len(group.poses))
            from_own = [each if each.source in own.poses else each.reversed() for each in estimates]
            self._verdicts[key] = self._by_all(own, other, from_own)
        return self._verdicts.get(key)

    def _by_all(self, own: Group, other: Group, estimates: list[Estimate]) -> Estimate:
        """Judge two groups by all the estimates from the one to the other, however doubtful each is."""
        pairs = self._pairs
        zoom = max(pairs.zoom(*own.poses), pairs.zoom(*other.poses))
        motions = np.array([other.poses[t] @ way @ np.linalg.inv(own.poses[s]) for s, t, way, _ in estimates])
        sketches = (geometry.moved(pairs.sketches[each.source][::8], own.poses[each.source]) for each in estimates)
        gaps = [geometry.moved(sketch, motions - motion) for sketch, motion in zip(sketches, motions, strict=True)]
        agree = np.array([np.square(each).sum(axis=2).mean(axis=1) < (_SAME_MOTION * zoom) ** 2 for each in gaps])
        votes = _votes(np.sqrt([each.confidence for each in estimates]) @ agree)
        votes += self._order_weight * (np.array([each.is_consecutive for each in estimates]) @ (1.5 * agree - 0.5))

        alone = [self._seam(Group.of(each.source), Group.of(each.target), each).evidence for each in estimates]
        finalists: list[int] = []
        for at in np.argsort(-votes - alone, kind="stable"):
            if len(finalists) < _FINALISTS and not agree[at, finalists].any():
                finalists.append(at)
        unions = self._union(own, zoom), self._union(other, zoom)
        _, contact = _settled(*unions, scaled(motions[finalists], 1 / zoom))
        wide = dict(zip(finalists, _wide_evidence(contact) + votes[finalists], strict=True))
        seams = {at: self._seam(own, other, estimates[at]) for at in finalists}
        log_odds = {at: seams[at].evidence + wide[at] - _ENOUGH for at in finalists}
        best = max(finalists, key=lambda at: log_odds[at])
        lead = log_odds.pop(best) - max([0, *log_odds.values()])
        if lead > 0:
            # Other estimates speak against a symmetric pose only by half, as they too prefer the larger overlap.
            backing = (votes[best] - _votes(np.sqrt(estimates[best].confidence))) / 2
            rival = self._rival(own, other, estimates[best])
            lead = min(lead, seams[best].evidence + backing - rival - _CLEAR_LEAD)
        return estimates[best]._replace(transform=seams[best].transform, confidence=float(expit(lead)))

    def _around(self, own: Group, other: Group, estimate: Estimate) -> tuple[Hashable, Callable[[], list[Shape]]]:
        """A key for the scans around the ends of an estimate, and a function that makes one cloud of each end's."""
        source, target, transform, _ = estimate
        ends = own.around(source, np.linalg.inv(transform)[:3, 3]), other.around(target, transform[:3, 3])
        zoom = self._pairs.zoom(source, target)
        return (source, target, *map(frozenset, ends)), lambda: [self._pairs.union(poses, zoom) for poses in ends]

    def _seam(self, own: Group, other: Group, estimate: Estimate) -> _Seam:
        key, clouds = self._around(own, other, estimate)
        if key not in self._seams:
            zoom = self._pairs.zoom(estimate.source, estimate.target)
            source, target = clouds()
            motions, contact = _settled(source, target, scaled(estimate.transform, 1 / zoom)[None])
            evidence = _seam_evidence(source, target, motions, contact)
            self._seams[key] = _Seam(scaled(motions[0], zoom), Contact(*np.array(contact)[:, 0]), evidence[0])
        return self._seams[key]

    def _rival(self, own: Group, other: Group, estimate: Estimate) -> float:
        """The most evidence for another pose at the estimate's seam, among those that its symmetries suggest."""
        key, clouds = self._around(own, other, estimate)
        if key not in self._rivals:
            best = scaled(self._seams[key].transform, 1 / self._pairs.zoom(estimate.source, estimate.target))
            source, target = clouds()
            overlap = Overlap(source, target, best)
            self._rivals[key] = -np.inf
            if rivals := [each for each in overlap.by_shape(best[None]) if overlap.is_rival(each)]:
                contact = _contact(source, target, np.array(rivals))
                self._rivals[key] = _seam_evidence(source, target, np.array(rivals), contact).max()
        return self._rivals[key]


def _settled(source: Shape, target: Shape, motions: np.ndarray) -> tuple[np.ndarray, Contact]:
    motions = shapes.settled(source, geometry.at_most(np.arange(len(source.points)), _PROBES), target, motions, _RADII)
    return motions, _contact(source, target, motions)


def _contact(source: Shape, target: Shape, motions: np.ndarray) -> Contact:
    ways = (source, target, motions), (target, source, np.linalg.inv(motions))
    return Contact(*np.mean([shapes.contact(*way, _PROBES)[0] for way in ways], axis=0))


# The three parts of a merge's log odds, with the weights of a logistic regression on merges of real scans.


def _seam_evidence(source: Shape, target: Shape, motions: np.ndarray, contact: Contact) -> np.ndarray:
    hovering = [icp.clash(source.surface, target.surface, each, TOUCHING, _PROBES).hovering for each in motions]
    return 1.55 * np.log(contact.holding + FEW_POINTS) - 3.15 * np.log(np.add(hovering, 0.02))


def _wide_evidence(contact: Contact) -> np.ndarray:
    lying = contact.lying + FEW_POINTS
    return -0.65 * np.log(contact.seen_through / lying + 0.01) - 1.75 * np.log(contact.skew / lying + 0.002)


def _votes(support: np.ndarray) -> np.ndarray:
    """`support` is the sum of the roots of the confidences of the estimates that agree."""
    return 1.55 * np.log1p(2 * support)
