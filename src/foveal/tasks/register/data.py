"""Pairs as training samples, and as cases to score."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset

from foveal.base.grouping import grouped
from foveal.clouds import geometry
from foveal.datasets.splits import interleave
from foveal.tasks.register.levels import Level, levels_of
from foveal.tasks.register.loss import POSITIVE, Sample
from foveal.tasks.register.scenes import Pair, Scan, ScanReader, common_cell

# Augmentation. Lengths are in cells.
_ZOOM = (0.95, 1.3)
_LOG_STRETCH = 0.12
_JITTER = 0.04
_CROP_PROBABILITY = 0.75
_KEPT_BY_A_CROP = (0.45, 0.9)
_FEWEST_TO_CROP = 1000
# A scan without a pose is cut into two parts. These are the share of its points that both have, and where that lies.
_SHARED_SLAB = (0.08, 0.45)
_SLAB_MIDDLE = (0.42, 0.58)
_CUTS_TO_SCORE = 3
_ANCHORS = 256
"""The number of points of each cloud whose descriptors the loss compares with all of the other's."""
_ROOM_CELL = 0.05
"""The unit of 3DMatch's thresholds, in metres."""


@dataclass(frozen=True, eq=False)
class Case:
    index: int
    pair: Pair
    source: Scan
    target: Scan
    truth: np.ndarray
    """The transform from the source's coordinates, with its centre added, into the target's."""

    @property
    def unit(self) -> float:
        """The unit of the metrics' distances: the pair's cell, or for rooms in metres exactly 5 cm."""
        cell = common_cell([self.source, self.target])
        return _ROOM_CELL if _ROOM_CELL / 2 <= cell <= 2.5 * _ROOM_CELL else cell


def scans_of(pair: Pair, reader: ScanReader, generator: np.random.Generator) -> tuple[Scan, Scan, np.ndarray]:
    """The source, the target, and the true transform between them."""
    source = reader[pair.source]
    if pair.transform is not None:
        return source, reader[pair.target], pair.transform
    # Two parts that share a slab. Each has its own points and noise, or the network would match those.
    heights = source.points @ geometry.random_rotation(generator)[0]
    shared = generator.uniform(*_SHARED_SLAB)
    middle = generator.uniform(*_SLAB_MIDDLE)
    low, high = np.quantile(heights, [middle - shared / 2, middle + shared / 2])
    parts = [_roughened(source.points[inside], source.cell, generator) for inside in (heights <= high, heights >= low)]
    own, other = (Scan(part - part.mean(axis=0), source.centre + part.mean(axis=0), source.cell) for part in parts)
    return own, other, np.eye(4)


def _roughened(points: np.ndarray, cell: float, generator: np.random.Generator) -> np.ndarray:
    """The points as another scan might give them: with gaps where it saw nothing, slightly bent, and noisy."""
    waves = np.sin(points @ generator.normal(0, 0.15 / cell, (3, 12)) + generator.uniform(0, 2 * np.pi, 12))
    shade = waves.sum(axis=1)
    is_seen = (shade >= np.quantile(shade, generator.uniform(0, 0.25))) & (generator.random(len(points)) < 0.92)
    bent = points + waves @ generator.normal(0, 0.06 * cell, (12, 3)) + generator.normal(0, 0.08 * cell, points.shape)
    return bent[is_seen] if is_seen.sum() > 10 else bent


def labelled(
    levels: list[Level], source: np.ndarray, target: np.ndarray, truth: np.ndarray, generator: np.random.Generator
) -> Sample:
    """A training sample. `source` and `target` are the finest of `levels`, and `truth` maps the one onto the other."""
    aligned = geometry.moved(source, truth)
    overlaps = [geometry.has_partner(aligned, target, POSITIVE), geometry.has_partner(target, aligned, POSITIVE)]
    both = torch.from_numpy(np.concatenate([aligned, target], dtype=np.float32))
    anchors = [torch.from_numpy(generator.permutation(np.flatnonzero(each))[:_ANCHORS]) for each in overlaps]
    return Sample(levels, both, torch.from_numpy(np.concatenate(overlaps)), anchors)


@dataclass
class Samples(Dataset[Sample]):
    """The training data. An epoch has each scan once, with a random partner."""

    pairs: list[Pair]
    reader: ScanReader
    suits_any_threads = True

    def __post_init__(self) -> None:
        ends = [(path, pair) for pair in self.pairs for path in dict.fromkeys((pair.source, pair.target))]
        self._by_scan = list(grouped(ends, lambda end: end[0]).values())

    def __len__(self) -> int:
        return len(self._by_scan)

    def __getitem__(self, index: int) -> Sample:
        generator = np.random.default_rng(np.random.randint(2**31))
        _, pair = self._by_scan[index][generator.integers(len(self._by_scan[index]))]
        source, target, truth = scans_of(pair, self.reader, generator)
        cell = common_cell([source, target]) * np.exp(generator.uniform(*np.log(_ZOOM)))
        own = geometry.moved(source.points, target.to_cells(cell) @ truth @ geometry.compose(np.eye(3), source.centre))
        own, other = _around_the_overlap(own, target.points / cell, generator)
        # One change of shape for both, mirror images included, makes a new room of an old one.
        stretch = geometry.random_rotation(generator) * np.exp(generator.uniform(-_LOG_STRETCH, _LOG_STRETCH, 3))
        stretch *= generator.choice([-1, 1])
        rotations = [geometry.random_rotation(generator) for _ in range(2)]
        own, other = [
            geometry.voxel_means(points @ (stretch @ rotation.T) + generator.normal(0, _JITTER, points.shape), 1.0)
            for points, rotation in zip((own, other), rotations, strict=True)
        ]
        truth = geometry.compose(rotations[1] @ rotations[0].T, np.zeros(3))
        return labelled(levels_of(own, other), own, other, truth, generator)

    def name_of(self, index: int) -> str:
        return self.reader.name(self._by_scan[index][0][0])


def _around_the_overlap(own: np.ndarray, other: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """Most often, each cloud loses its part that is farthest from some shared place: that part teaches the least."""
    probes = generator.choice(own, 64)
    place = probes[geometry.tree_of(other[::4]).query(probes)[0].argmin()]
    kept = []
    for points in (own, other):
        distances = np.square(points - place - generator.normal(0, 8, 3)).sum(axis=1)
        crops = generator.random() < _CROP_PROBABILITY and len(points) > _FEWEST_TO_CROP
        share = generator.uniform(*_KEPT_BY_A_CROP) if crops else 1.0
        kept.append(points[distances <= np.quantile(distances, share)])
    return kept


@dataclass
class Cases(Dataset[Case]):
    pairs: list[Pair]
    reader: ScanReader
    rotates: bool = False

    @classmethod
    def of(cls, pairs: list[Pair], reader: ScanReader, limit: int | None = None, rotates: bool = False) -> "Cases":
        """The pairs that are not neighbours, if there are any, in an order of which each prefix is a fair sample."""
        pairs = [pair for pair in pairs if not pair.are_neighbours] or pairs
        pairs = [pair for pair in pairs for _ in range(_CUTS_TO_SCORE if pair.transform is None else 1)]
        order = interleave([f"{reader.name(pair.source)} {pair.target.name} {at}" for at, pair in enumerate(pairs)])
        return cls([pairs[at] for at in order[:limit]], reader, rotates)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Case:
        pair = self.pairs[index]
        generator = np.random.default_rng(index)
        source, target, truth = scans_of(pair, self.reader, generator)
        if self.rotates or pair.transform is None:
            rotation = geometry.random_rotation(generator)
            source = Scan(source.points @ rotation.T, rotation @ source.centre, source.cell)
            truth = truth @ geometry.compose(rotation.T, np.zeros(3))
        return Case(index, pair, source, target, truth)

    def is_leaked(self, index: int) -> bool:
        return self.pairs[index].is_leaked

    def name_of(self, index: int) -> str:
        pair = self.pairs[index]
        return f"{self.reader.name(pair.source)} to {pair.target.name}"
