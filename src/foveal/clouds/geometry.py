"""The geometry of point clouds: rigid transforms, thinning, neighbourhoods and symmetries."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation


def compose(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    transform = np.zeros((*rotation.shape[:-2], 4, 4))
    transform[..., :3, :3], transform[..., :3, 3], transform[..., 3, 3] = rotation, translation, 1
    return transform


def moved(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    return points @ transform[..., :3, :3].mT + transform[..., None, :3, 3]


def fit_rigid(source: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The least-squares transforms that map `source` [..., N, 3] onto `target`, with `weights` [..., N]."""
    shares = (weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-12))[..., None, :]
    centre, target_centre = shares @ source, shares @ target
    u, _, vt = np.linalg.svd(((target - target_centre).mT * shares) @ (source - centre))
    # A flat cloud fits its mirror image equally well; keep the proper rotation.
    u[..., 2] *= np.sign(np.linalg.det(u @ vt))[..., None]
    rotation = u @ vt
    return compose(rotation, (target_centre - centre @ rotation.mT)[..., 0, :])


def random_rotation(generator: np.random.Generator) -> np.ndarray:
    """A matrix [3, 3] that is drawn uniformly from all rotations."""
    return Rotation.from_quat(generator.normal(size=4)).as_matrix()


def degrees_between(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.degrees(Rotation.from_matrix(a[:3, :3].T @ b[:3, :3]).magnitude()))


def distance_between(a: np.ndarray, b: np.ndarray, points: np.ndarray) -> float:
    """The RMS distance between where two transforms put the points."""
    return float(np.sqrt(np.square(moved(points, a - b)).sum(axis=1).mean()))


_DISC_RADIUS = 2.5


def tree_of(points: np.ndarray) -> KDTree:
    return KDTree(points, leafsize=24, balanced_tree=False)


def dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The dot product [N] of each row of `a` with that of `b`."""
    return np.einsum("nc,nc->n", a, b)


def has_partner(points: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    """Whether each of `points` has one of `others` within the radius."""
    return np.isfinite(tree_of(others).query(points, distance_upper_bound=radius)[0])


def at_most(points: np.ndarray, count: int) -> np.ndarray:
    """A random sample that is the same each time."""
    if len(points) <= count:
        return points
    return points[np.sort(np.random.default_rng(0).choice(len(points), count, replace=False))]


def cell_keys(points: np.ndarray, cell: float) -> np.ndarray:
    """A number for each point's cell. The grid wraps after 2 million cells a side."""
    return (np.floor(points / cell).astype(np.int64) & (2**21 - 1)) @ np.array([1, 2**21, 2**42])


def voxel_means(points: np.ndarray, cell: float) -> np.ndarray:
    _, members, counts = np.unique(cell_keys(points, cell), return_inverse=True, return_counts=True)
    return np.column_stack([np.bincount(members, column) for column in points.T]) / counts[:, None]


def spacing(points: np.ndarray) -> float:
    """The typical distance from a point to the nearest other. Points must not repeat."""
    return float(np.median(tree_of(points).query(at_most(points, 1000), 2)[0][:, 1]))


def cell_for(points: np.ndarray, cells: int, finest: float) -> float:
    """The side, from `finest` up, at which a surface fills no more than about this many cells."""
    cell = finest
    for _ in range(8):
        filled = len(np.unique(cell_keys(points, cell)))
        if cell == finest and filled <= cells:
            break
        # While most points have a cell to themselves, the count says little of how much larger cells must be.
        cell = max(finest, cell * (filled / cells) ** (1.0 if filled > 0.8 * len(points) > 2 * cells else 0.5))
    return cell


def fullness(points: np.ndarray, cell: float) -> float:
    """How many filled cells the emptier neighbourhoods have, as a share of those on a whole surface.

    It is about 1 for a room, and a half for a lidar sweep at any cell size, since its density falls with range.
    """
    means = voxel_means(points / cell, 1.0)
    counts = tree_of(means).query_ball_point(at_most(means, 400), _DISC_RADIUS, return_length=True)
    return float(np.quantile(counts, 0.25) / (np.pi * _DISC_RADIUS**2))


class Neighbours(NamedTuple):
    """The `indices` [N, K] of neighbours. Where one is not `within` the radius, the nearest is repeated."""

    indices: np.ndarray
    within: np.ndarray


def neighbours(tree: KDTree, queries: np.ndarray, count: int, radius: float) -> Neighbours:
    """The `count` nearest points to each query, which must have at least one within the radius."""
    distances, indices = tree.query(queries, count, distance_upper_bound=radius)
    within = np.isfinite(distances)
    return Neighbours(np.where(within, indices, indices[:, :1]), within)


def surfaces(points: np.ndarray, around: Neighbours) -> tuple[np.ndarray, np.ndarray]:
    """For each neighbourhood in `points`, a normal [N, 3] of either sign, and the spreads [N, 3] from least up."""
    weights = around.within / around.within.sum(axis=1, keepdims=True, dtype=points.dtype)
    patches = points[around.indices]
    patches -= weights[:, None] @ patches
    variances, normals = _least_axes((patches.mT * weights[:, None]) @ patches)
    return normals.astype(points.dtype), np.sqrt(np.maximum(variances, 0)).astype(points.dtype)


def _least_axes(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues [N, 3] from least up, and the first eigenvector [N, 3], in a third of LAPACK's time."""
    matrices = np.ascontiguousarray(covariances.transpose(1, 2, 0), float)
    identity = np.eye(3)[..., None]
    mean = np.trace(matrices) / 3
    shifted = matrices - mean * identity
    size = np.sqrt(np.square(shifted).sum(axis=(0, 1)) / 6) + 1e-30
    determinant = (shifted[0] * np.cross(shifted[1], shifted[2], axis=0)).sum(axis=0)
    angle = np.arccos(np.clip(determinant / size**3 / 2, -1, 1)) / 3
    values = mean + 2 * size * np.cos(angle + np.array([[2], [4], [0]]) * np.pi / 3)
    rows = matrices - values[0] * identity
    # Each is along the axis. The longest is the surest, and all vanish for points on a line.
    crossed = np.cross(rows, rows[[1, 2, 0]], axis=1)
    lengths = np.sqrt(np.square(crossed).sum(axis=1))
    axes = crossed[lengths.argmax(axis=0), :, np.arange(len(mean))] / (lengths.max(axis=0)[:, None] + 1e-300)
    is_unsure = values[1] - values[0] <= 1e-4 * values[2]
    axes[is_unsure] = np.linalg.eigh(covariances[is_unsure])[1][:, :, 0]
    return values.T, axes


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
    walls = commonest_directions(at_most(normals, _VOTERS))
    heights = points @ walls.T
    mean = points.mean(axis=0)
    middles = (heights.min(axis=0) + heights.max(axis=0)) / 2
    middle = mean + np.linalg.lstsq(walls, middles - walls @ mean, rcond=0.1)[0]
    principal = np.linalg.eigh(np.cov(points.T))[1].T
    slides = [_slides(points, normals, axis) for axis in (principal[-1], *walls)]
    return np.concatenate([_turns(principal, mean), _turns(walls, mean), _turns(walls, middle), *slides])


def commonest_directions(normals: np.ndarray) -> np.ndarray:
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
