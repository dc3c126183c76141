"""What a cloud file holds besides coordinates: colour, intensity, the fields of LAS, and a coordinate system."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from foveal.base.text import heading_key

CHANNELS = ("red", "green", "blue")
_HEADINGS = {
    "red": ("red", "r", "diffusered", "colorred", "rf"),
    "green": ("green", "g", "diffusegreen", "colorgreen", "gf"),
    "blue": ("blue", "b", "diffuseblue", "colorblue", "bf"),
    "intensity": ("intensity", "intensities", "scalarintensity", "reflectance", "reflectivity", "remission", "i"),
}
"""What files call each attribute, likeliest first."""

Attributes = dict[str, np.ndarray]
"""A value [N] for each point, by the names of LAS. Colour is uint8 or uint16, and `scan_angle` is in degrees."""
CoordinateSystem = Mapping[int, bytes]
"""The records that state it in LAS, as WKT or as GeoTIFF keys, by their ids. It is empty if the file states none."""


@dataclass(frozen=True)
class LasForm:
    """How a LAS file stores its points."""

    minor_version: int
    point_format: int
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    gps_time_type: int


@dataclass(frozen=True)
class Contents:
    """What a reader gives. All but `points` is empty unless attributes were asked for."""

    points: np.ndarray
    attributes: Attributes = field(default_factory=dict)
    coordinate_system: CoordinateSystem = field(default_factory=dict)
    las: LasForm | None = None

    @classmethod
    def of_table(cls, rows: np.ndarray, names: Iterable[str]) -> Self:
        """The contents of rows that have x, y and z, and then the attributes of these names."""
        return cls(rows[:, :3], {name: rows[:, at].astype(np.float32) for at, name in enumerate(names, 3)})


def attribute_columns(names: Sequence[str]) -> dict[str, int]:
    """The position among `names` of the intensity, and of each channel if there are all three."""
    keys = list(map(heading_key, names))
    places = {name: [keys.index(each) for each in known if each in keys] for name, known in _HEADINGS.items()}
    has_colour = all(places[name] for name in CHANNELS)
    return {name: found[0] for name, found in places.items() if found and (has_colour or name not in CHANNELS)}


def attributes_of(rows: np.ndarray) -> Attributes:
    """The colour and the intensity in an array with named fields."""
    names = rows.dtype.names or ()
    return {name: rows[names[at]].flatten() for name, at in attribute_columns(names).items()}


def standardised(attributes: Attributes) -> Attributes:
    """The attributes with colour in 8 or 16 bits. One that is 0 or NaN throughout was never measured, and goes."""
    kept = {name: each for name, each in attributes.items() if name not in CHANNELS and np.nan_to_num(each).any()}
    channels = [attributes[name] for name in CHANNELS if name in attributes]
    brightest = max((np.nan_to_num(each).max(initial=0) for each in channels), default=0)
    if not brightest:
        return kept
    # The values tell the depth, since many programs put 8 bits into the 16 of LAS.
    depth = np.iinfo(np.uint8 if brightest <= 255 else np.uint16)
    for name, values in zip(CHANNELS, channels, strict=True):
        if values.dtype.kind == "f":
            fractions = 255 if brightest <= 1 else 1
            values = np.nan_to_num(values * fractions, nan=grey(depth.dtype)).round().clip(0, depth.max)
        kept[name] = values.astype(depth.dtype, copy=False)
    return kept


def grey(depth: np.dtype) -> int:
    """Each channel of a point that has no colour among others that have."""
    return np.iinfo(depth).max // 2 + 1
