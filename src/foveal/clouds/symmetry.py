"""The motions that might lay a surface on itself. They are proposals, for the caller to try. Units are cells."""

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.clouds.geometry import at_most
from foveal.clouds.rigid import compose

_ANGLES = np.radians([45, 60, 72, 90, 120, 144, 180, -45, -60, -72, -90, -120, -144])
"""The symmetries of shapes with up to six or with eight equal sides. A shape with more has one near one of these."""
_SHORTEST_PERIOD = 7
"""A slide by fewer bins than this, each of about a cell, is hardly another pose."""
_MOST_BINS = 1000
_VOTERS = 200
_PARALLEL, _SAME_WALL = 0.97, 0.8
"""By these cosines, normals within 14° vote for each other, and those within 37° of a winner cannot win after it."""


def likely_motions(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Transforms [T, 4, 4] that rotate about the principal axes or the commonest normals, or slide by a period.

    The axes suit any whole shape. The normals suit walls, also where the spreads are equal or a part was not scanned.
    """
    walls = _commonest(at_most(normals, _VOTERS))
    heights = points @ walls.T
    mean = points.mean(axis=0)
    middles = (heights.min(axis=0) + heights.max(axis=0)) / 2
    middle = mean + np.linalg.lstsq(walls, middles - walls @ mean, rcond=0.1)[0]
    principal = np.linalg.eigh(np.cov(points.T))[1].T
    slides = [_slides(points, normals, axis) for axis in (principal[-1], *walls)]
    return np.concatenate([_turns(principal, mean), _turns(walls, mean), _turns(walls, middle), *slides])


def _commonest(normals: np.ndarray) -> np.ndarray:
    """Up to three directions [D, 3] that most normals have. Normals may have either sign."""
    cosines = np.abs(normals @ normals.T)
    votes = (cosines > _PARALLEL).sum(axis=1)
    directions: list[np.ndarray] = []
    while votes.any() and len(directions) < 3:
        winner = cosines[votes.argmax()]
        voters = normals[winner > _PARALLEL]
        directions.append(np.linalg.eigh(voters.T @ voters)[1][:, -1])
        votes[winner > _SAME_WALL] = 0
    return np.array(directions)


def _slides(points: np.ndarray, normals: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """Slides both ways by the distance at which the faces across the axis repeat best, as those of pillars do."""
    heights = points @ axis
    bins = np.linspace(heights.min(), heights.max() + 1, int(min(np.ptp(heights), _MOST_BINS)) + _SHORTEST_PERIOD + 2)
    faces = np.histogram(heights, bins, weights=(normals @ axis) ** 4)[0]
    repeats = np.correlate(faces, faces, "full")[len(faces) - 1 :]
    period = (_SHORTEST_PERIOD + repeats[_SHORTEST_PERIOD:].argmax()) * (bins[1] - bins[0])
    return compose(np.array([np.eye(3)] * 2), np.outer([period, -period], axis))


def _turns(axes: np.ndarray, pivot: np.ndarray) -> np.ndarray:
    rotations = Rotation.from_rotvec((axes[:, None] * _ANGLES[:, None]).reshape(-1, 3)).as_matrix()
    return compose(rotations, pivot - rotations @ pivot)
