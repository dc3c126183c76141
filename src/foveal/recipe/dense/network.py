"""The network that both tasks share: a feature pyramid with a semantic head, and that head's loss."""

from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.labels.labels import VOID
from foveal.nn.encoders import NO_TOKENS, FeaturePyramid, conv, resized
from foveal.predict.network import DenseArchitecture

_LINE_WIDTH = 32
_LINE_OUTPUTS = 8


class DenseNetwork(nn.Module):
    def __init__(self, architecture: DenseArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.pyramid = FeaturePyramid(architecture, weights)
        self.coarse_classes = nn.Conv2d(self.pyramid.widths[0], classes, 1)
        self.lines = LineDecoder(architecture.channels, self.pyramid.widths[-1]) if architecture.cell == 1 else None
        self.fine_classes = nn.Conv2d(_LINE_OUTPUTS if self.lines else self.pyramid.widths[-1], classes, 1)

    def levels(self, images: Tensor, cached: Tensor = NO_TOKENS) -> list[Tensor]:
        """The pyramid's maps, and for thin structures one more at stride 1."""
        levels = self.pyramid(images, cached)
        return [*levels, self.lines(self.pyramid.normalise(images), levels[-1])] if self.lines else levels

    @property
    def hint_width(self) -> int:
        return self.pyramid.widths[0]

    def hint(self, images: Tensor) -> Tensor:
        """The map [B, hint_width, H/16, W/16] that a student learns to match."""
        return self.pyramid(images)[0]

    def semantic(self, levels: list[Tensor], with_offsets: bool = True) -> Tensor:
        """Logits [B, classes, h, w]. The wide coarse map tells the class, and the fine one draws edges."""
        fine = self.fine_classes(levels[-1])
        coarse = F.conv2d(levels[0], self.coarse_classes.weight, self.offsets if with_offsets else None)
        return fine + resized(coarse, fine.shape[-2:])

    @property
    def offsets(self) -> Tensor:
        """One is added to each class's logit. `segment` trains without them, and sets them to make areas right."""
        return cast(Tensor, self.coarse_classes.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.semantic(self.levels(images))

    def infer(self, images: Tensor, cached: Tensor = NO_TOKENS) -> Any:
        return self.semantic(self.levels(images, cached))


class LineDecoder(nn.Module):
    """A map at stride 1, from the pixels and the map at stride 4.

    It works on squares of 2×2 pixels, which loses nothing and is several times as quick as a few channels a pixel.
    """

    def __init__(self, channels: int, coarser: int) -> None:
        super().__init__()
        self.detail = nn.Sequential(conv(4 * channels, _LINE_WIDTH), conv(_LINE_WIDTH, _LINE_WIDTH))
        self.narrow = nn.Conv2d(coarser, _LINE_WIDTH, 1)
        self.refine = conv(_LINE_WIDTH, _LINE_WIDTH)
        self.quarters = conv(_LINE_WIDTH, 4 * _LINE_OUTPUTS)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, coarser: Tensor) -> Tensor:
        detail = self.detail(F.pixel_unshuffle(images, 2))
        merged = detail + resized(self.narrow(coarser), detail.shape[-2:])
        return F.pixel_shuffle(self.quarters(merged + self.refine(merged)), 2)


def dice_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """One less the mean Dice of the classes in a batch. It counts a thin class as much as the ground."""
    is_labelled = (classes != VOID)[:, None]
    chances = logits.float().softmax(1) * is_labelled
    truths = classes[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    shared, predicted, true = (each.sum((0, 2, 3)) for each in (chances * truths, chances, truths))
    return ((1 - 2 * shared / (predicted + true).clamp_min(1)) * (true > 0)).sum() / (true > 0).sum().clamp_min(1)


def semantic_loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """The mean over pixels that are not void, or 0 if all are. `classes` [B, H, W] may be finer than the logits."""
    logits = resized(logits.float(), classes.shape[-2:])
    # Summed apart, since CUDA has no deterministic kernel for a loss over maps that reduces them too.
    total = F.cross_entropy(logits, classes, weights, ignore_index=VOID, reduction="none").sum()
    return total / labelled_pixels(classes).clamp_min(1)


def labelled_pixels(classes: Tensor) -> Tensor:
    return (classes != VOID).sum()
