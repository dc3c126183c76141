"""The network that both tasks share: a feature pyramid with a semantic head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.backbones import backbone_named
from foveal.nn.pyramid import FeaturePyramid, resized

Size = tuple[int, int]
"""(width, height)"""
GRID = 32
"""Every side that the network sees is a multiple of it."""


@dataclass(frozen=True)
class Architecture:
    backbone: str
    size: int
    """The mean side that a typical image is resized to."""
    blocks: int | None = None
    scale: float | None = None
    """One factor for every image. None resizes each to `size`, as suits photos from many cameras."""

    def working_size(self, size: Size) -> Size:
        return scaled_size(size, self.scale or self.size / (size[0] * size[1]) ** 0.5)


def scaled_size(size: Size, factor: float) -> Size:
    return on_grid(size[0] * factor), on_grid(size[1] * factor)


def on_grid(side: float) -> int:
    return max(1, round(side / GRID)) * GRID


class DenseNetwork(nn.Module):
    def __init__(self, architecture: Architecture, classes: int, weights: Path | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.pyramid = FeaturePyramid(backbone_named(architecture.backbone), architecture.blocks, weights)
        self.coarse_classes = nn.Conv2d(self.pyramid.widths[0], classes, 1)
        self.fine_classes = nn.Conv2d(self.pyramid.widths[-1], classes, 1)

    def semantic(self, levels: list[Tensor], with_offsets: bool = True) -> Tensor:
        """Logits [B, classes, H/4, W/4]. The wide coarse map tells the class, and the fine one draws edges."""
        fine = self.fine_classes(levels[-1])
        coarse = F.conv2d(levels[0], self.coarse_classes.weight, self.offsets if with_offsets else None)
        return fine + resized(coarse, fine.shape[-2:])

    @property
    def offsets(self) -> Tensor:
        """[classes], added to the logits. `segment` sets them so that areas come out right, and trains without them."""
        return cast(Tensor, self.coarse_classes.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.semantic(self.pyramid(images))

    def infer(self, images: Tensor) -> Any:
        return self(images)
