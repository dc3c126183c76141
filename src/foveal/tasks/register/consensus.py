"""Rigid transforms from matches of which few are right. Each method proposes many, for its caller to judge."""

from dataclasses import dataclass

import numpy as np
import torch

from foveal.clouds.geometry import fit_rigid, moved
from foveal.tasks.register.loss import squared_distances

_GROUP = 12
"""The number of matches that join a match and its best partner to fit one transform."""
_POWER_ITERATIONS = 3
_PAIRS_AT_ONCE = 2**13
_MOST_INLIERS = 48
_RANSAC_TRIALS = 400_000
_MOST_TRIPLES = 4000
# Two matches are consistent if their distance, in tolerances, and their normals' cosine differ by less than these.
_LENGTH_TOLERANCE = 0.75
_COSINE_TOLERANCE = 0.35
_SLOPE_TOLERANCE = 0.25
"""A normal may be so far off, as a height for each unit of distance."""


@dataclass(frozen=True)
class Matches:
    """Row k of the source's arrays [N, 3] is matched with row k of the target's. Normals may have either sign."""

    source: np.ndarray
    target: np.ndarray
    source_normals: np.ndarray
    target_normals: np.ndarray

    def support(self, transforms: np.ndarray, tolerance: float) -> np.ndarray:
        """Each match's support [T, N] for each transform: 1 if it lands exactly, falling to 0 at the tolerance."""
        rows = torch.from_numpy(transforms[:, :3].astype(np.float32))
        source, target = (torch.from_numpy(each.astype(np.float32)).T for each in (self.source, self.target))
        misses = (rows[..., :3] @ source).add_(rows[..., 3:]).sub_(target).square_().sum(dim=1)
        return misses.mul_(-1 / tolerance**2).add_(1).clamp_min_(0).numpy()


def by_consistency(matches: Matches, tolerance: float) -> np.ndarray:
    """Propose a transform for each match, after SC²-PCR: right matches are consistent, and so share many partners."""
    agree = _consistent(matches, tolerance)
    # Sets of partners are bits, so that one instruction counts what two matches share among 64 others.
    bits = np.packbits(np.pad(agree, ((0, 0), (0, -len(agree) % 64))), axis=1).view(np.uint64)

    def shared(sets: np.ndarray, their_bits: np.ndarray) -> np.ndarray:
        """For each member of each set, how many of the set it is consistent with."""
        rows, members = np.divmod(np.flatnonzero(sets), len(sets))
        counts = np.zeros(sets.shape, np.float32)
        for at in range(0, len(rows), _PAIRS_AT_ONCE):
            part = rows[at : at + _PAIRS_AT_ONCE], members[at : at + _PAIRS_AT_ONCE]
            counts[part] = np.bitwise_count(their_bits[part[0]] & bits[part[1]]).sum(axis=1, dtype=np.int32)
        return counts

    # Fixing the best partner too leaves only the rotation about the line between them open.
    partners = shared(agree, bits).argmax(axis=1)
    votes = torch.from_numpy(shared(agree & agree[partners], bits & bits[partners]))
    counts, members = (each.numpy() for each in votes.topk(min(_GROUP, len(agree)), dim=1))
    groups = np.column_stack([np.arange(len(agree)), partners, members])
    inner = agree[groups[:, :, None], groups[:, None, :]].astype(np.float32)
    weights = np.column_stack([np.ones((len(agree), 2), np.float32), counts > 0])
    for _ in range(_POWER_ITERATIONS):
        weights = weights * (inner @ weights[..., None])[..., 0] + 1e-6
        weights /= weights.max(axis=1, keepdims=True)
    return fit_rigid(matches.source[groups], matches.target[groups], weights.astype(float))


def _consistent(matches: Matches, tolerance: float) -> np.ndarray:
    """Whether each two matches [N, N] keep their distance, the angle between their normals, and their heights."""
    source, target, source_normals, target_normals = (
        torch.from_numpy(each.astype(np.float32)) for each in vars(matches).values()
    )
    lengths, target_lengths = (squared_distances(each, each).clamp_min_(0).sqrt_() for each in (source, target))
    agree = target_lengths.sub_(lengths).abs_().lt_(_LENGTH_TOLERANCE * tolerance)
    cosines, target_cosines = ((each @ each.T).abs_() for each in (source_normals, target_normals))
    agree *= cosines.sub_(target_cosines).abs_().lt_(_COSINE_TOLERANCE)
    heights = _heights(source, source_normals).sub_(_heights(target, target_normals)).abs_()
    agree *= heights.sub_(lengths, alpha=_SLOPE_TOLERANCE).lt_(tolerance / 2)
    # Neighbours agree whether they are right or not.
    one_way = agree.mul_(lengths.gt_(tolerance)).bool().numpy()
    return one_way & one_way.T


def _heights(points: torch.Tensor, normals: torch.Tensor) -> torch.Tensor:
    """How far each point (a column) lies from the tangent plane of each (a row)."""
    return torch.addmm((points * normals).sum(dim=1, keepdim=True), normals, points.T, beta=-1).abs_()


def by_ransac(matches: Matches, tolerance: float) -> np.ndarray:
    """Propose transforms from random triples. Those whose sides differ between the clouds are dropped unfitted."""
    triples = np.random.default_rng(0).integers(len(matches.source), size=(_RANSAC_TRIALS, 3))
    fallback = triples[:1]
    for a, b in ((0, 1), (1, 2), (2, 0)):
        own = np.linalg.norm(matches.source[triples[:, a]] - matches.source[triples[:, b]], axis=1)
        other = np.linalg.norm(matches.target[triples[:, a]] - matches.target[triples[:, b]], axis=1)
        triples = triples[(np.abs(own - other) < _LENGTH_TOLERANCE * tolerance) & (own > tolerance)]
    triples = triples[:_MOST_TRIPLES] if len(triples) else fallback
    return fit_rigid(matches.source[triples], matches.target[triples], np.ones(triples.shape))


def polished(matches: Matches, transforms: np.ndarray, tolerance: float, count: int) -> np.ndarray:
    """The `count` distinct transforms with the most support, each fitted again to its own inliers."""
    totals = matches.support(transforms, tolerance).sum(axis=1)
    transforms = distinct(transforms[np.argsort(-totals, kind="stable")], matches.source, 2 * tolerance, count)
    for widening in (1.5, 1.0):
        support = torch.from_numpy(matches.support(transforms, widening * tolerance))
        weights, inliers = (each.numpy() for each in support.topk(min(_MOST_INLIERS, len(matches.source)), dim=1))
        refitted = fit_rigid(matches.source[inliers], matches.target[inliers], weights.astype(float))
        transforms = np.where((np.count_nonzero(weights, axis=1) >= 3)[:, None, None], refitted, transforms)
    return transforms


def distinct(transforms: np.ndarray, points: np.ndarray, gap: float, count: int) -> np.ndarray:
    """The first `count` transforms that each move `points` by more than `gap` from where all earlier ones do."""
    probes = points[:: max(1, len(points) // 16)]
    places = moved(probes, transforms).reshape(len(transforms), -1)
    squares = np.square(places).sum(axis=1)
    is_open = np.ones(len(transforms), bool)
    kept: list[int] = []
    while is_open.any() and len(kept) < count:
        kept.append(at := int(is_open.argmax()))
        is_open &= squares + squares[at] - 2 * (places @ places[at]) > gap**2 * len(probes)
    return transforms[kept]
