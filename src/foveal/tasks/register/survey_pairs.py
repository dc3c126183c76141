"""What a survey asks of two of its scans: how alike they are, the network's pose, and how they fit under a guess.

Transforms are between the scans' centred coordinates, in the survey's cells. A pair is worked on in cells of its own,
which are the survey's times a power of √2, so that each scan is thinned only a few times.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from foveal.clouds import geometry, icp, shapes
from foveal.clouds.geometry import moved
from foveal.clouds.pose_graph import Constraint, information_of
from foveal.clouds.shapes import TOUCHING, Shape
from foveal.engine.hardware import Hardware, device_of
from foveal.tasks.register import aligner, matching
from foveal.tasks.register.confidence import odds_not_crossing
from foveal.tasks.register.config import RegisterOptions
from foveal.tasks.register.levels import Level, paired, pyramid_of, shapes_of
from foveal.tasks.register.network import OverlapNetwork, PointOutputs
from foveal.tasks.register.polish import Detail, polished
from foveal.tasks.register.scenes import Scan, common_cell

_KEPT_THINNED, _KEPT_DETAILED = 300, 24
"""So many scans stay in memory: a thinned one takes 4 MB, and one in detail up to 20."""
_KEY_POINTS = 200
_SHARED_KEY_POINTS = 60
"""Two scans are as alike as their most alike key points, since they may share only a third of their surface."""
_SKETCH_POINTS = 128
_ROUGH_RADII, _ROUGH_PROBES = (2.5, 2.5, 1.5), 600
_FINE_RADII, _FINE_PROBES = (1.5, 1.0, 1.0), 1500
_SAME_GUESS = 1.5
"""ICP ends at the same pose from guesses that are this near."""
_FEWEST_LYING = 30
_MOST_HOVERING = 0.16
_FEWEST_CELLS_TO_JUDGE = 100
"""A smaller scan has too few points to clash with anything, so it seems to fit anywhere."""
_MOST_ZOOM_IN = 4
"""In cells that are finer than its own by more than this, a scan falls apart into single points."""


Pair = tuple[int, int]
"""The numbers of a source and a target."""


def ordered(a: int, b: int) -> Pair:
    """The pair as estimates and links are kept: the later scan is the source."""
    return max(a, b), min(a, b)


class Estimate(NamedTuple):
    """A transform from the source of a pair to its target."""

    source: int
    target: int
    transform: np.ndarray
    confidence: float

    @property
    def is_consecutive(self) -> bool:
        return abs(self.source - self.target) == 1

    def reversed(self) -> "Estimate":
        return Estimate(self.target, self.source, np.linalg.inv(self.transform), self.confidence)


class Thinned(NamedTuple):
    levels: list[Level]
    shape: Shape


@dataclass(frozen=True)
class Link:
    """Two scans after ICP from a guess."""

    constraint: Constraint
    probes: np.ndarray
    """Some of the source's points that lie on the target."""
    overlap: float
    """The share of the smaller scan that lies on the other."""
    clash: icp.Clash

    @property
    def is_clean(self) -> bool:
        return odds_not_crossing(self.clash.crossing) > 1 and self.clash.hovering < _MOST_HOVERING

    def distance_to(self, transform: np.ndarray) -> float:
        return geometry.distance_between(self.constraint.transform, transform, self.probes)


class Pairs:
    def __init__(self, network: OverlapNetwork, scans: Sequence[Scan], options: RegisterOptions) -> None:
        self._network = network
        self._options = options
        self.scans = scans
        self.cell = float(np.median([scan.cell for scan in scans]))
        self._thinned = functools.lru_cache(_KEPT_THINNED)(self._thin)
        self._detailed = functools.lru_cache(_KEPT_DETAILED)(self._detail)
        self._links: dict[Pair, list[tuple[np.ndarray, Link | None]]] = defaultdict(list)
        # A sketch is drawn from the cells, so that it stands for the surface, not for where the points are dense.
        cells = (geometry.voxel_means(scan.points, scan.cell) / self.cell for scan in scans)
        self.sketches = [geometry.at_most(each, _SKETCH_POINTS) for each in cells]

    def zoom(self, *members: int) -> float:
        """The size of the cells for these scans, in the survey's."""
        cell = common_cell([self.scans[at] for at in members])
        return float(2 ** (np.round(2 * np.log2(cell / self.cell)) / 2))

    def _detail(self, at: int, zoom: float) -> Detail:
        return Detail(self.scans[at].detail / (self.cell * zoom))

    def _thin(self, at: int, zoom: float) -> Thinned:
        levels = pyramid_of(geometry.voxel_means(self.scans[at].points / (self.cell * zoom), 1.0))
        return Thinned(levels, shapes_of(levels[0])[0])

    @torch.no_grad()
    def _outputs(self, source: Thinned, target: Thinned) -> tuple[PointOutputs, PointOutputs]:
        return self._network(Hardware(device_of(self._network)).place(paired(source.levels, target.levels)))

    def degeneracy(self, at: int) -> str | None:
        return aligner.degeneracy("scan", self._thinned(at, self.zoom(at)).shape)

    def can_be_judged(self, source: int, target: int) -> bool:
        """Whether both scans have a shape that can show a pose to be wrong, in the cells of this pair."""
        both = (self._thinned(at, self.zoom(source, target)).shape for at in (source, target))
        return all(len(each.points) >= _FEWEST_CELLS_TO_JUDGE and not aligner.degeneracy("scan", each) for each in both)

    def union(self, poses: Mapping[int, np.ndarray], zoom: float) -> Shape:
        """The scans as one cloud in cells of the size `zoom`, under poses that lead into the first one's frame."""
        poses = {at: pose for at, pose in poses.items() if self.zoom(at) <= _MOST_ZOOM_IN * zoom}
        parts = [self._thinned(at, zoom).shape for at in poses]
        if len(parts) == 1:
            return parts[0]
        return Shape.union(parts, [scaled(pose, 1 / zoom) for pose in poses.values()])

    def key_descriptors(self, at: int) -> torch.Tensor:
        """The descriptors [K, D] of some salient points of a scan. Those of a small scan repeat."""
        thinned = self._thinned(at, self.zoom(at))
        own = self._outputs(thinned, thinned)[0]
        rows = matching.drawn(own.saliency.sigmoid().cpu().numpy(), _KEY_POINTS)
        return own.descriptors[np.resize(rows, _KEY_POINTS)].cpu()

    def estimate(self, source: int, target: int) -> tuple[np.ndarray, float]:
        """The network's transform, and its confidence."""
        zoom = self.zoom(source, target)
        own, other = self._thinned(source, zoom), self._thinned(target, zoom)
        clouds = matching.described((own.shape, other.shape), self._outputs(own, other))
        pose = aligner.estimate(clouds[0], clouds[1], self._options)
        return scaled(pose.transform, zoom), pose.confidence

    def nearness(self, source: int, target: int, transform: np.ndarray) -> float:
        """About what share of the source the transform brings near the target."""
        zoom = self.zoom(source, target)
        points = (moved(self.sketches[source], transform) / zoom).astype(np.float32)
        shape = self._thinned(target, zoom).shape
        return float(np.mean(np.linalg.norm(shape.points[shape.wide[points.T]] - points, axis=1) < 2 * TOUCHING))

    def link(self, source: int, target: int, guess: np.ndarray) -> Link | None:
        """The scans after ICP from the guess, or None if they hardly touch."""
        known = self._links[source, target]
        same = _SAME_GUESS * self.zoom(source, target)
        for earlier, link in known:
            if geometry.distance_between(earlier, guess, self.sketches[source]) < same:
                return link
        known.append((guess, link := self._linked(source, target, guess)))
        return link

    def _linked(self, source: int, target: int, guess: np.ndarray) -> Link | None:
        zoom = self.zoom(source, target)
        own, other = self._thinned(source, zoom).shape, self._thinned(target, zoom).shape
        rows = np.arange(len(own.points))[:: 1 + len(own.points) // _ROUGH_PROBES]
        transform = shapes.settled(own, rows, other, scaled(guess, 1 / zoom)[None], _ROUGH_RADII)[0]
        stride = 1 + len(own.points) // _FINE_PROBES
        transform = icp.refine(own.surface, other.surface, transform, _FINE_RADII, stride)
        near, partners = other.surface.partners(moved(own.points[::stride], transform), TOUCHING)
        if (lying := stride * len(partners)) < _FEWEST_LYING:
            return None
        normals = other.surface.normals[partners], own.normals[::stride][near] @ transform[:3, :3].T
        information = information_of(zoom * other.points[partners].astype(float), *normals)
        return Link(
            Constraint(source, target, scaled(transform, zoom), information / zoom**2, lying),
            probes=zoom * geometry.at_most(own.points[::stride][near], _SKETCH_POINTS),
            overlap=min(1.0, lying / min(len(own.points), len(other.points))),
            clash=icp.clash(own.surface, other.surface, transform, TOUCHING, _FINE_PROBES // 2),
        )

    def fixed_link(self, source: int, target: int, transform: np.ndarray) -> Link:
        """A link that holds two scans as they are, where their groups fit though no two of their scans do."""
        points = moved(self.sketches[source], transform)
        axes = np.tile(np.eye(3), (len(points), 1))
        information = information_of(points.repeat(3, axis=0), axes, axes)
        constraint = Constraint(source, target, transform, information, _FEWEST_LYING)
        return Link(constraint, self.sketches[source], self.nearness(source, target, transform), icp.Clash(0, 0))

    def polished(self, link: Link) -> Link:
        """The link after ICP on all the detail that both scans have."""
        edge = link.constraint
        zoom = self.zoom(edge.source, edge.target)
        details = self._detailed(edge.source, zoom), self._detailed(edge.target, zoom)
        transform = scaled(polished(*details, scaled(edge.transform, 1 / zoom)), zoom)
        return replace(link, constraint=replace(edge, transform=transform))


def scaled(transform: np.ndarray, factor: float) -> np.ndarray:
    """The same motion, for coordinates that are `factor` times as large."""
    return geometry.compose(transform[..., :3, :3], factor * transform[..., :3, 3])


def similarities(descriptors: Sequence[torch.Tensor]) -> np.ndarray:
    """How likely each two scans [N, N] are to overlap, as a rank only, from their key descriptors."""
    everyone = torch.cat(list(descriptors))
    rows = []
    for at, own in enumerate(descriptors):
        best = (everyone @ own.T).view(len(descriptors), _KEY_POINTS, -1).amax(dim=1)
        best[at] = best.median(dim=0).values
        # A point that every scan has a match for, as on a floor, says nothing.
        rows.append((best - best.mean(dim=0)).topk(_SHARED_KEY_POINTS, dim=1).values.mean(dim=1))
    table = torch.stack(rows).numpy()
    return table + table.T
