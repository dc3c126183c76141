"""The network that both tasks share: a feature pyramid with a semantic head, and that head's loss."""

from pathlib import Path
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from foveal.labels.labels import VOID
from foveal.nn.encoders import FeaturePyramid, resized
from foveal.predict.network import DenseArchitecture


class DenseNetwork(nn.Module):
    def __init__(self, architecture: DenseArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.pyramid = FeaturePyramid(architecture, weights)
        self.coarse_classes = nn.Conv2d(self.pyramid.widths[0], classes, 1)
        self.fine_classes = nn.Conv2d(self.pyramid.widths[-1], classes, 1)

    def semantic(self, levels: list[Tensor], with_offsets: bool = True) -> Tensor:
        """Logits [B, classes, H/4, W/4]. The wide coarse map tells the class, and the fine one draws edges."""
        fine = self.fine_classes(levels[-1])
        coarse = F.conv2d(levels[0], self.coarse_classes.weight, self.offsets if with_offsets else None)
        return fine + resized(coarse, fine.shape[-2:])

    @property
    def offsets(self) -> Tensor:
        """One is added to each class's logit. `segment` trains without them, and sets them to make areas right."""
        return cast(Tensor, self.coarse_classes.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.semantic(self.pyramid(images))

    def infer(self, images: Tensor) -> Any:
        return self(images)


def semantic_loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """The mean over pixels that are not void, or 0 if all are. `classes` [B, H, W] may be finer than the logits."""
    logits = resized(logits.float(), classes.shape[-2:])
    # Summed apart, since CUDA has no deterministic kernel for a loss over maps that reduces them too.
    total = F.cross_entropy(logits, classes, weights, ignore_index=VOID, reduction="none").sum()
    return total / labelled_pixels(classes).clamp_min(1)


def labelled_pixels(classes: Tensor) -> Tensor:
    return (classes != VOID).sum()
