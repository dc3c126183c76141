"""The network of `detect`: cells propose rough boxes, and a refiner takes a close look at the likeliest of them.

A dense head sees each object once an epoch, and at one scale. The refiner sees every object at the same size, and is
shown each in many jittered boxes a step, so it learns exact edges in a small part of the time.
"""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.backbones import TOKEN_STRIDE
from foveal.nn.encoders import NO_TOKENS, ReducedEncoder, conv
from foveal.predict.boxes import LEAST_SCORE, SCORE_STEPS
from foveal.predict.network import BoxArchitecture
from foveal.predict.options import SURE_SCORE
from foveal.tasks.detect.overlaps import iou
from foveal.tasks.detect.refiner import Refiner
from foveal.tasks.detect.suppression import final_boxes

STRIDES = (8, 16, 32)
"""The strides of the cells."""
TAPS = 4
"""The number of a transformer's last blocks that are read. Earlier ones find fewer objects."""
_PRIOR = -5.0
"""The logit of an untrained cell. It proposes nothing."""
_SPARE_PROPOSALS = 12
"""They matter to a small image. The smallest has 21 cells, which must be enough for all its proposals."""
_PEAK_BONUS = 10
"""A cell that none of its neighbours exceeds goes before others that score up to this many times as much."""


class Cells(NamedTuple):
    """What the cells of all levels say, finest level first, row by row."""

    logits: Tensor
    """[B, A, classes] of the IoU that the cell's box has with an object of each class."""
    xyxy: Tensor
    """[B, A, 4] in pixels."""
    shapes: list[tuple[int, int]]
    """The rows and columns of each level."""

    def peaks(self) -> tuple[Tensor, Tensor]:
        """Each cell's best score [B, A], and whether no neighbour on its level scores more for that class."""
        levels = self.logits.mT.split([rows * columns for rows, columns in self.shapes], dim=2)
        maps = (level.unflatten(2, shape) for level, shape in zip(levels, self.shapes, strict=True))
        around = torch.cat([F.max_pool2d(each, 3, 1, 1).flatten(2) for each in maps], dim=2).mT
        best, class_id = self.logits.max(2, keepdim=True)
        return best[..., 0].sigmoid(), (best >= around.gather(2, class_id))[..., 0]


class BoxNetwork(nn.Module):
    min_score: Tensor

    def __init__(self, architecture: BoxArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__()
        width = architecture.width
        self._proposals = architecture.proposals
        self.encoder = ReducedEncoder(architecture, TAPS, 2 * width, weights)
        self.lateral = conv(2 * width * self.encoder.passes, width, 1)
        self.proposer = Proposer(architecture.channels, width, classes)
        self.refiner = Refiner(architecture.channels, width, classes)
        # It counts `SCORE_STEPS`, since a moving average of the weights passes over whole numbers.
        self.register_buffer("min_score", torch.tensor(round(SURE_SCORE * SCORE_STEPS)))
        self.to(memory_format=torch.channels_last)

    def features(self, images: Tensor, cached: Tensor = NO_TOKENS) -> Tensor:
        """The map [B, width, H/16, W/16] that both heads read. `cached` tokens replace the backbone."""
        tokens = cached.float() if cached.numel() else self.encoder.features(images)
        return self.lateral(tokens.permute(0, 3, 1, 2))

    def cells(self, images: Tensor, features: Tensor) -> Cells:
        return self.proposer(self.encoder.normalise(images), features)

    def infer(self, images: Tensor) -> tuple[Tensor, ...]:
        """The boxes, scores and classes that `final_boxes` gives, and `min_score` [B].

        A peak that the refiner has no room for keeps its rough box.
        """
        features = self.features(images)
        cells = self.cells(images, features)
        best, is_peak = cells.peaks()
        count = features.shape[2] * features.shape[3] * self._proposals // 100 + _SPARE_PROPOSALS
        chosen = torch.where(is_peak, _PEAK_BONUS * best, best).topk(count, dim=1).indices[..., None]
        of_scores, of_boxes = chosen.expand(-1, -1, cells.logits.shape[2]), chosen.expand(-1, -1, 4)

        sides = torch.stack([best.new_full((), images.shape[axis]) for axis in (3, 2, 3, 2)])
        xyxy = cells.xyxy.gather(1, of_boxes)
        _, first = self.refiner(images, features, torch.minimum(xyxy.clamp_min(0), sides))
        logits, second = self.refiner(images, features, torch.minimum(first.clamp_min(0), sides))
        rough = cells.logits.sigmoid()
        # Both stages have a say in the score. A box that the second look still moves is in doubt.
        refined = (rough.gather(1, of_scores) * logits.sigmoid()).sqrt() * iou(first, second)[..., None]
        scores = (rough * is_peak[..., None]).scatter(1, of_scores, refined)
        shares = (cells.xyxy.scatter(1, of_boxes, (first + second) / 2) / sides).clamp(0, 1)
        is_likely = best[..., None] >= LEAST_SCORE
        return *final_boxes(scores * is_likely, shares), (self.min_score / SCORE_STEPS).expand(images.shape[0])


class Proposer(nn.Module):
    """A light pyramid on the tokens and the pixels. Every cell gives scores, and its distances to four edges."""

    def __init__(self, channels: int, width: int, classes: int) -> None:
        super().__init__()
        narrow = width // 3
        self.down = conv(width, width, stride=2)
        self.coarse = nn.ModuleList(conv(width, width, dilation=dilation) for dilation in (1, 2))
        self.middle = conv(width, width)
        self.quarters = nn.Conv2d(width, 4 * narrow, 1)
        patches = nn.Conv2d(channels, width // 4, 4, stride=4, bias=False), nn.BatchNorm2d(width // 4)
        self.detail = nn.Sequential(*patches, nn.ReLU(inplace=True), conv(width // 4, narrow, stride=2))
        self.fine = conv(narrow, narrow)
        self.classes = nn.ModuleList(_output(each, classes) for each in (narrow, width, width))
        self.distances = nn.ModuleList(_output(each, 4) for each in (narrow, width, width))

    def forward(self, images: Tensor, features: Tensor) -> Cells:
        coarse = self.down(features)
        for layer in self.coarse:
            coarse = coarse + layer(coarse)
        middle = features + F.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        middle = middle + self.middle(middle)
        # A token knows where in its patch a thing lies, so each quarter of it has weights of its own.
        fine = self.detail(images) + F.pixel_shuffle(self.quarters(middle), TOKEN_STRIDE // STRIDES[0])
        levels = [fine + self.fine(fine), middle, coarse]

        logits, xyxy = [], []
        for level, stride, classes, distances in zip(levels, STRIDES, self.classes, self.distances, strict=True):
            logits.append(classes(level).float().flatten(2).mT + _PRIOR)
            # An untrained box is four cells wide. A cell may lie up to half a cell outside a tiny object.
            reaches = (2.5 * distances(level).float().flatten(2).mT.clamp_max(4).exp() - 0.5) * stride
            rows, columns = (torch.arange(count, device=level.device) for count in level.shape[2:])
            centres = (torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2).flatten(0, 1) + 0.5) * stride
            xyxy.append(torch.cat([centres - reaches[..., :2], centres + reaches[..., 2:]], dim=2))
        return Cells(
            torch.cat(logits, dim=1), torch.cat(xyxy, dim=1), [(each.shape[2], each.shape[3]) for each in levels]
        )


def _output(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 1)
    nn.init.normal_(layer.weight, std=0.01)
    return layer
