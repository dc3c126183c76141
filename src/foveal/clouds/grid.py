"""Hashed voxel grids, which answer for a point in a thirtieth of a k-d tree's time, and are right nearly always.

Points are float32 arrays [3, ...] near the origin. Voxels that share a slot of the table are not told apart.
"""

import itertools

import numpy as np

_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D], np.uint32)
_SLOTS_FOR_A_POINT = 64
_AROUND = np.array(sorted(itertools.product((-1, 0, 1), repeat=3), key=lambda step: -np.abs(step).sum()))
"""A voxel's 26 neighbours from the farthest to the nearest, and then the voxel itself."""


class _Table:
    def __init__(self, points: np.ndarray, cell: float, dtype: type) -> None:
        self._cell = cell
        self._bits = min(26, int(_SLOTS_FOR_A_POINT * points.shape[1] / cell).bit_length())
        self._values: np.ndarray = np.zeros(2**self._bits, dtype)

    def _keys(self, points: np.ndarray) -> np.ndarray:
        return _hashed(np.floor(points * np.float32(1 / self._cell)))

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        return keys >> np.uint32(32 - self._bits)

    def _slots_around(self, points: np.ndarray) -> np.ndarray:
        """The slots [27, N] of each point's voxel and its neighbours. Keys are linear, so a step adds its own key."""
        return self._slots(self._keys(points) + _hashed(_AROUND.T)[:, None])

    def __getitem__(self, points: np.ndarray) -> np.ndarray:
        return self._values.take(self._slots(self._keys(points)))


def _hashed(voxels: np.ndarray) -> np.ndarray:
    x, y, z = voxels.astype(np.int32).view(np.uint32)
    return x * _MULTIPLIERS[0] + y * _MULTIPLIERS[1] + z * _MULTIPLIERS[2]


class NearbyPoints(_Table):
    """`grid[queries]` is the index of a point in or beside each query's voxel, or of any point if there is none."""

    def __init__(self, points: np.ndarray, cell: float) -> None:
        super().__init__(points, cell, np.int32)
        indices = np.arange(points.shape[1], dtype=np.int32)
        for slots in self._slots_around(points):
            self._values[slots] = indices


class FreeSpace(_Table):
    """`space[queries]` is whether the scanner looked through each query, on the last stretch of its way to a point."""

    def __init__(self, points: np.ndarray, viewpoints: np.ndarray, cell: float, reach: float) -> None:
        super().__init__(points, cell, bool)
        ways = viewpoints - points
        lengths = np.linalg.norm(ways, axis=0) + 1e-6
        shares = np.minimum(np.arange(2 * cell, reach, cell)[:, None] / lengths, 1).astype(np.float32)
        self._values[self._slots(self._keys(points[:, None] + ways[:, None].astype(np.float32) * shares))] = True
        self._values[self._slots_around(points)] = False
