"""Hundreds of poses at once: rough ICP, and how two scans touch and contradict each other under each.

Units are cells. Arrays of vectors are [3, poses, points], since so few channels are fastest as the first axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.clouds import geometry, icp
from foveal.clouds.grid import FreeSpace, NearbyPoints

TOUCHING = 1.5
"""A point this near to the other surface lies on it."""
_WIDE_CELL = 2.5
_FREE_REACH = 24
_LEAST_DAMPING = 0.3
"""It keeps a pose that few points hold as it was at the start."""
_FARTHEST_HOVER = 7.0
_LINE_SPREAD = 0.6
"""Points that spread less than this across their line, as on a lidar's ring, give no normal."""


@dataclass(frozen=True, eq=False)
class Shape:
    """A scan that is thinned to cells of side 1, with a float32 row for each point."""

    points: np.ndarray
    normals: np.ndarray
    facing: np.ndarray
    """How surely the normal faces the scanner, from -1 to 1."""
    spreads: np.ndarray
    """The spreads [N, 3] of the point's neighbourhood, from least up."""
    viewpoints: np.ndarray
    """From where the point was seen, as far as that can be guessed."""

    @classmethod
    def union(cls, parts: Sequence["Shape"], poses: Sequence[np.ndarray]) -> "Shape":
        """The parts in one frame, where each cell keeps the point of the first part that has one in it."""
        moved = (vars(part._moved_by(pose)).values() for part, pose in zip(parts, poses, strict=True))
        columns = [np.concatenate(each, dtype=np.float32) for each in zip(*moved, strict=True)]
        kept = np.unique(geometry.cell_keys(columns[0], 1.0), return_index=True)[1]
        return cls(*(each[kept] for each in columns))

    def _moved_by(self, pose: np.ndarray) -> "Shape":
        points, viewpoints = geometry.moved(self.points, pose), geometry.moved(self.viewpoints, pose)
        return replace(self, points=points, normals=self.normals @ pose[:3, :3].T, viewpoints=viewpoints)

    @cached_property
    def surface(self) -> icp.Surface:
        return icp.Surface(geometry.tree_of(self.points), self.normals.astype(float))

    @cached_property
    def flatness(self) -> np.ndarray:
        """1 on a wall or a floor, and 0 in foliage or on a line, where a normal means nothing."""
        least, middle = self.spreads[:, 0], self.spreads[:, 1]
        return (1 - 2 * least / (middle + 1e-6)).clip(0, 1) * (middle / _LINE_SPREAD).clip(0, 1) ** 2

    @cached_property
    def columns(self) -> np.ndarray:
        """The points above the normals, as [6, N]."""
        return np.ascontiguousarray(np.hstack([self.points, self.normals]).T)

    @cached_property
    def near(self) -> NearbyPoints:
        return NearbyPoints(self.columns[:3], 1.0)

    @cached_property
    def wide(self) -> NearbyPoints:
        return NearbyPoints(self.columns[:3], _WIDE_CELL)

    @cached_property
    def free(self) -> FreeSpace:
        return FreeSpace(self.columns[:3], self.viewpoints.T, TOUCHING, _FREE_REACH)


class _Meeting(NamedTuple):
    """Moved points of the source, each with a nearby point of the target."""

    partners: np.ndarray
    normals: np.ndarray
    """The partners' normals."""
    gaps: np.ndarray
    """The way to the partner, along its normal."""
    squared_distances: np.ndarray
    cosines: np.ndarray
    """Between the two normals."""


def _moved(source: Shape, rows: np.ndarray, transforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points and the normals at `rows` under each transform."""
    by_axis = transforms[:, :3].astype(np.float32).transpose(1, 0, 2)
    rotations, columns = by_axis[..., :3].reshape(-1, 3), source.columns[:, rows]
    points, normals = ((rotations @ each).reshape(3, len(transforms), -1) for each in (columns[:3], columns[3:]))
    return points + by_axis[..., 3:], normals


def _met(points: np.ndarray, normals: np.ndarray, target: Shape, grid: NearbyPoints) -> _Meeting:
    partners = grid[points]
    theirs = target.columns.take(partners, axis=1)
    ways = theirs[:3] - points
    return _Meeting(partners, theirs[3:], _dot(ways, theirs[3:]), _dot(ways, ways), _dot(normals, theirs[3:]))


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ctn,ctn->tn", a, b)


def settled(
    source: Shape, rows: np.ndarray, target: Shape, transforms: np.ndarray, radii: Sequence[float]
) -> np.ndarray:
    """`transforms` [T, 4, 4] after a step of point-to-plane ICP for each radius, on the source's points at `rows`."""
    for radius in radii:
        points, normals = _moved(source, rows, transforms)
        met = _met(points, normals, target, target.wide if radius >= _WIDE_CELL else target.near)
        weights = icp.weights_of(met.gaps, met.cosines, radius) * (met.squared_distances < (radius + 0.5) ** 2)
        totals = weights.sum(axis=1) + 1e-6
        centres = np.einsum("ctn,tn->ct", points, weights) / totals
        points -= centres[..., None]
        reaches = np.sqrt((_dot(points, points) * weights).sum(axis=1) / totals)[:, None] + 1
        (x, y, z), (u, v, w) = points / reaches, met.normals
        system = np.stack([y * w - z * v, z * u - x * w, x * v - y * u, u, v, w, met.gaps], axis=1)
        products = (system * weights[:, None]) @ system.mT
        damping = (icp.DAMPING * totals + _LEAST_DAMPING)[:, None, None] * np.eye(6)
        steps = np.linalg.solve(products[:, :6, :6] + damping, products[:, :6, 6:])[..., 0]
        rotations = Rotation.from_rotvec(steps[:, :3] / reaches).as_matrix()
        shifts = centres.T - np.einsum("tij,jt->ti", rotations, centres) + steps[:, 3:]
        transforms = geometry.compose(rotations, shifts) @ transforms
    return transforms


class Touches(NamedTuple):
    """An entry for each probe of the source that a pose lays on the target."""

    poses: np.ndarray
    own: np.ndarray
    partners: np.ndarray
    cosines: np.ndarray
    weight: int
    """The number of points that a probe stands for."""


class Contact(NamedTuple):
    """Numbers of the source's points [T], under each pose."""

    lying: np.ndarray
    """They lie on the target."""
    facing: np.ndarray
    """They lie on it, and both scans see that surface from the same side."""
    holding: np.ndarray
    """They lie on it, and resist a slide in the loosest direction."""
    skew: np.ndarray
    """They lie on it where both are flat, but at an angle."""
    in_front: np.ndarray
    """They hover before a surface that the target's scanner saw."""
    before_flat: np.ndarray
    """They hover before a flat one."""
    seen_through: np.ndarray
    """They are in the target's free space."""


def contact(source: Shape, target: Shape, transforms: np.ndarray, probes: int) -> tuple[Contact, Touches]:
    """How the source lies on the target under each of `transforms` [T, 4, 4], estimated from about so many points."""
    stride = max(1, len(source.points) // probes)
    rows = np.arange(0, len(source.points), stride)
    points, normals = _moved(source, rows, transforms)
    near, wide = (_met(points, normals, target, grid) for grid in (target.near, target.wide))
    lies = near.squared_distances < TOUCHING**2
    is_above = wide.squared_distances - np.square(wide.gaps) < _WIDE_CELL**2
    hovers = ~lies & is_above & (np.abs(wide.gaps) > TOUCHING) & (wide.squared_distances < _FARTHEST_HOVER**2)
    in_front = hovers & (wide.gaps * target.facing[wide.partners] < 0)

    poses, at = np.nonzero(lies)
    touches = Touches(poses, rows[at], near.partners[poses, at], near.cosines[poses, at], stride)
    facing = touches.cosines * source.facing[touches.own] * target.facing[touches.partners]
    skew = (1 - np.square(touches.cosines)) * source.flatness[touches.own] * target.flatness[touches.partners]
    held = (near.normals * lies).transpose(1, 0, 2)
    counts = Contact(
        lying=lies.sum(axis=1),
        facing=np.bincount(poses, facing.clip(min=0), len(transforms)),
        holding=np.linalg.eigvalsh(held @ held.mT)[:, 0].clip(min=0),
        skew=np.bincount(poses, skew, len(transforms)),
        in_front=in_front.sum(axis=1),
        before_flat=(in_front * target.flatness[wide.partners]).sum(axis=1),
        seen_through=target.free[points].sum(axis=1),
    )
    return Contact(*(stride * each for each in counts)), touches
