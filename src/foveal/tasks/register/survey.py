"""Many scans into one frame: which pairs the network tries, and the poses that all links together give."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

import numpy as np

from foveal.clouds import geometry
from foveal.tasks.register import aligner
from foveal.tasks.register.confidence import TRUSTED, odds_not_crossing
from foveal.tasks.register.predict import RegisterPredictor
from foveal.tasks.register.scenes import Scan
from foveal.tasks.register.survey_groups import SAME_POSE, Assembler, Estimate, Group, confirming, linked, meeting
from foveal.tasks.register.survey_pairs import Link, Pairs, similarities

_FIRST_PARTNERS = 2
"""Each scan is first tried with so many of the most alike, and with the one before it."""
_PAIRS_IN_A_ROUND = 30
_MOST_PARTNERS = 40
"""A scan that fits none of so many is given up, so that the time grows no faster than the number of scans."""
_CLOSING_SHARE = 0.25
"""The share of the time that is kept for closing loops and polishing."""
_LOOP_TOLERANCES = (30.0, 30.0, 10.0, 10.0, 3.0, 1.5, 1.0)
_LOOP_DEGREES = 20
"""An estimate that differs by more from the poses is wrong, and no loop that has drifted."""
_LAST_TOLERANCES = (1.0, 0.5, 0.3, 0.3)
_MOST_LIFT = 1.0
"""A link whose surfaces the poses leave farther apart than this was rejected."""


@dataclass(frozen=True)
class Attempt:
    """A pair that the network has aligned. The transform is between the files' coordinates."""

    transform: np.ndarray
    confidence: float


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    confidence: float
    overlap: float
    error: float
    """The RMS distance, in the files' units, between where the edge and where the poses put the overlap."""
    is_used: bool


@dataclass(frozen=True)
class Placement:
    transform: np.ndarray | None
    """From the file's coordinates into those of the first scan that is placed."""
    confidence: float
    warning: str | None
    """Why the scan is left out, if it is."""


@dataclass(frozen=True)
class Survey:
    placements: list[Placement]
    edges: list[Edge]
    cell: float


def join(
    predictor: RegisterPredictor,
    scans: Sequence[Scan],
    attempts: MutableMapping[tuple[int, int], Attempt],
    seconds_left: Callable[[], float],
    progress: Callable[[int], None],
) -> Survey:
    """Place the largest group of scans that fit together. `attempts` gains each pair that is tried.

    `progress` is told the size of that group as it grows.
    """
    pairs = Pairs(predictor.network.module, scans, predictor.options)
    search = _Search(pairs, attempts)
    closing = _CLOSING_SHARE * seconds_left()
    groups = search.groups(lambda: seconds_left() > closing, lambda: seconds_left() > closing / 2, progress)
    main = groups[0] if len(groups[0].poses) > 1 else Group({})
    edges = _closed(main, search, lambda: seconds_left() > 0) if main.poses else []

    placements = {at: Placement(None, 0.0, search.why_not(at, group)) for group in groups for at in group.poses}
    if main.poses:
        first = min(main.poses)
        for at, confidence in main.confidences(first).items():
            transform = aligner.in_files(main.between(at, first), scans[at], scans[first], pairs.cell)
            placements[at] = Placement(np.eye(4) if at == first else transform, confidence, None)
    return Survey([placements[at] for at in range(len(scans))], edges, pairs.cell)


class _Search:
    """Tries pairs with the network, the most promising first."""

    def __init__(self, pairs: Pairs, attempts: MutableMapping[tuple[int, int], Attempt]) -> None:
        self.pairs = pairs
        self._attempts = attempts
        self.estimates = {pair: self._in_cells(pair, attempts[pair]) for pair in attempts}
        self._is_cut_short = False

    def _in_cells(self, pair: tuple[int, int], attempt: Attempt) -> Estimate:
        source, target = (self.pairs.scans[at].to_cells(self.pairs.cell) for at in pair)
        return Estimate(target @ attempt.transform @ np.linalg.inv(source), attempt.confidence)

    def is_tried(self, a: int, b: int) -> bool:
        return (a, b) in self.estimates or (b, a) in self.estimates

    def attempt(self, a: int, b: int) -> None:
        if not self.is_tried(a, b):
            source, target = pair = max(a, b), min(a, b)
            transform, confidence = self.pairs.estimate(source, target)
            scans = self.pairs.scans
            attempt = Attempt(aligner.in_files(transform, scans[source], scans[target], self.pairs.cell), confidence)
            self._attempts[pair], self.estimates[pair] = attempt, self._in_cells(pair, attempt)

    def groups(self, has_time: Callable[[], bool], may_judge: Callable[[], bool], progress: Callable[[int], None]) -> list[Group]:
        """Try pairs in rounds, until the scans are one group or those outside the largest have no partner left."""
        count = len(self.pairs.scans)
        descriptors = [self.pairs.key_descriptors(at) for at in range(count) if has_time()]
        table = similarities(descriptors) if len(descriptors) == count else np.zeros((count, count))
        ranks = [[int(other) for other in np.argsort(-row, kind="stable") if other != at] for at, row in enumerate(table)]
        due = [(at, at - 1) for at in range(1, count)]
        due += [(at, ranks[at][rank]) for rank in range(min(_FIRST_PARTNERS, count - 1)) for at in range(count)]
        assembler = Assembler(self.pairs)
        while True:
            for pair in due:
                if has_time():
                    self.attempt(*pair)
            groups = assembler.groups(self.estimates, may_judge)
            progress(len(groups[0].poses))
            due = self._next_round(groups, ranks)
            self._is_cut_short = bool(due) and not has_time()
            if self._is_cut_short or not due:
                return groups

    def _next_round(self, groups: list[Group], ranks: list[list[int]]) -> list[tuple[int, int]]:
        """The scans outside the largest group, each with its most alike in other groups that it has not met."""
        open_pairs = []
        for group in groups[1:]:
            for at in group.poses:
                partners = [other for other in ranks[at] if other not in group.poses][:_MOST_PARTNERS]
                if not self.pairs.degeneracy(at):
                    open_pairs += [(rank, at, other) for rank, other in enumerate(partners)]
        untried = [(at, other) for _, at, other in sorted(open_pairs) if not self.is_tried(at, other)]
        return untried[: max(_PAIRS_IN_A_ROUND, len(ranks) // 2)]

    def why_not(self, at: int, group: Group) -> str:
        """Why a scan that is not in the largest group is left out."""
        if degeneracy := self.pairs.degeneracy(at):
            return degeneracy
        if self._is_cut_short:
            return "the time ran out before it was joined to the rest"
        if len(group.poses) > 1:
            return f"it is one of {len(group.poses)} scans that fit each other, but not the rest"
        if any(at in pair and each.confidence > TRUSTED for pair, each in self.estimates.items()):
            return "it fits another scan, but there it clashes with the rest or has a rival pose"
        return "it fits no other scan with a confidence above 0.5"


def _closed(group: Group, search: _Search, has_time: Callable[[], bool]) -> list[Edge]:
    """Close the group's loops, link each scan with its neighbours, and settle the poses. Returns all edges."""
    pairs = search.pairs
    members = list(group.poses)
    # Where a loop has drifted past ICP's reach, its ends are near each other and do not fit. The network joins them.
    near = [pair for pair in meeting(pairs, group, members, members) if pair not in group.links]
    fitting = confirming(pairs, group, linked(pairs, group, (pair for pair in near if has_time())))
    for pair in [pair for pair in near if pair not in fitting][: len(members) // 2]:
        if has_time():
            search.attempt(*pair)
    estimated = {
        pair: link
        for pair, each in search.estimates.items()
        if each.confidence > TRUSTED and set(pair) <= group.poses.keys() and (link := pairs.link(*pair, each.transform))
    }
    group.links = fitting | group.links | {
        pair: link
        for pair, link in estimated.items()
        if geometry.degrees_between(link.constraint.transform, group.between(*pair)) < _LOOP_DEGREES
    }
    lifts = group.optimise(_LOOP_TOLERANCES)
    # In this order, the scans that are held in detail are used again.
    for pair in sorted(group.links):
        if lifts[pair] < _MOST_LIFT and has_time():
            group.links[pair] = pairs.polished(group.links[pair])
    lifts = group.optimise(_LAST_TOLERANCES)

    def edge(pair: tuple[int, int], link: Link) -> Edge:
        error = link.distance_to(group.between(*pair))
        is_used = lifts.get(pair, np.inf) < _MOST_LIFT and error < SAME_POSE * pairs.zoom(*pair)
        odds = odds_not_crossing(link.clash.crossing)
        confidence = search.estimates[pair].confidence if pair in estimated else odds / (1 + odds)
        return Edge(*pair, confidence, link.overlap, error * pairs.cell, is_used)

    return [edge(pair, link) for pair, link in sorted((estimated | group.links).items())]
