"""Where scans were taken: 3DMatch's logs, and KITTI's and TUM's pose files."""

import itertools
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.base.errors import UsageError
from foveal.base.text import read_text
from foveal.clouds.files import number_rows
from foveal.clouds.geometry import compose

_SECONDS_APART = 0.05
"""A pose belongs to a scan if their times are at most this far apart: half a turn of a scanner at 10 Hz."""


def read_log(path: Path, side: int) -> dict[tuple[int, int], np.ndarray]:
    """The matrix [side, side] under each line `i j n`."""
    rows = number_rows(path)
    matrices = {}
    for line, heading in rows:
        block = [values for _, values in itertools.islice(rows, side)]
        if len(heading) != 3 or [len(values) for values in block] != [side] * side:
            raise UsageError(
                f"{path}, line {line}: a line 'i j n' and {side} rows of {side} numbers should begin here."
            )
        matrix = np.array(block)
        matrices[int(heading[0]), int(heading[1])] = _rigid(matrix[:3], path, line) if side == 4 else matrix
    if not matrices:
        raise UsageError(f"{path} lists no pairs. Write it again, or remove it.")
    return matrices


def read_poses(path: Path, scans: list[Path]) -> list[np.ndarray]:
    """The transform of each scan into the world. KITTI's rows follow the order of the names, as TUM's may."""
    rows = list(number_rows(path))
    widths = {len(values) for _, values in rows}
    if len(widths) != 1 or not widths <= {8, 12, 16}:
        raise UsageError(
            f"{path} is neither KITTI's poses, with 12 numbers in every row, nor TUM's, with a time, x y z and "
            "qx qy qz qw. Mend it, or pass --no-poses."
        )
    if widths == {8}:
        poses = [_from_quaternion(values, path, line) for line, values in rows]
        if timed := _by_time(np.array([values[0] for _, values in rows]), scans):
            return [poses[at] for at in timed]
    else:
        to_camera = _calibration(calibration_of(path, scans))
        poses = [_rigid(np.reshape(values[:12], (3, 4)), path, line) @ to_camera for line, values in rows]
    if len(poses) != len(scans):
        raise UsageError(f"{path} has {len(poses):,} poses for {len(scans):,} scans. Give one row for each scan.")
    return poses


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
        if line.startswith("Tr:"):
            try:
                matrix = np.array(line.split()[1:], float).reshape(3, 4)
            except ValueError as error:
                raise UsageError(f"{path}, line {number}: Tr should have 12 numbers.") from error
            return _rigid(matrix, path, number)
    raise UsageError(
        f"{path} has no line Tr, which leads from the scanner to the camera. Use KITTI's calibration for the laser "
        "data, or remove the file if the poses are the scanner's own."
    )


def _from_quaternion(values: list[float], path: Path, line: int) -> np.ndarray:
    if not (abs(np.linalg.norm(values[4:]) - 1) < 0.05 and np.isfinite(values).all()):
        raise UsageError(f"{path}, line {line}: the last four numbers are no unit quaternion qx qy qz qw.")
    return compose(Rotation.from_quat(values[4:]).as_matrix(), np.array(values[1:4]))


def _rigid(rows: np.ndarray, path: Path, line: int) -> np.ndarray:
    rotation = rows[:, :3]
    if not (
        np.isfinite(rows).all()
        and np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02)
        and np.linalg.det(rotation) > 0
    ):
        raise UsageError(f"{path}, line {line}: the matrix is not a rotation and a shift.")
    return compose(rotation, rows[:, 3])
