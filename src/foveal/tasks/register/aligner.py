"""Two scans to a transform in their files' own coordinates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from foveal.clouds import geometry, icp
from foveal.engine.hardware import Hardware, device_of
from foveal.tasks.register.levels import Level, levels_of
from foveal.tasks.register.network import Described, OverlapNetwork
from foveal.tasks.register.pose import Pose, Side, estimate
from foveal.tasks.register.scans import Scan, common_cell

_FEWEST_CELLS = 12
_FLAT = 0.35
"""A cloud thinner than this many cells is a plane or a line."""
_FINE = 1 / 3


class Alignment(NamedTuple):
    transform: np.ndarray
    cell: float
    pose: Pose
    """In cells, as are the rest."""
    sides: tuple[Side, Side]
    levels: list[Level]
    described: tuple[Described, Described]


@dataclass(frozen=True)
class Aligner:
    network: OverlapNetwork
    estimator: str
    sampling: str

    @torch.no_grad()
    def __call__(self, source: Scan, target: Scan) -> Alignment:
        cell = common_cell([source, target])
        thinned = [geometry.voxel_means(scan.points / cell, 1.0) for scan in (source, target)]
        levels = Hardware(device_of(self.network)).place(levels_of(thinned[0], thinned[1]))
        sides = Side.both(levels[0], described := self.network(levels))
        pose = estimate(*sides, self.estimator, self.sampling)
        if doubt := next(filter(None, map(_shapeless, ("source", "target"), thinned)), None):
            pose = pose._replace(confidence=min(pose.confidence, 0.05), doubt=doubt)
        transform = pose.transform
        if min(len(scan.points) / len(own) for scan, own in zip((source, target), thinned, strict=True)) > 4:
            own, other = (_surface(scan.points / cell) for scan in (source, target))
            transform = icp.refine(own, other, transform, (1.0, 0.6, 0.6, 0.4, 0.4, 0.4), stride=2)
        in_files = np.linalg.inv(target.to_cells(cell)) @ transform @ source.to_cells(cell)
        in_files[3] = 0, 0, 0, 1
        return Alignment(in_files, cell, pose, sides, levels, described)


def _shapeless(role: str, points: np.ndarray) -> str | None:
    if len(points) < _FEWEST_CELLS:
        return f"the {role} fills only {len(points)} cells: check that both clouds are in the same units"
    spreads = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(points.T))))
    shape = "line" if spreads[1] < 2 * _FLAT else "plane" if spreads[0] < _FLAT else None
    return shape and f"the {role} is a single {shape}, which does not determine the pose"


def _surface(points: np.ndarray) -> icp.Surface:
    """Of a cloud that has more detail than its cells show."""
    tree = geometry.tree_of(fine := geometry.voxel_means(points, _FINE))
    return icp.Surface(tree, geometry.surfaces(fine, geometry.neighbours(tree, fine, 16, 1.0))[0])
