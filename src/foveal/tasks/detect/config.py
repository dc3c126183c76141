"""The settings of `detect`."""

from dataclasses import dataclass, replace

from foveal.base.settings import setting
from foveal.datasets import LabelOptions, TableSettings
from foveal.predict.options import DenseOptions
from foveal.recipe.config import BoxConfig


@dataclass(frozen=True, kw_only=True)
class DetectConfig(TableSettings, BoxConfig):
    rotated: bool | None = setting(None, "Find boxes at any angle [if the labels are such boxes].", reads_labels=True)
    turn: bool | None = setting(None, "With --flip, turn images by quarters too [if rotated boxes lie every way].")

    @property
    def turns_views(self) -> bool:
        return bool(self.turn and self.flip)

    @property
    def label_options(self) -> LabelOptions:
        return replace(self.applied_to(super().label_options), rotated=self.rotated)


@dataclass(frozen=True, kw_only=True)
class DetectEvalFlags(TableSettings, DenseOptions):
    pass
