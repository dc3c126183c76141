"""What a teacher says of each image, once: its classes, and a hint of the features that it found them from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.loss import as_choices, soft_targets
from foveal.tasks.classify.model import Classifier

HINT_WIDTH = 512
"""The teacher's features are projected onto this many random directions, which keeps the distances between images."""


def lesson_of(teacher: Classifier, classes: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A function from images to rows of the logits of the teacher's `classes`, followed by the hint."""
    head = teacher.heads[0]

    width = len(teacher.gist(head.mean))
    directions = torch.randn(width, HINT_WIDTH, generator=torch.Generator().manual_seed(0)).to(head.mean) / width**0.5

    def lesson(images: Tensor) -> Tensor:
        features = teacher.pooled(images)
        logits = teacher.head_logits(features).mean(1)[:, classes]
        return torch.cat([logits, teacher.gist((features[:, 0] - head.mean) / head.std) @ directions], dim=1)

    return lesson


class Lessons(NamedTuple):
    table: Tensor
    """Rows of each image's flattened `soft_targets` and its hint, or of zeros if the teacher had no time."""
    guesses: list[list[int]]
    """The teacher's classes for each image that it saw."""

    @classmethod
    def of(
        cls,
        rows: Sequence[Tensor],
        images: int,
        config: ClassifyConfig,
        thresholds: Tensor | None,
        device: torch.device,
    ) -> Self:
        """A multi-label teacher has `thresholds` [classes], as logits."""
        logits, hints = torch.stack(list(rows)).tensor_split([-HINT_WIDTH], dim=1)
        if thresholds is None:
            guesses = logits.argmax(1, keepdim=True).tolist()
        else:
            leads = logits - thresholds
            guesses = [(row >= 0).nonzero()[:, 0].tolist() for row in leads]
            logits = as_choices(leads if config.distill == "hard" else logits)
        table = torch.cat([soft_targets(logits, config.distill, config.temperature).flatten(1), hints], dim=1)
        return cls(F.pad(table, (0, 0, 0, images - len(rows))).to(device), guesses)
