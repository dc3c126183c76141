"""E57 files, through the extra `e57`."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import UsageError
from foveal.clouds.fields import require_few

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")


def read_e57(path: Path) -> np.ndarray:
    """The valid points of all the file's scans, each moved by its pose into the file's frame."""
    if not importlib.util.find_spec("pye57"):
        raise UsageError(f"{path} is an E57 file, which needs pye57. Install it: pip install 'foveal[e57]'")
    import pye57

    try:
        with pye57.E57(str(path)) as file:
            counts = [file.get_header(at).point_count for at in range(file.scan_count)]
            require_few(sum(counts))
            return np.concatenate([np.zeros((0, 3)), *(_scan(file, at) for at, count in enumerate(counts) if count)])
    except pye57.libe57.E57Exception as error:
        raise ValueError(str(error).partition("\n")[0]) from error  # the rest is for the library's developers


def _scan(file: Any, at: int) -> np.ndarray:
    from pye57.utils import convert_spherical_to_cartesian

    header = file.get_header(at)
    names = next((names for names in (_CARTESIAN, _SPHERICAL) if set(names) <= set(header.point_fields)), None)
    if names is None:
        raise ValueError(f"its scan {at + 1} has neither Cartesian nor spherical coordinates")
    data = file.read_scan(at, transform=False, ignore_missing_fields=True)
    points = np.column_stack([data[name] for name in names])
    if names == _SPHERICAL:
        points = convert_spherical_to_cartesian(points)
    # pye57's own transform goes by the order of a pose's numbers, which differs between writers.
    rotation, shift = np.array([1.0, 0, 0, 0]), np.zeros(3)
    if header.node.isDefined("pose/rotation"):
        rotation[:] = [header.pose["rotation"][name].value() for name in "wxyz"]
    if header.node.isDefined("pose/translation"):
        shift[:] = [header.pose["translation"][name].value() for name in "xyz"]
    return file.to_global(points, rotation, shift)
