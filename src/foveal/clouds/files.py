"""Point cloud files: PLY, PCD, LAS and LAZ, rows of numbers as text, KITTI's `.bin` and NumPy."""

import contextlib
import io
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import write_bytes
from foveal.base.text import read_text

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_AXES = {"x": 0, "easting": 0, "y": 1, "northing": 1, "z": 2, "elevation": 2, "height": 2}
_FIRST_LINES = 200


def number_rows(path: Path) -> Iterator[tuple[int, list[float]]]:
    """Yield the number and the values of each line that is no comment. This is too slow for a cloud."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = re.split(r"[\s,;]+", line.partition("#")[0].strip(" \t,;"))
        if words != [""]:
            if not all(map(_NUMBER.fullmatch, words)):
                raise UsageError(f"{path}, line {number}: {line.strip()[:60]!r} is not a row of numbers.")
            yield number, [float(word) for word in words]


def read_points(path: Path) -> np.ndarray:
    """Points [N, 3] from the columns that a header calls x, y and z, or else from the first three."""
    text = read_text(path)
    has_quoted_commas = '"' in text and re.search(r'"[-+]?[\d.]+,[\d.,]+"', text)
    text = text.replace('"', "").replace("−", "-")
    *first, _ = (text + "\n").split("\n", _FIRST_LINES)
    delimiter = next((mark for mark in ";\t," if _splits(first, mark)), None)
    if has_quoted_commas and delimiter == ",":
        raise UsageError(f"{path} has commas both between its numbers and in them, as in {has_quoted_commas[0]}.")
    if delimiter != ",":
        text, first = text.replace(",", "."), [line.replace(",", ".") for line in first]
    rows = [[cell.strip() for cell in line.split(delimiter)] for line in first]

    columns = [0, 1, 2]
    start = None
    for at, cells in enumerate(rows):
        if named := _named_columns(cells):
            columns = named
        elif len(cells) > max(columns) and sum(bool(_NUMBER.fullmatch(cells[column])) for column in columns) >= 2:
            # Two are enough, or a first row with a fault would pass for a title.
            start = at
            break
    if start is None:
        raise UsageError(f"{path} has no row of x, y and z in its first {_FIRST_LINES} lines.")
    if delimiter:  # a spreadsheet's blank row is a row of delimiters
        text = re.sub(rf"\n[{delimiter} ]+(?=\n|$)", "\n", text)
    try:
        return np.loadtxt(io.StringIO(text), delimiter=delimiter, skiprows=start, usecols=columns, ndmin=2)
    except ValueError as error:
        raise UsageError(
            f"{path}, {_first_fault(text, start, delimiter, columns) or error}. Mend or remove it."
        ) from error


def _splits(lines: list[str], mark: str) -> bool:
    """Whether `mark` parts the rows. A comma that stands between digits in rows parted by spaces is a decimal one."""
    rows = [line for line in lines if line.count(mark) >= 2 and re.search(r"\d", line)]
    is_decimal = mark == "," and any(re.search(r"\d +[-+]?\d", line) for line in rows[-1:])
    return len(rows) > sum(bool(re.search(r"\d", line)) for line in lines) / 2 and not is_decimal


def _named_columns(cells: list[str]) -> list[int] | None:
    """The columns of x, y and z, if this is a header. `X`, `//X`, `x (m)` and `Easting` all name the first."""
    cells = cells[1:] if cells[:1] in (["#"], ["//"]) else cells
    words = [re.sub(r"^\W*|\s*[(\[_].*", "", cell).lower() for cell in cells if not re.fullmatch(r"[(\[].*", cell)]
    places = {_AXES[word]: at for at, word in reversed(list(enumerate(words))) if word in _AXES}
    return [places[axis] for axis in range(3)] if len(places) == 3 else None


def _first_fault(text: str, start: int, delimiter: str | None, columns: list[int]) -> str | None:
    for number, line in enumerate(io.StringIO(text), 1):
        cells = line.partition("#")[0].split(delimiter)
        is_point = len(cells) > max(columns) and all(_NUMBER.fullmatch(cells[at].strip()) for at in columns)
        if number > start and "".join(cells).strip() and not is_point:
            return f"line {number}: {line.strip()[:60]!r} has no x, y and z"
    return None


MOST_POINTS = 100_000_000
_FARTHEST = 1e15
FEWEST_POINTS = 30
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


def read_cloud(source: CloudSource) -> Cloud:
    """Read a file, or take an array [N, 3] or wider, of which the first three columns are x, y and z."""
    if not isinstance(source, CloudSource):
        raise UsageError(f"A cloud is a path or a NumPy array, not {type(source).__name__}.")
    name = "The array" if isinstance(source, np.ndarray) else source
    with _as_unreadable(name):
        points = _from_array(source if isinstance(source, np.ndarray) else _read(Path(source)))
    is_finite = (np.abs(points) < _FARTHEST).all(axis=1)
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
    except UsageError as error:
        raise UnreadableCloud(str(error)) from error
    except OSError as error:
        raise UnreadableCloud(f"{name} cannot be read: {error.strerror or error}.") from error
    except (ValueError, LookupError, TypeError, RuntimeError, EOFError, struct.error, zipfile.BadZipFile) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UnreadableCloud(f"{name} cannot be read as a cloud: {cause}. Export it again.") from error


def _read(path: Path) -> np.ndarray:
    if path.is_dir() or path.suffix.lower() not in _READERS:
        raise UsageError(f"{path} is not a cloud file. Those end in {some(_READERS, 20)}.")
    if not path.stat().st_size:
        raise UsageError(f"{path} is empty.")
    return _READERS[path.suffix.lower()](path)


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.names:
        array = np.stack([array[axis] for axis in "xyz"], axis=-1)
    if array.ndim == 2 and array.shape[0] in (3, 4) and array.shape[1] >= FEWEST_POINTS:
        array = array.T
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= 16 or array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {array.dtype} in the shape {list(array.shape)}, and points are numbers [N, 3]")
    _require_few(array.size // array.shape[-1])
    return np.array(array[..., :3], np.float64).reshape(-1, 3)


def _require_few(count: int) -> None:
    if count > MOST_POINTS:
        raise ValueError(f"its {count:,} points are past the limit of {MOST_POINTS:,}; thin it or cut it into tiles")


def _stated_count(path: Path, *keyword: bytes) -> int:
    """The number of points on the header's line that starts with these words."""
    with path.open("rb") as file:
        lines = (line.split() for line in file.read(_HEADER_BYTES).splitlines())
    count = next((int(words[-1]) for words in lines if tuple(words[:-1]) == keyword), None)
    if count is None:
        raise ValueError(f"its header has no line {b' '.join(keyword).decode()}")
    _require_few(count)
    return count


def _whole(points: np.ndarray, stated: int) -> np.ndarray:
    if len(points) != stated:
        raise ValueError(f"its header promises {stated:,} points, and it holds {len(points):,}")
    return points


def _ply(path: Path) -> np.ndarray:
    from trimesh.exchange.ply import load_ply

    if not (count := _stated_count(path, b"element", b"vertex")):
        return np.zeros((0, 3))
    # In text, trimesh reads `float` as 32 bits, which would round survey coordinates to half a metre.
    header, end, body = path.read_bytes().partition(b"end_header")
    if b"format ascii" in header:
        header = re.sub(rb"property float(32)? ", b"property double ", header)
    header = header.decode("utf-8-sig", "replace").encode()  # its comments may be in any encoding
    return _whole(load_ply(io.BytesIO(header + end + body), fix_texture=False, skip_materials=True)["vertices"], count)


def _pcd(path: Path) -> np.ndarray:
    from pypcd4 import PointCloud

    count = _stated_count(path, b"POINTS")
    return _whole(PointCloud.from_path(path).numpy(("x", "y", "z")), count) if count else np.zeros((0, 3))


def _las(path: Path) -> np.ndarray:
    import laspy

    try:
        with laspy.open(path) as file:
            _require_few(count := file.header.point_count)
            chunks = [np.column_stack([each.x, each.y, each.z]) for each in file.chunk_iterator(1 << 20)]
    except laspy.LaspyException as error:
        raise ValueError(str(error)) from error
    return _whole(np.concatenate([np.zeros((0, 3)), *chunks]), count)


def _kitti(path: Path) -> np.ndarray:
    if path.stat().st_size % 16:
        raise ValueError("a KITTI scan has 16 bytes for each point: x, y, z and intensity")
    return np.memmap(path, "<f4", "r").reshape(-1, 4)


def _npz(path: Path) -> np.ndarray:
    with np.load(path) as arrays:
        names = [name for name in arrays if name.lower() in ("points", "xyz", "pcd", "cloud")] or list(arrays)
        if len(names) != 1:
            raise ValueError(f"it holds the arrays {some(arrays)}, and the cloud's must be named points")
        return arrays[names[0]]


_READERS: dict[str, Callable[[Path], np.ndarray]] = {
    ".ply": _ply,
    ".pcd": _pcd,
    ".las": _las,
    ".laz": _las,
    ".bin": _kitti,
    ".npy": lambda path: np.load(path, mmap_mode="r"),
    ".npz": _npz,
    **dict.fromkeys([".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc"], read_points),
}
CLOUD_SUFFIXES = frozenset(_READERS)
