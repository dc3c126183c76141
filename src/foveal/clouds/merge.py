"""Writing moved clouds into one file, with their attributes. Memory holds one cloud at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from foveal.base.errors import UsageError
from foveal.clouds.attributes import CHANNELS, Attributes, CoordinateSystem, LasForm, grey
from foveal.clouds.files import Cloud
from foveal.clouds.geometry import moved
from foveal.clouds.las import LAS_SUFFIXES, las_header, write_las
from foveal.clouds.ply import write_vertices

_BLOCK = 1 << 20
_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.uint16)
_BYTE_TO_WORD = 257
_FARTHEST_FOR_FLOATS = 16
"""Within this many times its extent of the origin, 32-bit floats hold a scan to a millionth of that extent."""
_PLAIN_LAS = LasForm(minor_version=2, point_format=0, scales=(1e-4,) * 3, offsets=(0.0,) * 3, gps_time_type=0)
"""For clouds of which none is LAS. They are then E57, which is in metres."""


class Span(NamedTuple):
    """The type of an attribute's values, and their range."""

    kind: np.dtype
    low: float
    high: float


@dataclass(frozen=True)
class Summary:
    """What the header of a merged file must know of a cloud, before any point is written."""

    count: int
    low: tuple[float, ...]
    high: tuple[float, ...]
    spans: Mapping[str, Span]
    coordinate_system: CoordinateSystem
    las: LasForm | None

    @classmethod
    def of(cls, cloud: Cloud) -> Self:
        spans = {
            name: Span(values.dtype.newbyteorder("="), float(np.nanmin(values)), float(np.nanmax(values)))
            for name, values in cloud.attributes.items()
        }
        low, high = (tuple(float(end(axis)) for axis in cloud.points.T) for end in (np.min, np.max))
        return cls(len(cloud.points), low, high, spans, cloud.coordinate_system, cloud.las)


@dataclass(frozen=True)
class Part:
    path: Path
    summary: Summary
    transform: np.ndarray
    number: int = 0
    """What its points get as the attribute `scan`. Parts are numbered from 1, or not at all."""

    @property
    def corners(self) -> np.ndarray:
        """The corners [8, 3] of a box around its moved points."""
        ends = zip(self.summary.low, self.summary.high, strict=True)
        return moved(np.array(list(itertools.product(*ends))), self.transform)


def suffix_for(path: Path, frame: Summary) -> str:
    """The kind of file that keeps most of the cloud at `path`. PLY has no place for a coordinate system."""
    return path.suffix.lower() if frame.las else ".laz" if frame.coordinate_system else ".ply"


def write_merged(
    file: BinaryIO,
    suffix: str,
    parts: Sequence[Part],
    frame: Summary,
    read: Callable[[Path], Cloud],
    warn: Callable[[str], None],
    in_doubles: bool = False,
) -> None:
    """Write the parts as PLY, LAS or LAZ. Their transforms lead into the coordinates of the cloud `frame`.

    PLY has doubles where the coordinates need them, or with `in_doubles` always.
    """
    is_las = suffix in LAS_SUFFIXES
    columns = _Columns.of(parts, is_las)
    blocks = (block for part in parts for block in _blocks(part, read(part.path), columns))
    count = sum(part.summary.count for part in parts)
    corners = np.concatenate([part.corners for part in parts])
    if is_las:
        form = _las_form(parts, frame, corners, warn)
        header = las_header(form, frame.coordinate_system, columns.types, columns.highest, count)
        write_las(file, header, blocks, compress=suffix == ".laz")
        return
    extent = min(np.subtract(part.summary.high, part.summary.low).max() for part in parts)
    precision = np.float64 if in_doubles or np.abs(corners).max() > _FARTHEST_FOR_FLOATS * extent else np.float32
    write_vertices(file, count, np.dtype(precision), columns.types, blocks)


@dataclass(frozen=True)
class _Columns:
    """The attributes of a merged file: all that any part has."""

    types: dict[str, np.dtype]
    highest: dict[str, float]
    is_las: bool
    numbered: tuple[str, ...]
    """The attributes that hold each part's number."""

    @classmethod
    def of(cls, parts: Sequence[Part], is_las: bool) -> Self:
        types: dict[str, np.dtype] = {}
        highest: dict[str, float] = {}
        for name, span in (each for part in parts for each in part.summary.spans.items()):
            types[name] = np.result_type(types.get(name, span.kind), span.kind)
            highest[name] = max(highest.get(name, span.high), span.high)
        if "red" in types and not is_las:  # viewers take a PLY's colours for 8 bits, whatever its header says
            types |= dict.fromkeys(CHANNELS, _BYTE)
        if "intensity" in types:
            types["intensity"] = np.dtype(np.float32)
        numbered: tuple[str, ...] = ()
        if parts[0].number:  # LAS has a field for it, which the scans may be using for their flight lines
            numbered = ("scan", "point_source_id") if is_las and "point_source_id" not in types else ("scan",)
        return cls(types | dict.fromkeys(numbered, _WORD), highest, is_las, numbered)

    def converted(self, name: str, values: np.ndarray, span: Span) -> np.ndarray:
        if name in CHANNELS and span.kind != self.types[name]:
            return values.astype(_WORD) * _BYTE_TO_WORD if span.kind == _BYTE else values >> 8
        return self._intensities(values, span) if name == "intensity" else values

    def _intensities(self, values: np.ndarray, span: Span) -> np.ndarray:
        """They stay as they are, unless they are fractions among counts, or LAS has no room for them."""
        top, room = self.highest["intensity"], np.iinfo(_WORD).max
        has_counts = top >= 2
        if self.is_las:
            top = min(top, room) if has_counts else room
            if span.low < 0 or span.high > room:
                return (values.astype(float) - span.low) * (top / (span.high - span.low or 1))
        are_fractions = span.kind.kind == "f" and span.low >= 0 and span.high <= 1
        return values * top if are_fractions and (has_counts or self.is_las) else values

    def filler(self, name: str) -> int:
        """The value of the points whose scan lacks the attribute."""
        return grey(self.types[name]) if name in CHANNELS else 0


def _blocks(part: Part, cloud: Cloud, columns: _Columns) -> Iterator[tuple[np.ndarray, Attributes]]:
    if Summary.of(cloud) != part.summary:
        raise UsageError(f"{part.path} changed while foveal was working on it. Run the command again.")
    for start in range(0, len(cloud.points), _BLOCK):
        rows = slice(start, start + _BLOCK)
        points = moved(cloud.points[rows], part.transform)
        values = {name: columns.filler(name) for name in columns.types if name not in cloud.attributes}
        if columns.is_las and not cloud.las:  # LAS counts returns from 1
            values |= {"return_number": 1, "number_of_returns": 1}
        values |= dict.fromkeys(columns.numbered, part.number)
        attributes = {
            name: columns.converted(name, each[rows], part.summary.spans[name])
            for name, each in cloud.attributes.items()
        }
        yield points, attributes | {name: np.full(len(points), value) for name, value in values.items()}


def _las_form(parts: Sequence[Part], frame: Summary, corners: np.ndarray, warn: Callable[[str], None]) -> LasForm:
    """The first part's form with the finest precision of all, and offsets from which 32 bits reach every corner."""
    forms = [each.las for each in (*(part.summary for part in parts), frame) if each.las] or [_PLAIN_LAS]
    grid = frame.las or forms[0]
    timed = [part.summary.las for part in parts if part.summary.las and "gps_time" in part.summary.spans]
    finest = np.min([form.scales for form in forms], axis=0)
    reach = np.iinfo(np.int32).max - 1
    scales = finest * 10 ** np.ceil(np.log10(np.maximum(np.ptp(corners, axis=0) / 2 / finest / reach, 1)))
    if (scales > grid.scales).any():
        warn(f"The points span too far for LAS to keep their precision, so they are stored to {scales.max():.2g}.")
    offsets = np.array(grid.offsets)
    # Moved by whole steps, the grid still has the frame's own points exactly.
    middles = offsets + np.round(((corners.min(axis=0) + corners.max(axis=0)) / 2 - offsets) / scales) * scales
    offsets = np.where(np.abs(corners - offsets).max(axis=0) / scales > reach, middles, offsets)
    return dataclasses.replace(
        forms[0], scales=tuple(scales), offsets=tuple(offsets), gps_time_type=(timed or forms)[0].gps_time_type
    )
