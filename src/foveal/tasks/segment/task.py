"""`segment` as the engine sees it."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.engine.task import Counts, Losses, Stage
from foveal.nn.inference import TorchNetwork
from foveal.predict.tiles import class_map, image_logits
from foveal.recipe.dense import semantic
from foveal.recipe.dense.data import Crops, Whole
from foveal.recipe.dense.network import DenseNetwork
from foveal.recipe.dense.task import DenseTask
from foveal.report import drawing
from foveal.report.panels import Panel
from foveal.tasks.segment.areas import area_offsets

_CALIBRATION_CROPS = 128
_CALIBRATION_BATCH = 4


class SegmentTask(DenseTask):
    name = "segment"
    metric = "miou"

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

    def _logits(self, model: DenseNetwork, image: Image.Image) -> np.ndarray:
        return image_logits(TorchNetwork(model), image, self.resizer.working_size(image))

    def count_image(self, model: DenseNetwork, sample: Whole) -> Counts:
        logits = self._logits(model, sample.image)
        counts = semantic.count(
            torch.from_numpy(logits), class_map(logits, sample.image.size), sample.labels.class_map, len(self.names)
        )
        confusion = counts["confusion"]
        return counts | {"ranks": [((confusion.trace() / confusion.sum()).nan_to_num(1).item(), sample.index)]}

    def score(self, counts: Counts) -> dict[str, Any]:
        return semantic.score(counts, self.names)

    def pictures(self, model: DenseNetwork, sample: Whole) -> list[Image.Image]:
        small = drawing.fitted(sample.image, drawing.PANE)
        predicted = class_map(self._logits(model, sample.image), small.size)
        return [drawing.overlay(small, classes, self.names) for classes in (sample.labels.class_map, predicted)]

    def panels(self, model: DenseNetwork, counts: Counts) -> list[Panel]:
        worst = self.worst_images(model, counts, "Image, truth and prediction, worst first", "pixel accuracy")
        return [worst, *self.class_panels(counts)]
