"""Point-to-plane ICP, and how well the surfaces that it lays on each other hold the pose and agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from foveal.clouds.geometry import compose, dots, moved

_FEWEST_PAIRS = 12
DAMPING = 0.004
"""It keeps a direction that the surfaces leave open as the starting pose has it."""
_CROSSING_COSINE = 0.5
"""Surfaces cross where the cosine between their normals is under this."""


@dataclass(frozen=True)
class Surface:
    tree: KDTree
    normals: np.ndarray

    def partners(self, points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Which of `points` have a point of the surface within the radius, and those points' indices."""
        distances, indices = self.tree.query(points, distance_upper_bound=radius)
        near = np.isfinite(distances)
        return near, indices[near]


def refine(
    source: Surface, target: Surface, transform: np.ndarray, radii: Sequence[float], stride: int = 1
) -> np.ndarray:
    """Refine `transform` by one step for each radius, on every `stride`th point of the source."""
    for radius in radii:
        points = moved(source.tree.data[::stride], transform)
        near, partners = target.partners(points, radius)
        if len(partners) < _FEWEST_PAIRS:
            break
        points, normals = points[near], target.normals[partners]
        gaps = dots(target.tree.data[partners] - points, normals)
        cosines = dots(source.normals[::stride][near] @ transform[:3, :3].T, normals)
        weights = weights_of(gaps, cosines, radius)
        centre, reach, rows = _motions(points, normals)
        damping = (DAMPING * weights.sum() + 1e-9) * np.eye(6)
        step = np.linalg.solve((rows.T * weights) @ rows + damping, rows.T @ (weights * gaps))
        rotation = Rotation.from_rotvec(step[:3] / reach).as_matrix()
        transform = compose(rotation, centre - rotation @ centre + step[3:]) @ transform
    return transform


def weights_of(gaps: np.ndarray, cosines: np.ndarray, radius: float) -> np.ndarray:
    """Where the overlap ends, the nearest point is often on another surface, which its normal or its gap gives away."""
    return np.square(np.square(cosines)) / (1 + np.square(gaps * (4 / radius)))


class Stability(NamedTuple):
    """How much the loosest unit motion lifts two surfaces off each other: 0 for a plane, a cylinder or a ball."""

    own: float
    """The stability as the target's normals measure it."""
    agreed: float
    """The stability as the product of both surfaces' normals measures it, in which their noise cancels."""


def stability(source: Surface, target: Surface, transform: np.ndarray, radius: float) -> Stability:
    """The geometric stability of the parts that `transform` lays within the radius of each other."""
    near, partners = target.partners(moved(source.tree.data, transform), radius)
    if len(partners) < _FEWEST_PAIRS:
        return Stability(0.0, 0.0)
    points, normals = target.tree.data[partners], target.normals[partners]
    rotated = source.normals[near] @ transform[:3, :3].T
    rotated *= np.sign(dots(rotated, normals))[:, None]
    rows, their_rows = _motions(points, normals)[2], _motions(points, rotated)[2]
    products = rows.T @ rows, (rows.T @ their_rows + their_rows.T @ rows) / 2
    return Stability(*(float(np.linalg.eigvalsh(each / len(rows))[0]) for each in products))


class Clash(NamedTuple):
    """The points that contradict the other surface, for each one that lies on it. Scans of one place have few."""

    hovering: float
    """The points before or behind the other surface. One past that scan's edge is to its side, and does not count."""
    crossing: float
    """Those hovering points whose own surface runs into the other, which no bend or noise of a scan explains."""


def clash(source: Surface, target: Surface, transform: np.ndarray, radius: float, probes: int | None = None) -> Clash:
    """The clash of points up to four radii off. With `probes`, it is estimated from so many points of each surface."""
    hovering = crossing = lying = 0
    for own, other, way in ((source, target, transform), (target, source, np.linalg.inv(transform))):
        stride = max(1, len(own.normals) // probes) if probes else 1
        points = moved(own.tree.data[::stride], way)
        near, partners = other.partners(points, 4 * radius)
        offsets = points[near] - other.tree.data[partners]
        normals = other.normals[partners]
        distances = np.linalg.norm(offsets, axis=1)
        hovers = (distances >= radius) & (np.abs(dots(offsets, normals)) > 0.9 * distances)
        cosines = dots(own.normals[::stride][near] @ way[:3, :3].T, normals)
        hovering += stride * int(hovers.sum())
        crossing += stride * int(np.sum(hovers & (np.abs(cosines) < _CROSSING_COSINE)))
        lying += stride * int(np.sum(distances < radius))
    return Clash(hovering / max(lying, 1), crossing / max(lying, 1))


def _motions(points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """The centre, the mean radius, and how far each of three turns and three shifts moves a point along its normal."""
    centre = points.mean(axis=0)
    reach = float(np.sqrt(np.square(points - centre).sum(axis=1).mean())) or 1.0
    return centre, reach, np.hstack([np.cross((points - centre) / reach, normals), normals])
