"""Point cloud files of every kind, and the readers that are one call to a library."""

import contextlib
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import write_bytes
from foveal.clouds.e57 import read_e57
from foveal.clouds.fields import FEWEST_POINTS, AmbiguousFields, Fields, require_few, require_whole
from foveal.clouds.ply import read_ply
from foveal.clouds.raw import read_raw
from foveal.clouds.text import read_points, read_ptx

_FARTHEST = 1e15
_HEADER_BYTES = 65536

CloudSource = str | Path | np.ndarray


class UnreadableCloud(UsageError):
    """A file that is damaged, too large, of an unknown kind, or has too few points."""


@dataclass(frozen=True)
class Cloud:
    points: np.ndarray
    """The coordinates [N, 3] as float64, all finite."""
    dropped: int
    """How many points had a NaN, an infinity, or the largest float, which some scanners write for no return."""


def read_cloud(source: CloudSource, fields: str | None = None) -> Cloud:
    """Read a file, or take an array [N, 3] or wider, of which the first three columns are x, y and z.

    `fields` is the setting of that name, for files that do not name their own.
    """
    if not isinstance(source, CloudSource):
        raise UsageError(f"A cloud is a path or a NumPy array, not {type(source).__name__}.")
    name = "The array" if isinstance(source, np.ndarray) else source
    order = Fields.of(fields) if fields else None
    with _as_unreadable(name):
        points = _from_array(source if isinstance(source, np.ndarray) else _read(Path(source), order))
    is_finite = ((points > -_FARTHEST) & (points < _FARTHEST)).all(axis=1)
    cloud = Cloud(points if is_finite.all() else points[is_finite], int(len(points) - is_finite.sum()))
    if len(cloud.points) < FEWEST_POINTS or not np.ptp(cloud.points, axis=0).any():
        lost = f", besides {cloud.dropped:,} that are not finite" if cloud.dropped else ""
        count = counted(len(np.unique(cloud.points[:FEWEST_POINTS], axis=0)), "distinct point")
        raise UnreadableCloud(f"{name} has {count}{lost}. Aligning takes at least {FEWEST_POINTS}.")
    return cloud


def write_ply(path: Path, points: np.ndarray) -> None:
    write_bytes(path, as_ply(points))


def as_ply(points: np.ndarray) -> bytes:
    """A PLY file in double precision, which survey coordinates need."""
    columns = "".join(f"property double {axis}\n" for axis in "xyz")
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{columns}end_header\n"
    return header.encode() + points.astype("<f8").tobytes()


@contextlib.contextmanager
def _as_unreadable(name: object) -> Iterator[None]:
    try:
        yield
    except AmbiguousFields:
        raise
    except UsageError as error:
        raise UnreadableCloud(str(error)) from error
    except OSError as error:
        raise UnreadableCloud(f"{name} cannot be read: {error.strerror or error}.") from error
    except (ValueError, LookupError, TypeError, RuntimeError, EOFError, struct.error, zipfile.BadZipFile) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UnreadableCloud(f"{name} cannot be read as a cloud: {cause}. Export it again.") from error


def _read(path: Path, fields: Fields | None) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix in UNREAD_KINDS:
        raise UsageError(f"{path} is {UNREAD_KINDS[suffix]}, which foveal does not read. {CONVERT_ADVICE}")
    if path.is_dir() or suffix not in CLOUD_SUFFIXES:
        raise UsageError(f"{path} is not a cloud file. Those end in {some(sorted(CLOUD_SUFFIXES), 20)}.")
    if not path.stat().st_size:
        raise UsageError(f"{path} is empty.")
    return _READERS[suffix](path) if suffix in _READERS else _READERS_OF_FIELDS[suffix](path, fields)


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.names:
        array = np.stack([array[axis] for axis in "xyz"], axis=-1)
    if array.ndim == 2 and array.shape[0] in (3, 4) and array.shape[1] >= FEWEST_POINTS:
        array = array.T
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= 16 or array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {array.dtype} in the shape {list(array.shape)}, and points are numbers [N, 3]")
    require_few(array.size // array.shape[-1])
    # A mapped file is copied, so that it is closed.
    return np.array(array[..., :3], np.float64, copy=isinstance(array, np.memmap) or None, order="C").reshape(-1, 3)


def _pcd(path: Path) -> np.ndarray:
    from pypcd4 import PointCloud

    with path.open("rb") as file:
        lines = (line.split() for line in file.read(_HEADER_BYTES).splitlines())
    count = next((int(words[1]) for words in lines if words[:-1] == [b"POINTS"]), None)
    if count is None:
        raise ValueError("its header has no line POINTS")
    require_few(count)
    points = PointCloud.from_path(path).numpy(("x", "y", "z")) if count else np.zeros((0, 3))
    require_whole(len(points), count)
    return points


def _las(path: Path) -> np.ndarray:
    import laspy

    try:
        with laspy.open(path) as file:
            require_few(count := file.header.point_count)
            chunks = [np.column_stack([each.x, each.y, each.z]) for each in file.chunk_iterator(1 << 20)]
    except laspy.LaspyException as error:
        raise ValueError(str(error)) from error
    require_whole(sum(map(len, chunks)), count)
    return np.concatenate([np.zeros((0, 3)), *chunks])


def _npz(path: Path) -> np.ndarray:
    with np.load(path) as arrays:
        names = [name for name in arrays if name.lower() in ("points", "xyz", "pcd", "cloud")] or list(arrays)
        if len(names) != 1:
            raise ValueError(f"it holds the arrays {some(arrays)}, and the cloud's must be named points")
        return arrays[names[0]]


_READERS: dict[str, Callable[[Path], np.ndarray]] = {
    ".ply": read_ply,
    ".pcd": _pcd,
    ".las": _las,
    ".laz": _las,
    ".e57": read_e57,
    ".ptx": read_ptx,
    ".npy": lambda path: np.load(path, mmap_mode="r"),
    ".npz": _npz,
}
_READERS_OF_FIELDS: dict[str, Callable[[Path, Fields | None], np.ndarray]] = {
    ".bin": read_raw,
    **dict.fromkeys([".xyz", ".xyzn", ".xyzrgb", ".csv", ".tsv", ".txt", ".pts", ".asc"], read_points),
}
CLOUD_SUFFIXES = frozenset(_READERS | _READERS_OF_FIELDS)

UNREAD_KINDS = {
    suffix: kind
    for kind, suffixes in {
        "a mesh": ".obj .stl .off .glb .gltf .fbx",
        "a VTK file": ".vtk .vtp",
        "a Draco file": ".drc",
        "a CloudCompare file": ".sbf",
        "a FARO scan": ".fls .fws",
        "a Leica scan": ".ptg .lgs .lgsx",
        "a RIEGL scan": ".rxp .rdbx .3dd",
        "a Z+F scan": ".zfs",
        "an Autodesk ReCap file": ".rcp .rcs",
        "an Esri zLAS file": ".zlas",
        "a ROS recording": ".bag .mcap .db3",
        "a recording of lidar packets": ".pcap .lvx .lvx2",
    }.items()
    for suffix in suffixes.split()
}
CONVERT_ADVICE = "Export the points as PLY, LAS or E57."
