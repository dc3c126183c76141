"""Reading and writing LAS and LAZ files."""

import re
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from foveal.clouds.attributes import Attributes, Contents, CoordinateSystem, LasForm
from foveal.clouds.fields import require_few, require_whole

LAS_SUFFIXES = (".las", ".laz")
_PROJECTION = "LASF_Projection"
_WKT, _GEO_KEYS = 2112, 34735
_FIRST_WIDE_FORMAT = 6
"""From this point format on, there is room for more classes and returns, and angles are finer."""
_WIDE_ANGLE_DEGREES = 0.006
_NARROW_LIMITS = {"classification": 31, "return_number": 7, "number_of_returns": 7}
_NOT_KEPT = re.compile(r"[XYZ]|wavepacket_.*|return_point_wave_location|[xyz]_t|(?i:n[xyz]|normal[ _]?[xyz])")
"""Waveforms lie outside the points, and directions would be wrong once the scan is turned."""
_CHUNK = 1 << 20


def read_las(path: Path, with_attributes: bool) -> Contents:
    import laspy

    try:
        with laspy.open(path) as file:
            header = file.header
            require_few(header.point_count)
            dimensions = header.point_format.dimensions if with_attributes else []
            names = [each.name for each in dimensions if each.num_elements == 1 and not _NOT_KEPT.fullmatch(each.name)]
            chunks = [np.zeros((0, 3))]
            columns: dict[str, list[np.ndarray]] = {name: [] for name in names if header.point_count}
            for chunk in file.chunk_iterator(_CHUNK):
                chunks.append(np.column_stack([chunk.x, chunk.y, chunk.z]))
                for name, parts in columns.items():
                    parts.append(np.array(chunk[name]))
    except laspy.LaspyException as error:
        raise ValueError(str(error)) from error
    require_whole(sum(map(len, chunks)), header.point_count)
    if not with_attributes:
        return Contents(np.concatenate(chunks))
    attributes = {name: np.concatenate(columns.pop(name)) for name in list(columns)}
    if "scan_angle_rank" in attributes:
        attributes["scan_angle"] = attributes.pop("scan_angle_rank").astype(np.float32)
    elif "scan_angle" in attributes:
        attributes["scan_angle"] = attributes["scan_angle"] * np.float32(_WIDE_ANGLE_DEGREES)
    records = [each for each in [*header.vlrs, *(header.evlrs or ())] if each.user_id == _PROJECTION]
    scales, offsets = tuple(header.scales.tolist()), tuple(header.offsets.tolist())
    form = LasForm(header.version.minor, header.point_format.id, scales, offsets, header.global_encoding.gps_time_type)
    system = {each.record_id: each.record_data_bytes() for each in records}
    return Contents(np.concatenate(chunks), attributes, system, form)


def coordinate_system_of(text: str) -> CoordinateSystem:
    """The records for WKT, or for the code of a projected system such as `EPSG:25832`. Other text states none."""
    if code := re.fullmatch(r"EPSG:([0-2]?\d{4}|3[0-2]\d{3})", text := text.strip(), re.IGNORECASE):
        # The directory's version and length, then the key that says "projected", then the key of the code.
        return {_GEO_KEYS: struct.pack("<12H", 1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, int(code[1]))}
    return {_WKT: text.encode() + b"\0"} if re.match(r"\w+\s*\[", text) else {}


def las_header(
    form: LasForm, system: CoordinateSystem, types: Mapping[str, np.dtype], highest: Mapping[str, float], count: int
) -> Any:
    """A header like `form` for `count` points, with room for attributes of these `types` and `highest` values."""
    import laspy

    has_only_keys = bool(system) and _WKT not in system  # the wide formats allow only WKT
    is_wide = form.point_format >= _FIRST_WIDE_FORMAT and not has_only_keys
    is_wide |= any(highest.get(name, 0) > limit for name, limit in _NARROW_LIMITS.items())
    names = {*types, *laspy.PointFormat(form.point_format).dimension_names}
    if is_wide:
        point_format = 8 if "nir" in names else 7 if "red" in names else 6
    else:
        point_format = ("gps_time" in names) + 2 * ("red" in names)
    needs_newest = is_wide or _WKT in system or count > np.iinfo(np.uint32).max
    minor_version = 4 if needs_newest else max(2, form.minor_version)
    header = laspy.LasHeader(version=f"1.{minor_version}", point_format=point_format)
    header.scales, header.offsets = np.array(form.scales), np.array(form.offsets)
    header.generating_software = "foveal"
    header.global_encoding.gps_time_type = form.gps_time_type
    header.global_encoding.wkt = (is_wide or _WKT in system) and not has_only_keys
    header.vlrs.extend(laspy.VLR(_PROJECTION, record_id, record_data=data) for record_id, data in system.items())
    standard = {"scan_angle", *header.point_format.dimension_names}
    header.add_extra_dims([laspy.ExtraBytesParams(name, kind) for name, kind in types.items() if name not in standard])
    return header


def write_las(file: BinaryIO, header: Any, blocks: Iterable[tuple[np.ndarray, Attributes]], compress: bool) -> None:
    """Write blocks of points [N, 3] with their attributes."""
    import laspy

    is_wide = header.point_format.id >= _FIRST_WIDE_FORMAT
    with laspy.LasWriter(file, header, do_compress=compress, closefd=False) as writer:
        for points, attributes in blocks:
            record = laspy.PackedPointRecord.zeros(len(points), header.point_format)
            record["X", "Y", "Z"] = ((points - header.offsets) / header.scales).round()
            for name, values in attributes.items():
                if name == "scan_angle" and is_wide:
                    values = (values / _WIDE_ANGLE_DEGREES).round()
                elif name == "scan_angle":
                    name, values = "scan_angle_rank", values.round().clip(-128, 127)
                elif name == "intensity":
                    values = np.nan_to_num(values).round().clip(0, np.iinfo(np.uint16).max)
                record[name] = values
            writer.write_points(record)
