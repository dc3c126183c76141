"""`instances` as the engine sees it: mask pyramids, trained together with the semantic head."""

from typing import Any

import numpy as np
import torch

from foveal.engine.task import Losses
from foveal.recipe.dense import semantic
from foveal.recipe.dense.task import DenseTask
from foveal.tasks.instances.loss import Truth, pyramid_losses
from foveal.tasks.instances.model import InstanceNetwork, by_image


class InstancesTask(DenseTask):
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
