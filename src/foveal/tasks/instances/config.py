"""The settings of `instances`."""

from dataclasses import dataclass

from foveal.base.settings import setting
from foveal.recipe.dense.config import DenseConfig


@dataclass(frozen=True, kw_only=True)
class InstancesConfig(DenseConfig):
    mosaic: float = setting(0.5, "The chance that a training crop is two, joined at a seam.", at_least=0, at_most=1)
