"""Which scans a run has seen, as they are or as copies, and which `eval` therefore scores."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from foveal.base.errors import Findings, counted
from foveal.clouds import geometry
from foveal.datasets.scoring import ALL, SCORING_EVERYTHING, is_given, split_to_score
from foveal.datasets.splits import History
from foveal.tasks.register.scenes import ScanReader, Scene

_CELLS_IN_A_RADIUS = 30
"""A scan is compared at this detail, whatever the run's cells, so that its dense parts count no more than the rest."""
_SPACINGS_APART = 2.5
"""A surface that is sampled at random has a point this near to 99% of its places."""
_LEAST_SHARED = 0.95
"""At least this share of each of two near copies lies on the other."""
_LARGEST_GAP = 0.08
"""Thinning a scan changes no number of its signature by more than this."""
_ROUGH_DISTANCE, _ROUGH_SHARE = 0.12, 0.8
"""Even before ICP, a copy is within that part of its radius of the original with this share of its points."""
_CANDIDATES = 3
_PROBES = 200
_ICP_STEPS = 5
_HALF_TURNS = np.array([np.diag(signs) for signs in ((1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1))])


@dataclass(frozen=True)
class _Thinned:
    """A scan, evenly thinned, in its file's units and around its own mean."""

    points: np.ndarray
    centre: np.ndarray

    @functools.cached_property
    def radius(self) -> float:
        return _radius(self.points)

    @functools.cached_property
    def axes(self) -> np.ndarray:
        """The principal axes, as the columns of a rotation."""
        axes = np.linalg.eigh(self.points.T @ self.points)[1]
        return axes * np.sign(np.linalg.det(axes))

    @functools.cached_property
    def tree(self) -> KDTree:
        return geometry.tree_of(self.points)

    @property
    def signature(self) -> np.ndarray:
        """The spreads along the axes and the quantiles of the distance from the mean, which no pose or unit changes."""
        distances = np.quantile(np.linalg.norm(self.points, axis=1), np.linspace(0.2, 0.9, 8))
        return np.concatenate([(self.points @ self.axes).std(axis=0), distances]) / self.radius


class Originals:
    """Readable scans, among which to look for the one that another is a copy of."""

    def __init__(self, paths: Iterable[Path], reader: ScanReader) -> None:
        self._paths = list(paths)
        self._reader = reader
        self._by_digest = {reader.digest(path): path for path in self._paths}
        self._thinned = functools.lru_cache(256)(self._thin)
        self._signatures = np.array([self._thinned(path).signature for path in self._paths])

    def of(self, path: Path) -> Path | None:
        """The original of the scan at `path`, if it has one here. Only the few of the most similar shape are tried."""
        if original := self._by_digest.get(self._reader.digest(path)):
            return original
        if not self._paths:
            return None
        own = self._thin(path)
        gaps = np.abs(self._signatures - own.signature).max(axis=1)
        alike = [self._paths[at] for at in np.argsort(gaps, kind="stable")[:_CANDIDATES] if gaps[at] < _LARGEST_GAP]
        return next((other for other in alike if _coincide(own, self._thinned(other))), None)

    def _thin(self, path: Path) -> _Thinned:
        scan = self._reader[path]
        points = geometry.voxel_means(scan.points, _radius(scan.points) / _CELLS_IN_A_RADIUS)
        return _Thinned(points - points.mean(axis=0), scan.centre + points.mean(axis=0))


def _radius(points: np.ndarray) -> float:
    return float(np.sqrt(points.var(axis=0).sum())) or 1.0


def _coincide(own: _Thinned, other: _Thinned) -> bool:
    """Whether the scans lie on each other, as their files have them or with their principal axes together."""
    scale = 10.0 ** round(np.log10(other.radius / own.radius))
    probes = scale * geometry.at_most(own.points, _PROBES)
    turned = geometry.compose(other.axes @ _HALF_TURNS @ own.axes.T, np.zeros(3))
    starts = np.array([geometry.compose(np.eye(3), scale * own.centre - other.centre), *turned])
    gaps = other.tree.query(geometry.moved(probes[::4], starts), distance_upper_bound=_ROUGH_DISTANCE * other.radius)[0]
    if np.isfinite(gaps).mean(axis=1).max() < _ROUGH_SHARE:
        return False
    transform = starts[gaps.clip(max=_ROUGH_DISTANCE * other.radius).mean(axis=1).argmin()]
    for _ in range(_ICP_STEPS):
        partners = other.tree.query(geometry.moved(probes, transform))[1]
        transform = geometry.fit_rigid(probes, other.points[partners], np.ones(len(probes)))

    back = geometry.moved(geometry.at_most(other.points, _PROBES), np.linalg.inv(transform)) / scale
    distances = other.tree.query(geometry.moved(probes, transform))[0], scale * own.tree.query(back)[0]
    tolerance = _SPACINGS_APART * max(scale * geometry.spacing(own.points), geometry.spacing(other.points))
    return all(np.mean(each < tolerance) >= _LEAST_SHARED for each in distances)


def lacks_sides(history: History) -> bool:
    """Whether a run is from before each scan's split was recorded."""
    return any(entry.split is None for entry in history.by_name.values())


def sides_in(scene: Scene, reader: ScanReader, history: History) -> dict[Path, str | None]:
    """The side that each scan had in the run, by its content."""
    if not history.by_digest:
        return dict.fromkeys(scene.used)
    return {path: history.split_of(reader.name(path), reader.digest(path)) for path in scene.used}


def scenes_to_score(
    scenes: list[Scene], asked: str | None, history: History, reader: ScanReader, findings: Findings
) -> tuple[str, list[Scene]]:
    """The split to score, and the scenes to find it in. Where the data has no val split, the run's own sides hold."""
    named = {scene.split for scene in scenes}
    split = split_to_score(asked, named)
    if asked == ALL:
        return split, [dataclasses.replace(scene, split=split) for scene in scenes]
    if is_given(split, named):
        return split, scenes

    pool = [scene for scene in scenes if scene.split != "test"]
    sides = {path: side for scene in pool for path, side in sides_in(scene, reader, history).items()}
    trained = {path for path, side in sides.items() if side == "train"}
    if trained and split == "train":
        return "test", _only(trained, pool)
    if trained and (unseen := _unseen(pool, sides)):
        findings.notes.append(f"Left out {counted(len(trained), 'scan')} that the run trained on.")
        return "test", _only(unseen, pool)
    if lacks_sides(history) and _has_any(pool, reader, {entry.digest for entry in history.by_name.values()}):
        return split, scenes  # such a run held scenes out by their names, as the check does again
    if asked is None and "train" not in named:
        findings.notes.append(SCORING_EVERYTHING)
    elif split == "train" or not any(sides.values()):
        return split, scenes
    return "test", _only(sides, pool)


def _unseen(pool: list[Scene], sides: Mapping[Path, str | None]) -> set[Path]:
    """New scans of a scene that was trained on show much the same place, so they count only if there are no others."""
    new_scenes = [scene for scene in pool if all(sides[path] != "train" for path in scene.used)]
    new = {path for path, side in sides.items() if side is None}
    held_out = {path for path, side in sides.items() if side == "val"}
    return held_out | new.intersection(path for scene in new_scenes for path in scene.used) or new


def _has_any(pool: list[Scene], reader: ScanReader, digests: Collection[str]) -> bool:
    return any(reader.digest(path) in digests for scene in pool for path in scene.used)


def _only(scans: Collection[Path], pool: list[Scene]) -> list[Scene]:
    """The scenes with just these scans, as a test split, which no check divides again."""
    parts = [
        dataclasses.replace(scene, split="test", skipped=frozenset(path for path in scene.used if path not in scans))
        for scene in pool
    ]
    return [scene for scene in parts if scene.used]
