"""Rigid transforms from matches of which few are right. Each method proposes many, for its caller to judge."""

from dataclasses import dataclass

import numpy as np
import torch

from foveal.clouds.geometry import fit_rigid, moved

_SEEDS = 400
_GROUP = 12
"""The number of matches that join a seed and its partner to fit one transform."""
_POWER_ITERATIONS = 3
_RANSAC_TRIALS = 400_000
_MOST_TRIPLES = 4000
# Two matches are consistent if their distance, in tolerances, and their normals' cosine differ by less than these.
_LENGTH_TOLERANCE = 0.75
_COSINE_TOLERANCE = 0.3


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
    """Propose transforms after SC²-PCR: right matches keep their distances and angles, and so share many partners."""
    source, target, source_normals, target_normals = (
        torch.from_numpy(each.astype(np.float32)) for each in vars(matches).values()
    )
    lengths = _distances(source)
    agree = _distances(target).sub_(lengths).abs_().lt_(_LENGTH_TOLERANCE * tolerance)
    # Neighbours agree whether they are right or not.
    agree *= lengths.gt_(tolerance)
    cosines, target_cosines = ((each @ each.T).abs_() for each in (source_normals, target_normals))
    agree *= cosines.sub_(target_cosines).abs_().lt_(_COSINE_TOLERANCE)

    # Every few matches seed a group, in the caller's order of merit: ranking by agreement would favour large planes.
    seeds = torch.arange(min(len(agree), 2 * _SEEDS))[:: 2 if len(agree) > 2 * _SEEDS else 1]
    shared = (agree[seeds] @ agree).mul_(agree[seeds])
    # Fixing the seed's best partner too leaves only the rotation about the line between them open.
    partners = shared.argmax(dim=1)
    both = agree[seeds] * agree[partners]
    shared = (both @ agree).mul_(both)
    counts, members = shared.topk(min(_GROUP, len(agree)), dim=1)
    groups = torch.cat([seeds[:, None], partners[:, None], members], dim=1)
    inner = agree[groups[:, :, None], groups[:, None, :]]
    weights = torch.cat([torch.ones(len(seeds), 2), counts.gt(0).float()], dim=1)
    for _ in range(_POWER_ITERATIONS):
        weights = weights * (inner @ weights[..., None])[..., 0] + 1e-6
        weights /= weights.amax(dim=1, keepdim=True)
    return fit_rigid(matches.source[groups], matches.target[groups], weights.numpy())


def _distances(points: torch.Tensor) -> torch.Tensor:
    squares = points.square().sum(dim=1)
    return torch.addmm(squares[:, None] + squares, points, points.T, alpha=-2).clamp_min_(0).sqrt_()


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
        weights = matches.support(transforms, widening * tolerance)
        refitted = fit_rigid(matches.source, matches.target, weights)
        transforms = np.where((np.count_nonzero(weights, axis=1) >= 3)[:, None, None], refitted, transforms)
    return transforms


def distinct(transforms: np.ndarray, points: np.ndarray, gap: float, count: int) -> np.ndarray:
    """The first `count` transforms that each move `points` by more than `gap` from where all earlier ones do."""
    probes = points[:: max(1, len(points) // 16)]
    places = moved(probes, transforms).reshape(len(transforms), -1)
    is_open = np.ones(len(transforms), bool)
    kept: list[int] = []
    while is_open.any() and len(kept) < count:
        kept.append(at := int(is_open.argmax()))
        is_open &= np.square(places - places[at]).sum(axis=1) > gap**2 * len(probes)
    return transforms[kept]
