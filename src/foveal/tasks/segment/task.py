"""`segment` as the engine sees it, and the offsets with which each class is predicted on as many pixels as it has.

Class weights make a rare class too large. Undoing just them would make it too small, since doubtful pixels then go to
the common class. So the offsets of the logits are fitted.
"""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from foveal.datasets.dataset import shuffled
from foveal.engine.task import Losses, Stage
from foveal.labels.labels import VOID
from foveal.nn.backbones import Backbone
from foveal.nn.encoders import resized
from foveal.predict.network import DenseArchitecture
from foveal.recipe.config import SegmentConfig
from foveal.recipe.dense.data import Crop, Crops, Tiles
from foveal.recipe.dense.network import DenseNetwork, dice_loss, semantic_loss
from foveal.recipe.dense.task import PixelTask
from foveal.recipe.plan import Recipe
from foveal.tasks.segment import thin

_CALIBRATION_CROPS = 128
_CALIBRATION_BATCH = 4
_LOGITS_OF_A_CROP = 1 << 14
_ROUNDS = 10
# A class that the network has not learnt stays small, since its area could only be made up of errors.
_MOST_CORRECTION = 2.0
_MOST_ODDS = 1000
"""No pixel is sought out more than this many times as often as another, or a few stray ones would draw every crop."""


class SegmentTask(PixelTask):
    config: SegmentConfig

    def choose_backbone(self) -> Backbone:
        if self.start.earlier:
            self.config = self.config.filled(thin=self.start.earlier.architecture.cell == 1 or None)
        return super().choose_backbone()

    @functools.cached_property
    def _lines(self) -> thin.Lines | None:
        return thin.lines_in(shuffled(self.checked.splits["train"]), len(self.classes), self.scales.side)

    def recipe(self) -> Recipe:
        if not self.context.settled:
            self.config = self.config.filled(thin=self._lines is not None)
        if not self.config.thin:
            return super().recipe()
        return thin.recipe(super().recipe(), self.config, self.context.hardware, self.scales.side, self._lines)

    def architecture_at(self, size: int) -> DenseArchitecture:
        usual = super().architecture_at(size)
        return dataclasses.replace(usual, cell=1) if self.config.thin else usual

    def plan_in_words(self) -> str:
        return super().plan_in_words() + (
            "; thin classes are drawn at that full resolution" if self.config.thin else ""
        )

    def crops_of(self, tiles: Tiles) -> Crops:
        turns = bool(self.config.turn and self.config.flip)
        return dataclasses.replace(super().crops_of(tiles), focus=self._focus(), turns=turns)

    def _focus(self) -> np.ndarray | None:
        """Crops seek out thin classes. From random weights they seek out rare ones, which are the last to be learnt."""
        areas = self.pixels.sum(0)
        if self.config.thin:
            return np.arange(len(areas)) != areas.argmax()
        if self.config.starts_trained:
            return None
        return np.minimum(areas.max() / areas.clip(min=1), _MOST_ODDS).round().astype(int)

    def loss(self, model: DenseNetwork, batch: Crop) -> Losses:
        levels = model.levels(batch.image, batch.tokens)
        logits = model.semantic(levels, with_offsets=False)
        losses = {"semantic": semantic_loss(logits, batch.classes, self.class_weights)}
        losses |= self.hint_losses(model, levels[0], batch)
        return losses | {"dice": dice_loss(logits, batch.classes)} if self.config.thin else losses

    def stages(self, model: DenseNetwork) -> list[Stage]:
        calibrate = functools.partial(self._calibrate, model)
        return [dataclasses.replace(stage, calibrate=calibrate) for stage in super().stages(model)]

    def _calibrate(self, model: DenseNetwork, crops: Crops) -> None:
        batches = self.context.batches(crops.unvaried(), _CALIBRATION_CROPS, _CALIBRATION_BATCH, self.collate)
        pairs = ((model.semantic(model.levels(b.image, b.tokens), with_offsets=False), b.classes) for b in batches)
        model.offsets.copy_(area_offsets(pairs, self.class_weights, bool(self.config.thin)))


def area_offsets(batches: Iterable[tuple[Tensor, Tensor]], class_weights: Tensor, are_thin: bool = False) -> Tensor:
    """The offsets [classes], from batches of logits [B, classes, h, w] and true classes [B, H, W].

    Thin classes lose more of their area on new images, and get the slightly larger one at which their IoU is best.
    """
    generator = torch.Generator().manual_seed(0)
    logits, truths = map(torch.cat, zip(*(_some_pixels(*batch, generator) for batch in batches), strict=True))
    areas = truths.bincount(minlength=len(class_weights))
    unweighted = -class_weights.cpu().log()
    present = (areas > 0) & (areas < len(truths))
    offsets = unweighted
    if are_thin and present.any():
        ground = areas.argmax()
        areas = _best_areas(logits + offsets, truths) * present
        areas[ground] += len(truths) - areas.sum()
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


def _deficits(logits: Tensor) -> Tensor:
    """[classes, N] of what each class lacks to win on each pixel."""
    best, second = logits.topk(2, dim=1).values.T
    return torch.where(best == logits.T, second, best) - logits.T


def _steps_to(areas: Tensor, logits: Tensor) -> Tensor:
    """For each class, what to add to its logits alone for it to win on `areas` pixels."""
    rows = zip(_deficits(logits), areas.tolist(), strict=True)
    return torch.stack([row.kthvalue(max(1, area)).values for row, area in rows])


def _best_areas(logits: Tensor, truths: Tensor) -> Tensor:
    """For each class, on how many of its likeliest pixels it has the best IoU."""
    hits = (truths[_deficits(logits).argsort(dim=1)] == torch.arange(logits.shape[1])[:, None]).cumsum(1)
    return (hits / (hits[:, -1:] + torch.arange(1, len(truths) + 1) - hits)).argmax(1) + 1
