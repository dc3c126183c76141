"""E57 files, through the extra `e57`."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import UsageError
from foveal.clouds.attributes import CHANNELS, Attributes, Contents, attribute_columns
from foveal.clouds.fields import require_few
from foveal.clouds.las import coordinate_system_of

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_INVALID = {_CARTESIAN: "cartesianInvalidState", _SPHERICAL: "sphericalInvalidState"}


def read_e57(path: Path, with_attributes: bool) -> Contents:
    """The valid points of all the file's scans, each moved by its pose into the file's frame."""
    if not importlib.util.find_spec("pye57"):
        raise UsageError(f"{path} is an E57 file, which needs pye57. Install it: pip install 'foveal[e57]'")
    import pye57

    try:
        with pye57.E57(str(path)) as file:
            counts = [file.get_header(at).point_count for at in range(file.scan_count)]
            require_few(sum(counts))
            scans = [_scan(file, at, with_attributes) for at, count in enumerate(counts) if count]
            has_system = with_attributes and file.root.isDefined("coordinateMetadata")
            system = coordinate_system_of(file.root["coordinateMetadata"].value() if has_system else "")
    except pye57.libe57.E57Exception as error:
        raise ValueError(str(error).partition("\n")[0]) from error  # the rest is for the library's developers
    attributes = {
        name: np.concatenate([own[name] if name in own else np.full(len(each), np.nan, "f") for each, own in scans])
        for name in dict.fromkeys(name for _, own in scans for name in own)
    }
    return Contents(np.concatenate([np.zeros((0, 3)), *(points for points, _ in scans)]), attributes, system)


def _scan(file: Any, at: int, with_attributes: bool) -> tuple[np.ndarray, Attributes]:
    from pye57.utils import convert_spherical_to_cartesian

    header = file.get_header(at)
    fields = header.point_fields
    names = next((names for names in _INVALID if set(names) <= set(fields)), None)
    if names is None:
        raise ValueError(f"its scan {at + 1} has neither Cartesian nor spherical coordinates")
    kept = {name: fields[place] for name, place in attribute_columns(fields if with_attributes else ()).items()}
    types = dict.fromkeys(names, "d") | dict.fromkeys(kept.values(), "f")
    data = _columns(file, header, types | ({_INVALID[names]: "b"} if _INVALID[names] in fields else {}))
    is_valid = data[_INVALID[names]] == 0 if _INVALID[names] in data else slice(None)
    points = np.column_stack([data.pop(name)[is_valid] for name in names])
    if names == _SPHERICAL:
        points = convert_spherical_to_cartesian(points)
    attributes = {name: data[field][is_valid] for name, field in kept.items()}
    if "red" in attributes and header.node.isDefined("colorLimits/colorRedMaximum"):
        brightest = header["colorLimits"]["colorRedMaximum"].value()
        for name in CHANNELS if brightest > 255 else ():  # cameras of 10 or 12 bits
            attributes[name] *= 65535 / brightest
    # pye57's own transform goes by the order of a pose's numbers, which differs between writers.
    rotation, shift = np.array([1.0, 0, 0, 0]), np.zeros(3)
    if header.node.isDefined("pose/rotation"):
        rotation[:] = [header.pose["rotation"][name].value() for name in "wxyz"]
    if header.node.isDefined("pose/translation"):
        shift[:] = [header.pose["translation"][name].value() for name in "xyz"]
    return file.to_global(points, rotation, shift), attributes


def _columns(file: Any, header: Any, types: dict[str, str]) -> dict[str, np.ndarray]:
    """The fields of a scan's points in these types. pye57's `read_scan` refuses colours of more than 8 bits."""
    from pye57 import libe57

    columns = {name: np.empty(header.point_count, kind) for name, kind in types.items()}
    buffers = libe57.VectorSourceDestBuffer()
    for name, column in columns.items():
        buffers.append(libe57.SourceDestBuffer(file.image_file, name, column, len(column), True, True))
    header.points.reader(buffers).read()
    return columns
