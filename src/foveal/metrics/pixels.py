"""IoU and accuracy of each pixel's class, from one confusion matrix."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from foveal.labels.labels import VOID, Labels
from foveal.metrics.metric import Scores, Tally

_STRIP_ROWS = 512
"""A large image is counted a strip at a time, which bounds the memory."""


@dataclass(frozen=True)
class PixelCounts(Tally):
    confusion: np.ndarray
    """A row for each true class, and a column for each predicted one."""
    loss: float
    cells: int
    """How many cells of the predicted logits the loss is summed over."""


@dataclass(frozen=True)
class PixelMetric:
    names: list[str]
    """The model's classes, and then any that only the truth has. Those always count as wrong, and have no loss."""

    def count(self, truth: Labels, predicted: Labels) -> tuple[PixelCounts, float]:
        """An image's own score is its pixel accuracy."""
        classes = len(self.names)
        pairs = np.zeros(classes**2, np.int64)
        for top in range(0, truth.size[1], _STRIP_ROWS):
            truths, predictions = (each.class_map[top : top + _STRIP_ROWS] for each in (truth, predicted))
            labelled = truths != VOID
            pairs += np.bincount(truths[labelled].astype(np.int64) * classes + predictions[labelled], None, classes**2)
        confusion = pairs.reshape(classes, classes)
        loss = (0.0, 0) if predicted.logits is None else _cross_entropy(predicted.logits, truth.class_map)
        return PixelCounts(confusion, *loss), float(confusion.trace() / pairs.sum()) if pairs.any() else 1.0

    @np.errstate(invalid="ignore")
    def score(self, counts: PixelCounts) -> Scores:
        """A class is present if it is in the labels or in the predictions, as in scikit-learn."""
        hits = counts.confusion.diagonal()
        truths = counts.confusion.sum(axis=1)
        iou = hits / (truths + counts.confusion.sum(axis=0) - hits)
        accuracy = hits / truths
        return {
            "miou": _mean_of_defined(iou),
            "fw_iou": float(np.nansum(iou * truths) / truths.sum()),
            "pixel_accuracy": float(hits.sum() / truths.sum()),
            "class_accuracy": _mean_of_defined(accuracy),
            "loss": counts.loss / counts.cells if counts.cells else math.nan,
            "per_class": {
                name: {"iou": _or_none(iou[at]), "accuracy": _or_none(accuracy[at]), "pixels": int(truths[at])}
                for at, name in enumerate(self.names)
            },
        }


def _cross_entropy(logits: np.ndarray, truth: np.ndarray) -> tuple[float, int]:
    """The sum over the cells of `logits` [C, h, w] whose true class the model has, and the number of those cells."""
    coarse = cv2.resize(truth, logits.shape[:0:-1], interpolation=cv2.INTER_NEAREST_EXACT)
    known = (coarse != VOID) & (coarse < len(logits))
    shifted = np.subtract(logits, logits.max(axis=0), dtype=np.float32)
    of_truth = np.take_along_axis(shifted, np.where(known, coarse, 0)[None], axis=0)[0]
    losses = np.log(np.exp(shifted, out=shifted).sum(axis=0)) - of_truth
    return float(losses[known].sum(dtype=float)), int(known.sum())


def _mean_of_defined(values: np.ndarray) -> float:
    return float(np.nansum(values) / np.isfinite(values).sum())


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
