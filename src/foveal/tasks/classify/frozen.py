"""Features of a frozen backbone, computed once and as fast as the hardware gives them, and the head on them."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.nn import dinov2
from foveal.nn.backbones import Backbone
from foveal.nn.frozen import quickened
from foveal.tasks.classify.data import Features, Images
from foveal.tasks.classify.model import Classifier, pooled
from foveal.tasks.classify.probe import expected_flops, fit_head

VALIDATION_SHARE = 0.1
MOST_FEATURES = 40_000
"""Half a gigabyte. More images would hardly change a linear head."""
_CALIBRATION_IMAGES = 24
_SAVING_SECONDS = 3.0


@dataclass
class FrozenStage:
    model: Classifier
    train: Images
    val: Images
    class_weights: Tensor
    context: Context
    is_whole_run: bool
    """Whether every stage runs on these features, so that validation may take what time is left."""

    def data(self) -> tuple[Features, Features | None]:
        return self._train_features, self._val_features

    def fit_heads(self, goes_on: bool) -> None:
        features = self._train_features.features
        labels = torch.tensor(self.train.labels[: len(features)], device=self._solver)
        weights = self.class_weights.to(self._solver)[labels]
        for number, head in enumerate(self.model.heads):
            fit_head(head, [row[number] for row in features], labels, weights, goes_on)

    @property
    def _solver(self) -> torch.device:
        """An Apple GPU lacks some of the linear algebra."""
        hardware = self.context.hardware
        return torch.device("cpu") if hardware.is_light else hardware.device

    @functools.cached_property
    def _train_features(self) -> Features:
        context = self.context
        train = dataclasses.replace(self.train, samples=self.train.samples[:MOST_FEATURES])
        calibration = torch.stack([train[index]["image"] for index in range(min(_CALIBRATION_IMAGES, len(train)))])
        function = fast_features(self.model, context.hardware, calibration.to(context.hardware.device))
        seconds = self._spare_seconds(1 - VALIDATION_SHARE)
        features = self._features("features", train, lambda images: function(images).half(), seconds)
        context.warn_of_short_budget(len(features), len(train), "image")
        if len(features) == MOST_FEATURES < len(self.train):
            others = "To learn from them all, pass --tune-layers." if self.is_whole_run else "Tuning uses them all."
            context.note(f"The head is fitted on {MOST_FEATURES:,} of the {len(self.train):,} images. {others}")
        return features

    @functools.cached_property
    def _val_features(self) -> Features | None:
        """Exact, so that the scores are the saved model's. The more there are, the surer the choice of weights."""
        if not len(self.val):
            return None
        seconds = self._spare_seconds(0.8) if self.is_whole_run else None
        features = self._features("validation features", self.val, self.model.features, seconds)
        self.context.note_validation(len(features), len(self.val), "image")
        return features

    def _spare_seconds(self, share: float) -> float | None:
        """A share of the time that is left, less what fitting and saving will take."""
        if (seconds := self.context.seconds_left()) is None:
            return None
        square = torch.ones(768, 768, device=self._solver)
        seconds_per_flop = self.context.seconds_per_sample(lambda: square @ square, 2 * len(square) ** 3)
        to_fit = 1.5 * seconds_per_flop * expected_flops(min(len(self.train), MOST_FEATURES), self.model.width)
        return share * max(seconds - to_fit - _SAVING_SECONDS, seconds / 3)

    def _features(
        self, name: str, images: Images, function: Callable[[Tensor], Tensor], seconds: float | None
    ) -> Features:
        batch_size = frozen_batch_size(images.size, self.context.hardware)
        rows = self.context.precompute(name, images, lambda batch: function(batch["image"]), batch_size, seconds)
        return Features(rows, images)


def feature_megabytes(backbone: Backbone, images: int) -> int:
    """At most, for the training images' features and for the two square matrices that fit a head on them."""
    # Three numbers for each channel of every second block.
    width = 3 * dinov2.WIDTHS[backbone.name] * dinov2.DEPTHS[backbone.name] // 2 if backbone.is_dinov2 else 2048
    rows = min(images, MOST_FEATURES)
    return (2 * rows * width + 2 * 4 * min(rows, width) ** 2) >> 20


def frozen_batch_size(size: int, hardware: Hardware) -> int:
    """On a CPU, about 1,200 patches: more would not stay in its cache."""
    return max(4, min(64, 1200 * dinov2.PATCH**2 // size**2)) if hardware.is_cpu else 64


def fast_features(model: Classifier, hardware: Hardware, calibration: Tensor) -> Callable[[Tensor], Tensor]:
    quick = quickened(model.backbone, pooled, hardware.precision, model.normalise(calibration))
    return lambda images: quick(model.normalise(images))
