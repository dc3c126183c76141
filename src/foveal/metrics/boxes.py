"""COCO's box AP, and the score threshold at which as many objects are predicted as there are.

Each image is matched once, on only the pairs of boxes that touch. COCO's own code keeps the IoU of all pairs, which
for thousands of objects in an image takes gigabytes. The tests compare the two.

Rotated boxes are matched by the exact IoU of their polygons, and sized by their own areas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foveal.labels import boxes, rectangles
from foveal.labels.labels import Labels, Objects
from foveal.metrics.metric import Scores, Tally

UNMATCHED = -1
RECALLS = np.linspace(0, 1, 101)
"""AP is the mean of the precision at these recalls."""
IOUS = np.linspace(0.5, 0.95, 10)
_SIZES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
"""COCO's ranges of area, in pixels of the image at its own size."""
_LEAST_AREAS, _MOST_AREAS = np.array(list(_SIZES.values())).T[..., None]
_THRESHOLD_DIGITS = 4
"""A model stores this many of its threshold."""
_USUAL_MIN_SCORE = 0.3
"""It stands in for a chosen threshold where there is nothing to choose one from."""


class MatchedImage(NamedTuple):
    """The arrays [sizes, IoUs, predictions] are for each of COCO's ranges of area and thresholds of IoU."""

    truths: Objects
    predictions: Objects
    """The predictions, best first."""
    is_hit: np.ndarray
    is_false: np.ndarray
    """A prediction is neither a hit nor false if it lies on a crowd, or is of another size."""
    wanted: np.ndarray
    """[sizes, classes] of how many objects there are to find."""


@dataclass(frozen=True)
class BoxCounts(Tally):
    images: list[MatchedImage]


class Ranking(NamedTuple):
    """The predictions of many images, best first, as the columns of `MatchedImage`."""

    class_id: np.ndarray
    score: np.ndarray
    is_hit: np.ndarray
    is_false: np.ndarray
    wanted: np.ndarray

    @classmethod
    def of(cls, counts: BoxCounts) -> "Ranking":
        _, predictions, is_hit, is_false, wanted = zip(*counts.images, strict=True)
        columns = [each.class_id for each in predictions], map(_scores, predictions), is_hit, is_false
        joined = [np.concatenate(list(column), axis=-1) for column in columns]
        order = np.argsort(-joined[1], kind="stable")
        return cls._make([*(column[..., order] for column in joined), np.sum(wanted, axis=0)])

    def precisions(self) -> np.ndarray:
        """[classes, sizes, IoUs, recalls] of the best precision at each recall or beyond, or NaN with no objects."""
        table = np.full((*self.wanted.shape[::-1], len(IOUS), len(RECALLS)), np.nan)
        counts = np.bincount(self.class_id, minlength=len(table))
        of_class = np.split(np.argsort(self.class_id, kind="stable"), counts.cumsum())
        for size, class_id in np.argwhere(self.wanted):
            hits, errors = (each[size][:, of_class[class_id]].cumsum(1) for each in (self.is_hit, self.is_false))
            precision = np.pad(hits / np.maximum(hits + errors, 1), ((0, 0), (0, 1)))
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = [row.searchsorted(RECALLS) for row in hits / self.wanted[size, class_id]]
            table[class_id, size] = np.take_along_axis(envelope, np.array(reached), axis=1)
        return table

    def break_even(self) -> float:
        """The score that as many predictions reach as there are objects. Precision and recall are equal there.

        It lies halfway to the next lower one, or a new object that scores just under all these would be missed.
        """
        scores = self.score[(self.is_hit | self.is_false)[0, 0]]
        objects = self.wanted[0].sum()
        if not (objects and len(scores)):
            return _USUAL_MIN_SCORE
        last = scores[:objects][-1]
        halfway = round(float(last + scores[scores < last].max(initial=0)) / 2, _THRESHOLD_DIGITS)
        return halfway if (scores >= halfway).sum() == (scores >= last).sum() else float(last)


@dataclass(frozen=True)
class BoxMetric:
    names: list[str]
    min_score: float | None = None
    """The threshold for precision, recall and the counts. With None it is chosen on the images that are scored."""

    def count(self, truth: Labels, predicted: Labels) -> tuple[BoxCounts, float]:
        truths = truth.objects
        predictions = predicted.objects.taken(np.argsort(-_scores(predicted.objects), kind="stable"))
        is_ignored = _is_of_other_size(truths) | _crowds(truths)
        matches = matched(predictions, truths, IOUS, is_ignored)
        is_wanted = np.pad(~is_ignored, ((0, 0), (0, 1)))  # `UNMATCHED` indexes the last
        is_hit = np.take_along_axis(is_wanted[:, None], matches, axis=2)
        is_false = (matches == UNMATCHED) & ~_is_of_other_size(predictions)[:, None]
        wanted = np.array([np.bincount(truths.class_id[~each], minlength=len(self.names)) for each in is_ignored])

        is_kept = _scores(predictions) >= (_USUAL_MIN_SCORE if self.min_score is None else self.min_score)
        hits, errors = is_hit[0, 0, is_kept].sum(), is_false[0, 0, is_kept].sum()
        f1 = 2 * hits / total if (total := hits + errors + wanted[0].sum()) else 1
        return BoxCounts([MatchedImage(truths, predictions, is_hit, is_false, wanted)]), float(f1)

    def score(self, counts: BoxCounts) -> Scores:
        ranking = Ranking.of(counts)
        table = ranking.precisions().mean(3)
        is_kept = ranking.score >= self.threshold(counts)
        hits, errors = (
            np.bincount(ranking.class_id[is_kept & each[0, 0]], minlength=len(self.names))
            for each in (ranking.is_hit, ranking.is_false)
        )

        def scores_of(classes: slice) -> Scores:
            by_iou = table[classes, 0]
            right, objects = int(hits[classes].sum()), int(ranking.wanted[0, classes].sum())
            predicted = right + int(errors[classes].sum())
            return {
                "box_ap": mean_of_known(by_iou),
                "box_ap50": mean_of_known(by_iou[:, 0]),
                "box_ap75": mean_of_known(by_iou[:, 5]),
                "precision": right / predicted if predicted else None,
                "recall": right / objects if objects else None,
                "objects": objects,
                "predicted": predicted,
            }

        overall = scores_of(slice(None))
        overall |= {name: overall[name] or 0.0 for name in ("box_ap", "box_ap50", "box_ap75")}
        by_size = {f"box_ap_{name}": mean_of_known(table[:, at]) for at, name in enumerate(_SIZES) if at}
        per_class = {name: scores_of(slice(at, at + 1)) for at, name in enumerate(self.names)}
        return overall | by_size | {"per_class": per_class}

    def threshold(self, counts: BoxCounts) -> float:
        return Ranking.of(counts).break_even() if self.min_score is None else self.min_score

    def curves(self, counts: BoxCounts) -> dict[str, np.ndarray]:
        """For each class that has objects, its precision at each of `RECALLS`, at an IoU of 0.5."""
        rows = zip(self.names, Ranking.of(counts).precisions()[:, 0, 0], strict=True)
        return {name: row for name, row in rows if not np.isnan(row).any()}


class Overlaps(NamedTuple):
    """The pairs [P] of a prediction and a truth that overlap at all, and how far, from 0 to 1."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def box_overlaps(predictions: Objects, truths: Objects) -> Overlaps:
    rows, columns = boxes.touching(predictions.xyxy, truths.xyxy)
    values = rectangles.paired_iou(predictions.taken(rows), truths.taken(columns), _crowds(truths)[columns])
    return Overlaps(rows, columns, values)


def matched(
    predictions: Objects,
    truths: Objects,
    ious: np.ndarray,
    is_ignored: np.ndarray,
    by_class: bool = True,
    overlaps_of: Callable[[Objects, Objects], Overlaps] = box_overlaps,
) -> np.ndarray:
    """The truth [cases, ious, predictions] that each prediction takes by COCO's rule, or `UNMATCHED`.

    In their order, predictions take the free truth with which their IoU is highest, if it reaches the one in `ious`.
    They take one that the case ignores, by `is_ignored` [cases, truths], only for want of another. Crowds stay free.
    """
    is_crowd = _crowds(truths)
    rows, columns, overlaps = overlaps_of(predictions, truths)
    is_possible = (overlaps >= ious.min()) & (not by_class or predictions.class_id[rows] == truths.class_id[columns])
    pairs = np.flatnonzero(is_possible)
    pairs = pairs[np.lexsort((-columns[pairs], rows[pairs]))]  # the later truth wins a tie

    matches = np.full((len(is_ignored), len(ious), len(predictions)), UNMATCHED)
    is_free = np.ones((len(is_ignored), len(ious), len(truths)), bool)
    for own in filter(len, np.split(pairs, np.flatnonzero(np.diff(rows[pairs])) + 1)):
        options = columns[own]
        is_open = is_free[..., options] & (overlaps[own] >= ious[:, None])
        choices = options[(is_open * (overlaps[own] + ~is_ignored[:, None, options])).argmax(2)]
        cases = np.nonzero(is_open.any(2))
        matches[*cases, rows[own[0]]] = choices[cases]
        is_free[*cases, choices[cases]] = is_crowd[choices[cases]]
    return matches


class Outcomes(NamedTuple):
    """What became of the objects and the predictions of one image at a threshold, at an IoU of 0.5."""

    missed: np.ndarray
    """The indices of the truths that no prediction of their class found."""
    false: np.ndarray
    """The indices of the predictions that found nothing of their class."""
    pairs: np.ndarray
    """[N, 2] of true and predicted classes, with `UNMATCHED` for the background."""

    @classmethod
    def of(cls, image: MatchedImage, min_score: float) -> "Outcomes":
        truths, predictions = image.truths, image.predictions.scoring_at_least(min_score)
        ((found,),) = matched(predictions, truths, IOUS[:1], _crowds(truths)[None])
        is_found = np.isin(range(len(truths)), found)
        missed = np.flatnonzero(~is_found & ~_crowds(truths))
        false = np.flatnonzero(found == UNMATCHED)

        # What is left of both is matched again whatever its class, which finds the confusions.
        none_ignored = np.zeros((1, len(missed)), bool)
        ((taken,),) = matched(predictions.taken(false), truths.taken(missed), IOUS[:1], none_ignored, by_class=False)
        hits = truths.class_id[is_found & ~_crowds(truths)]
        unseen = np.delete(truths.class_id[missed], taken[taken != UNMATCHED])
        true = hits, np.append(truths.class_id[missed], UNMATCHED)[taken], unseen
        said = hits, predictions.class_id[false], np.full(len(unseen), UNMATCHED)
        return cls(missed, false, np.column_stack([np.concatenate(true), np.concatenate(said)]))


def _scores(objects: Objects) -> np.ndarray:
    return np.ones(len(objects)) if objects.score is None else objects.score


def _crowds(objects: Objects) -> np.ndarray:
    return np.zeros(len(objects), bool) if objects.crowd is None else objects.crowd


def _is_of_other_size(objects: Objects) -> np.ndarray:
    """[sizes, N] of whether each object lies outside each range of area."""
    areas = rectangles.areas(objects)
    return (areas < _LEAST_AREAS) | (areas > _MOST_AREAS)


def mean_of_known(values: np.ndarray) -> float | None:
    """The mean over the classes that have objects."""
    return None if np.isnan(values).all() else float(np.nanmean(values))
