"""A TIFF that is read window by window, so that it may have any size."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from foveal.base.contrast import Contrast
from foveal.base.errors import import_extra
from foveal.base.images import MAX_PIXELS, UnreadableImage, tiff_header
from foveal.base.pictures import Picture, picture_of
from foveal.base.samples import Samples
from foveal.labels.masks import Size

_MOST_BYTES = 256 << 20
"""A TIFF with more bytes of pixels is not read whole."""
_MOST_WINDOW_BYTES = 64 << 20
"""GDAL shrinks a larger window as it reads it."""
_CACHE_MB = 256
"""GDAL's own default is a twentieth of the machine's memory."""
_SAMPLE_SIDE = 256
_FILTER_REACH = 2
"""A resampling filter reads up to this many of the new pixels on each side."""


def is_too_large_to_hold(path: Path, contrast: Contrast) -> bool:
    """Whether a file is to be read in windows. A model of format 1 reads whole whatever it could."""
    if not (tiff := tiff_header(path)) or not tiff.suits_gdal:
        return False
    return math.prod(tiff.size) > MAX_PIXELS or (tiff.nbytes > _MOST_BYTES and not contrast.guesses)


@contextlib.contextmanager
def gdal() -> Iterator[Any]:
    """rasterio, with a bounded cache, and with no warning of an image that has no place on the earth."""
    rasterio = import_extra("rasterio", "maps", "Reading a TIFF in windows")
    quiet = warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with quiet, rasterio.Env(GDAL_CACHEMAX=_CACHE_MB << 20):
        yield rasterio


class Windows:
    """Its `resize` gives what that of the whole picture would."""

    def __init__(self, path: Path, contrast: Contrast) -> None:
        self._path = path
        self._contrast = contrast
        with self._reading() as rasterio:
            self._file = file = rasterio.open(path)
            self.size: Size = file.width, file.height
            kinds = [kind.name for kind in file.colorinterp]
            self._palette = np.array([*file.colormap(1).values()], np.uint8)[:, :3] if "palette" in kinds else None
            self._has_alpha = False
            if kinds[-1] == "alpha":
                sample = file.read(out_shape=(file.count, _SAMPLE_SIDE, _SAMPLE_SIDE))
                self._has_alpha = Samples(sample.transpose(1, 2, 0), claims_alpha=True).has_alpha
            self._has_mask = [flag.name for flag in file.mask_flag_enums[0]] == ["per_dataset"]

    def verified(self) -> Self:
        """Refuse now what would fail in any window, such as the wrong bands."""
        self.resize((1, 1), Image.Resampling.NEAREST, (0, 0, 1, 1))
        return self

    @property
    def may_lack_data(self) -> bool:
        file = self._file
        return self._has_alpha or self._has_mask or file.nodata is not None or file.dtypes[0].startswith("float")

    def lacks_data(self, top: int, bottom: int) -> np.ndarray:
        """Whether each pixel [rows, W] is transparent, is masked, or has no data in any band."""
        width = self.size[0]
        step = max(1, _MOST_WINDOW_BYTES // self._bytes_of((1, bottom - top)))
        with self._reading():
            if self._has_mask:
                return self._file.read_masks(1, window=((top, bottom), (0, width))) == 0
            parts = (self._samples((left, top, min(width, left + step), bottom)) for left in range(0, width, step))
            return np.hstack([self._lacks_data(each) for each in parts])

    def _lacks_data(self, samples: Samples) -> np.ndarray:
        if self._has_alpha:
            return samples.values[..., -1] == 0
        return np.all([np.isnan(samples.band(at)) for at in range(samples.count)], axis=0)

    def resize(self, size: Size, resample: Any, box: tuple[float, float, float, float] | None = None, /) -> Picture:
        corners = np.reshape(box or (0, 0, *self.size), (2, 2))
        reach = _FILTER_REACH * np.maximum(1, (corners[1] - corners[0]) / size)
        start, stop = np.clip([np.floor(corners[0] - reach), np.ceil(corners[1] + reach)], 0, self.size).astype(int)
        is_held = self._bytes_of(stop - start) <= _MOST_WINDOW_BYTES
        shape = stop - start if is_held else np.minimum(stop - start, np.multiply(size, 2))
        with self._reading():
            picture = picture_of(self._contrast.applied(self._samples((*start, *stop), shape)))
        within = np.minimum((corners - start) * shape / (stop - start), shape)
        return picture.resize(size, resample, tuple(within.ravel().tolist()))

    def _bytes_of(self, size: Any) -> int:
        return int(size[0]) * int(size[1]) * self._file.count * np.dtype(self._file.dtypes[0]).itemsize

    def _samples(self, box: tuple[int, ...], size: Any = None) -> Samples:
        from rasterio.enums import Resampling

        file, (left, top, right, bottom) = self._file, box
        shape = None if size is None else (file.count, int(size[1]), int(size[0]))
        resampling = Resampling.average if self._palette is None else Resampling.nearest
        values = file.read(window=((top, bottom), (left, right)), out_shape=shape, resampling=resampling)
        if self._palette is not None:
            return Samples(self._palette[values[0]])
        bits = int(file.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0)) or None
        return Samples(values.transpose(1, 2, 0), self._has_alpha, file.nodata, bits)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        with gdal() as rasterio:
            try:
                yield rasterio
            except (rasterio.errors.RasterioError, ValueError) as error:
                raise UnreadableImage(self._path, str(error.__cause__ or error).rstrip(".")) from error
