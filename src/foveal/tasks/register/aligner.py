"""From two scans, by way of the network's descriptors, to the transform between them. Units are cells."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.clouds import geometry, icp
from foveal.clouds.geometry import dots, moved
from foveal.engine.hardware import Hardware, device_of
from foveal.tasks.register import consensus
from foveal.tasks.register.confidence import TOUCHING, Overlap, confidence_of
from foveal.tasks.register.config import RegisterOptions
from foveal.tasks.register.consensus import Matches
from foveal.tasks.register.levels import Level, levels_of
from foveal.tasks.register.loss import SHARPNESS
from foveal.tasks.register.network import OverlapNetwork, PointOutputs
from foveal.tasks.register.scenes import Scan, common_cell

# The search narrows: points drawn from each cloud, their best matches, poses from those, and poses that ICP refines.
_SAMPLED = 1500
_MATCHES = 2000
_CANDIDATES = 40
_FINALISTS = 8
_TOLERANCE = 2.0
"""A match that a pose lands this near is an inlier."""
_COARSE_RADII, _FINE_RADII = (2.0, 1.5, 1.5), (1.5, 1.0, 1.0)
_COARSE_STRIDE = 3
"""Every third point is enough to compare poses. Only the best is refined on all."""
_OUTLIER_SHARE = 0.3
"""The share of points that may disagree even under the right pose, so that no one point can veto it."""
_BASELINE_POINTS = 1200
_CHANCE = 0.12
"""The evidence, for each point of the smaller cloud, that scans of different rooms easily reach."""
_ESTIMATORS = {"consistency": consensus.by_consistency, "ransac": consensus.by_ransac}
_FEWEST_CELLS = 12
_FLAT = 0.35
"""A cloud thinner than this many cells is a plane or a line."""
# Scans with more points in a cell than this get a last ICP, on smaller cells.
_DENSE_POINTS = 4
_DENSE_CELL = 1 / 3
_DENSE_RADII = (1.0, 0.6, 0.6, 0.4, 0.4, 0.4)


@dataclass(frozen=True)
class DescribedCloud:
    """One cloud, with the network's output for each point. `overlap` and `saliency` are probabilities."""

    points: np.ndarray
    surface: icp.Surface
    descriptors: np.ndarray
    overlap: np.ndarray
    saliency: np.ndarray

    @classmethod
    def of(cls, finest: Level, rows: slice, own: PointOutputs) -> "DescribedCloud":
        points, normals = (each[rows].cpu().numpy().astype(float) for each in (finest.points, finest.normals))
        outputs = own.descriptors, own.overlap.sigmoid(), own.saliency.sigmoid()
        return cls(points, icp.Surface(geometry.tree_of(points), normals), *(each.cpu().numpy() for each in outputs))


class Pose(NamedTuple):
    transform: np.ndarray
    confidence: float
    doubt: str | None
    """Why the confidence is low, if it is."""
    matches: Matches


class Alignment(NamedTuple):
    """The `transform` is between the files' coordinates. All else is in cells of the side `cell`."""

    transform: np.ndarray
    cell: float
    pose: Pose
    clouds: tuple[DescribedCloud, DescribedCloud]
    levels: list[Level]
    outputs: tuple[PointOutputs, PointOutputs]


@torch.no_grad()
def align(network: OverlapNetwork, source: Scan, target: Scan, options: RegisterOptions) -> Alignment:
    cell = common_cell([source, target])
    own, other = (geometry.voxel_means(scan.points / cell, 1.0) for scan in (source, target))
    levels = Hardware(device_of(network)).place(levels_of(own, other))
    outputs = network(levels)
    clouds = (
        DescribedCloud.of(levels[0], slice(len(own)), outputs[0]),
        DescribedCloud.of(levels[0], slice(len(own), None), outputs[1]),
    )
    pose = _estimate(*clouds, options)
    if doubt := _degeneracy("source", own) or _degeneracy("target", other):
        pose = pose._replace(confidence=min(pose.confidence, 0.05), doubt=doubt)
    transform = pose.transform
    if min(len(source.points) / len(own), len(target.points) / len(other)) > _DENSE_POINTS:
        surfaces = _dense_surface(source.points / cell), _dense_surface(target.points / cell)
        transform = icp.refine(*surfaces, transform, _DENSE_RADII, stride=2)
    in_files = np.linalg.inv(target.to_cells(cell)) @ transform @ source.to_cells(cell)
    in_files[3] = 0, 0, 0, 1
    return Alignment(in_files, cell, pose, clouds, levels, outputs)


def _degeneracy(role: str, points: np.ndarray) -> str | None:
    if len(points) < _FEWEST_CELLS:
        return f"the {role} fills only {len(points)} cells: check that both clouds are in the same units"
    spreads = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(points.T))))
    shape = "line" if spreads[1] < 2 * _FLAT else "plane" if spreads[0] < _FLAT else None
    return shape and f"the {role} is a single {shape}, which does not determine the pose"


def _dense_surface(points: np.ndarray) -> icp.Surface:
    fine = geometry.voxel_means(points, _DENSE_CELL)
    tree = geometry.tree_of(fine)
    normals, _ = geometry.surfaces(fine, geometry.neighbours(tree, fine, count=16, radius=1.0))
    return icp.Surface(tree, normals)


def _estimate(source: DescribedCloud, target: DescribedCloud, options: RegisterOptions) -> Pose:
    matches, evidence = _matched(source, target, options.sampling)
    proposals = _ESTIMATORS[options.estimator](matches, _TOLERANCE)
    candidates = consensus.polished(matches, proposals, _TOLERANCE, _CANDIDATES)
    order = np.argsort([-evidence(each, _COARSE_STRIDE) for each in candidates], kind="stable")
    leaders = candidates[order[:_FINALISTS]]
    finalists = [icp.refine(source.surface, target.surface, each, _COARSE_RADII, _COARSE_STRIDE) for each in leaders]
    ranked = sorted(((evidence(each), at) for at, each in enumerate(finalists)), reverse=True)
    best = icp.refine(source.surface, target.surface, finalists[ranked[0][1]], _FINE_RADII)

    overlap = Overlap(source.surface, target.surface, best)
    rivals = [score for score, at in ranked if overlap.is_rival(finalists[at])]
    rival = max([_CHANCE * min(len(source.points), len(target.points)), *rivals])
    lead = max(ranked[0][0], 0) / rival
    return Pose(best, *confidence_of(overlap.fit(lead, candidates, finalists)), matches)


@dataclass(frozen=True)
class _Evidence:
    """How much better than by chance the descriptors agree where a pose lays the clouds on each other."""

    source: DescribedCloud
    target: DescribedCloud
    baselines: tuple[np.ndarray, np.ndarray]
    """For each point of each cloud, the log of its mean affinity to the other cloud."""

    def __call__(self, transform: np.ndarray, stride: int = 1) -> float:
        source, target = self.source, self.target
        near, partners = target.surface.partners(moved(source.points[::stride], transform), TOUCHING)
        own = np.flatnonzero(near) * stride
        cosines = dots(source.descriptors[own], target.descriptors[partners])
        odds = np.exp(SHARPNESS * cosines - (self.baselines[0][own] + self.baselines[1][partners]) / 2)
        normal_cosines = dots(source.surface.normals[own] @ transform[:3, :3].T, target.surface.normals[partners])
        return stride * float(np.log(_OUTLIER_SHARE + (1 - _OUTLIER_SHARE) * odds * np.square(normal_cosines)).sum())


def _matched(source: DescribedCloud, target: DescribedCloud, sampling: str) -> tuple[Matches, _Evidence]:
    """Draw points from each cloud, and match each to the other's nearest descriptor. The best matches come first."""
    generator = np.random.default_rng(0)
    clouds = source, target
    scores = [each.overlap * each.saliency if sampling == "scores" else np.ones(len(each.points)) for each in clouds]
    descriptors = [torch.from_numpy(each.descriptors) for each in clouds]
    baselines = [_baseline(own, other) for own, other in (descriptors, descriptors[::-1])]
    pairs = []
    for own, other in ((0, 1), (1, 0)):
        drawn = np.argsort(generator.exponential(size=len(scores[own])) / (scores[own] + 1e-9))[:_SAMPLED]
        # A point that is like everything would be everyone's nearest.
        bias = torch.from_numpy((np.log(scores[other] + 1e-6) - baselines[other]).astype(np.float32)) / 2
        nearest = torch.addmm(bias, descriptors[own][drawn], descriptors[other].T, alpha=SHARPNESS).max(dim=1)[1]
        pairs.append(np.column_stack([nearest.numpy(), drawn] if own else [drawn, nearest.numpy()]))
    i, j = np.unique(np.concatenate(pairs), axis=0).T
    merit = SHARPNESS * dots(source.descriptors[i], target.descriptors[j])
    merit += (np.log(scores[0][i] * scores[1][j] + 1e-12) - baselines[0][i] - baselines[1][j]) / 2
    i, j = (each[np.argsort(-merit, kind="stable")[:_MATCHES]] for each in (i, j))
    matches = Matches(source.points[i], target.points[j], source.surface.normals[i], target.surface.normals[j])
    return matches, _Evidence(source, target, (baselines[0], baselines[1]))


def _baseline(own: Tensor, other: Tensor) -> np.ndarray:
    return (own @ other[:: max(1, len(other) // _BASELINE_POINTS)].T).mul_(SHARPNESS).exp_().mean(dim=1).log_().numpy()
