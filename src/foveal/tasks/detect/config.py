"""The settings of `detect`."""

from dataclasses import dataclass

from foveal.datasets import LabelOptions, TableSettings
from foveal.predict.options import DenseOptions
from foveal.recipe.config import BoxConfig


@dataclass(frozen=True, kw_only=True)
class DetectConfig(TableSettings, BoxConfig):
    @property
    def label_options(self) -> LabelOptions:
        return self.applied_to(super().label_options)


@dataclass(frozen=True, kw_only=True)
class DetectEvalFlags(TableSettings, DenseOptions):
    pass
