"""Poses that agree best with many measured transforms, of which some are wrong (Choi, Zhou and Koltun, 2015).

A motion is a twist: a rotation vector and a velocity at the frame's origin. A turn about any one axis is then a
straight line, so that scans which can turn about a round table can do so by any angle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.linalg import eigh
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation

from foveal.clouds.geometry import compose, dots

_SLIDING_SHARE = 0.01
"""A slide along the shared surfaces costs this share of a lift off them, so that no edge leaves a direction open."""


@dataclass(frozen=True)
class Constraint:
    source: int
    target: int
    transform: np.ndarray
    """It maps the source's points onto the target's."""
    information: np.ndarray
    """`m @ information @ m` is the mean squared distance by which a motion m of the source lifts it off the target."""
    weight: float

    def between(self, source: int, target: int) -> "Constraint":
        """The same constraint, for poses that are numbered in another way."""
        return replace(self, source=source, target=target)


def information_of(points: np.ndarray, normals: np.ndarray, their_normals: np.ndarray) -> np.ndarray:
    """The information [6, 6] of the points [N, 3] of the target that the source lies on, with both scans' normals.

    It takes one's normals times the other's, or their noise would seem to hold a floor in place.
    """
    their_normals = their_normals * np.sign(dots(normals, their_normals))[:, None]
    own, theirs = (np.hstack([np.cross(points, each), each]) for each in (normals, their_normals))
    slides = np.concatenate([-_cross_matrices(points), np.broadcast_to(np.eye(3), (len(points), 3, 3))], axis=2)
    squares = np.einsum("nij,nik->jk", slides, slides) + 1e-6 * np.eye(6)
    shares, axes = eigh((own.T @ theirs + theirs.T @ own) / 2, squares)
    return (squares @ axes * (shares.clip(min=0) + _SLIDING_SHARE)) @ (squares @ axes).T / len(points)


def optimised(
    poses: np.ndarray, constraints: Sequence[Constraint], tolerances: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The `poses` [N, 4, 4] after a Gauss-Newton step for each tolerance, and each constraint's RMS lift under them.

    A constraint whose lift is past the tolerance hardly pulls, so falling tolerances close a loop first and shed wrong
    edges later. The first pose stays. The constraints must connect all poses.
    """
    sources, targets, transforms, information, weights = (
        np.array([getattr(each, name) for each in constraints])
        for name in ("source", "target", "transform", "information", "weight")
    )

    def misfits(poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each constraint's motion [E, 6] from where it wants the source to where that is, and its squared lift."""
        errors = np.linalg.inv(poses[targets]) @ poses[sources] @ np.linalg.inv(transforms)
        motions = _motions_of(errors)
        return motions, np.einsum("ei,eij,ej->e", motions, information, motions)

    ends = np.stack([sources, targets], axis=1)
    columns = (6 * ends[..., None] + np.arange(6)).reshape(-1, 12)
    for tolerance in tolerances:
        motions, squares = misfits(poses)
        # Each pose moves in its own frame, whose origin is among its points wherever the survey has got to.
        across = _adjoints(np.linalg.inv(poses[targets]) @ poses[sources])
        jacobians = np.concatenate([across, np.broadcast_to(-np.eye(6), across.shape)], axis=2)
        pulls = (weights / np.square(1 + squares / tolerance**2))[:, None, None] * jacobians.mT @ information
        places = columns.repeat(12, axis=1).ravel(), np.tile(columns, 12).ravel()
        hessian = sparse.csc_array(((pulls @ jacobians).ravel(), places), shape=(6 * len(poses),) * 2)
        gradient = np.bincount(columns.ravel(), (pulls @ motions[..., None]).ravel(), 6 * len(poses))
        steps = np.concatenate([np.zeros(6), spsolve(hessian[6:, 6:], -gradient[6:])]).reshape(-1, 6)
        poses = poses @ _transforms_of(steps)
    return poses, np.sqrt(misfits(poses)[1].clip(min=0))


def _motions_of(transforms: np.ndarray) -> np.ndarray:
    """The logarithms [T, 6], by a series that is good to 60°."""
    turns, shifts = Rotation.from_matrix(transforms[:, :3, :3]).as_rotvec(), transforms[:, :3, 3]
    across = np.cross(turns, shifts)
    return np.hstack([turns, shifts - across / 2 + np.cross(turns, across) / 12])


def _transforms_of(motions: np.ndarray) -> np.ndarray:
    turns, shifts = motions[:, :3], motions[:, 3:]
    across = np.cross(turns, shifts)
    return compose(Rotation.from_rotvec(turns).as_matrix(), shifts + across / 2 + np.cross(turns, across) / 6)


def _adjoints(transforms: np.ndarray) -> np.ndarray:
    """The matrices [T, 6, 6] that carry a small motion along each transform, into the frame that it leads to."""
    rotations = transforms[:, :3, :3]
    return np.block([[rotations, 0 * rotations], [_cross_matrices(transforms[:, :3, 3]) @ rotations, rotations]])


def _cross_matrices(vectors: np.ndarray) -> np.ndarray:
    return np.cross(vectors[:, None], -np.eye(3))
