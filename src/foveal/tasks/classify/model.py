"""The classifier: a backbone, its pooled features, and a linear head on them."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.labels.labels import THRESHOLD_DIGITS
from foveal.nn.encoders import PooledEncoder
from foveal.predict.network import ClassifierArchitecture
from foveal.tasks.classify.familiarity import MOST_FEATURES, Familiarity, lead_of, stage_statistics, tempered

THRESHOLD_STEPS = 10**THRESHOLD_DIGITS
"""Thresholds are stored as whole numbers of these steps, so that no average of weights moves them."""
_MOST_SHARPENING = 2.5
"""Smoothing costs less than this. A model that needs more has forgotten what the closed form knew."""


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


class Sharpness(nn.Module):
    """A factor on the logits, which keeps a tuned head as sure as the closed form was calibrated to be.

    Label smoothing would otherwise leave it far less sure than it is right.
    """

    factor: Tensor
    lead: Tensor
    """The mean lead that the closed form gave to training images, or 0 if there was none."""

    def __init__(self, multi_label: bool) -> None:
        super().__init__()
        self._lead_of = torch.abs if multi_label else lead_of
        self.register_buffer("factor", torch.ones(()))
        self.register_buffer("lead", torch.zeros(()))

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.factor

    def remember(self, logits: Tensor) -> None:
        """Take the closed form's logits [N, C] of some training images as the standard."""
        self.lead.copy_(self._lead_of(logits).mean())
        self.factor.fill_(1)

    def restore(self, logits: Tensor) -> None:
        """Bring the tuned model's logits of such images up to it. They are never made less sure."""
        self.factor.copy_((self.lead / self._lead_of(logits).mean()).nan_to_num(1).clamp(1, _MOST_SHARPENING))


class Classifier(PooledEncoder):
    """A distilled DeiT has a second token and head, which learn from the teacher. Predictions average the heads.

    Its `features` are the `width` pooled ones, and then any statistics of the stages that familiarity is judged by.
    """

    thresholds: Tensor
    _reads_stages = False

    def __init__(self, architecture: ClassifierArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__(architecture, weights)
        self.architecture = architecture
        self.size = architecture.size
        self.hint_width = self.width
        self.heads: Any = nn.ModuleList(Head(self.width, classes) for _ in range(self.head_count))
        if architecture.multi_label:
            self.register_buffer("thresholds", torch.full((classes,), THRESHOLD_STEPS // 2))
        if architecture.familiarity:
            self._reads_stages = architecture.familiarity == "stages"
            with torch.no_grad():
                black = torch.zeros(1, architecture.channels, self.size, self.size)
                features = self.eval().features(black) if self._reads_stages else torch.zeros(1, 1, self.width)
            self.familiarity = Familiarity(self.train().looks(features).shape[1])
            self.sharpness = Sharpness(architecture.multi_label)

    def pooled(self, images: Tensor) -> Tensor:
        """The features [B, heads, width] that the heads read, which are all that a loss needs."""
        return super()._read_all(self.backbone, self.normalise(images))

    def _read_all(self, backbone: nn.Module, images: Tensor) -> Tensor:
        if not self._reads_stages:
            return super()._read_all(backbone, images)
        pooled, stages = self.spec.pooled_with_stages(backbone, self._triples(images))
        statistics = self._joined(stage_statistics(stages))[:, None].expand(-1, self.head_count, -1)
        return torch.cat([self._joined(pooled), statistics], dim=-1)

    def looks(self, features: Tensor) -> Tensor:
        """The part [B, D] of features that familiarity is judged by."""
        if self._reads_stages:
            return features[:, 0, self.width :]
        return features[:, 0, :: math.ceil(self.width / MOST_FEATURES)]

    def gist(self, features: Tensor) -> Tensor:
        """The part of one head's features [..., D] that says what an image shows."""
        return self.spec.gist(features[..., : self.width].unflatten(-1, (self.passes, -1))).flatten(-2)

    def head_logits(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        """Logits [B, heads, classes] of features [B, heads, D]."""
        return torch.stack([head(features[:, at, : self.width], dropout) for at, head in enumerate(self.heads)], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """Logits [B, classes], whatever an image's familiarity."""
        return self.head_logits(self.pooled(images)).mean(1)

    def plain_thresholds(self) -> Tensor:
        """The thresholds [classes] as logits of `forward`."""
        return (self.thresholds / THRESHOLD_STEPS).logit() / self.sharpness.factor

    def infer(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.outputs(self.features(images))

    def outputs(self, features: Tensor) -> tuple[Tensor, ...]:
        """The architecture's `outputs`: logits [B, classes], familiarity [B] and thresholds [B, classes]."""
        logits = self.head_logits(features).mean(1)
        if not self.architecture.familiarity:
            return (logits,)
        logits, familiarity = self.sharpness(logits), self.familiarity(self.looks(features))
        if self.architecture.multi_label:  # tempered logits would give other classes
            return logits, familiarity, (self.thresholds / THRESHOLD_STEPS).expand(logits.shape[0], -1)
        return tempered(logits, familiarity), familiarity
