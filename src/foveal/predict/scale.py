"""How much an image is resized for the network.

An image of an unfamiliar size may be the usual scene in more or fewer pixels, or a larger or smaller part of a map at
the usual scale. Its texture tells which: a linear regression on the training images, each at several zooms, learns
how the statistics of edges change with the zoom.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from foveal.predict.architectures import DenseArchitecture
from foveal.predict.texture import contrast, is_blank, noisy, textures_of, view_of

GAUGE_IMAGES = 48
_LOG_ZOOMS = math.log(2) * np.arange(-1.5, 2, 0.5)
_RIDGE = 3e-4
_PROBES = (0.6, 1, 1.6)
# Views have about a third of the training images' side at most, so that a camera's sharpness does not pass for zoom.
_MOST_DETAIL = 0.35
_VIEW_SIDE = 100
_MOST_REDUCTION = 6
# An area is flat if it has a ninth of the contrast that the smoothest third of a training image has, and at most 3.
_SMOOTH_PERCENT = 35
_FLAT_SHARE = 1 / 9
_MOST_FLAT_CONTRAST = 3.0
_USUAL_BLANK = 0.01
# Sides this little outside the training images' are well within the zoom that training adds.
_SIDE_TOLERANCE = 1.15
_CLEARLY_ZOOMED = math.log(1.5)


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
    def fit(cls, images: Sequence[Image.Image], sides: Sequence[float], size: int) -> Self:
        """From a sample of images at the working size, the own mean side of every image, and the working mean side."""
        small, typical, large = np.percentile(sides, (5, 50, 95)).tolist()
        reduction = min(_MOST_DETAIL * typical, max(_VIEW_SIDE, size / _MOST_REDUCTION)) / size
        usual = [view_of(image, reduction) for image in images]
        smooth = np.median([np.percentile(contrast(view), _SMOOTH_PERCENT) for view in usual])
        skips_blank = bool(np.median([is_blank(view).mean() for view in usual]) < _USUAL_BLANK)
        flat = min(_MOST_FLAT_CONTRAST, float(_FLAT_SHARE * smooth))
        views = ((view_of(image, reduction * zoom) for zoom in np.exp(_LOG_ZOOMS)) for image in images)
        generator = np.random.default_rng(0)
        textures = np.array(
            [[textures_of(noisy(view, generator), flat, skips_blank)[0] for view in own] for own in views]
        )
        x = (textures - textures.mean((0, 1))).reshape(-1, textures.shape[-1])
        y = np.tile(_LOG_ZOOMS, len(images))
        weights = np.linalg.solve(x.T @ x / len(x) + _RIDGE * np.eye(x.shape[1]), x.T @ y / len(x))
        unzoomed = np.array([textures_of(view, flat, skips_blank)[0] for view in usual]) @ weights
        intercept, error = -float(unzoomed.mean()), float(unzoomed.std())
        return cls(
            [small, typical, large], reduction, reduction * size, flat, skips_blank, weights.tolist(), intercept, error
        )

    def knows(self, side: float) -> bool:
        return self.sides[0] / _SIDE_TOLERANCE <= side <= self.sides[-1] * _SIDE_TOLERANCE

    def errors(self, image: Image.Image, factor: float) -> np.ndarray:
        """The errors of `log_zoom` at `factor` and on either side of it, if `factor` is the right one.

        Far outside the fitted zooms a single reading may be right by chance, but it does not follow the zoom.
        """
        return np.array([self.log_zoom(image, factor * zoom) - math.log(zoom) for zoom in _PROBES])

    def log_zoom(self, image: Image.Image, factor: float) -> float:
        """0 if `image`, resized by `factor`, shows things at the size that the network trained on."""
        textures = textures_of(view_of(image, self.reduction * factor), self.flat, self.skips_blank, self.window)
        return float(np.median(textures @ self.weights)) + self.intercept


@dataclass(frozen=True)
class Resizer:
    """Chooses the working size of the images that a model is given."""

    architecture: DenseArchitecture
    gauge: ScaleGauge | None
    """None for a model of format 1, which resizes every image as it did in training."""
    scale: float | None = None
    """The user's own factor, or 0 to resize each image to the typical working size."""

    def remark(self, image: Image.Image, factor: float) -> str:
        """How an image of an unfamiliar size is taken, given its `factor`. Empty for any other."""
        side, size, scale = math.sqrt(image.width * image.height), self.architecture.size, self.architecture.scale
        if self.scale is not None or (self.gauge and self.gauge.knows(side)):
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

    def factor(self, image: Image.Image) -> float:
        architecture, gauge, side = self.architecture, self.gauge, math.sqrt(image.width * image.height)
        as_scene = architecture.size / side
        if self.scale is not None:
            return self.scale or as_scene
        if gauge is None or gauge.knows(side):
            return architecture.scale or as_scene

        as_map = architecture.scale or architecture.size / gauge.sides[1]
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
