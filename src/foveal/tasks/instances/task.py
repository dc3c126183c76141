"""`instances` as the engine sees it: mask pyramids, trained together with the semantic head."""

import dataclasses
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveal.engine.task import Counts, Losses
from foveal.nn.inference import TorchNetwork
from foveal.nn.pyramid import STRIDES
from foveal.predict.pyramids import PyramidLabels, find_objects
from foveal.predict.tiles import class_map
from foveal.recipe.dense import semantic
from foveal.recipe.dense.data import Whole
from foveal.recipe.dense.task import DenseTask
from foveal.report import drawing
from foveal.report.panels import Panel, Table
from foveal.tasks.instances import metrics
from foveal.tasks.instances.loss import Truth, pyramid_losses
from foveal.tasks.instances.model import InstanceNetwork, by_image


class InstancesTask(DenseTask):
    name = "instances"
    metric = "mask_ap"
    finds_objects = True

    def build_model(self) -> InstanceNetwork:
        return InstanceNetwork(self.architecture, len(self.names), self.weights)

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        batch = DenseTask.collate(samples)
        if isinstance(batch, dict):  # as arrays, which stay on the host
            batch["pixels"] = [np.bincount(each[each > 0])[1:] for each in batch["owners"].numpy()]
        return batch

    def loss(self, model: InstanceNetwork, batch: dict[str, Any]) -> Losses:
        maps = self.levels(model, batch)
        logits, cells = model.semantic(maps), by_image(model.cells(maps))
        with torch.autocast(logits.device.type, enabled=False):  # positions need more bits than bf16 has
            truths = map(Truth.of, batch["owners"], batch["classes"], batch["pixels"])
            losses = [pyramid_losses(model, levels, truth) for levels, truth in zip(cells, truths, strict=True)]
        means = {name: torch.stack([each[name] for each in losses]).mean() for name in losses[0]}
        return {"semantic": semantic.semantic_loss(logits, batch["classes"], self.class_weights), **means}

    def _find(self, model: InstanceNetwork, image: Image.Image) -> PyramidLabels:
        return find_objects(TorchNetwork(model), image, self.resizer.working_size(image), sorted(self.category_ids))

    def count_image(self, model: InstanceNetwork, sample: Whole) -> Counts:
        found = self._find(model, sample.image)
        logits = found.logits
        assert logits is not None
        counts = semantic.count(
            torch.from_numpy(logits), class_map(logits, sample.image.size), sample.labels.class_map, len(self.names)
        )
        return counts | metrics.count(sample.index, sample.labels, found)

    def score(self, counts: Counts) -> dict[str, Any]:
        objects = metrics.score(counts, {index: self.names[index] for index in self.category_ids})
        pixels = semantic.score(counts, self.names)
        per_class = {name: scores | pixels["per_class"][name] for name, scores in objects.pop("per_class").items()}
        return objects | pixels | {"per_class": per_class}

    def pictures(self, model: InstanceNetwork, sample: Whole) -> list[Image.Image]:
        small = drawing.fitted(sample.image, drawing.PANE)
        found = self._find(model, sample.image)
        sure = found.objects.scoring_at_least(metrics.SURE)
        scale = small.width / sample.image.width
        roots = [(x * scale, y * scale, int(stride)) for x, y, stride in found.roots[: len(sure)]]
        truth = drawing.objects(small, [each.rle for each in sample.labels.objects])
        return [truth, drawing.with_roots(drawing.objects(small, [each.rle for each in sure]), roots)]

    def panels(self, model: InstanceNetwork, counts: Counts) -> list[Panel]:
        worst = self.worst_images(model, counts, "Image, truth, and masks with their roots, worst first", "F1")
        rows: list[Any] = [[f"stride {stride}", counts["pyramids"][stride]] for stride in STRIDES]
        pyramids = Table(
            f"Pyramids by the level of their root (score {metrics.SURE} or more)", ["level", "pyramids"], rows
        )
        return [dataclasses.replace(worst, legend=[]), pyramids, *self.class_panels(counts)]
