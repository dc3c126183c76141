"""Masks and objects as GeoJSON features, at their place on the earth."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import shapely

from foveal.base.files import as_json, encoded, write_json_list
from foveal.base.maps import WGS84, Place
from foveal.labels import masks
from foveal.labels.labels import Object

_MOST_VERTICES = 1_000_000
"""A region that has more by the end of a strip, as a city's roads do, is cut there. That bounds the memory."""

Feature = tuple[shapely.Geometry, dict[str, Any]]
"""A shape in the image's pixels, and its properties."""


def write_features(file: BinaryIO, place: Place, features: Iterable[Feature]) -> None:
    """Write a collection, in the system that `_system_for` chooses."""
    crs = _system_for(place)
    named = as_json({"type": "name", "properties": {"name": crs}})

    def placed(shape: shapely.Geometry, properties: dict[str, Any]) -> dict[str, Any]:
        geometry = shapely.orient_polygons(shapely.transform(shape, lambda pixels: place.to_map(pixels, crs)))
        return {"type": "Feature", "properties": properties, "geometry": shapely.geometry.mapping(geometry)}

    file.write(encoded(f'{{"type": "FeatureCollection", "crs": {named}, "features": '))
    write_json_list(file, (placed(*each) for each in features))
    file.write(b"}\n")


def _system_for(place: Place) -> str:
    """The image's own coordinate system. One that has no code to name gives way to WGS 84, if it lies on the earth."""
    if place.crs.startswith("urn:") and not place.crs.endswith("EPSG::4326"):
        return place.crs
    try:
        place.to_map(np.zeros((1, 2)), WGS84)
    except ValueError:
        return place.crs
    return WGS84


def regions_in(strips: Iterable[np.ndarray], classes: Collection[int]) -> Iterator[tuple[shapely.Polygon, int]]:
    """Each connected region of these classes with its class, along its pixels' edges. Strips come from the top down."""
    top = 0
    unfinished: dict[int, list[shapely.Polygon]] = {}
    for strip in strips:
        bottom = top + len(strip)
        at_edges = defaultdict(list, unfinished)
        for polygon, number in _polygons(strip, np.isin(strip, list(classes), kind="table"), 0, top):
            if top < polygon.bounds[1] and polygon.bounds[3] < bottom:
                yield polygon, number
            else:
                at_edges[number].append(polygon)
        unfinished = defaultdict(list)
        for number, parts in at_edges.items():
            for polygon in shapely.get_parts(shapely.union_all(parts)):
                if polygon.bounds[3] == bottom and shapely.get_num_coordinates(polygon) < _MOST_VERTICES:
                    unfinished[number].append(polygon)
                else:
                    yield polygon, number
        top = bottom
    yield from ((polygon, number) for number, polygons in unfinished.items() for polygon in polygons)


def shape_of(item: Object) -> shapely.Geometry:
    """The outline of an object's mask, or else its box."""
    if not item.region:
        return shapely.box(*item.xyxy) if item.corners is None else shapely.Polygon(item.corners)
    patch, left, top = masks.patch(item.rle)
    parts = [polygon for polygon, _ in _polygons(patch.astype(np.uint8), patch.astype(bool), left, top)]
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)


def _polygons(values: np.ndarray, wanted: np.ndarray, left: int, top: int) -> Iterator[tuple[shapely.Polygon, int]]:
    from rasterio import Affine
    from rasterio.features import shapes

    for geometry, value in shapes(values, wanted, transform=Affine.translation(left, top)) if wanted.any() else ():
        yield shapely.geometry.shape(geometry), int(value)
