"""`segment` as the engine sees it, and the offsets with which each class is predicted on as many pixels as it has.

Class weights make a rare class too large. Undoing just them would make it too small, since doubtful pixels then go to
the common class. So the offsets of the logits are fitted.
"""

import dataclasses
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from foveal.engine.task import Losses, Stage
from foveal.labels.labels import VOID
from foveal.nn.encoders import resized
from foveal.recipe.dense.data import Crop, Crops
from foveal.recipe.dense.network import DenseNetwork, semantic_loss
from foveal.recipe.dense.task import PixelTask

_CALIBRATION_CROPS = 128
_CALIBRATION_BATCH = 4
_LOGITS_OF_A_CROP = 1 << 14
_ROUNDS = 10
# A class that the network has not learnt stays small, since its area could only be made up of errors.
_MOST_CORRECTION = 2.0


class SegmentTask(PixelTask):
    def loss(self, model: DenseNetwork, batch: Crop) -> Losses:
        return {"semantic": semantic_loss(_logits_without_offsets(model, batch), batch.classes, self.class_weights)}

    def stages(self, model: DenseNetwork) -> list[Stage]:
        calibrate = functools.partial(self._calibrate, model)
        return [dataclasses.replace(stage, calibrate=calibrate) for stage in super().stages(model)]

    def _calibrate(self, model: DenseNetwork, crops: Crops) -> None:
        batches = self.context.batches(crops.unvaried(), _CALIBRATION_CROPS, _CALIBRATION_BATCH, self.collate)
        pairs = ((_logits_without_offsets(model, each), each.classes) for each in batches)
        model.offsets.copy_(area_offsets(pairs, self.class_weights))


def _logits_without_offsets(model: DenseNetwork, batch: Crop) -> Tensor:
    return model.semantic(model.pyramid(batch.image, batch.tokens), with_offsets=False)


def area_offsets(batches: Iterable[tuple[Tensor, Tensor]], class_weights: Tensor) -> Tensor:
    """The offsets [classes], from batches of logits [B, classes, h, w] and true classes [B, H, W]."""
    generator = torch.Generator().manual_seed(0)
    logits, truths = map(torch.cat, zip(*(_some_pixels(*batch, generator) for batch in batches), strict=True))
    areas = truths.bincount(minlength=len(class_weights))
    unweighted = -class_weights.cpu().log()
    present = (areas > 0) & (areas < len(truths))
    offsets = unweighted
    for _ in range(_ROUNDS if present.any() else 0):
        # Half a step, since a class and its rival both move.
        offsets = offsets + present * _steps_to(areas, logits + offsets) / 2
        offsets = offsets.clamp(unweighted - _MOST_CORRECTION, unweighted + _MOST_CORRECTION)
    return offsets


def _some_pixels(logits: Tensor, classes: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Logits [N, classes] and true classes [N] of a random sample of the labelled pixels."""
    logits, classes = resized(logits.float(), classes.shape[-2:]).movedim(1, -1).cpu(), classes.cpu()
    share = _LOGITS_OF_A_CROP / logits[0].numel()
    taken = (classes != VOID) & (torch.rand(classes.shape, generator=generator) < share)
    return logits[taken], classes[taken]


def _steps_to(areas: Tensor, logits: Tensor) -> Tensor:
    """For each class, what to add to its logits alone for it to win on `areas` pixels."""
    best, second = logits.topk(2, dim=1).values.T
    deficits = torch.where(best == logits.T, second, best) - logits.T
    return torch.stack([row.kthvalue(max(1, area)).values for row, area in zip(deficits, areas.tolist(), strict=True)])
