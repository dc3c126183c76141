"""Top-1, top-5 and per-class scores of whole images."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foveal.labels.labels import Labels
from foveal.metrics.metric import Scores, Tally


class Outcome(NamedTuple):
    """The classes that an image has, and those that it was given."""

    truth: list[int]
    predicted: list[int]
    confidence: float
    is_unfamiliar: bool

    @classmethod
    def of(cls, truth: np.ndarray, predicted: Labels) -> "Outcome":
        return cls(
            np.flatnonzero(truth).tolist(), predicted.predicted_classes, predicted.confidence, predicted.is_unfamiliar
        )

    @property
    def is_right(self) -> bool:
        return self.truth == self.predicted


def coverage(outcomes: Sequence[Outcome], threshold: float) -> tuple[int, int]:
    """How many images have a confidence of at least `threshold`, and how many of those are right."""
    kept = [each.is_right for each in outcomes if each.confidence >= threshold]
    return len(kept), sum(kept)


@dataclass(frozen=True)
class ClassCounts(Tally):
    outcomes: list[Outcome]
    in_top5: int
    loss: float
    known: int
    """How many of the images have a class that the model knows. The loss is summed over those."""


@dataclass(frozen=True)
class ClassMetric:
    names: list[str]
    """The model's classes, and then any that only the truth has. Those always count as wrong."""

    def count(self, truth: Labels, predicted: Labels) -> tuple[ClassCounts, float]:
        """An image's own score is the probability that its true class was given."""
        assert truth.classes is not None and predicted.classes is not None
        label, probabilities = int(truth.classes.argmax()), predicted.classes
        top5 = (-probabilities).argsort(kind="stable")[:5].tolist()
        outcome = Outcome.of(truth.classes, predicted)
        if label >= len(probabilities):
            return ClassCounts([outcome], in_top5=0, loss=0.0, known=0), 0.0
        chance = max(float(probabilities[label]), sys.float_info.min)
        return ClassCounts([outcome], in_top5=int(label in top5), loss=-math.log(chance), known=1), chance

    def score(self, counts: ClassCounts) -> Scores:
        truths, predictions = np.array([each.truth + each.predicted for each in counts.outcomes]).T
        hits, supports, claims = (
            np.bincount(each, minlength=len(self.names)).tolist()
            for each in (truths[truths == predictions], truths, predictions)
        )
        return {
            "top1": sum(hits) / len(truths),
            "top5": counts.in_top5 / len(truths),
            "loss": counts.loss / counts.known if counts.known else math.nan,
            "per_class": {
                name: {
                    "precision": hit / max(1, claimed),
                    "recall": hit / max(1, support),
                    "f1": 2 * hit / max(1, support + claimed),
                    "support": support,
                }
                for name, hit, support, claimed in zip(self.names, hits, supports, claims, strict=True)
            },
        }

    def outcomes(self, counts: ClassCounts) -> list[Outcome]:
        return counts.outcomes

    def confusion(self, counts: ClassCounts) -> list[list[int]]:
        """A row for each true class, and a column for each predicted one."""
        matrix = [[0] * len(self.names) for _ in self.names]
        for outcome in counts.outcomes:
            matrix[outcome.truth[0]][outcome.predicted[0]] += 1
        return matrix
