"""The settings of `classify`."""

from dataclasses import dataclass
from typing import Literal

from foveal.base.settings import setting
from foveal.datasets import ClassTableSettings, LabelOptions
from foveal.recipe.config import TaughtConfig


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(ClassTableSettings, TaughtConfig):
    fit_head: bool | None = setting(None, "First fit the head on frozen features, in closed form.")
    keep_head: bool | None = setting(None, "Fit it starting from the head of --init, and not from nothing.")
    crop: float | None = setting(None, "The least share of an image that a crop keeps.", above=0, at_most=1)
    randaugment: int | None = setting(None, "RandAugment's magnitude; 0 is off.", at_least=0, at_most=30)
    erase: float | None = setting(None, "The chance of erasing a random box.", at_least=0, at_most=1)
    mixup: float | None = setting(None, "Mixup's alpha; 0 is off.", at_least=0)
    cutmix: float | None = setting(None, "CutMix's alpha; 0 is off.", at_least=0)
    label_smoothing: float = setting(0.05, "The share of a label spread over all classes.", at_least=0, at_most=0.9)
    class_weights: Literal["none", "sqrt", "balanced"] = setting("none", "Weigh rare classes more.")

    distill: Literal["soft", "hard"] = setting("soft", "Learn the teacher's distribution, or its top class.")
    distill_weight: float = setting(0.5, "The teacher's share of the loss.", at_least=0, at_most=1)
    temperature: float = setting(3.0, "Softens both distributions in soft distillation.", above=0)

    @property
    def label_options(self) -> LabelOptions:
        return self.applied_to(super().label_options)

    @property
    def asks_for_augmentation(self) -> bool:
        return any((self.randaugment, self.erase, self.mixup, self.cutmix, (self.crop or 1) < 1))

    @property
    def stays_frozen(self) -> bool:
        """Whether all training is on features that were computed once, from images as they are."""
        return not (self.tune_layers or self.teacher or self.asks_for_augmentation)
