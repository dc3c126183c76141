"""The linear probe: a head fitted in closed form on features that a frozen backbone computes once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.nn.backbones import Backbone
from foveal.recipe.features import FeatureCache
from foveal.recipe.ridge import expected_flops, fit_linear
from foveal.tasks.classify.data import Features, Images
from foveal.tasks.classify.model import Classifier, Head

VALIDATION_SHARE = 0.1
"""The share of the time that the training features leave to validation."""
MOST_FEATURES = 40_000
"""The features of this many images take half a gigabyte. More would hardly change a linear head."""
CALIBRATION_IMAGES = 24
_PIXELS_IN_A_BATCH = 235_200
_SAVING_SECONDS = 3.0


@dataclass
class HeadStage:
    """The frozen features of a run, and the fit of its heads on them."""

    model: Classifier
    train: Images
    val: Images
    class_weights: Tensor
    context: Context
    is_whole_run: bool
    """Whether every stage runs on these features, so that validation may take what time is left."""

    def data(self) -> tuple[Features, Features | None]:
        return self._train_features, self._val_features

    @property
    def computed(self) -> tuple[Features, Features] | None:
        """The features of train and val, if there are both and this command has had to compute or read them."""
        val = vars(self).get("_val_features")
        return (self._train_features, val) if val else None

    def fit_heads(self, keeps_head: bool) -> None:
        features = self._train_features.features
        targets = torch.stack([self.train.target(at) for at in range(len(features))]).to(self._solver)
        counts = targets.sum(1)
        weights = torch.where(counts > 0, targets @ self.class_weights.to(self._solver) / counts, 1.0)
        labels = targets if self.model.architecture.multi_label else targets.argmax(1)
        for number, head in enumerate(self.model.heads):
            fit_head(head, [row[number, : self.model.width] for row in features], labels, weights, keeps_head)

    @property
    def _solver(self) -> torch.device:
        """The device that fits the head. An Apple GPU lacks some of the linear algebra."""
        hardware = self.context.hardware
        return torch.device("cpu") if hardware.is_light else hardware.device

    @functools.cached_property
    def _train_features(self) -> Features:
        context = self.context
        train = self.train.first(self._most_features)
        calibration = [train[index] for index in range(min(CALIBRATION_IMAGES, len(train)))]
        cache = FeatureCache(self.model, context.hardware, calibration)
        seconds = self._spare_seconds(1 - VALIDATION_SHARE)
        features = cache.precompute(context, train, self._batch_size, seconds)
        context.warn_of_short_budget(len(features), len(train), "image")
        if len(features) == self._most_features < len(self.train):
            others = "To learn from them all, pass --tune-layers." if self.is_whole_run else "Tuning uses them all."
            context.note(f"The head is fitted on {len(features):,} of the {len(self.train):,} images. {others}")
        return Features(features, train.first(len(features)))

    @functools.cached_property
    def _val_features(self) -> Features | None:
        """They are exact, so that the scores are the saved model's. More of them make the choice of weights surer."""
        if not len(self.val):
            return None
        seconds = self._spare_seconds(0.8) if self.is_whole_run else None
        features = self.context.precompute(
            "validation features", self.val, self.model.features, self._batch_size, seconds
        )
        self.context.note_validation(len(features), len(self.val), "image")
        return Features(features, self.val)

    @property
    def _most_features(self) -> int:
        return MOST_FEATURES // self.model.passes

    @property
    def _batch_size(self) -> int:
        return frozen_batch_size(self.train.size, self.context.hardware)

    def _spare_seconds(self, share: float) -> float | None:
        """A share of the time that is left, less what fitting and saving will take."""
        if (seconds := self.context.seconds_left()) is None:
            return None
        square = torch.ones(768, 768, device=self._solver)
        seconds_per_flop = self.context.seconds_per_sample(lambda: square @ square, 2 * len(square) ** 3)
        to_fit = 1.5 * seconds_per_flop * expected_flops(min(len(self.train), self._most_features), self.model.width)
        return share * max(seconds - to_fit - _SAVING_SECONDS, seconds / 3)


def feature_megabytes(backbone: Backbone, images: int) -> int:
    """The most memory that the training features take, with the two square matrices that fit a head on them."""
    rows, width = min(images, MOST_FEATURES), backbone.pooled_width
    return (2 * rows * width + 2 * 4 * min(rows, width) ** 2) >> 20


def frozen_batch_size(size: int, hardware: Hardware) -> int:
    """On a CPU a batch has a bounded number of pixels, since more would not stay in its cache."""
    return max(4, min(64, _PIXELS_IN_A_BATCH // size**2)) if hardware.is_cpu else 64


def fit_head(head: Head, features: Sequence[Tensor], labels: Tensor, weights: Tensor, keeps_head: bool = False) -> None:
    """Set `head` from N features [D], their labels and a weight for each sample [N], on the labels' device.

    The labels are classes [N], or multi-hot [N, C] where an image may have several. If it `keeps_head`, the penalty
    pulls towards what the head has learnt already, and not towards zero.
    """
    several = labels.ndim > 1
    targets = labels if several else torch.eye(head.linear.out_features, device=labels.device)[labels]
    earlier = head.linear.weight.detach() / head.std if keeps_head else None
    fitted = fit_linear(features, targets.float(), several, weights, earlier)
    for own, value in zip((head.mean, head.std, head.linear.weight, head.linear.bias), fitted, strict=True):
        own.detach().copy_(value)
