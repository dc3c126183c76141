"""How the numbers in an image become the bytes that a network sees. It is fitted once, and kept with the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from foveal.base.errors import counted
from foveal.base.samples import Samples

MOST_CHANNELS = 15
"""The backbone runs once for every three channels. Past this many bands, neighbours share a channel."""
_OUTLIER_PERCENT = 0.1
_MARGIN = 0.05
"""A range leaves this share of itself free on each side, so that an outlier still differs from what is usual."""
_SENTINEL_GAP = 3
_FEWEST_LEVELS = 16
"""An extreme value is a mark for no data, as -9999 is, if it lies this many spans from at least so many others."""
_WHITES = (1, 255, 65535)
_FAR_OUTSIDE = 0.75
"""A value that lies this many ranges from the middle of its range is far outside it."""
_MOST_OUTSIDE = {"viewer": 0.01, "fitted": 0.5}
"""The share of values far outside the range from which an image of another type must be in other units."""
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Band:
    number: int
    """Its place in the file, from 1."""
    low: float
    high: float
    """The values that become 0 and 255."""

    def overlap(self, other: "Band") -> float:
        shared = min(self.high, other.high) - max(self.low, other.low)
        return shared / (max(self.high, other.high) - min(self.low, other.low))


@dataclass(frozen=True)
class Contrast:
    """With no `bands`, images are photos, and are read as a viewer shows them."""

    bands: tuple[Band, ...] = ()
    """The bands that are used, in order. The first three are shown to people."""
    count: int = 0
    """The number of bands in a file, without transparency."""
    dtype: str = "uint8"
    is_given: bool = False
    """Whether the user gave the ranges."""
    guesses: bool = False
    """A model of format 1 sees what Pillow makes of a file, and takes the range of a float image from its peak."""

    @classmethod
    def fit(cls, images: Sequence[Samples], count: int, numbers: Sequence[int], window: Sequence[float] = ()) -> Self:
        """Fit the bands `numbers` on images of one type that have `count` bands. A `window` is the range of all."""
        dtype = images[0].values.dtype
        fixed = window or ((0, 255) if dtype == np.uint8 else ())

        def values(number: int) -> np.ndarray:
            return np.concatenate([each.band(number - 1)[_is_opaque(each, count)] for each in images], axis=None)

        bands = tuple(Band(number, *(fixed or _range_of(values(number)))) for number in numbers)
        return cls(bands, count, dtype.name, is_given=bool(window))

    @property
    def channels(self) -> list[list[int]]:
        """For each of the network's channels, the numbers of the bands whose mean it is. Three divides their count."""
        numbers = [band.number for band in self.bands] or [1, 2, 3]
        own = [part.tolist() for part in np.array_split(numbers, min(len(numbers), MOST_CHANNELS))]
        left_over = numbers[len(own) - len(own) % 3 :]
        return own + [left_over] * (-len(own) % 3)

    def resembles(self, other: "Contrast") -> bool:
        """Whether a network that learnt with this contrast can read the images that `other` was fitted on."""
        if not (self.bands and other.bands):
            return not (self.bands or other.bands)
        pairs = list(zip(self.bands, other.bands, strict=False))
        is_alike = (self.count, self.channels) == (other.count, other.channels)
        least = 0 if self.is_given else _LEAST_OVERLAP  # a window is a part of the range on purpose
        return is_alike and all(one.overlap(two) > least for one, two in pairs)

    def applied(self, samples: Samples) -> np.ndarray:
        """The bytes [H, W, channels]. They are 0 where there is no data. A `ValueError` says why there are none."""
        if not self.bands:
            return _as_in_a_viewer(samples)
        if samples.values.dtype == np.uint8 and self.dtype != "uint8":
            samples = self._from_bytes(samples)
        is_empty = samples.claims_alpha and not samples.values[..., -1].any()
        if samples.count != self.count and samples.count - (is_empty or samples.has_alpha) != self.count:
            raise ValueError(
                f"it has {counted(samples.count, 'band')}, and the training images have {self.count}; "
                "save it with the same bands"
            )
        if samples.values.dtype != self.dtype:
            self._require_same_units(samples, _MOST_OUTSIDE["fitted"])
        return self._bytes(samples) * _is_opaque(samples, self.count)[..., None]

    def _bytes(self, samples: Samples) -> np.ndarray:
        by_number = {band.number: band for band in self.bands}
        pixels = np.empty((*samples.values.shape[:2], len(self.channels)), np.uint8)
        for at, numbers in enumerate(self.channels):
            if (first := self.channels.index(numbers)) < at:
                pixels[..., at] = pixels[..., first]
            else:
                pixels[..., at] = np.rint(sum(_levels(samples, by_number[each]) for each in numbers) / len(numbers))
        return pixels

    def _from_bytes(self, samples: Samples) -> Samples:
        """An 8-bit image in the training images' units, if those run from black to white as a photo's do."""
        low, high = min(band.low for band in self.bands), max(band.high for band in self.bands)
        white = next((each for each in _WHITES if abs(low / each) < 0.1 and 0.25 < high / each < 1.25), None)
        if white is None:
            raise ValueError(
                f"it has 8 bits, and the training images are {self.dtype} from {low:g} to {high:g}; "
                "pass the original file, not a preview"
            )
        values = samples.values[..., : samples.count - samples.claims_alpha] * np.float32(white / 255)
        if {values.shape[2], self.count} == {1, 3}:
            values = values.mean(2, keepdims=True).repeat(self.count, 2)
        return Samples(values)

    def _require_same_units(self, samples: Samples, most_outside: float) -> None:
        sample = samples.thinned(4096)
        for band in self.bands:
            values = sample.band(band.number - 1)
            distances = np.abs(values - (band.low + band.high) / 2) / (band.high - band.low)
            if (distances > _FAR_OUTSIDE).mean() > most_outside:
                raise ValueError(
                    f"it holds {samples.values.dtype} from {np.nanmin(values):g} to {np.nanmax(values):g}, where the "
                    f"model expects {band.low:g} to {band.high:g}; convert it to that range, or train on such images"
                )


PHOTOS = Contrast()
FORMAT_1 = Contrast(guesses=True)


def _levels(samples: Samples, band: Band) -> np.ndarray:
    plane = samples.band(band.number - 1)
    np.clip(plane, band.low, band.high, out=plane)
    plane -= band.low
    plane *= 255 / (band.high - band.low)
    return np.nan_to_num(plane, copy=False)


def _is_opaque(samples: Samples, count: int) -> np.ndarray:
    """Whether each pixel [H, W] shows. A band after the first `count` is transparency."""
    return (samples.values[..., count:] != 0).all(2)


def _range_of(values: np.ndarray) -> tuple[float, float]:
    """The range of a band, without its outliers. Six digits keep it the same on any machine."""
    values = values[~np.isnan(values)].astype(float)
    if len(levels := np.unique(values)) < 2:
        middle = float(levels.sum())
        return middle - max(1, abs(middle)), middle + max(1, abs(middle))
    if len(levels) > _FEWEST_LEVELS:
        reach = _SENTINEL_GAP * (levels[-2] - levels[1])
        values = values[(values >= levels[1] - reach) & (values <= levels[-2] + reach)]
    low, high = np.percentile(values, (_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT))
    if low == high:  # all that the images show is rarer than an outlier, as a few bright spots are
        low, high = values.min(), values.max()
    margin = _MARGIN * (high - low)
    digits = 5 - int(np.floor(np.log10(high - low)))
    return round(float(low - margin), digits), round(float(high + margin), digits)


def _as_in_a_viewer(samples: Samples) -> np.ndarray:
    """Grey or RGB by the usual range of its type, on white where it is transparent."""
    count = samples.count - samples.claims_alpha
    if count not in (1, 3) and (count, samples.values.dtype) != (4, np.uint8):  # a photo with a band of infrared
        raise ValueError(
            f"it has {counted(count, 'band')}, and the training images are photos; save three of its bands as RGB, "
            "or train on such images"
        )
    dtype, count = samples.values.dtype, min(count, 3)
    white = 2 ** min(samples.bits or 16, 16) - 1 if dtype == np.uint16 else 1 if dtype.kind == "f" else 255
    contrast = Contrast(tuple(Band(number + 1, 0, white) for number in range(count)), count)
    contrast._require_same_units(samples, _MOST_OUTSIDE["viewer"])
    pixels = contrast._bytes(samples if dtype.kind == "f" else replace(samples, nodata=None))
    if not samples.has_alpha:
        return pixels
    alpha = samples.values[..., -1:].astype(np.float32)
    return np.rint(255 - (255 - pixels) * (alpha / alpha.max())).astype(np.uint8)
