"""Features of a frozen backbone, computed once and as fast as the hardware gives them, and the head on them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.nn import int8
from foveal.nn.dinov2 import PATCH, Dinov2
from foveal.tasks.classify.data import Features, Images
from foveal.tasks.classify.model import Classifier, pooled_blocks
from foveal.tasks.classify.probe import expected_flops, fit_head

VALIDATION_SHARE = 0.12
_CALIBRATION_IMAGES = 24
_SAVING_SECONDS = 4.0


@dataclass
class FrozenStage:
    model: Classifier
    train: Images
    val: Images
    class_weights: Tensor
    context: Context
    _data: tuple[Features, Features | None] | None = None

    def data(self) -> tuple[Features, Features | None]:
        """Validation's features are exact, so its scores are the saved model's. Training's get the time that is left."""
        if self._data is None:
            seconds = self.context.seconds_left()
            limit = seconds and 1.5 * VALIDATION_SHARE * seconds
            val = self._features("validation features", self.val, self.model.features, limit) if len(self.val) else None
            self._data = self._train_features(), val
        return self._data

    def _train_features(self) -> Features:
        context, train = self.context, self.train
        calibration = torch.stack([train[index]["image"] for index in range(min(_CALIBRATION_IMAGES, len(train)))])
        function = fast_features(self.model, context.hardware, calibration)
        if (seconds := context.seconds_left()) is not None:
            seconds -= min(0.3 * seconds, self._seconds_to_fit()) + _SAVING_SECONDS
        features = self._features("features", train, function, seconds)
        if len(features) < len(train):
            context.warn(
                "The budget is too short for one pass over the data: "
                f"the head is fitted on {len(features):,} of {len(train):,} images."
            )
        return features

    def _seconds_to_fit(self) -> float:
        square = torch.ones(768, 768)
        seconds_per_flop = self.context.seconds_per_sample(lambda: square @ square, 2 * len(square) ** 3)
        return 1.5 * seconds_per_flop * expected_flops(len(self.train), self.model.width)

    def _features(
        self, name: str, images: Images, function: Callable[[Tensor], Tensor], seconds: float | None
    ) -> Features:
        batch_size = frozen_batch_size(images.size, self.context.hardware)
        columns = self.context.precompute(
            name, images, lambda batch: {"features": function(batch["image"])}, batch_size, seconds
        )
        return Features(columns["features"], images)

    def fit_heads(self) -> None:
        features = self.data()[0].features
        labels = torch.tensor(self.train.labels[: len(features)])
        for number, head in enumerate(self.model.heads):
            fit_head(head, features[:, number], labels, self.class_weights[labels])


def frozen_batch_size(size: int, hardware: Hardware) -> int:
    """On a CPU, about 1,200 patches: more would not stay in its cache."""
    return max(4, min(64, 1200 * PATCH**2 // size**2)) if hardware.device.type == "cpu" else 64


@torch.no_grad()
def fast_features(model: Classifier, hardware: Hardware, calibration: Tensor) -> Callable[[Tensor], Tensor]:
    """`model.features` in the hardware's lower precision, or else in 8 bits: close enough to fit a head on."""
    is_plain_cpu = hardware.device.type == "cpu" and hardware.precision == "fp32"
    if isinstance(model.backbone, Dinov2) and is_plain_cpu and int8.is_available():
        backbone = int8.quantised(model.backbone)
        pooled_blocks(backbone, model.normalise(calibration))
        return lambda images: pooled_blocks(backbone, model.normalise(images))

    def features(images: Tensor) -> Tensor:
        with hardware.autocast():
            return model.features(images).float()

    return features
