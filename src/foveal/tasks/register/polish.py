"""The last ICP, on ever finer cells for as long as both scans have the points to fill them. Units are cells."""

import itertools

import numpy as np

from foveal.clouds import geometry, icp

_STEP = 3
"""Each round's cells are this many times smaller."""
_POINTS_IN_A_CELL = 2.5
"""With fewer points than this in each cell of a round, another round has nothing to add."""
_RADII = (3.0, 2.0, 2.0, 1.5, 1.2, 1.2)
"""The radii of a round, in its own cells."""
_NEIGHBOURS, _NORMAL_RADIUS = 16, 3.0
_PROBES = 10_000
_MOST_ROUNDS = 3


class Detail:
    """A scan's surfaces at the cell sizes of the rounds, each made when it is first asked for."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points
        self._filled = len(np.unique(geometry.cell_keys(points, 1.0)))
        self._surfaces: list[icp.Surface] = []

    def has(self, round: int) -> bool:
        filled = len(self[round - 1].normals) if round else self._filled
        return round < _MOST_ROUNDS and len(self._points) > _POINTS_IN_A_CELL * filled

    def __getitem__(self, round: int) -> icp.Surface:
        while len(self._surfaces) <= round:
            cell = _cell_of(len(self._surfaces))
            points = geometry.voxel_means(self._points, cell)
            tree = geometry.tree_of(points)
            around = geometry.neighbours(tree, points, _NEIGHBOURS, _NORMAL_RADIUS * cell)
            self._surfaces.append(icp.Surface(tree, geometry.surfaces(points, around)[0]))
        return self._surfaces[round]


def polished(source: Detail, target: Detail, transform: np.ndarray) -> np.ndarray:
    for round in itertools.takewhile(lambda at: source.has(at) and target.has(at), itertools.count()):
        radii = [radius * _cell_of(round) for radius in _RADII]
        stride = 1 + len(source[round].normals) // _PROBES
        transform = icp.refine(source[round], target[round], transform, radii, stride)
    return transform


def _cell_of(round: int) -> float:
    return 1 / _STEP ** (round + 1)
