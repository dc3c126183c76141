"""The settings of the tasks that label every pixel."""

from dataclasses import dataclass
from typing import Literal

from foveal.base.settings import setting
from foveal.recipe.config import LabelledConfig


@dataclass(frozen=True, kw_only=True)
class DenseConfig(LabelledConfig):
    class_weights: Literal["none", "sqrt", "balanced"] = setting("sqrt", "Weigh rare classes more.")
    scale: float | None = setting(
        None, "Resize all images by this factor; 0 resizes each to --size.", at_least=0, at_most=16
    )
    crop_size: int | None = setting(None, "The side of a training crop, in multiples of 32.", at_least=32)
    zoom: float = setting(1.4, "Training images are scaled by up to this, either way.", at_least=1, at_most=4)
    colour: float = setting(0.2, "The strength of colour augmentation.", at_least=0, at_most=1)
    mosaic: float = setting(0.0, "The chance that a training crop is two, joined at a seam.", at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class InstancesConfig(DenseConfig):
    mosaic: float = setting(0.5, "The chance that a training crop is two, joined at a seam.", at_least=0, at_most=1)
