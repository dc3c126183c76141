"""From the network's estimates for pairs to groups of scans. Units are the survey's cells.

Groups merge along the surest estimates first, as in Kruskal's algorithm. So a doubtful one comes up when the groups at
its ends are large, and many other estimates and scans can speak for it or against it.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from foveal.base.grouping import grouped
from foveal.clouds import geometry
from foveal.tasks.register.confidence import TRUSTED
from foveal.tasks.register.survey_groups import Group, merged
from foveal.tasks.register.survey_pairs import Estimate, Pair, Pairs
from foveal.tasks.register.survey_seams import Seam, Seams

_SURE = 0.9
_FINALISTS = 4
_SAME_MOTION = 10.0
"""Two estimates agree if they put a scan this near to one place. It is wide, since groups are a little bent."""
# These are from the same regression as the seams' weights. Even odds take 0.7 more than it gives.
_ENOUGH, _VOTE_WEIGHT, _CHOICE_WEIGHT = 43.8, 2.15, 0.75
_CLEAR_LEAD = 2.5
"""In a bare room a wrong pose can lead its rivals by this much, since it overlaps more."""
_BY_CHANCE, _ORDER_WEIGHT = 0.2, 3.0
"""If more of the consecutive scans than this share fit each other, they are in order, and such pairs count more."""
_FIRM_HEAD_START = 2.0
_LOOSE_CONFIDENCE = 0.45


class Verdict(NamedTuple):
    """The best way to merge two groups."""

    estimate: Estimate
    is_firm: bool

    @classmethod
    def of(cls, estimate: Estimate, seam: Seam, log_odds: float) -> "Verdict":
        return cls(estimate._replace(transform=seam.transform, confidence=float(expit(log_odds))), seam.is_firm)

    @property
    def rank(self) -> tuple[bool, float]:
        """A firm merge goes first, so that a loose one does not settle what it could have."""
        return self.is_firm and self.estimate.confidence > TRUSTED, self.estimate.confidence


class Assembly(NamedTuple):
    groups: list[Group]
    """All scans in groups, the largest first."""
    refused: list[Estimate]
    """For two of them, the best way to merge that is known. The likeliest come first."""


class Assembler:
    """Builds the groups anew from all estimates so far. It remembers its findings, so that doing so again is cheap."""

    def __init__(self, pairs: Pairs, seams: Seams) -> None:
        self._pairs = pairs
        self._seams = seams
        self._verdicts: dict[Hashable, Verdict | None] = {}
        self._order_weight = 0.0

    def assemble(self, estimates: Mapping[Pair, Estimate], has_time: Callable[[], bool]) -> Assembly:
        groups = {at: Group.of(at) for at in range(len(self._pairs.scans))}

        def merge(verdict: Verdict) -> None:
            bridge = verdict.estimate if verdict.is_firm else verdict.estimate._replace(confidence=_LOOSE_CONFIDENCE)
            group = merged(self._pairs, groups[bridge.source], groups[bridge.target], bridge)
            groups.update(dict.fromkeys(group.poses, group))

        in_order = sum(each.confidence > TRUSTED for each in estimates.values() if each.is_consecutive) / len(groups)
        self._order_weight = _ORDER_WEIGHT * max(0, in_order - _BY_CHANCE)
        ranked = sorted(estimates.values(), key=lambda each: (-each.confidence, each.source, each.target))
        for estimate in ranked:
            own, other = groups[estimate.source], groups[estimate.target]
            if own is not other and estimate.confidence > _SURE:
                verdict = self._by_one(own, other, estimate)
                if verdict.is_firm and verdict.estimate.confidence > _SURE:
                    merge(verdict)
        while True:
            across = (each for each in ranked if groups[each.source] is not groups[each.target])
            between = grouped(across, lambda each: frozenset((groups[each.source], groups[each.target])))
            found = (self._remembered(groups, each, has_time) for each in between.values())
            verdicts = sorted(filter(None, found), key=lambda each: each.rank, reverse=True)
            if not verdicts or verdicts[0].estimate.confidence <= TRUSTED:
                by_size = sorted(dict.fromkeys(groups.values()), key=lambda each: -len(each.poses))
                return Assembly(by_size, [each.estimate for each in verdicts])
            merge(verdicts[0])

    def _by_one(self, own: Group, other: Group, estimate: Estimate) -> Verdict:
        """Judge a sure estimate, whose own confidence has ruled out rival poses."""
        seam = self._seams.between(own, other, estimate)
        evidence = seam.evidence + self._seams.alone(estimate).tightness + _votes(np.sqrt(estimate.confidence))
        return Verdict.of(estimate, seam, evidence - _ENOUGH)

    def _remembered(
        self, groups: Mapping[int, Group], estimates: list[Estimate], has_time: Callable[[], bool]
    ) -> Verdict | None:
        own, other = groups[estimates[0].source], groups[estimates[0].target]
        key = frozenset(frozenset(group.poses) for group in (own, other)), len(estimates)
        if key not in self._verdicts and has_time():
            usable = [
                each
                for each in estimates
                if each.confidence > TRUSTED or self._pairs.can_be_judged(each.source, each.target)
            ]
            self._verdicts[key] = self._by_all(own, other, usable) if usable else None
        return self._verdicts.get(key)

    def _by_all(self, own: Group, other: Group, estimates: list[Estimate]) -> Verdict:
        """Judge two groups by all the estimates between them, however doubtful each is."""
        agree = self._agreement(own, other, estimates)
        votes = _votes(np.sqrt([each.confidence for each in estimates]) @ agree)
        votes += self._order_weight * (np.array([each.is_consecutive for each in estimates]) @ (1.5 * agree - 0.5))
        alone = [self._seams.alone(each) for each in estimates]
        # The best of many estimates looks good by chance.
        backing = votes + [seam.tightness for seam in alone] - _CHOICE_WEIGHT * np.log(len(estimates)) - _ENOUGH
        finalists: list[int] = []
        for at in np.argsort(-backing - [seam.evidence + _FIRM_HEAD_START * seam.is_firm for seam in alone]):
            if len(finalists) < _FINALISTS and not agree[at, finalists].any():
                finalists.append(at)

        ends = {at: (own, other) if estimates[at].source in own.poses else (other, own) for at in finalists}
        seams = {at: self._seams.between(*ends[at], estimates[at]) for at in finalists}
        log_odds = {at: seams[at].evidence + backing[at] for at in finalists}
        if any(seams[at].is_firm and odds > 0 for at, odds in log_odds.items()):
            log_odds = {at: odds for at, odds in log_odds.items() if seams[at].is_firm}
        best = max(log_odds, key=lambda at: log_odds[at])
        lead = log_odds.pop(best) - max([0, *log_odds.values()])
        if lead > 0:
            # Other estimates speak against a symmetric pose only by half, as they too prefer the larger overlap.
            others = (votes[best] - _votes(np.sqrt(estimates[best].confidence))) / 2
            rival = self._seams.rival(*ends[best], estimates[best])
            unrivalled = seams[best].evidence + others - rival - _CLEAR_LEAD
            # The pair's own confidence has had a test for rivals too, and either test will do.
            lead = min(lead, max(unrivalled, logit(estimates[best].confidence)))
        return Verdict.of(estimates[best], seams[best], lead)

    def _agreement(self, own: Group, other: Group, estimates: list[Estimate]) -> np.ndarray:
        """Whether each estimate (a column) would put the scan of each (a row) where that one does."""
        estimates = [each if each.source in own.poses else each.reversed() for each in estimates]
        motions = np.array([own.motion_onto(other, each) for each in estimates])
        rows = []
        for (source, target, _, _), motion in zip(estimates, motions, strict=True):
            sketch = geometry.moved(self._pairs.sketches[source][::8], own.poses[source])
            squares = np.square(geometry.moved(sketch, motions - motion)).sum(axis=2).mean(axis=1)
            rows.append(squares < (_SAME_MOTION * self._pairs.zoom(source, target)) ** 2)
        return np.array(rows)


def _votes(support: np.ndarray) -> np.ndarray:
    """`support` is the sum of the roots of the confidences of the estimates that agree."""
    return _VOTE_WEIGHT * np.log1p(2 * support)
