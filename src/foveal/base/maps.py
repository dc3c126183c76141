"""Where an image lies on the earth. Images that say so need the `maps` extra; others do not.

Coordinates are always x, y: east before north, and longitude before latitude.
"""

import importlib.util
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.images import tiff_header
from foveal.base.installation import install_line

WGS84 = "urn:ogc:def:crs:OGC:1.3:CRS84"
"""Longitude and latitude, which is what GeoJSON holds unless it names another system."""


@dataclass(frozen=True)
class Place:
    """The place of an image on the earth. Its first pixel spans (0, 0) to (1, 1)."""

    crs: str
    """The coordinate system as GeoJSON's `crs` member and rasterio take it: a URN, or WKT if it has no code."""
    transform: tuple[float, ...]
    """The six numbers of `rasterio.Affine`: x is a * column + b * row + c, and y is d * column + e * row + f."""

    def to_map(self, pixels: np.ndarray, crs: str | None = None) -> np.ndarray:
        """The coordinates [N, 2] of `pixels` [N, 2] in `crs`, which is by default the image's own."""
        matrix = np.reshape(self.transform, (2, 3))
        return reprojected(pixels @ matrix[:, :2].T + matrix[:, 2], self.crs, crs or self.crs)

    def to_pixels(self, coordinates: np.ndarray, crs: str | None = None) -> np.ndarray:
        """The reverse of `to_map`."""
        matrix = np.reshape(self.transform, (2, 3))
        return (reprojected(coordinates, crs or self.crs, self.crs) - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T


def place_of(path: Path) -> Place | None:
    """The place of a GeoTIFF, or of an image beside GDAL's `.aux.xml`. None for an image that has none."""
    if not (claims_a_place(path) or os.path.isfile(f"{path}.aux.xml")):  # noqa: PTH113, as the name may be too long
        return None
    if not importlib.util.find_spec("rasterio"):
        raise UsageError(f"{path} is a map, which needs rasterio. Install it: {install_line('maps')}")
    import rasterio

    try:
        with (
            warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
            rasterio.open(path) as image,
        ):
            crs, transform = image.crs, image.transform
    except rasterio.errors.RasterioIOError as error:
        raise UsageError(f"{path} cannot be read as a map ({error}). Export it again.") from error
    if not crs or transform.is_identity or transform.is_degenerate:
        return None
    code = crs.to_authority(confidence_threshold=100)
    return Place("urn:ogc:def:crs:{}::{}".format(*code) if code else crs.to_wkt(), tuple(transform)[:6])


def reprojected(coordinates: np.ndarray, source: str, target: str) -> np.ndarray:
    """Coordinates [N, 2] carried from one system to another. It raises `ValueError` where that cannot be done."""
    if source == target:
        return coordinates
    from rasterio._err import CPLE_BaseError  # rasterio has no public name for GDAL's errors
    from rasterio.warp import transform

    try:
        return np.column_stack(transform(source, target, coordinates[:, 0], coordinates[:, 1]))
    except CPLE_BaseError as error:
        raise ValueError(str(error)) from error


def claims_a_place(path: Path) -> bool:
    """Whether a file says anything of where it lies. Control points or a world file alone give no `Place`."""
    if not (tiff := tiff_header(path)):
        return False
    return tiff.has_map_tags or path.with_suffix(".tfw").is_file()
