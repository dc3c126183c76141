"""The numbers in an image file, for images that are more than photos: deep ones, and those of many bands or pages."""

import io
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from foveal.base.errors import import_extra

_NODATA_TAG = 42113
"""GDAL's TIFF tag for the value that means no data."""
_TIE_POINTS_TAG = 33922
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_MOST_BANDS_LAST = 32
"""An array's last axis holds bands if it is the shortest and no longer than this, or a quarter of the others."""


@dataclass(frozen=True)
class Samples:
    values: np.ndarray
    """[H, W, bands], upright, in the file's own type."""
    claims_alpha: bool = False
    """Whether the file calls its last band transparency. GDAL calls any fourth band of bytes that."""
    nodata: float | None = None
    bits: int | None = None
    """How many bits of an integer are in use, if the file says so."""

    @property
    def count(self) -> int:
        return self.values.shape[2]

    @property
    def has_alpha(self) -> bool:
        """Whether the last band really is transparency: most of what shows is opaque, as in no measurement."""
        if not self.claims_alpha:
            return False
        alpha = self.values[..., -1]
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        return bool(2 * np.count_nonzero((alpha == opaque) | (alpha == 255)) > np.count_nonzero(alpha))

    def band(self, index: int) -> np.ndarray:
        """A copy of one band as float32, with NaN where there is no data."""
        values = self.values[..., index]
        with np.errstate(over="ignore"):  # the usual nodata of float64 is past float32
            plane = values.astype(np.float32)
        if self.nodata is not None:
            plane[values == self.nodata] = np.nan
        if values.dtype.kind == "f":
            plane[np.isinf(plane)] = np.nan
        return plane

    def thinned(self, pixels: int) -> "Samples":
        """An even sample of about so many pixels."""
        step = max(1, math.isqrt(self.values[..., 0].size // pixels))
        return replace(self, values=self.values[::step, ::step].copy())


class DeepImage(ABC):
    """An open file that Pillow would misread. Its pixels are not decoded yet."""

    format: str
    size: tuple[int, int]
    """The width and height as displayed."""
    bands: int
    """The number of bands of each page."""
    pages: int

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    @abstractmethod
    def samples(self, page: int | None = None) -> Samples:
        """One page, counted from 0, or else all pages' bands one after another."""

    def page_as_tiff(self, page: int) -> bytes:
        """A page as a file of its own."""
        samples = self.samples(page)
        values = samples.values[..., 0] if samples.count == 1 else samples.values
        layout: Any = {"photometric": "minisblack", "planarconfig": "contig" if samples.count > 1 else None}
        layout["extratags"] = [] if samples.nodata is None else [(_NODATA_TAG, "s", 0, repr(samples.nodata))]
        tifffile.imwrite(file := io.BytesIO(), values, metadata=None, **layout | self._colours())
        return file.getvalue()

    def _colours(self) -> dict[str, Any]:
        """What tifffile needs to know to write a page in its colours."""
        return {"photometric": "rgb"} if self.bands == 3 else {}


class Tiff(DeepImage):
    format = "TIFF"

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        series = _series_in(file)
        self._first: Any = series[0].keyframe
        # Pages of several sizes are a document or a preview, of which viewers show the first.
        self._source: Any = self._first if len(series) > 1 and series[0].kind == "generic" else series[0]
        self._axes, self._shape = _axes_of(self._source.axes, self._source.shape)
        sides = list(zip(self._axes, self._shape, strict=True))
        self.bands = math.prod(side for axis, side in sides if axis in "CS")
        self.pages = math.prod(side for axis, side in sides if axis not in "CSYX")
        self.nbytes = self._source.nbytes
        self._orientation = int(self._first.tags.valueof(ExifTags.Base.Orientation, 1))
        width, height = dict(sides)["X"], dict(sides)["Y"]
        self.size = (height, width) if self._orientation > 4 else (width, height)

    @property
    def suits_pillow(self) -> bool:
        """Whether Pillow reads all of it. It has the codecs that tifffile leaves to a large package."""
        first = self._first
        if self.pages > 1 or "C" in self._axes or first.compression not in TiffImagePlugin.COMPRESSION_INFO:
            return False
        if first.dtype not in (bool, np.uint8):
            is_plain_grey = self.bands == 1 and first.dtype in (np.uint16, np.float32) and first.parent.byteorder == "<"
            return is_plain_grey and not self._has_codec
        has_colours = first.photometric != tifffile.PHOTOMETRIC.MINISBLACK or self.bands <= 2
        return has_colours and (not first.extrasamples or self._claims_alpha)

    @property
    def _has_codec(self) -> bool:
        first = self._first
        return first.compression in tifffile.TIFF.DECOMPRESSORS and first.predictor in tifffile.TIFF.UNPREDICTORS

    @property
    def has_map_tags(self) -> bool:
        return self._first.is_geotiff or _TIE_POINTS_TAG in self._first.tags

    @property
    def suits_gdal(self) -> bool:
        """Whether GDAL, which knows neither stacks nor turns, sees the same image."""
        return self._source.shape == self._first.shape and self._orientation == 1

    @property
    def _claims_alpha(self) -> bool:
        extras = self._first.extrasamples
        return self.bands in (2, 4) and len(extras) == 1 and extras[0] in _ALPHA

    def samples(self, page: int | None = None) -> Samples:
        first = self._first
        if not self._has_codec:
            import_extra("imagecodecs", "tiff", f"{first.compression.name} compression")
        is_whole = page is None or self.pages == 1
        values, axes = (self._source.asarray().reshape(self._shape), self._axes) if is_whole else self._page(page or 0)
        values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
        values = values.reshape(*values.shape[:2], -1)
        values = values.astype(np.uint8) * 255 if values.dtype == bool else values
        is_negative = first.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype == np.uint8
        values = 255 - values if is_negative else values
        values = np.abs(values) if values.dtype.kind == "c" else values  # the amplitude of a radar's echo
        claims_alpha = self._claims_alpha and values.shape[2] == self.bands
        nodata = _nodata(first.tags.valueof(_NODATA_TAG))
        return Samples(_upright(values, self._orientation), claims_alpha, nodata, first.bitspersample)

    def _page(self, page: int) -> tuple[np.ndarray, str]:
        """A page's values and their axes. A file keeps each channel of a microscope as a page of its own."""
        count = math.prod(self._shape) // self._first.size
        outer = np.cumprod(self._shape).tolist().index(count) + 1
        paging = [at for at, axis in enumerate(self._axes) if axis not in "CSYX"]
        keys = np.moveaxis(np.arange(count).reshape(self._shape[:outer]), paging, range(len(paging)))
        own = keys.reshape(self.pages, -1)[page].tolist()
        if self._source.dataoffset is None:
            values = self._source.asarray(key=own)
        else:  # past 4 GB, ImageJ lists only the first page
            starts = (self._source.dataoffset + key * self._first.nbytes for key in own)
            handle, dtype = self._source.parent.filehandle, self._source.parent.byteorder + self._first.dtype.char
            values = np.stack([(handle.seek(start), handle.read_array(dtype, self._first.size))[1] for start in starts])
        kept = {axis: side for axis, side in zip(self._axes, self._shape, strict=True) if axis in "CSYX"}
        return values.reshape(*kept.values()), "".join(kept)

    def _colours(self) -> dict[str, Any]:
        first = self._first
        if "C" in self._axes:
            return {}
        if first.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR):
            return {"photometric": "rgb", "extrasamples": first.extrasamples or None}
        is_indexed = first.photometric == tifffile.PHOTOMETRIC.PALETTE and first.bitspersample == 8
        return {"photometric": "palette", "colormap": first.colormap} if is_indexed else {}


def _series_in(file: BinaryIO) -> list[tifffile.TiffPageSeries]:
    """The images in a file. Those of the files that its metadata names beside it are not followed."""
    alone: Any = {"offset": 0, "_multifile": False, "is_mmstack": False, "is_ndtiff": False}
    series = tifffile.TiffFile(file, **alone).series
    if len(series) > 1 and series[0].kind == "shaped":  # a stack that was written page by page
        return tifffile.TiffFile(file, is_shaped=False, **alone).series
    if series[0].kind == "ome" and (count := sum(each.shape == series[0].shape for each in series)) > 1:
        raise ValueError(f"it holds {count} series, such as a stage's positions; export each as a file of its own")
    return series


def _axes_of(axes: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """An array's axes and sides, without those of length 1. tifffile saves [H, W, bands] as H pages with no names."""
    if set(axes[:-2]) == {"Q"} and axes[-2:] == "YX":
        bands, side = shape[-1], min(shape[-3:-1])
        if bands < side and (bands <= _MOST_BANDS_LAST or 4 * bands <= side):
            axes = axes[:-3] + "YXC"
    kept = [at for at, axis in enumerate(axes) if shape[at] > 1 or axis in "YX"]
    return "".join(axes[at] for at in kept), tuple(shape[at] for at in kept)


class Dicom(DeepImage):
    """Its values are in the modality's own units, such as Hounsfield's, and higher ones are brighter."""

    format = "DICOM"

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        pydicom = import_extra("pydicom", "dicom", "DICOM")
        try:
            self._header = header = pydicom.dcmread(file, stop_before_pixels=True)
            has_image = all(header.get(key) for key in ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated"))
        except (pydicom.errors.BytesLengthException, pydicom.errors.InvalidDicomError) as error:
            raise ValueError("it is a damaged DICOM file; copy it again") from error
        if not has_image:
            raise ValueError("it is a DICOM file that holds no image, or is cut short")
        self.size = header.Columns, header.Rows
        self.bands = 3 if header.PhotometricInterpretation == "PALETTE COLOR" else header.SamplesPerPixel
        self.pages = int(header.get("NumberOfFrames") or 1)

    def samples(self, page: int | None = None) -> Samples:
        from pydicom import dcmread, pixels, uid

        self.file.seek(0)
        is_deflated = self._header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
        source = dcmread(self.file) if is_deflated else self.file  # of a file, only the frame is read
        frames = range(self.pages) if page is None else [page]
        try:
            return Samples(np.dstack([self._in_units(pixels.pixel_array(source, index=at), at) for at in frames]))
        except AttributeError as error:  # which is how pydicom says that an element is missing
            raise ValueError(f"it is incomplete ({error}); copy it again") from error

    def _in_units(self, stored: np.ndarray, frame: int) -> np.ndarray:
        from pydicom import pixels

        header = self._header
        if header.PhotometricInterpretation == "PALETTE COLOR":
            return pixels.apply_color_lut(stored, header)[..., :3]
        is_negative = header.PhotometricInterpretation == "MONOCHROME1"
        values = (2 ** header.get("BitsStored", 0) - 1 - stored.astype(np.int64)) if is_negative else stored
        if self.bands > 1 or stored.dtype == np.uint8:
            return values.astype(stored.dtype)
        # A file of many frames may keep its rescaling with the groups of those.
        groups = [*header.get("SharedFunctionalGroupsSequence", [])]
        groups += header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
        rules = [rule for group in groups for rule in group.get("PixelValueTransformationSequence", [])]
        values = pixels.apply_modality_lut(values, rules[0] if rules else header).astype(np.float32)
        values[stored == header.get("PixelPaddingValue", np.nan)] = np.nan
        return values


class Png(DeepImage):
    """A PNG with several bands of 16 bits, of which Pillow would keep the high byte."""

    format = "PNG"
    pages = 1

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        image = Image.open(file)
        self._orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        self.size = image.size[::-1] if self._orientation > 4 else image.size
        self.bands = len(image.getbands())

    def samples(self, page: int | None = None) -> Samples:
        self.file.seek(0)
        if (bgra := cv2.imdecode(np.frombuffer(self.file.read(), np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise ValueError("it is damaged; copy it again")
        values = _upright(bgra[..., [2, 1, 0, 3][: bgra.shape[2]]], self._orientation)
        return Samples(values, claims_alpha=values.shape[2] == 4)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def samples_of(image: Image.Image) -> Samples:
    tags = getattr(image, "tag_v2", {})
    nodata, bits = _nodata(tags.get(_NODATA_TAG)), tags.get(ExifTags.Base.BitsPerSample, (None,))[0]
    image = ImageOps.exif_transpose(image)
    if not is_deep(image):
        grey = image.mode in ("1", "L", "LA")
        image = image.convert(("L" if grey else "RGB") + "A" * image.has_transparency_data)
    values = np.atleast_3d(np.asarray(image))
    return Samples(values.astype(values.dtype.newbyteorder("="), copy=False), image.mode.endswith("A"), nodata, bits)


def _nodata(text: str | None) -> float | None:
    return float(text.replace(",", ".")) if text else None


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation > 4 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
