"""Point cloud files of every kind, and the readers that are one call to a library."""

import contextlib
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import replacing
from foveal.clouds.attributes import CHANNELS, Attributes, Contents, attributes_of, standardised
from foveal.clouds.e57 import read_e57
from foveal.clouds.fields import FEWEST_POINTS, AmbiguousFields, Fields, require_few, require_whole
from foveal.clouds.las import LAS_SUFFIXES, read_las
from foveal.clouds.ply import read_ply, write_vertices
from foveal.clouds.raw import read_raw
from foveal.clouds.text import read_points, read_ptx

_FARTHEST = 1e15
_HEADER_BYTES = 65536

CloudSource = str | Path | np.ndarray


class UnreadableCloud(UsageError):
    """A file that is damaged, too large, of an unknown kind, or has too few points."""


@dataclass(frozen=True)
class Cloud(Contents):
    """Contents whose `points` are float64 [N, 3], all finite."""

    dropped: int = 0
    """How many points had a NaN, an infinity, or the largest float, which some scanners write for no return."""


def read_cloud(source: CloudSource, fields: str | None = None, with_attributes: bool = False) -> Cloud:
    """Read a file, or take an array [N, 3] or wider, of which the first three columns are x, y and z.

    `fields` is the setting of that name, for files that do not name their own.
    """
    if not isinstance(source, CloudSource):
        raise UsageError(f"A cloud is a path or a NumPy array, not {type(source).__name__}.")
    name = "The array" if isinstance(source, np.ndarray) else source
    order = Fields.of(fields) if fields else None
    with _as_unreadable(name):
        read = Contents(source) if isinstance(source, np.ndarray) else _read(Path(source), order, with_attributes)
        read = replace(read, points=_from_array(read.points))  # this lets go of the file's own rows
    points = read.points
    is_finite = ((points > -_FARTHEST) & (points < _FARTHEST)).all(axis=1)
    dropped = int(len(points) - is_finite.sum())
    kept = is_finite if dropped else slice(None)
    attributes = standardised({name: values[kept] for name, values in read.attributes.items()})
    cloud = Cloud(points[kept], attributes, read.coordinate_system, read.las, dropped)
    if len(cloud.points) < FEWEST_POINTS or not np.ptp(cloud.points, axis=0).any():
        lost = f", besides {cloud.dropped:,} that are not finite" if cloud.dropped else ""
        count = counted(len(np.unique(cloud.points[:FEWEST_POINTS], axis=0)), "distinct point")
        raise UnreadableCloud(f"{name} has {count}{lost}. Aligning takes at least {FEWEST_POINTS}.")
    return cloud


def write_ply(path: Path, points: np.ndarray) -> None:
    """Write a PLY file in double precision, which survey coordinates need."""
    with replacing(path) as file:
        write_vertices(file, len(points), np.dtype(np.float64), {}, [(points, {})])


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


def _read(path: Path, fields: Fields | None, with_attributes: bool) -> Contents:
    suffix = path.suffix.lower()
    if suffix in UNREAD_KINDS:
        raise UsageError(f"{path} is {UNREAD_KINDS[suffix]}, which foveal does not read. {CONVERT_ADVICE}")
    if path.is_dir() or suffix not in CLOUD_SUFFIXES:
        raise UsageError(f"{path} is not a cloud file. Those end in {some(sorted(CLOUD_SUFFIXES), 20)}.")
    if not path.stat().st_size:
        raise UsageError(f"{path} is empty.")
    if suffix in _READERS:
        return _READERS[suffix](path, with_attributes)
    return _READERS_OF_FIELDS[suffix](path, fields, with_attributes)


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


def _pcd(path: Path, with_attributes: bool) -> Contents:
    from pypcd4 import PointCloud

    with path.open("rb") as file:
        lines = (line.split() for line in file.read(_HEADER_BYTES).splitlines())
    count = next((int(words[1]) for words in lines if words[:-1] == [b"POINTS"]), None)
    if count is None:
        raise ValueError("its header has no line POINTS")
    require_few(count)
    if not count:
        return Contents(np.zeros((0, 3)))
    cloud = PointCloud.from_path(path)
    require_whole(len(points := cloud.numpy(("x", "y", "z"))), count)
    return Contents(points, attributes_of(cloud.pc_data) | _packed_colours(cloud.pc_data) if with_attributes else {})


def _packed_colours(rows: np.ndarray) -> Attributes:
    """PCL packs a colour into 32 bits, which it often declares a float. In text, that may be the number they spell."""
    packed = next((rows[name].flatten() for name in ("rgb", "rgba") if name in (rows.dtype.names or ())), None)
    if packed is None:
        return {}
    is_bits = packed.dtype == np.float32 and not ((packed >= 1) & (packed < 1 << 24)).any()
    numbers = packed.view(np.uint32) if is_bits else packed.astype(np.uint32)
    return {name: (numbers >> shift).astype(np.uint8) for name, shift in zip(CHANNELS, (16, 8, 0), strict=True)}


def _npy(path: Path, with_attributes: bool) -> Contents:
    rows = np.load(path, mmap_mode="r")
    return Contents(rows, attributes_of(rows) if with_attributes else {})


def _npz(path: Path, with_attributes: bool) -> Contents:
    with np.load(path) as arrays:
        names = [name for name in arrays if name.lower() in ("points", "xyz", "pcd", "cloud")] or list(arrays)
        if len(names) != 1:
            raise ValueError(f"it holds the arrays {some(arrays)}, and the cloud's must be named points")
        rows = arrays[names[0]]
    return Contents(rows, attributes_of(rows) if with_attributes else {})


_READERS: dict[str, Callable[[Path, bool], Contents]] = {
    ".ply": read_ply,
    ".pcd": _pcd,
    **dict.fromkeys(LAS_SUFFIXES, read_las),
    ".e57": read_e57,
    ".ptx": read_ptx,
    ".npy": _npy,
    ".npz": _npz,
}
_READERS_OF_FIELDS: dict[str, Callable[[Path, Fields | None, bool], Contents]] = {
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
