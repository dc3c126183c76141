"""A cloud as it is worked on: of bounded size, centred, and with a cell size that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from foveal.clouds import geometry
from foveal.clouds.rigid import compose

KEPT_POINTS = 300_000
"""A larger cloud is thinned to this at random before anything else."""
CELLS = 5000
_SPACINGS_IN_A_CELL = 1.7
"""With smaller cells, a surface would have holes between its points."""


@dataclass(frozen=True, eq=False)
class Scan:
    points: np.ndarray
    """The file's coordinates less `centre`, so that they are small even where the file's are millions."""
    centre: np.ndarray
    cell: float

    @classmethod
    def of(cls, points: np.ndarray, cells: int, voxel_size: float | None) -> Self:
        points = geometry.at_most(points, KEPT_POINTS)
        points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
        centre = np.median(points, axis=0)
        points = points - centre
        finest = _SPACINGS_IN_A_CELL * geometry.spacing(points) if len(points) > 1 else 1.0
        return cls(points, centre, voxel_size or geometry.cell_for(points, cells, finest))

    def lighter(self) -> "Scan":
        """The scan with no more detail than training can use."""
        if len(self.points) < 4 * CELLS:
            return self
        return Scan(geometry.voxel_means(self.points, self.cell / 2), self.centre, self.cell)

    @property
    def nbytes(self) -> int:
        return self.points.nbytes

    def to_cells(self, cell: float) -> np.ndarray:
        """The 4×4 matrix from the file's coordinates to centred ones in units of `cell`."""
        return compose(np.eye(3) / cell, -self.centre / cell)


def common_cell(scans: Sequence[Scan]) -> float:
    """A cell size between the clouds' own, but never so fine that the coarser one has over twice its cells."""
    cells = [scan.cell for scan in scans]
    return float(max(np.exp(np.log(cells).mean()), max(cells) / 1.4))
