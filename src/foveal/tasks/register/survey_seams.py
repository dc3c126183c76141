"""How well two groups of scans fit where an estimate joins them. Units are the survey's cells.

A seam is the few scans around each end of the estimate, as one cloud. It shows more than the pair does: the overlap is
larger, and a wrong pose puts things before a surface that another scan saw. Whole groups would show less, as they bend.

The evidence is in log odds, with the weights of a logistic regression on right and wrong merges of real scans.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from foveal.clouds import geometry, icp, shapes
from foveal.clouds.shapes import TOUCHING, Contact, Shape
from foveal.tasks.register.confidence import Overlap
from foveal.tasks.register.matching import FEW_POINTS
from foveal.tasks.register.survey_groups import Group
from foveal.tasks.register.survey_pairs import Estimate, Pairs, scaled

_RADII = (2.5, 1.5, 1.5)
_PROBES = 2000
_FEWEST_LYING = 60
"""Scans that hardly touch have nothing to clash with, which is no evidence for them."""
_FIRM = 6.0
"""A seam is loose unless this many cells resist its easiest motion. A floor with a round table fits well, but turns."""


class Seam(NamedTuple):
    transform: np.ndarray
    """The estimate's transform after ICP."""
    evidence: float
    tightness: float
    """Evidence from flat surfaces, which a bend of the groups spoils. It counts only for a pair alone."""
    is_firm: bool


class Seams:
    """It remembers each seam by its scans."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._seams: dict[Hashable, Seam] = {}
        self._rivals: dict[Hashable, float] = {}

    def alone(self, estimate: Estimate) -> Seam:
        return self.between(Group.of(estimate.source), Group.of(estimate.target), estimate)

    def between(self, own: Group, other: Group, estimate: Estimate) -> Seam:
        if (key := _key(ends := _ends(own, other, estimate))) not in self._seams:
            zoom = self._pairs.zoom(estimate.source, estimate.target)
            source, target = (self._pairs.union(poses, zoom) for poses in ends)
            rows = geometry.at_most(np.arange(len(source.points)), _PROBES)
            motion = shapes.settled(source, rows, target, scaled(estimate.transform, 1 / zoom)[None], _RADII)[0]
            contact = _contact(source, target, motion)
            firmness = contact.lying * icp.stability(source.surface, target.surface, motion, TOUCHING).agreed
            evidence = _evidence(source, target, motion, contact)
            self._seams[key] = Seam(scaled(motion, zoom), evidence, _tightness(contact), bool(firmness > _FIRM))
        return self._seams[key]

    def rival(self, own: Group, other: Group, estimate: Estimate) -> float:
        """The most evidence for another pose at the seam, among those that its symmetries suggest."""
        if (key := _key(ends := _ends(own, other, estimate))) not in self._rivals:
            zoom = self._pairs.zoom(estimate.source, estimate.target)
            source, target = (self._pairs.union(poses, zoom) for poses in ends)
            best = scaled(self.between(own, other, estimate).transform, 1 / zoom)
            overlap = Overlap(source, target, best)
            rivals = filter(overlap.is_rival, overlap.by_shape(best[None]))
            evidence = (_evidence(source, target, each, _contact(source, target, each)) for each in rivals)
            self._rivals[key] = max(evidence, default=-np.inf)
        return self._rivals[key]


def _ends(own: Group, other: Group, estimate: Estimate) -> tuple[dict[int, np.ndarray], ...]:
    """The poses of the scans around the source and around the target. Each begins with that scan."""
    source, target, transform, _ = estimate
    return own.around(source, np.linalg.inv(transform)[:3, 3]), other.around(target, transform[:3, 3])


def _key(ends: tuple[dict[int, np.ndarray], ...]) -> Hashable:
    return tuple((next(iter(poses)), frozenset(poses)) for poses in ends)


def _contact(source: Shape, target: Shape, motion: np.ndarray) -> Contact:
    ways = (source, target, motion[None]), (target, source, np.linalg.inv(motion)[None])
    return Contact(*np.mean([shapes.contact(a, b, way, _PROBES)[0] for a, b, way in ways], axis=0)[:, 0])


def _evidence(source: Shape, target: Shape, motion: np.ndarray, contact: Contact) -> float:
    if contact.lying < _FEWEST_LYING:
        return -np.inf
    hovering = icp.clash(source.surface, target.surface, motion, TOUCHING, _PROBES).hovering
    speaks_for = 2.25 * np.log(contact.holding + FEW_POINTS) + 2.0 * _log_share(contact.facing, contact, 0.05)
    return float(speaks_for - 3.3 * np.log(hovering + 0.02))


def _tightness(contact: Contact) -> float:
    return -2.85 * _log_share(contact.skew, contact, 0.002) - 2.05 * _log_share(contact.before_flat, contact, 0.003)


def _log_share(count: np.ndarray, contact: Contact, least: float) -> float:
    return float(np.log(count / (contact.lying + FEW_POINTS) + least))
