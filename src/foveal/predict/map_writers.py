"""Writers for inputs among which are maps. A map's outputs also keep their place on the earth."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from foveal.base.contrast import Contrast
from foveal.base.maps import Place
from foveal.labels.labels import BACKGROUND, VISIBLE, Labels, is_background
from foveal.labels.masks import Size
from foveal.labels.palette import with_palette
from foveal.predict.features import Feature, regions_in, shape_of, write_features
from foveal.predict.output_folder import Input, Layout, OutputFolder
from foveal.predict.strips import ROWS, StreamedLabels, Strip, strips_of
from foveal.predict.windows import Windows, gdal
from foveal.predict.writers import MASK, PROBABILITIES, MaskWriter, ObjectWriter, Outputs, areas_in, rounded

_MAP_MASK = "masks/{}.tif"
_FEATURES = "{}.geojson"
_TRACED_PIXELS = 16_000_000
"""Polygons are traced in strips of about so many pixels."""

Maps = Mapping[Path, Place | None]
"""The inputs that have a place or are read in windows, each with its place."""


@dataclass(frozen=True, kw_only=True)
class MapMaskWriter(MaskWriter):
    maps: Maps
    contrast: Contrast

    def layout(self) -> Layout:
        layout = super().layout()
        return dataclasses.replace(layout, files=[*layout.files, _MAP_MASK, _FEATURES], maps=self.maps)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        if image.video or (path := image.paths[0]) not in self.maps:
            return super().outputs(image, labels, folder)
        scratch = {name: folder.scratch() for name in [_MAP_MASK] + [PROBABILITIES] * self.has_probabilities}
        areas = self._write_rasters(path, labels, scratch)
        if place := self.maps[path]:
            scratch[_FEATURES] = folder.scratch()
            wanted = [at for at, name in enumerate(self.classes) if not is_background(name)]
            with scratch[_FEATURES].open("wb") as file, gdal() as rasterio, rasterio.open(scratch[_MAP_MASK]) as mask:
                regions = regions_in(self._strips_in(mask, folder), wanted)
                write_features(file, place, ((shape, {"label": self.classes[at]}) for shape, at in regions))
        png = {} if isinstance(labels, StreamedLabels) else {MASK: self.png(labels)}
        return self.row(image, folder.name(image, MASK if png else _MAP_MASK), areas), scratch | png

    def _write_rasters(self, path: Path, labels: Labels, files: dict[str, Path]) -> np.ndarray:
        """Write the mask and the probabilities, and return the pixels [C] of each class."""
        source, count = Windows(path, self.contrast), len(self.classes)
        dtype = np.uint8 if count < 256 else np.uint16
        void = np.iinfo(dtype).max
        areas = np.zeros(count, np.int64)
        new = functools.partial(_new_raster, labels.size, self.maps[path])
        with contextlib.ExitStack() as stack:
            mask = stack.enter_context(new(files[_MAP_MASK], 1, dtype, void if source.may_lack_data else None))
            if colours := with_palette(np.zeros((1, 1), dtype), self.classes[0] == BACKGROUND).getpalette():
                mask.write_colormap(1, dict(enumerate(map(tuple, np.reshape(colours, (-1, 3)).tolist()))))
            if self.has_probabilities:
                chances = stack.enter_context(new(files[PROBABILITIES], count, np.float32, np.nan))
                chances.descriptions = self.classes
            for strip in strips_of(labels):
                window = _window_of(strip)
                lacks_data = source.lacks_data(*window[0]) if source.may_lack_data else False
                classes = np.where(lacks_data, void, strip.classes.astype(dtype))
                mask.write(classes, 1, window=window)
                areas += areas_in(classes, count)
                for number, plane in enumerate(strip.probabilities() if self.has_probabilities else (), start=1):
                    chances.write(np.where(lacks_data, np.nan, rounded(plane)), number, window=window)
        return areas

    @staticmethod
    def _strips_in(mask: Any, folder: OutputFolder) -> Iterator[np.ndarray]:
        rows = ROWS * max(1, _TRACED_PIXELS // (ROWS * mask.width))
        for top in range(0, mask.height, rows):
            folder.stop_if_asked()
            yield mask.read(1, window=((top, min(mask.height, top + rows)), (0, mask.width)))


@dataclass(frozen=True, kw_only=True)
class MapObjectWriter(ObjectWriter):
    maps: Maps

    def layout(self) -> Layout:
        return dataclasses.replace(super().layout(), files=[_FEATURES], maps=self.maps)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        row, files = super().outputs(image, labels, folder)
        if image.video or not (place := self.maps.get(image.paths[0])):
            return row, files
        with (scratch := folder.scratch()).open("wb") as file:
            write_features(file, place, self._features(labels))
        return row, {_FEATURES: scratch}

    def _features(self, labels: Labels) -> Iterator[Feature]:
        """Each object's shape, and after it a point for each of its visible keypoints."""
        for number, each in enumerate(labels.objects, start=1):
            shared = {"label": self.classes[each.class_id]} | ({"object": number} if self.skeletons else {})
            yield shape_of(each), shared | {"score": each.score}
            if each.keypoints is not None and each.keypoint_score is not None:
                points = zip(self.skeletons[each.class_id].names, each.keypoints, each.keypoint_score, strict=False)
                for name, (x, y, visibility), score in points:
                    if visibility == VISIBLE:
                        yield shapely.Point(x, y), shared | {"keypoint": name, "score": float(score)}


@contextlib.contextmanager
def _new_raster(
    size: Size, place: Place | None, path: Path, count: int, dtype: type, nodata: float | None
) -> Iterator[Any]:
    with gdal() as rasterio:
        grid = {"crs": place.crs, "transform": rasterio.Affine(*place.transform)} if place else {}
        blocks = {"tiled": True, "blockxsize": ROWS, "blockysize": ROWS, "interleave": "band"}
        options = grid | blocks | {"compress": "deflate", "bigtiff": "if_safer", "nodata": nodata}
        with rasterio.open(path, "w", "GTiff", *size, count, dtype=dtype, **options) as raster:
            yield raster


def _window_of(strip: Strip) -> tuple[tuple[int, int], tuple[int, int]]:
    return (strip.top, strip.top + len(strip.places)), (0, strip.width)
