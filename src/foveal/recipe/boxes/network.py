"""The network of `detect`: cells propose rough boxes, and a refiner takes a close look at the likeliest of them.

A dense head sees each object once an epoch, and at one scale. The refiner sees every object at the same size, and is
shown each in many jittered boxes a step, so it learns exact edges in a small part of the time.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.backbones import TOKEN_STRIDE, backbone_named, resized
from foveal.nn.encoders import NO_TOKENS, ReducedEncoder, TokenEncoder, conv, level_of
from foveal.predict.boxes import LEAST_SCORE, SCORE_STEPS
from foveal.predict.network import BoxArchitecture
from foveal.predict.options import SURE_SCORE
from foveal.recipe.boxes import rotation
from foveal.recipe.boxes.overlaps import iou
from foveal.recipe.boxes.refiner import Refiner
from foveal.recipe.boxes.suppression import final_boxes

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
    """[B, A, 4] in pixels, or [B, A, 5] of rotated boxes."""
    shapes: list[tuple[int, int]]
    """The rows and columns of each level."""
    middle: Tensor
    """[B, width, H/16, W/16] of the features that the middle level's cells are read from."""
    codes: Tensor | None = None
    """[B, A, 7] that rotated boxes were decoded from."""

    def objectness(self) -> Tensor:
        """[B, H/16, W/16] of the best score on the middle level, at each cell or beside it."""
        first, (rows, columns) = math.prod(self.shapes[0]), self.shapes[1]
        best = self.logits[:, first : first + rows * columns].detach().amax(2).sigmoid()
        return F.max_pool2d(best.unflatten(1, (rows, columns)), 3, 1, 1)

    def peaks(self) -> tuple[Tensor, Tensor]:
        """Each cell's best score [B, A], and whether no neighbour on its level scores more for that class."""
        levels = self.logits.mT.split([rows * columns for rows, columns in self.shapes], dim=2)
        maps = (level.unflatten(2, shape) for level, shape in zip(levels, self.shapes, strict=True))
        around = torch.cat([F.max_pool2d(each, 3, 1, 1).flatten(2) for each in maps], dim=2).mT
        best, class_id = self.logits.max(2, keepdim=True)
        return best[..., 0].sigmoid(), (best >= around.gather(2, class_id))[..., 0]


class Features(NamedTuple):
    """What the heads read."""

    coarse: Tensor
    """[B, width, H/16, W/16]"""
    detail: Tensor
    """The backbone's map at stride 8, or if it has none the normalised images."""


class BoxNetwork(nn.Module):
    min_score: Tensor

    def __init__(self, architecture: BoxArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__()
        width = self.hint_width = architecture.width
        self._proposals, self._looks = architecture.proposals, architecture.looks
        self.encoder: TokenEncoder
        if backbone_named(architecture.backbone).stride == TOKEN_STRIDE:
            self.encoder = ReducedEncoder(architecture, TAPS, 2 * width, weights)
            self.lateral: Any = conv(2 * width * self.encoder.passes, width, 1)
        else:
            self.encoder = TokenEncoder(architecture, TAPS, weights)
            self.lateral = MapLateral(self.encoder.map_shapes(), width)
        detail_width = getattr(self.lateral, "detail_width", 0)
        self.proposer = Proposer(architecture.channels, detail_width, width, classes, architecture.rotated)
        self.refiner = Refiner(architecture.channels, width, classes)
        # It counts `SCORE_STEPS`, since a moving average of the weights passes over whole numbers.
        self.register_buffer("min_score", torch.tensor(round(SURE_SCORE * SCORE_STEPS)))
        self.to(memory_format=torch.channels_last)

    def features(self, images: Tensor, cached: Tensor = NO_TOKENS) -> Features:
        """`cached` tokens replace the backbone."""
        normalised = self.encoder.normalise(images)
        if isinstance(self.lateral, MapLateral):
            return self.lateral(normalised, self.encoder.maps(normalised))
        tokens = cached.float() if cached.numel() else self.encoder.features(images)
        return Features(self.lateral(tokens.permute(0, 3, 1, 2)), normalised)

    def hint(self, images: Tensor) -> Tensor:
        """The map [B, hint_width, H/16, W/16] that a student learns to match."""
        return self.proposer(*self.features(images)).middle

    def infer(self, images: Tensor, cached: Tensor = NO_TOKENS) -> tuple[Tensor, ...]:
        return self.boxes(images, self.features(images, cached))

    def boxes(self, images: Tensor, read: Features) -> tuple[Tensor, ...]:
        """The boxes, scores and classes that `final_boxes` gives, `min_score` [B], and any corners [B, N, 4, 2].

        A peak that the refiner has no room for keeps its rough box.
        """
        features, detail = read
        cells = self.proposer(features, detail)
        best, is_peak = cells.peaks()
        count = features.shape[2] * features.shape[3] * self._proposals // 100 + _SPARE_PROPOSALS
        chosen = torch.where(is_peak, _PEAK_BONUS * best, best).topk(count, dim=1).indices[..., None]
        of_scores, of_boxes = (chosen.expand(-1, -1, each.shape[2]) for each in (cells.logits, cells.xyxy))

        sides = torch.stack([best.new_full((), images.shape[axis]) for axis in (3, 2, 3, 2)])
        is_rotated = rotation.is_rotated(cells.xyxy)

        def look(xyxy: Tensor) -> tuple[Tensor, Tensor]:
            return self.refiner(images, features, xyxy if is_rotated else torch.minimum(xyxy.clamp_min(0), sides))

        logits, first = look(cells.xyxy.gather(1, of_boxes))
        logits, second = look(first) if self._looks > 1 else (logits, first)
        rough = cells.logits.sigmoid()
        # Both stages have a say in the score. A box that the second look still moves is in doubt.
        # The refiner of rotated boxes has seen more false alarms, and has three quarters of the say.
        both = rough.gather(1, of_scores) * logits.sigmoid()
        mixed = (both * logits.sigmoid().square()).sqrt() if is_rotated else both
        refined = mixed.sqrt() * iou(first, second)[..., None]
        scores = (rough * is_peak[..., None]).scatter(1, of_scores, refined)
        scores = scores * (best[..., None] >= LEAST_SCORE)
        mean = rotation.decoded((rotation.encoded(first) + rotation.encoded(second)) / 2)
        xyxy = cells.xyxy.scatter(1, of_boxes, mean)
        min_score = (self.min_score / SCORE_STEPS).expand(images.shape[0])
        if not is_rotated:
            return *final_boxes(scores, (xyxy / sides).clamp(0, 1)), min_score
        xyxy, score, class_id = final_boxes(scores, xyxy)
        shares = (rotation.around(xyxy) / sides).clamp(0, 1)
        return shares, score, class_id, min_score, rotation.corners(xyxy) / sides[:2]


class MapLateral(nn.Module):
    """The `Features` of a backbone that has maps at several strides. Its coarse ones are added up."""

    def __init__(self, shapes: list[tuple[int, int]], width: int) -> None:
        super().__init__()
        self._coarse = [at for at, (_, stride) in enumerate(shapes) if level_of(stride) == 0]
        self._detail = next((at for at, (_, stride) in enumerate(shapes) if stride == STRIDES[0]), None)
        self.detail_width = 0 if self._detail is None else shapes[self._detail][0]
        self.layers = nn.ModuleList(conv(shapes[at][0], width, 1) for at in self._coarse)
        self.mix = conv(width, width)

    def forward(self, images: Tensor, maps: list[Tensor]) -> Features:
        size = [side // TOKEN_STRIDE for side in images.shape[2:]]
        first, *others = (resized(layer(maps[at]), size) for at, layer in zip(self._coarse, self.layers, strict=True))
        coarse = sum(others, first)
        return Features(coarse + self.mix(coarse), images if self._detail is None else maps[self._detail])


class Proposer(nn.Module):
    """A light pyramid on the features. Every cell gives scores, and its distances to four edges or a rotated box."""

    def __init__(self, channels: int, detail_width: int, width: int, classes: int, rotated: bool) -> None:
        """With a `detail_width` of 0, the detail comes from the images' `channels`."""
        super().__init__()
        narrow = width // 3
        self.down = conv(width, width, stride=2)
        self.coarse = nn.ModuleList(conv(width, width, dilation=dilation) for dilation in (1, 2))
        self.middle = conv(width, width)
        self.quarters = nn.Conv2d(width, 4 * narrow, 1)
        if detail_width:
            self.detail = conv(detail_width, narrow, 1)
        else:
            patches = nn.Conv2d(channels, width // 4, 4, stride=4, bias=False), nn.BatchNorm2d(width // 4)
            self.detail = nn.Sequential(*patches, nn.ReLU(inplace=True), conv(width // 4, narrow, stride=2))
        self.fine = conv(narrow, narrow)
        self.classes = nn.ModuleList(_output(each, classes) for each in (narrow, width, width))
        self._is_rotated, outputs = rotated, rotation.CODE_WIDTH if rotated else 4
        self.distances = nn.ModuleList(_output(each, outputs) for each in (narrow, width, width))

    def forward(self, features: Tensor, detail: Tensor) -> Cells:
        coarse = self.down(features)
        for layer in self.coarse:
            coarse = coarse + layer(coarse)
        middle = features + F.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        middle = middle + self.middle(middle)
        # A token knows where in its patch a thing lies, so each quarter of it has weights of its own.
        fine = self.detail(detail) + F.pixel_shuffle(self.quarters(middle), TOKEN_STRIDE // STRIDES[0])
        levels = [fine + self.fine(fine), middle, coarse]

        logits, codes = [], []
        for level, stride, classes, distances in zip(levels, STRIDES, self.classes, self.distances, strict=True):
            logits.append(classes(level).float().flatten(2).mT + _PRIOR)
            rows, columns = (torch.arange(count, device=level.device) for count in level.shape[2:])
            centres = (torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2).flatten(0, 1) + 0.5) * stride
            codes.append(self._box(distances(level).float().flatten(2).mT, centres, stride))
        shapes = [(each.shape[2], each.shape[3]) for each in levels]
        code = torch.cat(codes, dim=1)
        return Cells(
            torch.cat(logits, dim=1), rotation.decoded(code), shapes, middle, code if self._is_rotated else None
        )

    def _box(self, outputs: Tensor, centres: Tensor, stride: int) -> Tensor:
        """Each cell's box, as `rotation.encoded` writes it. An untrained one is four cells wide."""
        outputs = outputs.clamp_max(4)
        if self._is_rotated:
            offset, size, pose = outputs.split([2, 1, 4], dim=2)
            return torch.cat([centres + offset * stride, size + math.log(4 * stride), pose.clamp_min(-4)], dim=2)
        reaches = (2.5 * outputs.exp() - 0.5) * stride  # a cell may lie up to half a cell outside a tiny object
        return torch.cat([centres - reaches[..., :2], centres + reaches[..., 2:]], dim=2)


def _output(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 1)
    nn.init.normal_(layer.weight, std=0.01)
    return layer
