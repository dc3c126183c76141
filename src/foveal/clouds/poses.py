"""Where scans were taken: 3DMatch's logs, and KITTI's and TUM's pose files."""

import itertools
import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.base.errors import UsageError
from foveal.base.text import heading_key, read_text
from foveal.clouds.geometry import compose
from foveal.clouds.text import NUMBER, SPREADSHEET_ERROR

_SECONDS_APART = 0.05
"""A pose belongs to a scan if their times are at most this far apart: half a turn of a scanner at 10 Hz."""
_ROUNDING = 1e-4
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_QUATERNION_PART = re.compile(r"(?:q|quat|orientation|rot).*?([wxyz])|(w)")

Row = tuple[int, list[float]]
"""A line's number and its values."""


def read_log(path: Path, side: int) -> dict[tuple[int, int], np.ndarray]:
    """The matrix [side, side] under each line `i j n`."""
    rows = iter(_number_rows(path)[1])
    blocks = {}
    for line, heading in rows:
        block = [values for _, values in itertools.islice(rows, side)]
        is_heading = len(heading) == 3 and all(map(float.is_integer, heading))
        if not is_heading or [len(values) for values in block] != [side] * side:
            raise UsageError(
                f"{path}, line {line}: a line 'i j n' and {side} rows of {side} numbers should begin here."
            )
        blocks[int(heading[0]), int(heading[1])] = line, list(itertools.chain(*block))
    if not blocks:
        raise UsageError(f"{path} lists no pairs. Write it again, or remove it.")
    if side == 4:
        return dict(zip(blocks, _from_matrices(list(blocks.values()), path), strict=True))
    return {pair: np.reshape(values, (side, side)) for pair, (_, values) in blocks.items()}


def read_poses(path: Path, scans: list[Path]) -> list[np.ndarray]:
    """The transform of each scan into the world. Rows follow the order of the names, unless their times match those."""
    titles, rows = _number_rows(path)
    if all(len(values) == 4 for _, values in rows) and len(rows) % 4 == 0:  # a line for each row of each matrix
        rows = [(rows[at][0], [v for _, values in rows[at : at + 4] for v in values]) for at in range(0, len(rows), 4)]
    if columns := _named_columns(titles, rows):
        rows = [(line, [values[at] for at in columns]) for line, values in rows]
    widths = {len(values) for _, values in rows}
    if len(widths) != 1 or not widths <= {8, 12, 13, 16, 17}:
        raise UsageError(
            f"{path} is neither KITTI's poses, with 12 numbers in every row, nor 4×4 matrices, nor TUM's poses, with "
            "a time, x y z and qx qy qz qw. Mend it, or pass --no-poses."
        )
    has_times = widths <= {8, 13, 17}
    if widths == {8}:
        poses = [_from_quaternion(values, path, line) for line, values in rows]
    else:
        to_camera = _calibration(calibration_of(path, scans))
        poses = [pose @ to_camera for pose in _from_matrices([(line, row[has_times:]) for line, row in rows], path)]
    if has_times and (timed := _by_time(np.array([values[0] for _, values in rows]), scans)):
        return [poses[at] for at in timed]
    if len(poses) != len(scans):
        raise UsageError(f"{path} has {len(poses):,} poses for {len(scans):,} scans. Give one row for each scan.")
    return poses


def _number_rows(path: Path) -> tuple[list[list[str]], list[Row]]:
    """The words of each title, comment or header above the numbers, and the rows of numbers."""
    titles: list[list[str]] = []
    rows: list[Row] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        words = _words(SPREADSHEET_ERROR.sub("nan", line).partition("#")[0])
        numbers = sum(bool(NUMBER.fullmatch(word)) for word in words)
        if words and numbers == len(words):
            rows.append((number, [float(word) for word in words]))
        elif not rows and 2 * numbers <= len(words):
            titles.append(_words(re.sub(r"#|[(\[].*?[)\]]", "", line)))
        elif words and words not in titles:  # files that were joined end to end repeat their header
            raise UsageError(f"{path}, line {number}: {line.strip()[:60]!r} is not a row of numbers.")
    return titles, rows


def _words(line: str) -> list[str]:
    """A comma between digits is a decimal one if spaces or semicolons part the line into numbers."""
    line = line.replace('"', "").replace("−", "-").replace("\ufeff", "")
    words = re.findall(r"[^\s;|]+", _DECIMAL_COMMA.sub(".", line))
    return words if len(words) > 1 and all(map(NUMBER.fullmatch, words)) else re.findall(r"[^\s,;|]+", line)


def _by_time(times: np.ndarray, scans: list[Path]) -> list[int] | None:
    """The row for each scan, if each is named for a time that has one."""
    if not all(scan.stem.replace(".", "", 1).isdecimal() for scan in scans):
        return None
    stamps = np.array([float(scan.stem) for scan in scans])
    rows = [int(np.abs(times - stamp).argmin()) for stamp in stamps]
    return rows if np.abs(times[rows] - stamps).max() < _SECONDS_APART else None


def calibration_of(poses: Path, scans: list[Path]) -> Path | None:
    """The `calib.txt`, if any. KITTI keeps it above the scans, and SemanticKITTI beside the poses."""
    places = (poses.parent, scans[0].parent, scans[0].parent.parent)
    return next((path for place in places if (path := place / "calib.txt").is_file()), None)


def _calibration(path: Path | None) -> np.ndarray:
    """The transform from the scanner to the camera, whose poses KITTI gives. It is the line `Tr`."""
    if path is None:
        return np.eye(4)
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (line := line.strip(' \t"')).startswith("Tr:"):
            try:
                matrix = np.array(_words(line.removeprefix("Tr:")), float).reshape(3, 4)
            except ValueError as error:
                raise UsageError(f"{path}, line {number}: Tr should have 12 numbers.") from error
            return _rigid(matrix, path, number)
    raise UsageError(
        f"{path} has no line Tr, which leads from the scanner to the camera. Use KITTI's calibration for the laser "
        "data, or remove the file if the poses are the scanner's own."
    )


def _named_columns(titles: list[list[str]], rows: list[Row]) -> list[int] | None:
    """The columns of the time, x y z and qx qy qz qw, if a header names a quaternion. It may start with w."""
    for names in reversed(titles):
        keys = list(map(heading_key, names))
        parts = {found[1] or found[2]: at for at, key in enumerate(keys) if (found := _QUATERNION_PART.fullmatch(key))}
        if len(names) >= 8 and len(parts) == 4 and all(len(values) == len(names) for _, values in rows):
            rest = [at for at in range(len(names)) if at not in parts.values()]
            axes = {keys[at][-1:]: at for at in reversed(rest) if keys[at] not in ("idx", "index")}
            position = [axes[axis] for axis in "xyz"] if axes.keys() >= set("xyz") else rest[1:4]
            time = max((at for at in rest if at not in position), key=lambda at: "time" in keys[at])
            return [time, *position, *(parts[part] for part in "xyzw")]
    return None


def _from_matrices(rows: list[Row], path: Path) -> list[np.ndarray]:
    """Rows of 12 or 16 numbers. A 4×4 matrix that was written by column has its shift below the rotation."""
    matrices = np.array([values for _, values in rows]).reshape(len(rows), -1, 4)
    if np.abs(matrices[:, 3:, :3]).max(initial=0) > _ROUNDING >= np.abs(matrices[:, :3, 3]).max():
        matrices = matrices.mT
    return [_rigid(matrix, path, line) for matrix, (line, _) in zip(matrices, rows, strict=True)]


def _from_quaternion(values: list[float], path: Path, line: int) -> np.ndarray:
    if not (abs(np.linalg.norm(values[4:]) - 1) < 0.05 and np.isfinite(values).all()):
        raise UsageError(f"{path}, line {line}: the last four numbers are no unit quaternion qx qy qz qw.")
    return compose(Rotation.from_quat(values[4:]).as_matrix(), np.array(values[1:4]))


def _rigid(rows: np.ndarray, path: Path, line: int) -> np.ndarray:
    rotation = rows[:3, :3]
    if not (
        np.isfinite(rows).all()
        and np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02)
        and np.linalg.det(rotation) > 0
        and np.allclose(rows[3:, :3], 0, atol=_ROUNDING)
    ):
        raise UsageError(f"{path}, line {line}: the matrix is not a rotation and a shift.")
    return compose(rotation, rows[:3, 3])
