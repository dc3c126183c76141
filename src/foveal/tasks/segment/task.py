"""`segment` as the engine sees it."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveal.engine.hardware import device_of
from foveal.engine.task import Counts, Losses
from foveal.report import drawing
from foveal.report.panels import Panel
from foveal.tasks.dense import semantic
from foveal.tasks.dense.data import Whole
from foveal.tasks.dense.network import DenseNetwork, Size
from foveal.tasks.dense.task import DenseTask
from foveal.tasks.dense.tiles import Mosaic, class_map, tile_pixels


@torch.no_grad()
def image_logits(network: DenseNetwork, image: Image.Image, working: Size) -> Tensor:
    """[classes, H/4, W/4] at the working size, for an image of any size."""
    mosaic = Mosaic(working)
    for tile, pixels in tile_pixels(image, working):
        mosaic.add(tile, network.infer(pixels.to(device_of(network)))[0])
    return mosaic.logits()


class SegmentTask(DenseTask):
    name = "segment"
    metric = "miou"

    def loss(self, model: DenseNetwork, batch: dict[str, Tensor]) -> Losses:
        logits = model.semantic(self.levels(model, batch))
        return {"semantic": semantic.semantic_loss(logits, batch["classes"], self.class_weights)}

    def _logits(self, model: DenseNetwork, image: Image.Image) -> Tensor:
        return image_logits(model, image, self.resizer.working_size(image))

    def count_image(self, model: DenseNetwork, sample: Whole) -> Counts:
        logits = self._logits(model, sample.image)
        counts = semantic.count(logits, class_map(logits, sample.image.size), sample.labels.semantic, len(self.names))
        confusion = counts["confusion"]
        return counts | {"ranks": [((confusion.trace() / confusion.sum()).nan_to_num(1).item(), sample.index)]}

    def score(self, counts: Counts) -> dict[str, Any]:
        return semantic.score(counts, self.names)

    def pictures(self, model: DenseNetwork, sample: Whole) -> list[Image.Image]:
        small = drawing.fitted(sample.image, drawing.PANE)
        predicted = class_map(self._logits(model, sample.image), small.size)
        return [drawing.overlay(small, classes, self.names) for classes in (sample.labels.semantic, predicted)]

    def panels(self, model: DenseNetwork, counts: Counts) -> list[Panel]:
        worst = self.worst_images(model, counts, "Image, truth and prediction, worst first", "pixel accuracy")
        return [worst, *self.class_panels(counts)]
