"""How much an image is resized for the network.

An image of an unfamiliar size may be the usual scene in more or fewer pixels, or a larger or smaller part of a map at
the usual scale. Its texture tells which: a linear regression on the training images, each at several zooms, learns
how the statistics of edges change with the zoom.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image

from foveal.base.pictures import Picture, Resizable, shown
from foveal.labels.masks import Size
from foveal.predict.network import DenseArchitecture

GAUGE_IMAGES = 48
"""How many training images the gauge is fitted on."""
_LOG_ZOOMS = math.log(2) * np.arange(-1.5, 2, 0.5)
_RIDGE = 3e-4
_PROBE_ZOOMS = (0.6, 1, 1.6)
# Views have about a third of the training images' side at most, so that a camera's sharpness does not pass for zoom.
_MOST_DETAIL = 0.35
_VIEW_SIDE = 100
_MOST_REDUCTION = 6
# An area is flat if it has a ninth of the contrast that the smoothest third of a training image has, and at most 3.
_SMOOTH_PERCENT = 35
_FLAT_SHARE = 1 / 9
_MOST_FLAT_CONTRAST = 3.0
_USUAL_BLANK = 0.01  # the share of black and white from which they are part of the scenes
# Sides this little outside the training images' are well within the zoom that training adds.
_SIDE_TOLERANCE = 1.15
_CLEARLY_ZOOMED = math.log(1.5)

_OCTAVES = 3
_LARGEST_VIEW = 1024
_NEIGHBOURHOOD = np.ones((7, 7), np.uint8)
_MOST_LEFT_OUT = 0.9
_MOST_NOISE = 4  # grey levels; more would drown the faint texture of a road or a wall
_BLANK_LEVELS = 2
_LEAST_STATISTIC = 0.02  # a flat image's are 0, which has no logarithm


@dataclass(frozen=True)
class ScaleGauge:
    """Estimates how much larger things appear in an image than they did in training."""

    sides: Sequence[float]
    """The mean sides of a small, a typical and a large training image."""
    reduction: float
    """The size of a view, as a share of the working size."""
    window: float
    """The mean side of a typical training image's view. A larger view is read in windows of it."""
    flat: float
    """An area with less contrast than this, such as water or a map's margin, says nothing of the zoom."""
    skips_blank: bool
    """Whether pure black and white are rare in training, and so mean that there is no data."""
    weights: Sequence[float]
    intercept: float
    error: float
    """The standard deviation of `log_zoom` over the training images."""

    @classmethod
    def fit(cls, images: Sequence[Picture], sides: Sequence[float], size: int) -> Self:
        """Fit it on `images` at the working mean side `size`. `sides` are all training images' own mean sides."""
        small, typical, large = np.percentile(sides, (5, 50, 95)).tolist()
        reduction = min(_MOST_DETAIL * typical, max(_VIEW_SIDE, size / _MOST_REDUCTION)) / size
        usual = [_view_of(image, reduction) for image in images]
        smooth = np.median([np.percentile(_contrast(view), _SMOOTH_PERCENT) for view in usual])
        skips_blank = bool(np.median([_is_blank(view).mean() for view in usual]) < _USUAL_BLANK)
        flat = min(_MOST_FLAT_CONTRAST, float(_FLAT_SHARE * smooth))
        views = ((_view_of(image, reduction * zoom) for zoom in np.exp(_LOG_ZOOMS)) for image in images)
        generator = np.random.default_rng(0)
        noisy = ((_noisy(view, generator) for view in own) for own in views)
        textures = np.array([[_textures_of(view, flat, skips_blank)[0] for view in own] for own in noisy])
        x = (textures - textures.mean((0, 1))).reshape(-1, textures.shape[-1])
        y = np.tile(_LOG_ZOOMS, len(images))
        weights = np.linalg.solve(x.T @ x / len(x) + _RIDGE * np.eye(x.shape[1]), x.T @ y / len(x))
        unzoomed = np.array([_textures_of(view, flat, skips_blank)[0] for view in usual]) @ weights
        intercept = -float(unzoomed.mean())
        error = float(unzoomed.std())
        return cls(
            [small, typical, large], reduction, reduction * size, flat, skips_blank, weights.tolist(), intercept, error
        )

    def is_familiar(self, side: float) -> bool:
        return self.sides[0] / _SIDE_TOLERANCE <= side <= self.sides[-1] * _SIDE_TOLERANCE

    def errors(self, image: Resizable, factor: float) -> np.ndarray:
        """The errors of `log_zoom` at `factor` and on either side of it, if `factor` is the right one.

        Far outside the fitted zooms a single reading may be right by chance, but it does not follow the zoom.
        """
        return np.array([self.log_zoom(image, factor * zoom) - math.log(zoom) for zoom in _PROBE_ZOOMS])

    def log_zoom(self, image: Resizable, factor: float) -> float:
        """The log of how much larger `image`, resized by `factor`, shows things than the network saw in training."""
        textures = _textures_of(_view_of(image, self.reduction * factor), self.flat, self.skips_blank, self.window)
        return float(np.median(textures @ self.weights)) + self.intercept


@dataclass(frozen=True)
class Resizer:
    """Chooses the working size of the images that a model is given."""

    architecture: DenseArchitecture
    gauge: ScaleGauge | None
    """A model of format 1 has none, and resizes every image as it did in training."""
    scale: float | None = None
    """The user's own factor, or 0 to resize each image to the typical working size."""

    def remark(self, image: Resizable, factor: float) -> str:
        """A warning that says how an image of an unfamiliar size is taken, given its `factor`, or an empty string."""
        side = math.sqrt(math.prod(image.size))
        size, scale = self.architecture.size, self.architecture.scale
        if self.scale is not None or (self.gauge and self.gauge.is_familiar(side)):
            return ""
        if self.gauge:
            is_scene = factor == size / side
            taken = "the usual scene at another resolution" if is_scene else "a larger or smaller part of a map"
            return f"the size is not that of the training images, and is taken for {taken}. --scale overrides that."
        if scale and abs(math.log(side * scale / size)) > _CLEARLY_ZOOMED:
            return (
                "the size is not that of the training images, and a model of format 1 cannot tell their scale. "
                "If they show the usual scene at another resolution, pass --scale 0. Or train on with --init."
            )
        return ""

    @property
    def map_factor(self) -> float:
        """The factor of an image that is taken for a part of a map. It is the same however large the image is."""
        return self.architecture.scale or (self.architecture.size / self.gauge.sides[1] if self.gauge else 1.0)

    def factor(self, image: Resizable) -> float:
        """What the image's sides are multiplied by."""
        architecture, gauge = self.architecture, self.gauge
        side = math.sqrt(math.prod(image.size))
        as_scene = architecture.size / side
        if self.scale is not None:
            return self.scale or as_scene
        if gauge is None or gauge.is_familiar(side):
            return architecture.scale or as_scene

        as_map = self.map_factor
        if not isinstance(image, Picture):  # what is too large to hold is no photo of the usual scene
            return as_map
        errors = {factor: gauge.errors(image, factor) for factor in (as_map, as_scene)}
        misfits = {factor: np.abs(own).mean() for factor, own in errors.items()}
        # A map's tiles have one size. Other images are whole scenes, so it takes clear evidence that this one is not.
        doubt = 2 * gauge.error if gauge.sides[-1] > _SIDE_TOLERANCE * gauge.sides[0] else 0.0
        factor = as_map if misfits[as_map] + doubt <= misfits[as_scene] else as_scene
        if abs(log_zoom := errors[factor].mean()) < max(_CLEARLY_ZOOMED, 3 * gauge.error):
            return factor
        # It is neither, as a larger map that also has more pixels is: take the scale between them that the gauge reads.
        low, high = sorted(errors)
        return min(high, max(low, factor / math.exp(log_zoom)))


def _view_of(image: Resizable, factor: float) -> np.ndarray:
    """The resized image as bytes [H, W, 3], or its middle if it is huge."""
    width, height = (min(side, _LARGEST_VIEW / factor) for side in image.size)
    left, top = (image.size[0] - width) / 2, (image.size[1] - height) / 2
    size = max(1, round(width * factor)), max(1, round(height * factor))
    return np.asarray(shown(image.resize(size, Image.Resampling.BILINEAR, (left, top, left + width, top + height))))


def _noisy(view: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Add a sensor's noise. It stays in the pixels at any zoom, so the regression must learn to ignore it."""
    deviation = _MOST_NOISE * generator.random() ** 2
    noise = generator.normal(0, deviation, (*view.shape[:2], generator.choice([1, 3])))
    return (view + noise).clip(0, 255).round().astype(np.uint8)


def _contrast(view: np.ndarray) -> np.ndarray:
    """The range of levels [H, W] around each pixel."""
    return np.max(cv2.split(cv2.morphologyEx(view, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD)), 0)


def _is_blank(view: np.ndarray) -> np.ndarray:
    """Whether each pixel [H, W] is black or white, as a map is where it has no data."""
    planes = np.stack(cv2.split(view))  # NumPy is slow to reduce a short last axis
    return (planes.max(0) <= _BLANK_LEVELS) | (planes.min(0) >= 255 - _BLANK_LEVELS)


def _textures_of(view: np.ndarray, flat: float, skips_blank: bool, window: float = math.inf) -> np.ndarray:
    """For each window, the logarithms [N, D] of how strong, sparse and straight the edges are, in each octave.

    Areas with a contrast under `flat` are left out, and blank ones if asked, unless that is nearly all.
    The weights in `model.json` are of these statistics, so to change them is to change its format.
    """
    planes: np.ndarray = cv2.cvtColor(view, cv2.COLOR_RGB2YCrCb).astype(np.float32)
    grid = max(1, round(view.shape[1] / window)), max(1, round(view.shape[0] / window))
    counted: np.ndarray = np.ones(view.shape[:2], np.float32)
    is_flat = cv2.dilate((_contrast(view) < flat).astype(np.uint8), _NEIGHBOURHOOD)
    is_left_out = is_flat | (_is_blank(view) & skips_blank)
    if is_left_out.mean() < _MOST_LEFT_OUT:
        counted -= is_left_out
    statistics, shares = [], []
    for _ in range(_OCTAVES):
        counted = cv2.erode(counted, _NEIGHBOURHOOD)  # a flat area's own edge is no texture
        blurred = cv2.GaussianBlur(planes, (5, 5), 0)
        shares.append(_window_means(counted, grid))
        statistics += [
            (_window_means(each**power * counted, grid) / np.maximum(shares[-1], 1e-6)) ** (1 / power)
            for each, power in _edge_maps(planes, blurred)
        ]
        planes = blurred[::2, ::2]
        counted = counted[::2, ::2]
    is_kept = shares[-1] >= shares[-1].max() / 2
    return np.log(np.stack(statistics, axis=1, dtype=float)[is_kept] + _LEAST_STATISTIC)


def _edge_maps(planes: np.ndarray, blurred: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Maps [H, W] of one octave, each with the power of the mean to take of it."""
    detail = np.abs(planes - blurred)
    dx, dy = (cv2.Sobel(planes[..., 0], -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    xx, yy, xy = (cv2.GaussianBlur(each, (7, 7), 1.5) for each in (dx * dx, dy * dy, dx * dy))
    # The sum and the difference of the structure tensor's eigenvalues.
    energy, directed = xx + yy, np.hypot(xx - yy, 2 * xy)
    slope = np.sqrt(energy)
    return [
        *((detail[..., 0], power) for power in (0.5, 1, 2)),
        ((detail[..., 1] + detail[..., 2]) / 2, 1),
        *((slope, power) for power in (1, 2)),
        (np.sqrt(directed), 1),
        (np.sqrt(np.maximum(energy - directed, 0)), 1),
        (np.abs(slope - cv2.GaussianBlur(slope, (13, 13), 3)), 1),
    ]


def _window_means(values: np.ndarray, grid: Size) -> np.ndarray:
    """The mean of a map within each window."""
    return cv2.resize(values, grid, interpolation=cv2.INTER_AREA).ravel()
