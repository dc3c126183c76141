"""From two scans, by way of the network's descriptors, to the transform between them. Units are cells."""

from typing import NamedTuple

import numpy as np
import torch

from foveal.clouds import geometry, icp, shapes
from foveal.clouds.shapes import Shape
from foveal.engine.hardware import Hardware, device_of
from foveal.tasks.register import consensus, matching
from foveal.tasks.register.confidence import Overlap, confidence_of
from foveal.tasks.register.config import RegisterOptions
from foveal.tasks.register.consensus import Matches
from foveal.tasks.register.levels import Level, levels_of, shapes_of
from foveal.tasks.register.matching import DescribedCloud
from foveal.tasks.register.network import OverlapNetwork, PointOutputs
from foveal.tasks.register.polish import Detail, polished
from foveal.tasks.register.scenes import Scan, common_cell

# The search narrows, and looks closer: from a pose for each match, to those that rough ICP settles, to a few finalists.
_CANDIDATES, _CANDIDATE_PROBES = 200, 300
_FINALISTS, _FINALIST_PROBES = 12, 1500
_TOLERANCE = 2.0
"""A match that a pose lands this near is an inlier."""
_CANDIDATE_RADII, _FINALIST_RADII, _FINE_RADII = (2.5, 1.5, 1.5), (1.5, 1.5), (1.5, 1.0, 1.0)
_LEAST_CHANCE = 0.02
"""A point that the network puts outside the overlap still has this chance to be a probe."""
_ESTIMATORS = {"consistency": consensus.by_consistency, "ransac": consensus.by_ransac}
_FEWEST_CELLS = 12
_FLAT = 0.35
"""A cloud thinner than this many cells is a plane or a line."""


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
    clouds: list[DescribedCloud]
    levels: list[Level]
    outputs: tuple[PointOutputs, PointOutputs]


@torch.no_grad()
def align(network: OverlapNetwork, source: Scan, target: Scan, options: RegisterOptions) -> Alignment:
    cell = common_cell([source, target])
    levels = levels_of(*(geometry.voxel_means(scan.points / cell, 1.0) for scan in (source, target)))
    pair = shapes_of(levels[0])
    levels = Hardware(device_of(network)).place(levels)
    outputs = network(levels)
    clouds = matching.described(pair, outputs)
    pose = estimate(clouds[0], clouds[1], options)
    transform = polished(Detail(source.detail / cell), Detail(target.detail / cell), pose.transform)
    return Alignment(in_files(transform, source, target, cell), cell, pose, clouds, levels, outputs)


def in_files(transform: np.ndarray, source: Scan, target: Scan, cell: float) -> np.ndarray:
    """A transform between centred coordinates in cells, as one between the files' coordinates."""
    transform = np.linalg.inv(target.to_cells(cell)) @ transform @ source.to_cells(cell)
    transform[3] = 0, 0, 0, 1
    return transform


def estimate(source: DescribedCloud, target: DescribedCloud, options: RegisterOptions) -> Pose:
    by_scores = options.sampling == "scores"
    matches = matching.matched(source, target, options.points, by_scores)
    proposals = _ESTIMATORS[options.estimator](matches, _TOLERANCE)
    candidates = consensus.polished(matches, proposals, _TOLERANCE, _CANDIDATES)
    chances = source.overlap + _LEAST_CHANCE if by_scores else np.ones_like(source.overlap)

    def ranked(transforms: np.ndarray, radii: tuple[float, ...], probes: int) -> tuple[np.ndarray, np.ndarray]:
        """The transforms after rough ICP, and their merits, best first."""
        transforms = shapes.settled(source.shape, matching.drawn(chances, probes), target.shape, transforms, radii)
        merits = matching.merits(source, target, transforms, probes)
        order = np.argsort(-merits, kind="stable")
        return transforms[order], merits[order]

    candidates, _ = ranked(candidates, _CANDIDATE_RADII, _CANDIDATE_PROBES)
    finalists = consensus.distinct(candidates, source.shape.points, _TOLERANCE, _FINALISTS)
    finalists, merits = ranked(finalists, _FINALIST_RADII, _FINALIST_PROBES)
    best = icp.refine(source.shape.surface, target.shape.surface, finalists[0], _FINE_RADII)
    confidence, doubt = confidence_of(Overlap(source.shape, target.shape, best).fit(finalists, merits, candidates))
    if degenerate := degeneracy("source", source.shape) or degeneracy("target", target.shape):
        confidence, doubt = min(confidence, 0.05), degenerate
    return Pose(best, confidence, doubt, matches)


def degeneracy(role: str, shape: Shape) -> str | None:
    """Why the shape can give no pose, if it cannot."""
    points = shape.points
    if len(points) < _FEWEST_CELLS:
        return f"the {role} fills only {len(points)} cells: check that both clouds are in the same units"
    spreads = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(points.T))))
    kind = "line" if spreads[1] < 2 * _FLAT else "plane" if spreads[0] < _FLAT else None
    return kind and f"the {role} is a single {kind}, which does not determine the pose"
