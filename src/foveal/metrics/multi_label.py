"""Average precision and F1 of images that have any number of classes, and the threshold of each class."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from foveal.labels.labels import THRESHOLD_DIGITS, Labels
from foveal.metrics.classes import Outcome
from foveal.metrics.metric import Scores, Tally

_LOG_ODDS = np.linspace(-6, 6, 49)
_THRESHOLDS = expit(_LOG_ODDS).round(THRESHOLD_DIGITS)
_PRIOR_SPREAD = 1.5
"""Before any image is seen, a threshold's log odds are taken to be about this far from those of a half."""
_LEAST_CHANCE = 1e-12


@dataclass(frozen=True)
class MultiLabelCounts(Tally):
    truths: list[np.ndarray]
    predictions: list[Labels]


@dataclass(frozen=True)
class MultiLabelMetric:
    names: list[str]
    """The model's classes, and then any that only the truth has. Those are always missed."""
    chooses_thresholds: bool = False
    """Whether the thresholds are chosen on these very images, in the place of the model's own.

    Each image is then scored at the thresholds that the others choose, since a choice flatters the images that made it.
    """

    def count(self, truth: Labels, predicted: Labels) -> tuple[MultiLabelCounts, float]:
        """An image's own score is the probability that was given to just its true classes."""
        assert truth.classes is not None
        counts = MultiLabelCounts([truth.classes > 0], [predicted])
        return counts, float(_chances(*self._tables(counts)).prod())

    def score(self, counts: MultiLabelCounts) -> Scores:
        """The means are over the classes that some image has."""
        truths, probabilities = self._tables(counts)
        thresholds = self._scoring_thresholds(counts, truths, probabilities)
        known = thresholds.shape[1]
        given = np.zeros_like(truths)
        given[:, :known] = probabilities[:, :known] >= thresholds
        hits, supports, claims = (each.sum(0).tolist() for each in (truths & given, truths, given))
        per_class = {
            name: {
                "ap": (_average_precision(truths[:, at], probabilities[:, at]) * (at < known)) if support else None,
                "precision": hit / max(1, claimed),
                "recall": hit / max(1, support),
                "f1": 2 * hit / max(1, support + claimed),
                "support": support,
            }
            for at, (name, hit, support, claimed) in enumerate(zip(self.names, hits, supports, claims, strict=True))
        }
        present = [scores for scores in per_class.values() if scores["support"]]
        return {
            "map": float(np.mean([scores["ap"] for scores in present])) if present else math.nan,
            "f1": float(np.mean([scores["f1"] for scores in present])) if present else math.nan,
            "micro_f1": 2 * sum(hits) / max(1, sum(supports) + sum(claims)),
            "exact_match": float((truths == given).all(1).mean()),
            "loss": float(-np.log(_chances(truths, probabilities)[:, :known].clip(_LEAST_CHANCE)).mean()),
            "per_class": per_class,
        }

    def thresholds(self, counts: MultiLabelCounts) -> np.ndarray:
        """The threshold of each of the model's classes."""
        own = counts.predictions[0].thresholds
        assert own is not None
        if not self.chooses_thresholds:
            return own
        truths, probabilities = self._tables(counts)
        return np.array([_chosen(truths[:, at], probabilities[:, at]) for at in range(len(own))])

    def outcomes(self, counts: MultiLabelCounts) -> list[Outcome]:
        """What the model says of each image once it has those thresholds."""
        return _outcomes(counts, itertools.repeat(self.thresholds(counts)))

    def scored_outcomes(self, counts: MultiLabelCounts) -> list[Outcome]:
        """What `score` takes the model to say of each image, which no choice of thresholds flatters."""
        return _outcomes(counts, self._scoring_thresholds(counts, *self._tables(counts)))

    def _scoring_thresholds(self, counts: MultiLabelCounts, truths: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """The thresholds [N, the model's classes] that each image is scored at."""
        own = counts.predictions[0].thresholds
        assert own is not None
        if not self.chooses_thresholds:
            return np.broadcast_to(own, (len(truths), len(own)))
        return np.array([_held_out_thresholds(truths[:, at], chances[:, at]) for at in range(len(own))]).T

    def _tables(self, counts: MultiLabelCounts) -> tuple[np.ndarray, np.ndarray]:
        """The truths and the probabilities, both [N, names], and laid out to be read class by class."""
        truths = np.array(counts.truths, order="F")
        probabilities = np.array([each.classes for each in counts.predictions], order="F")
        return truths, np.pad(probabilities, [(0, 0), (0, len(self.names) - probabilities.shape[1])])


def _outcomes(counts: MultiLabelCounts, thresholds: Iterable[np.ndarray]) -> list[Outcome]:
    images = zip(counts.truths, counts.predictions, thresholds, strict=False)
    return [Outcome.of(truth, dataclasses.replace(predicted, thresholds=own)) for truth, predicted, own in images]


def _chances(truths: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.where(truths, probabilities, 1 - probabilities)


def _average_precision(truths: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean, over the images that have the class, of the precision among all that score at least as high."""
    own = np.sort(probabilities[truths])
    hits, claims = (len(each) - each.searchsorted(own) for each in (own, np.sort(probabilities)))
    return float((hits / claims).mean())


def _levels(probabilities: np.ndarray) -> np.ndarray:
    """[N] of how many of the thresholds each image reaches."""
    return _THRESHOLDS.searchsorted(probabilities, side="right")


def _reaching(levels: np.ndarray) -> np.ndarray:
    """[thresholds] of how many images reach each."""
    return len(levels) - np.bincount(levels, minlength=len(_THRESHOLDS) + 1).cumsum()[:-1]


def _chosen(truths: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    levels = _levels(probabilities)
    return _threshold_for(_reaching(levels[truths]), _reaching(levels), truths.sum(keepdims=True))


def _held_out_thresholds(truths: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """For each image, the threshold that all the others choose for one class."""
    levels = _levels(probabilities)
    # Images with the same truth that reach the same thresholds leave the same counts behind.
    kinds = 2 * levels + truths
    present = np.flatnonzero(np.bincount(kinds))
    level, is_true = np.divmod(present[:, None], 2)
    own = level > np.arange(len(_THRESHOLDS))
    chosen = _threshold_for(_reaching(levels[truths]) - own * is_true, _reaching(levels) - own, truths.sum() - is_true)
    return chosen[present.searchsorted(kinds)]


def _threshold_for(hits: np.ndarray, claims: np.ndarray, support: np.ndarray) -> np.ndarray:
    """From counts [..., thresholds], the mean threshold by weights that fall about e-fold with each mistake in F1.

    With many images that is the one with the best F1. With few it stays near a half, and in the middle of a gap.
    """
    f1 = 2 * hits / np.maximum(support + claims, 1)
    weights = softmax(2 * support * f1 - (_LOG_ODDS / _PRIOR_SPREAD) ** 2 / 2, axis=-1)
    return expit(weights @ _LOG_ODDS).round(THRESHOLD_DIGITS)
