"""Aligned clouds as seen from above, which need not be along z."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from foveal.clouds import geometry

_MOST_POINTS = 200_000
_LARGEST = np.array([1040, 640])
_MARGIN = 24
_OUTLIERS = 0.3
"""The percentage of points at each end of an axis that may lie outside the picture."""
_LEVEL = 0.9
"""A surface is level if its normal has at least this cosine with the vertical."""
_PALE = 0.45
_FOR_Z = 0.25
"""Where the shape of the survey leaves doubt about which side is up, z gets this benefit."""


@dataclass(frozen=True)
class PlanView:
    points: np.ndarray
    owners: np.ndarray
    """The index of each point's cloud."""
    is_level: np.ndarray
    cell: float
    axes: np.ndarray
    """Its columns point right, to the top of the picture, and up."""
    middle: np.ndarray
    scale: float
    """Pixels for each unit of length."""
    size: tuple[int, int]

    @classmethod
    def of(cls, clouds: Sequence[np.ndarray], cells: Sequence[float], is_z_up: bool) -> Self:
        """The view of clouds that are in one frame, each with the size of its cells. A map has north at the top."""
        samples = [_sampled(*each, _MOST_POINTS // len(clouds)) for each in zip(clouds, cells, strict=True)]
        points, normals = map(np.concatenate, zip(*samples, strict=True))
        axes = np.eye(3) if is_z_up else _axes(points - points.mean(axis=0), normals)
        low, high = np.percentile(points @ axes[:, :2], (_OUTLIERS, 100 - _OUTLIERS), axis=0)
        extent = np.maximum(high - low, max(cells))
        scale = float(((_LARGEST - 2 * _MARGIN) / extent).min())
        width, height = np.round(extent * scale + 2 * _MARGIN).astype(int).tolist()
        owners = np.repeat(np.arange(len(clouds)), [len(each) for each, _ in samples])
        is_level = np.abs(normals @ axes[:, 2]) > _LEVEL
        return cls(points, owners, is_level, float(np.median(cells)), axes, (low + high) / 2, scale, (width, height))

    def pixels(self, points: np.ndarray) -> np.ndarray:
        """The places [N, 2] of points in the picture."""
        return (points @ self.axes[:, :2] - self.middle) * (self.scale, -self.scale) + np.divide(self.size, 2)

    def picture(self, colours: np.ndarray) -> Image.Image:
        """Each cloud in its colour. Floors and ceilings are pale and lie below the rest, so that walls show."""
        shuffled = np.random.default_rng(0).permutation(len(self.points))  # or the last cloud would hide the others
        shades = np.where(
            self.is_level[:, None], 255 - _PALE * (255 - colours[self.owners]), 0.85 * colours[self.owners]
        )
        dot = int(np.clip(self.cell * self.scale / 3, 1, 3))
        offsets = np.argwhere(np.ones((dot, dot))) - dot // 2
        order = shuffled[np.argsort(~self.is_level[shuffled], kind="stable")]
        places = (np.floor(self.pixels(self.points[order])).astype(int)[:, None] + offsets).reshape(-1, 2)
        is_inside = ((places >= 0) & (places < self.size)).all(axis=1)
        pixels = np.full((*self.size[::-1], 3), 255, np.uint8)
        pixels[places[is_inside, 1], places[is_inside, 0]] = shades[order.repeat(len(offsets))[is_inside]]
        return Image.fromarray(pixels)


def _sampled(cloud: np.ndarray, cell: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` evenly spread points of a cloud, and their normals."""
    cells = geometry.voxel_means(cloud, cell)
    points = geometry.at_most(cells, count)
    normals, _ = geometry.surfaces(cells, geometry.neighbours(geometry.tree_of(cells), points, 12, 4 * cell))
    return points, normals


def _axes(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Of the directions that most surfaces face, the vertical is that in which the centred points spread least."""
    directions = geometry.commonest_directions(geometry.at_most(normals, 2000))
    up = directions[(points @ directions.T).std(axis=0).argmin()]
    heights = points @ up
    # The ground, floors and tables lie below most of what stands on them.
    below = -np.median(heights[np.abs(normals @ up) > _LEVEL]) / (heights.std() or 1)
    up = up if below + _FOR_Z * up[2] >= 0 else -up
    plane = np.linalg.svd(up[None])[2][1:]
    right = np.linalg.eigh(np.cov(plane @ points.T))[1][:, -1] @ plane
    return np.column_stack([right, np.cross(up, right), up])
