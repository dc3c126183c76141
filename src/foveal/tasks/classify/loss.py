"""Mixing a batch, and the losses against labels and against a teacher."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def mix(images: Tensor, targets: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Blend each image [B, 3, H, W] and target [B, C] with the one before it, which suits any batch size."""
    if not mixup and not cutmix:
        return images, targets
    others = images.roll(1, 0)
    if cutmix and (not mixup or np.random.random() < 0.5):
        height, width = images.shape[-2:]
        side = (1 - np.random.beta(cutmix, cutmix)) ** 0.5
        rows, columns = round(height * side), round(width * side)
        top, left = np.random.randint(height - rows + 1), np.random.randint(width - columns + 1)
        box = (..., slice(top, top + rows), slice(left, left + columns))
        images, share = images.clone(), rows * columns / (height * width)
        images[box] = others[box]
    else:
        share = float(np.random.beta(mixup, mixup))
        images = images.lerp(others, share)
    return images, targets.lerp(targets.roll(1, 0), share)


def label_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy against targets [B, C] that are already scaled by their classes' weights."""
    targets = targets.lerp(targets.mean(1, keepdim=True), smoothing)
    return -(targets * logits.float().log_softmax(1)).sum(1).mean()


def multi_label_loss(logits: Tensor, targets: Tensor, smoothing: float, class_weights: Tensor) -> Tensor:
    """The sum of each class's binary cross-entropy. A class's weight is that of the images that have it."""
    targets = targets.lerp(targets.mean(1, keepdim=True), smoothing)
    total = F.binary_cross_entropy_with_logits(logits.float(), targets, pos_weight=class_weights, reduction="sum")
    return total / len(targets)


def as_choices(logits: Tensor) -> Tensor:
    """Multi-label logits [B, C] as those [B, 2, C] of a choice for each class: that it is there, or that it is not."""
    return torch.stack([logits, torch.zeros_like(logits)], dim=1)


def soft_targets(teacher_logits: Tensor, kind: str, temperature: float) -> Tensor:
    """What a student is to give for logits [B, C] or `as_choices`: their softened distribution, or the top class."""
    if kind == "hard":
        return F.one_hot(teacher_logits.argmax(1), teacher_logits.shape[1]).movedim(-1, 1).float()
    return (teacher_logits.float() / temperature).softmax(1)


def teacher_loss(logits: Tensor, targets: Tensor, kind: str, temperature: float) -> Tensor:
    """The KL divergence from `soft_targets`. A row of zeros, of an image that the teacher skipped, adds nothing."""
    temperature = 1.0 if kind == "hard" else temperature
    return F.kl_div((logits.float() / temperature).log_softmax(1), targets, reduction="batchmean") * temperature**2
