"""A cloud at four levels of detail, with the neighbourhoods that the network convolves over. Units are cells."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from foveal.base.errors import UsageError
from foveal.clouds import geometry
from foveal.clouds.shapes import Shape
from foveal.clouds.viewpoint import facing, soft_sign, viewpoint

LEVELS = 4
RADIUS = 2.5
"""The radius of a neighbourhood, in the cells of its level. The cell doubles at each level."""
POINT_FEATURES = 5
_NEIGHBOURS = 20
_INTERPOLATED_FROM = 3
_MOST_CELLS = 100_000
_MOST_ATTENDING = 8000
"""The most points at the third level. Attention between two such clouds takes a gigabyte for each table."""


@dataclass(frozen=True)
class Links:
    """The `indices` [N, K] of each point's neighbours, and their `weights`, which are 0 where there is none."""

    indices: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Level:
    """One level of two clouds together, with the source's points first."""

    points: Tensor
    normals: Tensor
    features: Tensor
    """Each row has how surely the normal faces the scanner, from -1 to 1; three spreads; and how full `around` is."""
    viewpoints: Tensor
    """A row for each cloud, with a guess at where it was scanned from."""
    sources: int
    """The number of points that are the source's."""
    around: Links
    finer: Links | None
    """Each point's neighbours in the level before."""
    coarser: Links | None
    """The points of the next level to interpolate from."""


def levels_of(source: np.ndarray, target: np.ndarray) -> list[Level]:
    """The levels of two clouds that are thinned to cells of side 1, finest first."""
    with ThreadPoolExecutor(1) as pool:  # the searches let go of the interpreter, so the clouds take a core each
        in_thread = pool.submit(pyramid_of, target)
        return paired(pyramid_of(source), in_thread.result())


def paired(sources: list[Level], targets: list[Level]) -> list[Level]:
    """The levels of two clouds together, from those of each."""

    def joined(own: Links, other: Links, level: int) -> Links:
        indices = torch.cat([own.indices, other.indices + sources[level].sources])
        return Links(indices, torch.cat([own.weights, other.weights]))

    return [
        Level(
            torch.cat([own.points, other.points]),
            torch.cat([own.normals, other.normals]),
            torch.cat([own.features, other.features]),
            torch.cat([own.viewpoints, other.viewpoints]),
            own.sources,
            around=joined(own.around, other.around, at),
            finer=own.finer and other.finer and joined(own.finer, other.finer, at - 1),
            coarser=own.coarser and other.coarser and joined(own.coarser, other.coarser, at + 1),
        )
        for at, (own, other) in enumerate(zip(sources, targets, strict=True))
    ]


def pyramid_of(finest: np.ndarray) -> list[Level]:
    """The levels of a single cloud."""
    points = [finest, *(geometry.voxel_means(finest, 2**at) for at in range(1, LEVELS))]
    points = [each.astype(np.float32) for each in points]
    if len(finest) > _MOST_CELLS or len(points[2]) > _MOST_ATTENDING:
        raise UsageError(
            f"A cloud fills {len(finest):,} cells, which are too many or too far apart for the network. "
            "Pass a larger --voxel-size, in the files' own units, or let foveal choose it."
        )
    trees = [geometry.tree_of(each) for each in points]
    levels = []
    for at, own in enumerate(points):
        around = geometry.neighbours(trees[at], own, _NEIGHBOURS, RADIUS * 2**at)
        # Normals come from the level before, which has more detail.
        below = max(0, at - 1)
        patch = geometry.neighbours(trees[below], own, _NEIGHBOURS, RADIUS * 2**below) if at else around
        normals, spreads = geometry.surfaces(points[below], patch)
        if at == 0:
            place = viewpoint(own, normals)
        signs = soft_sign(facing(own, normals, place))
        features = np.column_stack([signs, spreads / 2**below, around.within.mean(axis=1)])
        finer = _links(*patch) if at else None
        coarser = _interpolation(own, points[at + 1], trees[at + 1], 2**at) if at + 1 < LEVELS else None
        tensors = _floats(own), _floats(normals), _floats(features), _floats(place[None])
        levels.append(Level(*tensors, len(own), _links(*around), finer, coarser))
    return levels


def shapes_of(finest: Level) -> list[Shape]:
    """The shape of each cloud of a level that is still on the CPU."""
    parts = (each.tensor_split([finest.sources]) for each in (finest.points, finest.normals, finest.features))
    shapes = []
    for place, points, normals, features in zip(finest.viewpoints, *parts, strict=False):
        columns = points, normals, features[:, 0], features[:, 1:4], place.expand_as(points)
        shapes.append(Shape(*(each.numpy() for each in columns)))
    return shapes


def _interpolation(points: np.ndarray, coarser: np.ndarray, tree: KDTree, cell: int) -> Links:
    """Weights by the inverse of the squared distance, which half a cell keeps finite."""
    above = geometry.neighbours(tree, points, _INTERPOLATED_FROM, np.inf)
    weights = above.within / (np.square(coarser[above.indices] - points[:, None]).sum(axis=2) + (cell / 2) ** 2)
    return _links(above.indices, weights / weights.sum(axis=1, keepdims=True))


def _links(indices: np.ndarray, weights: np.ndarray) -> Links:
    return Links(torch.from_numpy(indices), _floats(weights))


def _floats(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
