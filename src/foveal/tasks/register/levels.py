"""A cloud at four levels of detail, with the neighbourhoods that the network convolves over. Units are cells."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foveal.base.errors import UsageError
from foveal.clouds import geometry

LEVELS = 4
RADIUS = 2.5
"""Of a neighbourhood, in the cells of its level. The cell doubles at each level."""
_NEIGHBOURS = 20
_MOST_CELLS = 100_000
_MOST_ATTENDING = 8000
"""Points of the third level. Attention between two such clouds takes a gigabyte for each table."""


@dataclass(frozen=True)
class Links:
    indices: Tensor
    """[N, K]."""
    weights: Tensor
    """[N, K]: 0 for a place that has no neighbour."""


@dataclass(frozen=True)
class Level:
    """Of two clouds together, the source's points first."""

    points: Tensor
    normals: Tensor
    traits: Tensor
    """[N, 5]: how surely the normal faces the scanner, from -1 to 1; three spreads; how full `around` is."""
    sources: int
    """How many of the points are the source's."""
    around: Links
    finer: Links | None
    """Each point's neighbours in the level before."""
    coarser: Links | None
    """The points of the next level to interpolate from."""


def levels_of(source: np.ndarray, target: np.ndarray) -> list[Level]:
    """From two clouds that are thinned to cells of side 1."""
    with ThreadPoolExecutor(1) as pool:  # the searches let go of the interpreter, so the clouds take a core each
        theirs = pool.submit(_pyramid, target)
        pairs, levels = list(zip(_pyramid(source), theirs.result(), strict=True)), []
    counts = [len(own["points"]) for own, _ in pairs]
    for at, (own, other) in enumerate(pairs):

        def joined(name: str, own: dict = own, other: dict = other) -> Tensor:
            return torch.from_numpy(np.concatenate([own[name], other[name]], dtype=np.float32))

        links = {
            name: Links(
                torch.from_numpy(np.concatenate([own[name], other[name] + counts[to]])), joined(f"{name} weights")
            )
            for name, to in (("around", at), ("finer", at - 1), ("coarser", at + 1))
            if name in own
        }
        facts = joined("points"), joined("normals"), joined("traits"), counts[at]
        levels.append(Level(*facts, links["around"], links.get("finer"), links.get("coarser")))
    return levels


def _pyramid(finest: np.ndarray) -> list[dict[str, np.ndarray]]:
    points = [finest, *(geometry.voxel_means(finest, 2**at) for at in range(1, LEVELS))]
    points = [each.astype(np.float32) for each in points]
    if len(finest) > _MOST_CELLS or len(points[2]) > _MOST_ATTENDING:
        raise UsageError(
            f"A cloud fills {len(finest):,} cells, which are too many or too far apart for the network. "
            "Pass a larger --voxel-size, in the files' own units, or let foveal choose it."
        )
    trees, levels, viewpoint = [geometry.tree_of(each) for each in points], [], None
    for at, own in enumerate(points):
        around = patch = geometry.neighbours(trees[at], own, _NEIGHBOURS, RADIUS * 2**at)
        level = {"points": own, "around": around.indices, "around weights": around.within}
        if at:
            patch = geometry.neighbours(trees[at - 1], own, _NEIGHBOURS, RADIUS * 2 ** (at - 1))
            level |= {"finer": patch.indices, "finer weights": patch.within}
        if at + 1 < LEVELS:
            above = geometry.neighbours(trees[at + 1], own, 3, np.inf)
            closeness = above.within / (np.square(points[at + 1][above.indices] - own[:, None]).sum(axis=2) + 4**at / 4)
            level |= {"coarser": above.indices, "coarser weights": closeness / closeness.sum(axis=1, keepdims=True)}
        normals, spreads = geometry.surfaces(points[max(0, at - 1)], patch)
        viewpoint = geometry.viewpoint(own[::4], normals[::4]) if viewpoint is None else viewpoint
        sureness = np.tanh(5 * geometry.facing(own, normals, viewpoint))
        traits = np.column_stack([sureness, spreads / 2 ** max(0, at - 1), around.within.mean(axis=1)])
        levels.append(level | {"normals": normals, "traits": traits})
    return levels
