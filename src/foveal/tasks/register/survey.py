"""Many scans into one frame: which pairs the network tries, and the poses that all links together give."""

import itertools
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from foveal.clouds import geometry
from foveal.tasks.register import aligner
from foveal.tasks.register.confidence import OTHER_POSE, TRUSTED, odds_not_crossing
from foveal.tasks.register.predict import RegisterPredictor
from foveal.tasks.register.scenes import Scan
from foveal.tasks.register.survey_groups import Group, laid_together
from foveal.tasks.register.survey_merges import Assembler, Assembly
from foveal.tasks.register.survey_pairs import Estimate, Link, Pair, Pairs, ordered, similarities
from foveal.tasks.register.survey_seams import Seams

T = TypeVar("T")
R = TypeVar("R")

_LOOSE = "the surfaces that join it to the first scan can turn or slide a little, as a bare floor can"
_MOST_THREADS = 6
"""More would wait for the interpreter."""
_FIRST_PARTNERS = 2
"""Each scan is first tried with so many of the most alike, and with the one before it."""
_PAIRS_IN_A_ROUND = 40
_FOLLOWED_MERGES, _FOLLOW_UPS, _WORTH_FOLLOWING = 5, 4, 0.005
_MOST_PARTNERS = 40
"""A scan that fits none of so many is given up, so that the time grows no faster than the number of scans."""
_ODD_SCALE = 30
"""A scan whose cells differ from the survey's by this factor may be in other units."""
_CLOSING_SHARE = 0.2
"""The share of the time that is kept for closing loops and polishing."""
_LOOP_TOLERANCES = (20.0, 10.0, 5.0, 3.0, 2.0)
_LOOP_DEGREES, _LEAST_DRIFT, _DRIFT_SHARE = 25, 20.0, 0.15
"""The ends of a loop may be apart by this angle, and by so many cells or this share of the survey's extent."""
_LAST_STEPS, _TYPICAL_LIFTS = 7, 10
"""In the last steps, the tolerance falls to so many times the median lift."""
_MOST_LIFT = 1.5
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
    """Why the scan is left out, or why its confidence is low."""


@dataclass(frozen=True)
class Survey:
    placements: list[Placement]
    edges: list[Edge]
    cell: float
    is_cut_short: bool
    """Whether the time ran out while scans were still to be joined."""


def join(
    predictor: RegisterPredictor,
    scans: Sequence[Scan],
    attempts: MutableMapping[Pair, Attempt],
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
    edges = _finish(main, search, lambda: seconds_left() > 0) if main.poses else []

    placements = {at: Placement(None, 0.0, search.why_not(at, group)) for group in groups for at in group.poses}
    if main.poses:
        first = min(main.poses)
        for at, confidence in main.confidences(first).items():
            transform = aligner.in_files(main.between(at, first), scans[at], scans[first], pairs.cell)
            warning = None if confidence > TRUSTED else _LOOSE
            placements[at] = Placement(np.eye(4) if at == first else transform, confidence, warning)
    return Survey([placements[at] for at in range(len(scans))], edges, pairs.cell, search.is_cut_short)


class _Search:
    """Tries pairs with the network, the most promising first."""

    def __init__(self, pairs: Pairs, attempts: MutableMapping[Pair, Attempt]) -> None:
        self.pairs = pairs
        self.seams = Seams(pairs)
        self._attempts = attempts
        self.estimates: dict[Pair, Estimate] = {}
        for pair, attempt in attempts.items():
            self._note(pair, attempt)
        self.is_cut_short = False

    def _note(self, pair: Pair, attempt: Attempt) -> None:
        """Keep the attempt in cells, with the later scan as its source."""
        source, target = (self.pairs.scans[at].to_cells(self.pairs.cell) for at in pair)
        estimate = Estimate(*pair, target @ attempt.transform @ np.linalg.inv(source), attempt.confidence)
        self.estimates[ordered(*pair)] = estimate if pair[0] > pair[1] else estimate.reversed()

    def is_tried(self, a: int, b: int) -> bool:
        return ordered(a, b) in self.estimates

    def attempt(self, due: Iterable[Pair], has_time: Callable[[], bool]) -> None:
        """Estimate those of the pairs that are new, in their order, for as long as there is time."""
        new = [pair for pair in dict.fromkeys(ordered(*each) for each in due) if not self.is_tried(*pair)]
        found = _on_each_core(lambda pair: self.pairs.estimate(*pair), new, has_time)
        for pair, (transform, confidence) in found:
            source, target = (self.pairs.scans[at] for at in pair)
            attempt = Attempt(aligner.in_files(transform, source, target, self.pairs.cell), confidence)
            self._attempts[pair] = attempt
            self._note(pair, attempt)

    def groups(
        self, has_time: Callable[[], bool], may_judge: Callable[[], bool], progress: Callable[[int], None]
    ) -> list[Group]:
        """Try pairs in rounds, until the scans are one group or those outside the largest have no partner left."""
        count = len(self.pairs.scans)
        descriptors = [each for _, each in _on_each_core(self.pairs.key_descriptors, range(count), has_time)]
        table = similarities(descriptors) if len(descriptors) == count else np.zeros((count, count))
        ranks = [
            [int(other) for other in np.argsort(-row, kind="stable") if other != at] for at, row in enumerate(table)
        ]
        due = [(at, at - 1) for at in range(1, count)]
        due += [(at, ranks[at][rank]) for rank in range(min(_FIRST_PARTNERS, count - 1)) for at in range(count)]
        assembler = Assembler(self.pairs, self.seams)
        earlier: list[Group] = []
        while True:
            self.attempt(due, has_time)
            assembly = assembler.assemble(self.estimates, may_judge)
            groups = assembly.groups
            # An assembly that ran out of time has skipped merges, which the one before it may have made.
            if earlier and not may_judge() and len(earlier[0].poses) > len(groups[0].poses):
                groups = earlier
            progress(len(groups[0].poses))
            if not has_time():
                self.is_cut_short = len(groups) > 1
                return groups
            due = list(dict.fromkeys(self._follow_ups(assembly) + self._most_alike(groups, ranks)))
            due = due[: max(_PAIRS_IN_A_ROUND, count // 2)]
            if not due:
                return groups
            earlier = groups

    def _follow_ups(self, assembly: Assembly) -> list[Pair]:
        """The pairs that would overlap if the likeliest of the refused merges were right, and so can bear them out."""
        groups = {at: group for group in assembly.groups for at in group.poses}
        due = []
        for merge in assembly.refused[:_FOLLOWED_MERGES]:
            if merge.confidence > _WORTH_FOLLOWING:
                _, meeting = laid_together(self.pairs, groups[merge.source], groups[merge.target], merge)
                due += [pair for pair in meeting if not self.is_tried(*pair)][:_FOLLOW_UPS]
        return due

    def _most_alike(self, groups: list[Group], ranks: list[list[int]]) -> list[Pair]:
        """The scans outside the largest group, each with its most alike in other groups that it has not met."""
        open_pairs = []
        for group in groups[1:]:
            for at in group.poses:
                partners = [other for other in ranks[at] if other not in group.poses][:_MOST_PARTNERS]
                if not self.pairs.degeneracy(at):
                    open_pairs += [(rank, at, other) for rank, other in enumerate(partners)]
        return [ordered(*pair) for _, *pair in sorted(open_pairs) if not self.is_tried(*pair)]

    def why_not(self, at: int, group: Group) -> str:
        """Why a scan that is not in the largest group is left out."""
        if self.is_cut_short:
            return "the time ran out before it was joined to the rest"
        if degeneracy := self.pairs.degeneracy(at):
            return degeneracy
        if len(group.poses) > 1:
            return f"it is one of {len(group.poses)} scans that fit each other, but not the rest"
        if any(at in pair and each.confidence > TRUSTED for pair, each in self.estimates.items()):
            return "it fits another scan, but there it clashes with the rest or has a rival pose"
        if not 1 / _ODD_SCALE < (zoom := self.pairs.zoom(at)) < _ODD_SCALE:
            return (
                f"it fits no other scan and is far {'larger' if zoom > 1 else 'smaller'} than most, so check its units"
            )
        return "it fits no other scan with a confidence above 0.5"


def _finish(group: Group, search: _Search, has_time: Callable[[], bool]) -> list[Edge]:
    """Give the group its final poses, and return all edges between its scans."""
    trusted = _close_loops(group, search, has_time)
    lifts = _refine(group, search.pairs, has_time)

    def edge(pair: Pair, link: Link) -> Edge:
        error = link.distance_to(group.between(*pair))
        is_used = lifts.get(pair, np.inf) < _MOST_LIFT and error < OTHER_POSE * search.pairs.zoom(*pair)
        odds = odds_not_crossing(link.clash.crossing)
        confidence = search.estimates[pair].confidence if pair in trusted else odds / (1 + odds)
        return Edge(*pair, confidence, link.overlap, error * search.pairs.cell, is_used)

    return [edge(pair, link) for pair, link in sorted((trusted | group.links).items())]


def _close_loops(group: Group, search: _Search, has_time: Callable[[], bool]) -> dict[Pair, Link]:
    """Link the ends of loops, and move the poses to suit. Returns the links of all trusted estimates in the group."""
    pairs = search.pairs
    members = list(group.poses)
    # Where a loop has drifted past ICP's reach, its ends are near each other and do not fit. The network joins them.
    near = group.meeting(pairs, members, members)
    fitting = group.fitting(pairs, (pair for pair in near if has_time()))
    search.attempt([pair for pair in near if pair not in fitting][: len(members) // 2], has_time)
    inside = {pair: each for pair, each in search.estimates.items() if set(pair) <= group.poses.keys()}
    trusted = _links_of(pairs, (each for each in inside.values() if each.confidence > TRUSTED))
    extent = np.linalg.norm(np.ptp([pose[:3, 3] for pose in group.poses.values()], axis=0))
    drift = max(_LEAST_DRIFT, _DRIFT_SHARE * float(extent))
    loops = (each for each in inside.values() if _may_close_a_loop(pairs, group, each, drift))
    # A loose link counts too, since it holds only the motions that its surfaces resist.
    closing = {pair: link for pair, link in _links_of(pairs, loops).items() if link.is_clean}
    group.links = closing | group.links | fitting | {pair: closing[pair] for pair in closing if pair in trusted}
    group.optimise(_LOOP_TOLERANCES)
    return trusted


def _refine(group: Group, pairs: Pairs, has_time: Callable[[], bool]) -> dict[Pair, float]:
    """Link each scan with its neighbours, polish the links, and settle the poses. Returns each link's lift."""
    members = list(group.poses)
    group.links |= group.fitting(pairs, (pair for pair in group.meeting(pairs, members, members) if has_time()))
    lifts = group.optimise([_MOST_LIFT] * 2)
    # In this order, the scans that are held in detail are used again.
    for pair in sorted(group.links):
        if lifts[pair] < _MOST_LIFT and has_time():
            group.links[pair] = pairs.polished(group.links[pair])
    # Exact scans show their exactness in the typical link, and then one that is a tenth of a cell off is wrong.
    tolerance = _MOST_LIFT
    for _ in range(_LAST_STEPS):
        lifts = group.optimise([tolerance])
        tolerance = np.clip(_TYPICAL_LIFTS * np.median(list(lifts.values())), tolerance / 3, _MOST_LIFT)
    return lifts


def _links_of(pairs: Pairs, estimates: Iterable[Estimate]) -> dict[Pair, Link]:
    return {(source, target): link for source, target, way, _ in estimates if (link := pairs.link(source, target, way))}


def _may_close_a_loop(pairs: Pairs, group: Group, estimate: Estimate, drift: float) -> bool:
    """Whether drift explains how far the estimate is from the poses. A doubtful one is hardly so near by chance."""
    source, target, transform, _ = estimate
    posed = group.between(source, target)
    distance = geometry.distance_between(transform, posed, pairs.sketches[source])
    return geometry.degrees_between(transform, posed) < _LOOP_DEGREES and distance < drift


def _on_each_core(work: Callable[[T], R], items: Sequence[T], has_time: Callable[[], bool]) -> Iterator[tuple[T, R]]:
    """Each item with its result, in order, until the time is up. A core for each item beats all cores for one."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), initializer=torch.set_num_threads, initargs=(1,))
    try:
        results = pool.map(lambda item: [(item, work(item))] if has_time() else [], items)
        yield from itertools.chain.from_iterable(results)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
