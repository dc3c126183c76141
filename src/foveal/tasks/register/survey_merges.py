"""Whether two groups of scans belong together, and how. Each is judged as one cloud.

That shows more than any pair of their scans does: the overlap is larger, and a wrong pose puts things where some other
scan saw empty space.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from foveal.clouds import geometry, icp, shapes
from foveal.clouds.shapes import TOUCHING, Contact, Shape
from foveal.tasks.register import consensus
from foveal.tasks.register.confidence import OTHER_POSE, Overlap
from foveal.tasks.register.matching import FEW_POINTS, merit_of

_RADII = (2.5, 1.5, 1.5)
_ROUGH_PROBES, _FINE_PROBES = 1000, 3000
_FINALISTS = 3
_ENOUGH = 23.0
"""With so much evidence the odds are even. It is 2 more than a fit to right and wrong merges of real scans gives."""
_CLEAR_LEAD = 1.5
"""In a bare room, a wrong pose leads the right one by up to this much, since it overlaps more."""
DEBUG: list = []


class Proposal(NamedTuple):
    """What the network found for one pair, as a motion of one group onto the other."""

    motion: np.ndarray
    confidence: float
    sketch: np.ndarray
    """A few points of the pair's scan in the first group."""


class Merge(NamedTuple):
    confidence: float
    motion: np.ndarray
    proposal: int
    """The index of the proposal that it comes from."""


def best_merge(own: Shape, other: Shape, proposals: Sequence[Proposal], may_be_symmetric: bool) -> Merge:
    """The best of the proposals for laying `own` on `other`, after ICP."""
    rows = geometry.at_most(np.arange(len(own.points)), _FINE_PROBES if len(proposals) == 1 else _ROUGH_PROBES)
    motions = shapes.settled(own, rows, other, np.array([each.motion for each in proposals]), _RADII)
    votes = _votes(motions, proposals)
    finalists = [0]
    if len(proposals) > 1:
        order = np.argsort(-_evidence(own, other, motions, _ROUGH_PROBES) - votes, kind="stable")
        finalists = list(order[consensus.distinct_rows(motions[order], own.points, OTHER_POSE, _FINALISTS)])
        rows = geometry.at_most(np.arange(len(own.points)), _FINE_PROBES)
        motions[finalists] = shapes.settled(own, rows, other, motions[finalists], _RADII[1:])
    logits = _log_odds(own, other, motions[finalists]) + votes[finalists]
    winner, *losers = np.argsort(-logits, kind="stable")
    at = int(finalists[winner])
    lead = logits[winner] - max([0, *logits[losers]])
    first = lead
    if may_be_symmetric and lead > 0:
        overlap = Overlap(own, other, motions[at])
        if rivals := [each for each in overlap.by_shape(motions[finalists]) if overlap.is_rival(each)]:
            rival = _log_odds(own, other, np.array(rivals)).max()
            lead = min(lead, logits[winner] - votes[at] / 2 - rival - _CLEAR_LEAD)
    DEBUG.append(dict(n=len(proposals), logits=np.sort(logits)[::-1].round(1).tolist(), votes=round(votes[at], 1), first=round(expit(first), 2), conf=round(float(expit(lead)), 2)))
    return Merge(float(expit(lead)), motions[at], at)


def _log_odds(own: Shape, other: Shape, motions: np.ndarray) -> np.ndarray:
    """For each motion, the log odds that it is right, by the shapes alone."""
    hovering = [icp.clash(own.surface, other.surface, each, TOUCHING, _FINE_PROBES).hovering for each in motions]
    return _evidence(own, other, motions, _FINE_PROBES) - 1.45 * np.log(np.add(hovering, 0.02)) - _ENOUGH


def _votes(motions: np.ndarray, proposals: Sequence[Proposal]) -> np.ndarray:
    """The log odds that each motion gains from the other pairs for which the network found the same."""
    support = np.zeros(len(motions))
    for at, each in enumerate(proposals):
        gaps = np.square(geometry.moved(each.sketch, motions - each.motion)).sum(axis=2).mean(axis=1)
        gaps[at] = np.inf
        support += (gaps < OTHER_POSE**2) * np.sqrt(each.confidence)
    return np.log1p(2 * support)


def _evidence(own: Shape, other: Shape, motions: np.ndarray, probes: int) -> np.ndarray:
    ways = shapes.contact(own, other, motions, probes), shapes.contact(other, own, np.linalg.inv(motions), probes)
    contact = Contact(*np.mean([counts for counts, _ in ways], axis=0))
    lying = contact.lying + FEW_POINTS
    return 1.25 * np.log(lying) - 1.35 * np.log(contact.skew / lying + 0.002) + 0.28 * merit_of(contact)
