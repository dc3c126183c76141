"""The semantic head's loss."""

import torch.nn.functional as F
from torch import Tensor

from foveal.labels.labels import VOID
from foveal.nn.pyramid import resized


def semantic_loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """The mean over pixels that are not void, or 0 if all are. `classes` [B, H, W] may be finer than the logits."""
    logits = resized(logits.float(), classes.shape[-2:])
    # Summed apart, since CUDA has no deterministic kernel for a loss over maps that reduces them too.
    total = F.cross_entropy(logits, classes, weights, ignore_index=VOID, reduction="none").sum()
    return total / labelled_pixels(classes).clamp_min(1)


def labelled_pixels(classes: Tensor) -> Tensor:
    return (classes != VOID).sum()
