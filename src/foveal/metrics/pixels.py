"""The scores of each pixel's class: from one confusion matrix, and forgiving what is two pixels off."""

import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from foveal.labels.labels import VOID, Labels
from foveal.metrics.metric import Scores, Tally

_STRIP_ROWS = 512
"""A large image is counted a strip at a time, which bounds the memory."""
_TOLERANCE = 2
"""People's own lines differ by this many pixels."""
_NEAR = [
    step
    for step in itertools.product(range(-_TOLERANCE, _TOLERANCE + 1), repeat=2)
    if 0 < math.hypot(*step) <= _TOLERANCE
]


@dataclass(frozen=True)
class PixelCounts(Tally):
    confusion: np.ndarray
    """A row for each true class, and a column for each predicted one."""
    near_misses: np.ndarray
    """[2, C] of each class's false pixels that lie near a true one, and its missed ones near a predicted one."""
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
        near_misses = np.zeros((2, classes), np.int64)
        for top in range(0, truth.size[1], _STRIP_ROWS):
            near_misses += _near_misses(truth.class_map, predicted.class_map, top, classes)
            truths, predictions = (each.class_map[top : top + _STRIP_ROWS] for each in (truth, predicted))
            labelled = truths != VOID
            pairs += np.bincount(truths[labelled].astype(np.int64) * classes + predictions[labelled], None, classes**2)
        confusion = pairs.reshape(classes, classes)
        loss = (0.0, 0) if predicted.logits is None else _cross_entropy(predicted.logits, truth.class_map)
        accuracy = float(confusion.trace() / pairs.sum()) if pairs.any() else 1.0
        return PixelCounts(confusion, near_misses, *loss), accuracy

    @np.errstate(invalid="ignore")
    def score(self, counts: PixelCounts) -> Scores:
        """A class is present if it is in the labels or in the predictions, as in scikit-learn."""
        hits = counts.confusion.diagonal()
        truths = counts.confusion.sum(axis=1)
        predictions = counts.confusion.sum(axis=0)
        iou = hits / (truths + predictions - hits)
        near_precision, near_recall = (hits + counts.near_misses) / np.maximum(1, [predictions, truths])
        near_f1 = np.nan_to_num(2 * near_precision * near_recall / (near_precision + near_recall))
        columns = {
            "iou": iou,
            "accuracy": hits / truths,
            "precision": hits / predictions,
            "recall": hits / truths,
            "dice": 2 * hits / (truths + predictions),
            "f1_2px": np.where(np.isnan(iou), np.nan, near_f1),
        }
        return {
            "miou": _mean_of_defined(iou),
            "fw_iou": float(np.nansum(iou * truths) / truths.sum()),
            "pixel_accuracy": float(hits.sum() / truths.sum()),
            "class_accuracy": _mean_of_defined(columns["accuracy"]),
            "dice": _mean_of_defined(columns["dice"]),
            "f1_2px": _mean_of_defined(columns["f1_2px"]),
            "loss": counts.loss / counts.cells if counts.cells else math.nan,
            "per_class": {
                name: {key: _or_none(column[at]) for key, column in columns.items()} | {"pixels": int(truths[at])}
                for at, name in enumerate(self.names)
            },
        }


def _near_misses(truth: np.ndarray, predicted: np.ndarray, top: int, classes: int) -> np.ndarray:
    """`PixelCounts.near_misses` of the strip from the row `top`. Only wrong pixels are looked at, as they are few."""
    rows = slice(top, top + _STRIP_ROWS)
    y, x = np.nonzero((truth[rows] != predicted[rows]) & (truth[rows] != VOID))
    y += top
    true, said = truth[y, x], predicted[y, x]
    is_near = np.zeros((2, len(y)), bool)
    for down, across in _NEAR:
        place = (y + down).clip(0, truth.shape[0] - 1), (x + across).clip(0, truth.shape[1] - 1)
        is_near |= [truth[place] == said, predicted[place] == true]
    return np.stack(
        [np.bincount(own[near], minlength=classes) for own, near in zip((said, true), is_near, strict=True)]
    )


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
