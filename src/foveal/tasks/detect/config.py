"""The settings of `detect`."""

from dataclasses import dataclass, replace

from foveal.base.settings import setting
from foveal.datasets import LabelOptions, TableSettings
from foveal.predict.options import DenseOptions
from foveal.recipe.config import InstancesConfig

MOST_PROPOSALS = 200


@dataclass(frozen=True, kw_only=True)
class DetectConfig(TableSettings, InstancesConfig):
    width: int | None = setting(None, "The channels of the heads.", at_least=24, at_most=768)
    proposals: int | None = setting(None, "Boxes to refine for every 100 tokens.", at_least=1, at_most=MOST_PROPOSALS)

    @property
    def label_options(self) -> LabelOptions:
        return replace(super().label_options, label_column=self.label_column)


@dataclass(frozen=True, kw_only=True)
class DetectEvalFlags(TableSettings, DenseOptions):
    pass
