"""The settings of `detect`."""

from dataclasses import dataclass

from foveal.base.settings import setting
from foveal.recipe.config import InstancesConfig

MOST_PROPOSALS = 200


@dataclass(frozen=True, kw_only=True)
class DetectConfig(InstancesConfig):
    width: int | None = setting(None, "The channels of the heads.", at_least=24, at_most=768)
    proposals: int | None = setting(None, "Boxes to refine for every 100 tokens.", at_least=1, at_most=MOST_PROPOSALS)
