"""A guess at where a scan was taken from. Unlike a file's origin, it moves with the scan. Units are cells."""

import itertools

import numpy as np

from foveal.clouds.geometry import dots
from foveal.clouds.grid import NearbyPoints

_ROUNDS = 4
_DIRECTIONS = np.array([each for each in itertools.product((-1, 0, 1), repeat=3) if any(each)])
_DISTANCE = 2.2
"""A depth camera stands about this many of its scan's radii from the middle."""
_RAYS = 200
_STEPS = np.arange(3, 30, 1.5, dtype=np.float32)
_OFF_SURFACE = 1.5
# A view costs the share of points that it hides. These weigh that against facing the surfaces, and the hollow side.
_FACING_WEIGHT, _TURNED_WEIGHT, _HEAD_START = 0.6, 0.1, 0.05


def viewpoint(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Out of the scan's hollow side, unless a view from around it shows the surfaces better, as of a counter."""
    centre = points.mean(axis=0)
    axes = np.linalg.eigh((points - centre).T @ (points - centre))[1]
    radius = np.sqrt(np.square(points - centre).sum(axis=1).mean())
    hollow = _hollow_side(points[::4], normals[::4])
    around = radius * _DIRECTIONS @ axes.T / np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)
    views = np.vstack([hollow, centre + _DISTANCE * np.vstack([hollow - centre, around])]).astype(np.float32)

    # Arrays are [3, steps, views, rays].
    columns = np.ascontiguousarray(points.T, np.float32)
    stride = max(1, len(points) // _RAYS)
    starts, their_normals = columns[:, None, None, ::stride], normals.T[:, None, None, ::stride]
    ways = views.T[:, None, :, None] - starts
    lengths = np.linalg.norm(ways, axis=0) + 1e-6
    passed = starts + ways / lengths * np.minimum(_STEPS[:, None, None], lengths)
    met = columns.take(NearbyPoints(columns, 1.0)[passed], axis=1)
    is_other_surface = np.abs(((met - starts) * their_normals).sum(axis=0)) > _OFF_SURFACE
    hidden = ((np.square(met - passed).sum(axis=0) < 1) & is_other_surface).any(axis=0).mean(axis=1)
    cosines = ((ways * their_normals).sum(axis=0) / lengths)[0]
    turned = (-soft_sign(cosines) * soft_sign(cosines[0])).clip(min=0).mean(axis=1)
    costs = hidden + _TURNED_WEIGHT * turned - _FACING_WEIGHT * np.abs(cosines).mean(axis=1)
    costs[0] -= _HEAD_START
    return views[costs.argmin()]


def _hollow_side(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    centre = guess = points.mean(axis=0)
    radius = np.sqrt(np.square(points - centre).sum(axis=1).mean())
    for _ in range(_ROUNDS):
        direction = (normals * np.tanh(4 * facing(points, normals, guess))[:, None]).mean(axis=0)
        guess = centre + radius * direction / (np.linalg.norm(direction) + 0.05)
    return guess


def facing(points: np.ndarray, normals: np.ndarray, place: np.ndarray) -> np.ndarray:
    """The cosine between each normal and the way to `place`."""
    ways = place - points
    return dots(normals, ways) / (np.linalg.norm(ways, axis=1) + 1e-6)


def soft_sign(cosines: np.ndarray) -> np.ndarray:
    """How surely a normal faces a place that is only a guess, from -1 to 1."""
    return np.tanh(5 * cosines)
