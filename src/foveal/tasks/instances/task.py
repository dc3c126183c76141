"""`instances` as the engine sees it: mask pyramids, trained together with the semantic head."""

from typing import Any

import numpy as np
import torch

from foveal.engine.task import Losses
from foveal.recipe.dense.data import Crop
from foveal.recipe.dense.network import semantic_loss
from foveal.recipe.dense.task import PixelTask
from foveal.tasks.instances.loss import Truth, pyramid_losses
from foveal.tasks.instances.model import InstanceNetwork, by_image


class InstancesTask(PixelTask):
    @staticmethod
    def collate(samples: list[Any]) -> Any:
        batch = PixelTask.collate(samples)
        if not isinstance(batch, Crop):
            return batch
        return batch._replace(object_pixels=[np.bincount(each[each > 0])[1:] for each in batch.owners.numpy()])

    def loss(self, model: InstanceNetwork, batch: Crop) -> Losses:
        maps = model.pyramid(batch.image, batch.tokens)
        logits = model.semantic(maps)
        cells = by_image(model.cells(maps))
        with torch.autocast(logits.device.type, enabled=False):  # positions need more bits than bf16 has
            truths = map(Truth.of, batch.owners, batch.classes, batch.object_pixels)
            losses = [pyramid_losses(model, levels, truth) for levels, truth in zip(cells, truths, strict=True)]
        means = {name: torch.stack([each[name] for each in losses]).mean() for name in losses[0]}
        semantic = semantic_loss(logits, batch.classes, self.class_weights)
        return {"semantic": semantic, **means, **self.hint_losses(model, maps[0], batch)}
