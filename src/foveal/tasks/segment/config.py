"""The settings of `segment`."""

from dataclasses import dataclass

from foveal.recipe.dense.config import DenseConfig


@dataclass(frozen=True, kw_only=True)
class SegmentConfig(DenseConfig):
    pass
