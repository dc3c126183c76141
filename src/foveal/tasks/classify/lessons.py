"""What a teacher says of each image, once: its classes, and a hint of the features that it found them from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.loss import soft_targets
from foveal.tasks.classify.model import Classifier

HINT_WIDTH = 512
"""The teacher's features are projected onto this many random directions, which keeps the distances between images."""


def lesson_of(teacher: Classifier, classes: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A function from images to rows of the logits of the teacher's `classes`, followed by the hint."""
    head = teacher.heads[0]

    def gist(features: Tensor) -> Tensor:
        return teacher.spec.gist(features.unflatten(-1, (teacher.passes, -1))).flatten(-2)

    width = len(gist(head.mean))
    directions = torch.randn(width, HINT_WIDTH, generator=torch.Generator().manual_seed(0)).to(head.mean) / width**0.5

    def lesson(images: Tensor) -> Tensor:
        features = teacher.features(images)
        logits = teacher.head_logits(features).mean(1)[:, classes]
        return torch.cat([logits, gist((features[:, 0] - head.mean) / head.std) @ directions], dim=1)

    return lesson


class Lessons(NamedTuple):
    table: Tensor
    """[N, classes + HINT_WIDTH] of each image's `soft_targets` and hint, or of zeros if the teacher had no time."""
    guesses: list[int]
    """The teacher's class for each image that it saw."""

    @classmethod
    def of(cls, rows: Sequence[Tensor], images: int, config: ClassifyConfig, device: torch.device) -> Self:
        logits, hints = torch.stack(list(rows)).tensor_split([-HINT_WIDTH], dim=1)
        table = torch.cat([soft_targets(logits, config.distill, config.temperature), hints], dim=1)
        return cls(F.pad(table, (0, 0, 0, images - len(rows))).to(device), logits.argmax(1).tolist())
