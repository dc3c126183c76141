"""The settings of `detect`."""

from dataclasses import dataclass

from foveal.base.settings import setting
from foveal.datasets import LabelOptions, TableSettings
from foveal.engine.config import ScheduleName
from foveal.predict.options import DenseOptions
from foveal.recipe.config import InstancesConfig

MOST_PROPOSALS = 200


@dataclass(frozen=True, kw_only=True)
class DetectConfig(TableSettings, InstancesConfig):
    # The plan chooses these two, which other tasks leave at fixed defaults.
    schedule: ScheduleName | None = setting(None, "How the rate falls after the warm-up.")  # type: ignore[assignment]
    ema: float | None = setting(  # type: ignore[assignment]
        None, "Decay of an average of the weights; 0 keeps none.", at_least=0, at_most=1
    )
    visible: float | None = setting(None, "The least share of an object that a crop must show.", above=0, at_most=1)
    width: int | None = setting(None, "The channels of the heads.", at_least=24, at_most=768)
    proposals: int | None = setting(None, "Boxes to refine for every 100 tokens.", at_least=1, at_most=MOST_PROPOSALS)
    looks: int | None = setting(None, "How often each of those boxes is refined.", at_least=1, at_most=2)

    @property
    def label_options(self) -> LabelOptions:
        return self.applied_to(super().label_options)


@dataclass(frozen=True, kw_only=True)
class DetectEvalFlags(TableSettings, DenseOptions):
    pass
