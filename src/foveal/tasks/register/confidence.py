"""How far to trust a pose: it must stand out from other poses, hold the scans firmly, and not make them clash.

Units are cells.
The constants were fitted on training pairs of indoor scans and of lidar sweeps, and on generated rooms.
"""

from typing import NamedTuple

import numpy as np

from foveal.clouds import geometry, icp
from foveal.clouds.geometry import moved
from foveal.clouds.shapes import TOUCHING, Shape
from foveal.tasks.register import consensus

TRUSTED = 0.5
"""A pose is trusted if its confidence is above this."""
OTHER_POSE = 6.0
"""Poses that put the overlap this far apart are rivals, not variants of one."""
_CLEAR_LEAD, _LONGEST_LEAD = 1.0, 10.0
_ENOUGH_MERIT, _MERIT_WEIGHT = 13.5, 0.6
"""Merit and lead must add up to this. Of real pairs that just reach it, four in five are right."""
_HOPELESS = 0.05
"""Under this confidence, the search for rivals is not worth its time."""
_LEAST_STABILITY = 0.003
_LEAST_AGREED_STABILITY = 0.0015
"""Noise in the normals passes for stability, but not for that on which both scans agree."""
_MOST_CROSSING = 0.1
"""Nearly all right poses of real scans stay under it."""
_LEAST_KEPT = 0.6
"""A pose that leaves less of the overlap on the target is no other reading of it: it leaves too much out."""
_CLASH_BY_CHANCE = 0.002
"""A smaller clash is a few stray points, which cannot tell two poses apart."""
_CLASH_AT_EDGES = 0.1
"""Up to this share of the points that a rival pose moves past the target's edge clash with things at that edge."""
_CLEAR_MARGIN, _KEPT_POWER = 3.0, 2.5
"""A rival that keeps all of the overlap must clash three times as much. One that keeps less is easier to beat."""
_LEAST_MARGIN = 1.25
"""Any rival must clash more: partial scans of a bare room overlap most where they are laid on each other wrongly."""
_STEEPNESS = 6
"""A quarter more than a limit asks for gives a confidence of 0.8."""
_ROUGH_POSES, _TRIED = 40, 6
_ROUGH_RADII = (5.0, 4.0, 3.0, 2.0, 1.5, 1.5)
"""ICP starts wide, since a proposal may be a few cells off."""
_PROBES_TO_RANK, _PROBES_TO_REFINE, _PROBES_TO_JUDGE = 32, 300, 1000


class Fit(NamedTuple):
    """What speaks for and against a pose."""

    merit: float
    lead: float
    """How much more merit it has than the best other pose, which shows what chance scores on this pair."""
    margin: float
    """How much worse the closest rival pose fits, by shape alone. Under 1 it is about as good."""
    stability: icp.Stability
    clash: icp.Clash


def confidence_of(fit: Fit) -> tuple[float, str | None]:
    """The confidence, by the weakest of the tests, and the reason if it is low.

    A lead is not enough: one room's corner fits another's better than any other pose does. But such a fit has little
    merit, or the rest of the rooms cross, or another corner does as well.
    """
    odds_unique = min(np.exp(2 * (min(fit.lead, _LONGEST_LEAD) - _CLEAR_LEAD)), fit.margin**_STEEPNESS)
    odds_fitting = np.exp(_MERIT_WEIGHT * (fit.merit + min(fit.lead, _LONGEST_LEAD) - _ENOUGH_MERIT))
    odds = float(min(odds_unique, odds_fitting, odds_not_crossing(fit.clash.crossing)))
    confidence = odds / (1 + odds)
    if fit.stability.own < _LEAST_STABILITY or fit.stability.agreed < _LEAST_AGREED_STABILITY:
        return min(confidence, 0.1), "the surfaces that meet can slide on each other, as planes and lines do"
    if odds_unique <= 1:
        return confidence, "other poses fit about as well, so the scans may be symmetric or may not overlap"
    return confidence, None if odds > 1 else "the scans agree on too little and clash nearby, so they may not overlap"


def odds_not_crossing(crossing: float) -> float:
    return (_MOST_CROSSING / max(crossing, _CLASH_BY_CHANCE)) ** _STEEPNESS


class Overlap:
    """The part of the source that the `best` pose lays on the target."""

    def __init__(self, own: Shape, other: Shape, best: np.ndarray) -> None:
        self._source, self._target = source, target = own.surface, other.surface
        self._best = best
        near = target.partners(moved(source.tree.data, best), TOUCHING)[0]
        self._rows = np.flatnonzero(near if near.sum() > 1 else np.ones_like(near))
        self._points = source.tree.data[self._rows]

    def is_rival(self, transform: np.ndarray) -> bool:
        return geometry.distance_between(transform, self._best, self._points) > OTHER_POSE

    def fit(self, finalists: np.ndarray, merits: np.ndarray, rough: np.ndarray) -> Fit:
        """Judge the best pose, which is the first of `finalists`. `rough` are the poses that they were picked from."""
        source, target = self._source, self._target
        rival = max((merit for each, merit in zip(finalists, merits, strict=True) if self.is_rival(each)), default=0)
        stability = icp.stability(source, target, self._best, TOUCHING)
        clash = icp.clash(source, target, self._best, TOUCHING)
        fit = Fit(float(merits[0]), float(merits[0] - rival), np.inf, stability, clash)
        if confidence_of(fit)[0] < _HOPELESS:
            return fit
        return fit._replace(margin=self._margin([*finalists, *self.by_shape(rough[:_ROUGH_POSES])], clash))

    def by_shape(self, rough: np.ndarray) -> list[np.ndarray]:
        """The few other poses that lay most of the overlap on the target.

        Descriptors can favour one of several equal poses, since they see how the points happen to be sampled. So the
        motions under which either scan, or their overlap, might be symmetric are tried too.
        """
        source, target, best = self._source, self._target, self._best
        if min(len(self._rows), len(target.normals)) < _PROBES_TO_RANK:
            return []
        symmetric = [
            best @ geometry.likely_motions(source.tree.data, source.normals),
            best @ geometry.likely_motions(self._points, source.normals[self._rows]),
            geometry.likely_motions(target.tree.data, target.normals) @ best,
        ]
        proposals = np.concatenate([*symmetric, rough])
        probes = geometry.at_most(self._rows, _PROBES_TO_RANK)
        points = source.tree.data[probes]
        reach = _ROUGH_RADII[0]
        distances, partners = target.tree.query(moved(points, proposals), distance_upper_bound=reach)
        normals = source.normals[probes] @ proposals[:, :3, :3].mT, target.normals.take(partners, axis=0, mode="clip")
        merits = np.square(np.einsum("tnc,tnc->tn", *normals)) * (1 - distances / (2 * reach)).clip(min=0)
        ranked = proposals[np.argsort(-merits.sum(axis=1), kind="stable")]
        others = consensus.distinct(np.concatenate([best[None], ranked]), points, OTHER_POSE, 1 + _TRIED)[1:]
        stride = max(1, len(source.normals) // _PROBES_TO_REFINE)
        return [icp.refine(source, target, each, _ROUGH_RADII, stride) for each in others]

    def _margin(self, others: list[np.ndarray], clash: icp.Clash) -> float:
        """How much worse the closest rival fits by shape. It is infinite if none keeps much of the overlap."""
        probes = geometry.at_most(self._points, _PROBES_TO_REFINE)
        margin = np.inf
        rivals = np.array([each for each in others if self.is_rival(each)]).reshape(-1, 4, 4)
        for rival in consensus.distinct(rivals, probes, TOUCHING / 3, len(rivals)) if len(rivals) else ():
            kept = self._target.partners(moved(probes, rival), TOUCHING)[0].mean()
            if kept > _LEAST_KEPT:
                theirs = icp.clash(self._source, self._target, rival, TOUCHING, _PROBES_TO_JUDGE)
                chance = _CLASH_BY_CHANCE + _CLASH_AT_EDGES * (1 - kept)
                ratio = (theirs.hovering + chance) / (clash.hovering + chance)
                margin = min(margin, float(ratio / max(_CLEAR_MARGIN * kept**_KEPT_POWER, _LEAST_MARGIN)))
        return margin
