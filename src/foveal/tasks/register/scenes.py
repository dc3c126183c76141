"""The scans of a data set, by scene, and how they are read."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from foveal.base.checksums import short_digest
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.files import read_json, write_json
from foveal.base.folders import names_below, walk
from foveal.base.grouping import grouped
from foveal.base.reading import ArrayCache
from foveal.base.text import read_table
from foveal.clouds import geometry
from foveal.clouds.fields import AmbiguousFields
from foveal.clouds.files import CLOUD_SUFFIXES, CONVERT_ADVICE, UNREAD_KINDS, Cloud, UnreadableCloud, read_cloud
from foveal.clouds.geometry import compose, moved
from foveal.clouds.poses import calibration_of, read_log, read_poses
from foveal.datasets.parsing import layout

KEPT_POINTS = 300_000
"""A larger cloud is thinned to this at random before anything else."""
CELLS = 5000
_SPACINGS_IN_A_CELL = 1.7
"""With smaller cells, a surface would have holes between its points."""
_FARTHEST_STRAY = 100
"""A point so many times as far out as most, such as 0 0 0 among map coordinates, would decide every mean."""
_FULL = 0.75
_LEAST_SHARE_OF_CELLS = 0.5


@dataclass(frozen=True, eq=False)
class Scan:
    points: np.ndarray
    """The file's coordinates less `centre`, so that they are small even where the file's are millions."""
    centre: np.ndarray
    cell: float
    kept_detail: np.ndarray | None = None

    @classmethod
    def of(cls, points: np.ndarray, cells: int, voxel_size: float | None) -> Self:
        points = geometry.at_most(points, KEPT_POINTS)
        points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
        centre = np.median(points, axis=0)
        points = points - centre
        ranges = np.abs(points).max(axis=1)
        points = points[ranges <= _FARTHEST_STRAY * np.quantile(ranges, 0.95)]
        return cls(points, centre, voxel_size or _cell_for(points, cells))

    @property
    def detail(self) -> np.ndarray:
        """The finest points that there are, for the last ICP."""
        return self.points if self.kept_detail is None else self.kept_detail.astype(float)

    def lighter(self, keeps_detail: bool = False) -> "Scan":
        """The scan with no more points than training can use. It may keep more beside them, as its `detail`."""
        if len(self.points) < 4 * CELLS:
            return self
        detail = geometry.at_most(self.points, KEPT_POINTS // 2).astype(np.float32) if keeps_detail else None
        return Scan(geometry.voxel_means(self.points, self.cell / 2), self.centre, self.cell, detail)

    @property
    def nbytes(self) -> int:
        return self.points.nbytes

    def to_cells(self, cell: float) -> np.ndarray:
        """The 4×4 matrix from the file's coordinates to centred ones in units of `cell`."""
        return compose(np.eye(3) / cell, -self.centre / cell)


def _cell_for(points: np.ndarray, cells: int) -> float:
    finest = _SPACINGS_IN_A_CELL * geometry.spacing(points) if len(points) > 1 else 1.0
    cell = geometry.cell_for(points, cells, finest)
    # Where density falls with range, fine cells go to the scanner's surroundings, which another scan sees sparsely.
    if (fullness := geometry.fullness(points, cell)) < _FULL:
        return geometry.cell_for(points, round(cells * max(fullness, _LEAST_SHARE_OF_CELLS)), cell)
    return cell


def common_cell(scans: Sequence[Scan]) -> float:
    """A cell size between the clouds' own, but never so fine that the coarser one has over twice its cells."""
    cells = [scan.cell for scan in scans]
    return float(max(np.exp(np.log(cells).mean()), max(cells) / 1.4))


LEAST_OVERLAP = 0.1
_CANDIDATES = 40
_PROBES = 300
_CELLS_APART = 1.5
"""A point lies on another scan if it is within this many cells of one of its points."""
_POSE_FILE = re.compile(
    r"(.*[-_ ])?(poses?|groundtruth|ground_truth|gt|trajectory|traj|odometry)([-_ ].*)?\.(txt|csv|tum)"
)
_NO_CLOUDS = re.compile(r"(calib|times|pairs|readme|licen[cs]e|notes?|rgb|depth|.*\.info|gt_overlap)\.(txt|csv)")


@dataclass(frozen=True, eq=False)
class Pair:
    source: Path
    target: Path
    transform: np.ndarray | None
    """It maps the source's points onto the target's. It is None for a pair of two parts that are cut from one scan."""
    overlap: float | None = None
    are_neighbours: bool = False
    """Whether the scans were taken one after the other, which makes the pair too easy to be scored."""
    information: np.ndarray | None = None
    is_leaked: bool = False
    """It is scored, though one of its scans, or a near copy of one, is trained on."""


@dataclass
class Scene:
    name: str
    split: str | None
    scans: list[Path]
    poses: Path | None
    limit: int | None = None
    skipped: frozenset[Path] = frozenset()

    @property
    def used(self) -> list[Path]:
        """The scans to read. A `limit` takes the first ones, since scans that follow each other overlap."""
        return [path for path in self.scans[: self.limit] if path not in self.skipped]


class ScanFacts(NamedTuple):
    """What is kept of every scan that was read."""

    points: int
    dropped: int
    """How many more points the file has, with NaN or infinity."""
    cell: float
    digest: str


@dataclass
class ScanReader:
    """Reads scans, and keeps as many as fit."""

    root: Path
    cells: int
    voxel_size: float | None
    fields: str | None = None
    keeps_detail: bool = False
    cache: ArrayCache[Scan] = field(default_factory=lambda: ArrayCache(2048))
    facts: dict[Path, ScanFacts] = field(default_factory=dict)

    def __getitem__(self, path: Path) -> Scan:
        return self.cache.get(path) or self.add(path, read_cloud(path, self.fields))

    def add(self, path: Path, cloud: Cloud) -> Scan:
        """Take in the cloud that was read from `path`."""
        self.cache.put(path, scan := Scan.of(cloud.points, self.cells, self.voxel_size).lighter(self.keeps_detail))
        digest = short_digest(cloud.points.tobytes())
        self.facts[path] = ScanFacts(len(cloud.points), cloud.dropped, scan.cell, digest)
        return scan

    def digest(self, path: Path) -> str | None:
        if path not in self.facts:
            with contextlib.suppress(UnreadableCloud):  # the check names it
                self[path]
        return self.facts[path].digest if path in self.facts else None

    def name(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()


SCAN_LIST = "scans.json"
"""The file that stands for the data of a run whose scans lie anywhere. All are trained on, without poses."""
_LIST_FORMAT = 1


def write_scan_list(path: Path, scans: Iterable[Path]) -> None:
    write_json(path, {"format": _LIST_FORMAT, "scans": [str(scan.absolute()) for scan in scans]})


def find_scenes(root: Path, use_poses: bool) -> list[Scene]:
    """Each folder of clouds is a scene, and so are the scans of a `SCAN_LIST`."""
    if root.name == SCAN_LIST and root.is_file():
        return [Scene(root.name, "train", list(map(Path, read_json(root, _LIST_FORMAT)["scans"])), None)]
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Name the folder that holds the scans.")
    files = list(walk(root))
    logs = {path.parent: path for path in files if _POSE_FILE.fullmatch(path.name.lower())}
    logs |= {path.parent: path for path in files if path.name.lower() == "gt.log"}
    folders = grouped(clouds_among(files, root), lambda path: path.parent)
    scenes = []
    for members in folders.values():
        folder = members[0].parent
        siblings = sum(other[0].parent.parent == folder.parent for other in folders.values())
        # Beside the scans; in 3DMatch's `-evaluation` folder; or, as in KITTI, one folder up.
        places = [folder, folder.with_name(f"{folder.name}-evaluation"), *([folder.parent] if siblings == 1 else [])]
        poses = next((logs[place] for place in places if place in logs), None)
        kitti = root / "poses" / f"{folder.parent.name}.txt"
        poses = poses or (kitti if kitti in files else None)
        if folder != root / "poses":
            parts = folder.relative_to(root).parts
            scenes.append(
                Scene("/".join(parts) or root.name, layout.split_of(parts), members, poses if use_poses else None)
            )
    return scenes


def clouds_among(files: Iterable[Path], root: Path) -> list[Path]:
    """Those of the files in the folder `root` that are scans, and not poses or notes. There must be one."""
    scans = [
        path
        for path in files
        if path.suffix.lower() in CLOUD_SUFFIXES
        and not (_POSE_FILE.fullmatch(path.name.lower()) or _NO_CLOUDS.fullmatch(path.name.lower()))
    ]
    if not (scans := _without_notes(scans)):
        advice = unread_files(root) or f"Their names end in {some(sorted(CLOUD_SUFFIXES), 20)}."
        raise UsageError(f"{root} has no point clouds that foveal reads. {advice}")
    return scans


def unread_files(root: Path, listed: Callable[[Iterable[str]], str] = some) -> str | None:
    """What to say of the files that hold points in a kind that is not read, if there are any."""
    names = list(names_below(root, UNREAD_KINDS)) if root.is_dir() else []
    kinds = listed(f"{name} ({UNREAD_KINDS[Path(name).suffix.lower()]})" for name in names)
    return f"Left out {counted(len(names), 'file')} of another kind: {kinds}. {CONVERT_ADVICE}" if names else None


def _without_notes(files: list[Path]) -> list[Path]:
    """A text file that is no cloud is a damaged scan if others are named like it, and else somebody's notes."""

    def pattern(path: Path) -> tuple[Path, str]:
        return path.parent, re.sub(r"\d+", "", path.name)

    def is_note(path: Path) -> bool:
        if path.suffix.lower() not in (".txt", ".csv", ".tsv") or alike[pattern(path)] > 1:
            return False
        try:
            read_cloud(path)
        except AmbiguousFields:
            return False
        except UnreadableCloud:
            return len(files) > 1  # or nothing would be left to say what is wrong with
        return False

    alike = Counter(map(pattern, files))
    return [path for path in files if not is_note(path)]


def read_pairs(scene: Scene, reader: ScanReader, findings: Findings) -> list[Pair]:
    """Reads every scan that is used. Those that cannot be read are named, and are in no pair."""
    readable = []
    for path in scene.used:
        try:
            reader[path]
            readable.append(path)
        except UnreadableCloud as error:
            findings.facts["unreadable"].append({"path": reader.name(path), "cause": str(error)})
    if scene.poses is None:
        return [Pair(path, path, None) for path in readable]
    if scene.poses.name.lower() == "gt.log":
        return _logged_pairs(scene.poses, scene, set(readable), findings)
    poses = dict(zip(scene.scans, read_poses(scene.poses, scene.scans), strict=True))
    if scene.scans[0].parent.name == "velodyne" and not calibration_of(scene.poses, scene.scans):
        findings.warnings.append(
            f"{scene.name} has no calib.txt, so its poses are taken as the scanner's. KITTI's own are the camera's."
        )
    pairs = _overlapping_pairs(readable, poses, reader)
    if not pairs:
        findings.warnings.append(
            f"No two scans of {scene.name} overlap under {scene.poses.name}. Each pose must lead from its scan into "
            "the world, in the scans' units. Mend them, or pass --no-poses."
        )
    return pairs


def _logged_pairs(log: Path, scene: Scene, readable: set[Path], findings: Findings) -> list[Pair]:
    numbered = [(int(found[1]), path) for path in scene.scans if (found := re.search(r"(\d+)$", path.stem))]
    if twice := [number for number, count in Counter(number for number, _ in numbered).items() if count > 1]:
        raise UsageError(f"Several scans of {scene.name} end in the number {some(twice)}, so {log} is ambiguous.")
    scans = dict(numbered)
    transforms = read_log(log, 4)
    information = read_log(info, 6) if (info := log.with_suffix(".info")).is_file() else {}
    overlaps = _listed_overlaps(log.with_name("pairs.csv"))
    if absent := sorted({number for key in transforms for number in key} - scans.keys()):
        findings.warnings.append(
            f"{log} names scans that are not there, and their pairs are skipped: {findings.some(absent)}."
        )
    return [
        Pair(scans[j], scans[i], transform, overlaps.get((i, j)), abs(j - i) <= 1, information.get((i, j)))
        for (i, j), transform in transforms.items()
        if {scans.get(i), scans.get(j)} <= readable
    ]


def _listed_overlaps(path: Path) -> dict[tuple[int, int], float]:
    if not path.is_file():
        return {}
    headings = {name: [name] for name in ("i", "j", "overlap")}
    table = read_table(path, headings, needed=headings)
    if not table.header:
        raise UsageError(f"{path} has no header with the columns i, j and overlap. Add it, or remove the file.")
    overlaps = {}
    for row in table.rows:
        try:
            i, j, overlap = (float(row.cell(at).replace(",", ".")) for at in table.columns.values())
            pair = int(i), int(j)
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{path}, line {row.line}: i, j and overlap are not three numbers.") from error
        if not 0 <= overlap <= 1:
            raise UsageError(f"{path}, line {row.line}: an overlap is from 0 to 1, not {overlap:g}.")
        overlaps[pair] = overlap
    return overlaps


def _overlapping_pairs(scans: list[Path], poses: dict[Path, np.ndarray], reader: ScanReader) -> list[Pair]:
    """Each scan is tried with the few whose middles are nearest, on a sample of its points."""
    if len(scans) < 2:
        return []
    probes = [
        moved(geometry.at_most(reader[path].points, _PROBES) + reader[path].centre, poses[path]) for path in scans
    ]
    middles = np.array([each.mean(axis=0) for each in probes])
    nearest = geometry.tree_of(middles).query(middles, min(len(scans), _CANDIDATES + 1))[1]
    tried = {(min(i, j), max(i, j)) for i, row in enumerate(nearest.tolist()) for j in row if i != j}
    pairs = []
    for j, group in grouped(sorted(tried), lambda key: key[1]).items():
        scan = reader[scans[j]]
        into_source = np.linalg.inv(poses[scans[j]])
        tree = geometry.tree_of(scan.points)
        for i, _ in group:
            distances = tree.query(
                moved(probes[i], into_source) - scan.centre, distance_upper_bound=_CELLS_APART * scan.cell
            )[0]
            if (overlap := float(np.isfinite(distances).mean())) >= LEAST_OVERLAP:
                transform = np.linalg.inv(poses[scans[i]]) @ poses[scans[j]]
                pairs.append(Pair(scans[j], scans[i], transform, overlap, j - i == 1))
    return pairs
