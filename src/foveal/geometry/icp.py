"""Point-to-plane ICP, and how well the surfaces that it lays on each other hold the pose and agree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from foveal.geometry.rigid import compose, moved

_FEWEST_PAIRS = 12


@dataclass(frozen=True)
class Surface:
    tree: KDTree
    normals: np.ndarray

    def partners(self, points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Which of `points` have a point of the surface within the radius, and those points' indices."""
        distances, indices = self.tree.query(points, distance_upper_bound=radius)
        return (near := np.isfinite(distances)), indices[near]


def refine(
    source: Surface, target: Surface, transform: np.ndarray, radii: Sequence[float], stride: int = 1
) -> np.ndarray:
    """One step for each radius, on every `stride`th point of the source."""
    for radius in radii:
        points = moved(source.tree.data[::stride], transform)
        near, partners = target.partners(points, radius)
        if len(partners) < _FEWEST_PAIRS:
            break
        points, normals = points[near], target.normals[partners]
        gaps = np.einsum("nc,nc->n", target.tree.data[partners] - points, normals)
        # Where the overlap ends, the nearest point is often on another surface, which its normal gives away.
        alike = np.einsum("nc,nc->n", source.normals[::stride][near] @ transform[:3, :3].T, normals)
        weights = alike**4 / (1 + np.square(4 * gaps / radius))
        centre, reach, rows = _motions(points, normals)
        # Damped, so that a direction that the surfaces leave open stays as the matches set it.
        step = np.linalg.solve(
            (rows.T * weights) @ rows + (0.004 * weights.sum() + 1e-9) * np.eye(6), rows.T @ (weights * gaps)
        )
        turn = Rotation.from_rotvec(step[:3] / reach).as_matrix()
        transform = compose(turn, centre - turn @ centre + step[3:]) @ transform
    return transform


def firmness(points: np.ndarray, normals: np.ndarray) -> float:
    """How much the loosest unit motion lifts a surface off itself: 0 for a plane, a cylinder or a ball."""
    if len(points) < _FEWEST_PAIRS:
        return 0.0
    rows = _motions(points, normals)[2]
    return float(np.linalg.eigvalsh(rows.T @ rows / len(rows))[0])


def clash(source: Surface, target: Surface, transform: np.ndarray, radius: float) -> float:
    """How many points hover before or behind the other surface, up to four radii off, for each one that lies on it.

    Scans of one place have few. A point past the other scan's edge is off to its side, and does not count.
    """
    hovering = lying = 0
    for own, other, way in ((source, target, transform), (target, source, np.linalg.inv(transform))):
        near, partners = other.partners(points := moved(own.tree.data, way), 4 * radius)
        offsets = points[near] - other.tree.data[partners]
        distances = np.linalg.norm(offsets, axis=1)
        heights = np.abs(np.einsum("nc,nc->n", offsets, other.normals[partners]))
        hovering += int(np.sum((distances >= radius) & (heights > 0.9 * distances)))
        lying += int(np.sum(distances < radius))
    return hovering / max(lying, 1)


def _motions(points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """The centre, the mean radius, and how far each of three turns and three shifts moves a point along its normal."""
    centre = points.mean(axis=0)
    reach = float(np.sqrt(np.square(points - centre).sum(axis=1).mean())) or 1.0
    return centre, reach, np.hstack([np.cross((points - centre) / reach, normals), normals])
