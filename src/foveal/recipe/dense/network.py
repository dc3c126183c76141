"""The network that both tasks share: a feature pyramid with a semantic head."""

from pathlib import Path
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.backbones import backbone_named
from foveal.nn.pyramid import FeaturePyramid, resized
from foveal.predict.architectures import DenseArchitecture


class DenseNetwork(nn.Module):
    def __init__(self, architecture: DenseArchitecture, classes: int, weights: Path | None = None) -> None:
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
