"""`segment` as the engine sees it."""

import dataclasses
import functools

from torch import Tensor

from foveal.engine.task import Losses, Stage
from foveal.recipe.dense.data import Crop, Crops
from foveal.recipe.dense.network import DenseNetwork, semantic_loss
from foveal.recipe.dense.task import DenseTask
from foveal.tasks.segment.areas import area_offsets

_CALIBRATION_CROPS = 128
_CALIBRATION_BATCH = 4


class SegmentTask(DenseTask):
    def loss(self, model: DenseNetwork, batch: Crop) -> Losses:
        return {"semantic": semantic_loss(_logits_without_offsets(model, batch), batch.classes, self.class_weights)}

    def stages(self, model: DenseNetwork) -> list[Stage]:
        calibrate = functools.partial(self._calibrate, model)
        return [dataclasses.replace(stage, calibrate=calibrate) for stage in super().stages(model)]

    def _calibrate(self, model: DenseNetwork, crops: Crops) -> None:
        batches = self.context.batches(crops.unvaried(), _CALIBRATION_CROPS, _CALIBRATION_BATCH)
        pairs = ((_logits_without_offsets(model, each), each.classes) for each in batches)
        model.offsets.copy_(area_offsets(pairs, self.class_weights))


def _logits_without_offsets(model: DenseNetwork, batch: Crop) -> Tensor:
    return model.semantic(model.pyramid(batch.image, batch.tokens), with_offsets=False)
