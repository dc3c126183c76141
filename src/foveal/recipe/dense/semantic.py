"""The semantic head's loss, and its metrics from one confusion matrix."""

from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.engine.task import Counts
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


def count(logits: Tensor, predicted: np.ndarray, truth: np.ndarray, names: int) -> Counts:
    """Classes past the logits are those that the model lacks: always wrong, and left out of the loss."""
    confusion = np.zeros(names * names, np.int64)
    for top in range(0, len(truth), 512):
        truths, predictions = truth[top : top + 512], predicted[top : top + 512]
        labelled = truths != VOID
        confusion += np.bincount(truths[labelled].astype(np.int64) * names + predictions[labelled], minlength=names**2)
    coarse = torch.from_numpy(cv2.resize(truth, logits.shape[:0:-1], interpolation=cv2.INTER_NEAREST_EXACT)).long()
    coarse[coarse >= len(logits)] = VOID
    loss = F.cross_entropy(logits[None].float(), coarse[None], ignore_index=VOID, reduction="sum")
    return {"confusion": torch.from_numpy(confusion).view(names, names), "loss": loss, "cells": labelled_pixels(coarse)}


def score(counts: Counts, names: list[str]) -> dict[str, Any]:
    """A class is present if it is in the labels or in the predictions, as in scikit-learn."""
    confusion = counts["confusion"].double()
    hits, truths = confusion.diagonal(), confusion.sum(1)
    iou, accuracy = hits / (truths + confusion.sum(0) - hits), hits / truths
    return {
        "miou": iou.nanmean().item(),
        "fw_iou": ((iou * truths).nansum() / truths.sum()).item(),
        "pixel_accuracy": (hits.sum() / truths.sum()).item(),
        "class_accuracy": accuracy.nanmean().item(),
        "loss": (counts["loss"] / counts["cells"]).item(),
        "per_class": {
            name: {"iou": _or_none(iou[at]), "accuracy": _or_none(accuracy[at]), "pixels": int(truths[at])}
            for at, name in enumerate(names)
        },
    }


def _or_none(value: Tensor) -> float | None:
    return None if value.isnan() else value.item()
