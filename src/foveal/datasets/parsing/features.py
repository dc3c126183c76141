"""The features of a GeoJSON file, and their polygons in the pixels of an image."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from foveal.base.maps import WGS84, Place
from foveal.datasets.parsing.documents import expecting, read_json
from foveal.datasets.parsing.source import Source
from foveal.labels.masks import Size
from foveal.labels.polygons import bridge

Properties = dict[str, Any]
_CRS_NAME = re.compile(
    r"urn:[\w:.,-]+|(EPSG|ESRI|OGC):\w+|https?://www\.opengis\.net/def/crs/[\w/.]+|[A-Z]+\[.*", re.I | re.S
)
"""GDAL would take any other name for a file or an address to fetch."""
_DIGITS = 4
"""Pixels are rounded to this many places, so that whole numbers come back whole from a map."""
_SLIVER = 0.5
"""A polygon of which fewer pixels lie in an image belongs to the next one."""


@dataclass(frozen=True, eq=False)
class Features:
    """The features of one file that have polygons."""

    path: Path
    crs: str | None
    """The coordinate system that the file names."""
    properties: list[Properties]
    polygons: np.ndarray
    """[P] of `shapely.Polygon`."""
    owners: np.ndarray
    """[P] of the feature that each polygon is part of."""

    @functools.cached_property
    def is_qupath(self) -> bool:
        """Whether QuPath wrote it, which counts in pixels whatever the image is."""
        kinds = (str(each.get("objectType") or each.get("object_type")) for each in self.properties)
        return not self.crs and any(kind in ("annotation", "detection", "cell", "tile") for kind in kinds)

    @functools.cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.polygons)

    def surround(self, place: Place, size: Size) -> bool:
        """Whether an image lies among the polygons."""
        return bool(len(self.polygons)) and self._extent.intersects(self._footprint(place, size))

    @functools.cached_property
    def _extent(self) -> shapely.Polygon:
        return shapely.box(*shapely.total_bounds(self.polygons))

    def _footprint(self, place: Place, size: Size) -> shapely.Polygon:
        border = shapely.box(0, 0, *size).segmentize(max(size) / 8)  # a straight edge bends in another system
        with expecting(self.path, "its coordinate system"):
            return shapely.transform(border, lambda pixels: place.to_map(pixels, self.crs or WGS84))

    def within(self, place: Place | None, size: Size) -> dict[int, list[np.ndarray]]:
        """The parts [N, 2] of each feature that lie in an image, with holes reached by bridges.

        Without a `place`, coordinates are pixels.
        """
        frame = shapely.box(0, 0, *size)
        near = np.sort(self._tree.query(self._footprint(place, size) if place else frame))
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray
        if place and len(near):
            convert = functools.partial(place.to_pixels, crs=self.crs or WGS84)
        with expecting(self.path, "a coordinate"):
            moved = shapely.transform(self.polygons[near], lambda points: convert(points).round(_DIGITS))
        parts: dict[int, list[np.ndarray]] = {}
        for owner, polygon in zip(self.owners[near].tolist(), moved, strict=True):
            pieces = [polygon]
            if not shapely.covers(frame, polygon.envelope):
                inside = shapely.get_parts(shapely.make_valid(polygon).intersection(frame))
                pieces = [piece for piece in shapely.get_parts(inside) if piece.area >= _SLIVER]
            for piece in pieces:
                rings = [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(piece)]
                parts.setdefault(owner, []).append(bridge(rings))
        return parts


def read_features(source: Source, path: Path) -> Features:
    """Read a collection of features, one feature, or the bare list of them that QuPath may write."""
    content = read_json(path)
    with expecting(path, "the list of features"):
        listed = list(content if isinstance(content, list) else content.get("features", [content]))
    with expecting(path, 'its "crs"'):
        crs = _crs_name(content["crs"]) if isinstance(content, dict) and content.get("crs") else None
    properties: list[Properties] = []
    polygons, owners = [], []
    for position, feature in enumerate(listed, 1):
        with expecting(path, f"feature {position}"):
            if own := _polygons(source, path, feature["geometry"] if feature["type"] == "Feature" else feature):
                polygons += own
                owners += [len(properties)] * len(own)
                properties.append(dict(feature.get("properties") or {}))
    return Features(path, crs, properties, np.array(polygons, object), np.array(owners, int))


def _crs_name(member: Properties) -> str:
    fields = member["properties"]
    name = f"EPSG:{fields['code']}" if "code" in fields else fields["name"]
    if not _CRS_NAME.fullmatch(name):
        raise ValueError(f"{name} is no name such as urn:ogc:def:crs:EPSG::32633")
    return name


def _polygons(source: Source, path: Path, geometry: Properties | None) -> list[shapely.Polygon]:
    if not geometry:
        return []
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return [polygon for each in geometry["geometries"] for polygon in _polygons(source, path, each)]
    if kind not in ("Polygon", "MultiPolygon"):
        source.warn(f"Features of the type {kind} have no area, and are skipped", path)
        return []
    polygons = []
    for rings in filter(None, [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]):
        outline, *holes = (np.array([point[:2] for point in ring], float).reshape(-1, 2) for ring in rings)
        if not all(np.isfinite(ring).all() for ring in (outline, *holes)):
            raise ValueError("a coordinate is missing")
        if len(outline) < 3:
            source.warn("Polygons of fewer than three points are skipped", path)
        else:
            polygons.append(shapely.Polygon(outline, [hole for hole in holes if len(hole) >= 3]))
    return polygons
