"""The classifier: a backbone, its pooled features, and a linear head on them."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.encoders import PooledEncoder
from foveal.predict.network import Architecture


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


class Classifier(PooledEncoder):
    """A distilled DeiT has a second token and head, which learn from the teacher. Predictions average the heads."""

    def __init__(self, architecture: Architecture, classes: int, weights: Path | None = None) -> None:
        super().__init__(architecture, weights)
        self.architecture = architecture
        self.size = architecture.size
        self.hint_width = self.width
        self.heads: Any = nn.ModuleList(Head(self.width, classes) for _ in range(self.head_count))

    def head_logits(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        """Logits [B, heads, classes] of features [B, heads, D]."""
        return torch.stack([head(features[:, at], dropout) for at, head in enumerate(self.heads)], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """Logits [B, classes]."""
        return self.head_logits(self.features(images)).mean(1)

    def infer(self, images: Tensor) -> Tensor:
        return self(images)
