"""`segment` as the engine sees it."""

import dataclasses
import functools

from torch import Tensor

from foveal.engine.task import Losses, Stage
from foveal.recipe.dense import semantic
from foveal.recipe.dense.data import Crops
from foveal.recipe.dense.network import DenseNetwork
from foveal.recipe.dense.task import DenseTask
from foveal.tasks.segment.areas import area_offsets

_CALIBRATION_CROPS = 128
_CALIBRATION_BATCH = 4


class SegmentTask(DenseTask):
    def loss(self, model: DenseNetwork, batch: dict[str, Tensor]) -> Losses:
        logits = model.semantic(self.levels(model, batch), with_offsets=False)
        return {"semantic": semantic.semantic_loss(logits, batch["classes"], self.class_weights)}

    def stages(self, model: DenseNetwork) -> list[Stage]:
        calibrate = functools.partial(self._calibrate, model)
        return [dataclasses.replace(stage, calibrate=calibrate) for stage in super().stages(model)]

    def _calibrate(self, model: DenseNetwork, crops: Crops) -> None:
        batches = self.context.batches(crops.unvaried(), _CALIBRATION_CROPS, _CALIBRATION_BATCH)
        pairs = ((model.semantic(self.levels(model, each), with_offsets=False), each["classes"]) for each in batches)
        model.offsets.copy_(area_offsets(pairs, self.class_weights))
