"""The classifier: a backbone, its pooled features, and a linear head on them."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.base.errors import UsageError
from foveal.nn.backbones import Normalise, backbone_named, build_dinov2, build_timm
from foveal.nn.dinov2 import Dinov2
from foveal.predict.architectures import Architecture


class Head(nn.Module):
    """A linear layer on standardised features."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("std", torch.ones(features))
        self.linear = nn.Linear(features, classes)

    def forward(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        return self.linear(F.dropout(((features - self.mean) / self.std), dropout, self.training))


class Classifier(nn.Module):
    """A distilled DeiT has a second token and head, which learn from the teacher. Predictions average the heads."""

    def __init__(self, architecture: Architecture, classes: int, weights: Path | None = None) -> None:
        super().__init__()
        self.architecture, facts, self.size = architecture, backbone_named(architecture.backbone), architecture.size
        self.normalise = Normalise(facts.mean, facts.std)
        self.backbone: Any
        try:
            if facts.is_dinov2:
                self.backbone = build_dinov2(facts.name, architecture.blocks or 12, weights)
            else:
                sized = {"img_size": self.size} if facts.has_fixed_size and self.size != facts.size else {}
                self.backbone = build_timm(facts.name, weights, num_classes=0, **sized)
                self.backbone.to(memory_format=torch.channels_last)
            with torch.no_grad():
                _, tokens, self.width = self.eval().features(torch.zeros(1, 3, self.size, self.size)).shape
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UsageError(
                f"{facts.name} does not work at --size {self.size} ({error}). Try {facts.size}."
            ) from error
        self.heads: Any = nn.ModuleList(Head(self.width, classes) for _ in range(tokens))
        self.train()

    def features(self, images: Tensor) -> Tensor:
        """[B, heads, D] from images [B, 3, H, W], as bytes or from 0 to 1."""
        return pooled(self.backbone, self.normalise(images))

    def head_logits(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        """[B, heads, classes]."""
        return torch.stack([head(features[:, at], dropout) for at, head in enumerate(self.heads)], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """Logits [B, classes]."""
        return self.head_logits(self.features(images)).mean(1)

    def infer(self, images: Tensor) -> Tensor:
        return self(images)


def pooled(backbone: Any, images: Tensor) -> Tensor:
    """Features [B, heads, D] of normalised images."""
    if isinstance(backbone, Dinov2):
        return _pooled_blocks(backbone, images)
    if getattr(backbone, "dist_token", None) is not None:
        return backbone.forward_features(images)[:, :2]
    return backbone(images)[:, None]


def _pooled_blocks(backbone: Dinov2, images: Tensor) -> Tensor:
    """The class token, and the mean and spread of the patches, after every second block.

    Early blocks hold the colour and texture that the last one has learnt to ignore, and many labels depend on those.
    """
    parts = []
    for tokens in backbone(images, taps=range(len(backbone.blocks) - 1, -1, -2)):
        tokens = F.layer_norm(tokens.float(), tokens.shape[-1:])
        mean = tokens[:, 1:].mean(1)
        spread = ((tokens[:, 1:] - mean[:, None]).square().mean(1) + 1e-6).sqrt()
        parts += [tokens[:, 0], mean, spread]
    return torch.cat(parts, dim=1)[:, None]
