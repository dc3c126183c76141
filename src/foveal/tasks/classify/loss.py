"""Mixing a batch, and the losses against labels and against a teacher."""

import numpy as np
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


def teacher_loss(logits: Tensor, teacher_logits: Tensor, kind: str, temperature: float) -> Tensor:
    if kind == "hard":
        return F.cross_entropy(logits.float(), teacher_logits.argmax(1))
    student, teacher = ((each.float() / temperature).log_softmax(1) for each in (logits, teacher_logits))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2
