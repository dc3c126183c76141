"""COCO's keypoint AP, by object keypoint similarity (OKS), and how many pixels the points are off."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from foveal.labels import boxes, masks
from foveal.labels.labels import Labels, Objects, Skeleton
from foveal.labels.skeletons import point_names, point_table
from foveal.metrics.boxes import (
    IOUS,
    UNMATCHED,
    BoxCounts,
    BoxMetric,
    MatchedImage,
    Overlaps,
    Ranking,
    matched,
    mean_of_known,
)
from foveal.metrics.metric import Scores

USUAL_SIGMA = 0.05
"""No sigmas are published for other skeletons than COCO's. This is about the middle of those."""
_COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma
    for part, sigma in zip(
        ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"),
        (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089),
        strict=True,
    )
    for side in ("left", "right")
}
_SAME_OBJECT_IOU = 0.3
"""The errors in pixels are those of the surest prediction whose box overlaps the object's this much."""
_REACH = 2.4
"""A point that is off by this many sigmas of its object's side has a similarity of under a half."""


class Pairs(NamedTuple):
    """The objects of an image that have a labelled keypoint, each beside the prediction that found its box."""

    truths: Objects
    predictions: Objects
    score: np.ndarray
    """[N] of the prediction's score, or -1 where there is none. Its row then means nothing."""
    errors: np.ndarray
    similarities: np.ndarray
    """[N, K] of each point's distance in pixels and of its OKS, or NaN where it is not labelled."""

    @property
    def oks(self) -> np.ndarray:
        return np.nanmean(self.similarities, axis=1) * (self.score >= 0)


@dataclass(frozen=True)
class KeypointCounts(BoxCounts):
    by_oks: list[MatchedImage]
    pairs: list[Pairs]


@dataclass(frozen=True, kw_only=True)
class KeypointMetric(BoxMetric):
    """Truths have the keypoints of their class's skeleton, and as many columns as the longest."""

    skeletons: Sequence[Skeleton]
    sigmas: tuple[float, ...] = ()
    """One for all keypoints, or one for each of `point_names`."""

    @functools.cached_property
    def _point_of(self) -> np.ndarray:
        return point_table(self.skeletons)

    @functools.cached_property
    def _sigmas(self) -> np.ndarray:
        """One for each of `point_names`."""
        names = point_names(self.skeletons)
        if self.sigmas:
            return np.resize(self.sigmas, len(names))
        published = _COCO_SIGMAS if _COCO_SIGMAS.keys() <= set(names) else {}
        return np.array([published.get(name, USUAL_SIGMA) for name in names])

    def count(self, truth: Labels, predicted: Labels) -> tuple[KeypointCounts, float]:
        """An image's own score is the mean OKS of its objects, times the F1 of its boxes."""
        of_boxes, box_score = super().count(truth, predicted)
        (image,) = of_boxes.images
        truths, predictions = (self._padded(each) for each in (image.truths, image.predictions))
        is_ignored = (_keypoints(truths)[..., 2].sum(1) == 0) | (False if truths.crowd is None else truths.crowd)
        matches = matched(predictions, truths, IOUS, is_ignored[None], overlaps_of=self._overlaps)
        is_hit = np.append(~is_ignored, False)[matches]  # `UNMATCHED` indexes the last
        wanted = np.bincount(truths.class_id[~is_ignored], minlength=len(self.names))
        by_oks = MatchedImage(truths, predictions, is_hit, matches == UNMATCHED, wanted[None])
        pairs = self._pairs(truths, predictions, is_ignored)
        own_score = box_score * (pairs.oks.mean() if len(pairs.oks) else 1)
        return KeypointCounts([image], [by_oks], [pairs]), float(own_score)

    def _padded(self, objects: Objects) -> Objects:
        given = np.zeros((len(objects), 0, 3)) if objects.keypoints is None else objects.keypoints
        missing = self._point_of.shape[1] - given.shape[1]
        return replace(objects, keypoints=np.pad(given, ((0, 0), (0, missing), (0, 0))))

    def _similarities(self, errors: np.ndarray, class_id: np.ndarray, areas: np.ndarray) -> np.ndarray:
        sigmas = self._sigmas[self._point_of[class_id]]
        return np.exp(-np.square(errors / (2 * sigmas)) / (2 * (areas[:, None] + np.spacing(1))))

    def _overlaps(self, predictions: Objects, truths: Objects) -> Overlaps:
        """The OKS. By COCO's rule, an object with no labelled point has each anywhere near its box."""
        given, found, areas = _keypoints(truths), _keypoints(predictions)[..., :2], _areas(truths)
        is_labelled = given[..., 2] > 0
        has_any = (is_labelled.sum(1) > 0)[:, None, None]
        sides = boxes.sides(truths.xyxy)[:, None]
        low = np.where(has_any, given[..., :2], truths.xyxy[:, None, :2] - sides)
        high = np.where(has_any, given[..., :2], truths.xyxy[:, None, 2:] + sides)
        counts = np.where(has_any[:, 0], is_labelled, self._point_of[truths.class_id] >= 0)

        reach = _REACH * self._sigmas.max() * np.sqrt(areas)[:, None]
        rows, columns = boxes.touching(
            _around(found, found, self._point_of[predictions.class_id] >= 0),
            _around(low, high, counts) + reach * (-1, -1, 1, 1),
        )
        errors = np.linalg.norm(found[rows] - found[rows].clip(low[columns], high[columns]), axis=2)
        similarities = self._similarities(errors, truths.class_id[columns], areas[columns]) * counts[columns]
        return Overlaps(rows, columns, similarities.sum(1) / counts[columns].sum(1).clip(min=1))

    def _pairs(self, truths: Objects, predictions: Objects, is_ignored: np.ndarray) -> Pairs:
        ((taken,),) = matched(predictions, truths, np.array([_SAME_OBJECT_IOU]), is_ignored[None])
        finder = np.full(len(truths) + 1, UNMATCHED)
        finder[taken] = range(len(predictions))
        finder, truths = finder[:-1][~is_ignored], truths.taken(~is_ignored)
        found = predictions.taken(finder) if len(predictions) else truths
        score = np.where(finder == UNMATCHED, -1.0, 1.0 if found.score is None else found.score)
        given = _keypoints(truths)
        distances = np.linalg.norm(_keypoints(found)[..., :2] - given[..., :2], axis=2)
        errors = np.where(given[..., 2] > 0, distances, np.nan)
        return Pairs(truths, found, score, errors, self._similarities(errors, truths.class_id, _areas(truths)))

    def score(self, counts: KeypointCounts) -> Scores:  # type: ignore[override]
        """The points of an object that is missed at the threshold count as infinitely far off."""
        of_boxes = super().score(counts)
        table = Ranking.of(BoxCounts(counts.by_oks)).precisions().mean(3)[:, 0]
        class_id = np.concatenate([each.truths.class_id for each in counts.pairs])
        _, _, *columns = zip(*counts.pairs, strict=True)
        score, errors, similarities = map(np.concatenate, columns)
        is_labelled, is_found = ~np.isnan(errors), (score >= self.threshold(counts))[:, None]
        errors, similarities = np.where(is_found, errors, np.inf), similarities * is_found

        def scores_of(classes: slice, own: Scores) -> Scores:
            by_oks, is_own = table[classes], np.isin(class_id, range(len(table))[classes])
            return {
                "keypoint_ap": mean_of_known(by_oks),
                "keypoint_ap50": mean_of_known(by_oks[:, 0]),
                "keypoint_ap75": mean_of_known(by_oks[:, 5]),
                "median_error_px": _median(errors[is_labelled & is_own[:, None]]),
            } | {name: own[name] for name in ("box_ap", "precision", "recall", "objects", "predicted")}

        def scores_of_point(at: int) -> Scores:
            is_own = is_labelled & (self._point_of[class_id] == at)
            return {
                "oks": mean_of_known(similarities[is_own]),
                "median_error_px": _median(errors[is_own]),
                "labelled": int(is_own.sum()),
                "sigma": float(self._sigmas[at]),
            }

        overall = scores_of(slice(None), of_boxes)
        overall |= {name: overall[name] or 0.0 for name in ("keypoint_ap", "keypoint_ap50", "keypoint_ap75")}
        by_class = enumerate(of_boxes["per_class"].items())
        return overall | {
            "per_point": {name: scores_of_point(at) for at, name in enumerate(point_names(self.skeletons))},
            "per_class": {name: scores_of(slice(at, at + 1), own) for at, (name, own) in by_class},
        }


def _keypoints(objects: Objects) -> np.ndarray:
    assert objects.keypoints is not None
    return objects.keypoints


def _areas(truths: Objects) -> np.ndarray:
    """What sets an object's scale: the area of its mask, or else of its box."""
    return np.array([masks.area(each.rle) if each.region else boxes.areas(each.xyxy) for each in truths], float)


def _around(low: np.ndarray, high: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The box [N, 4] around the ranges [N, K, 2] that count [N, K]. With none, it is around them all."""
    counts = (counts | ~counts.any(1, keepdims=True))[..., None]
    return np.hstack([low.min(1, where=counts, initial=np.inf), high.max(1, where=counts, initial=-np.inf)])


def _median(errors: np.ndarray) -> float | None:
    """It is None if no point is labelled, or if half of them are missed."""
    return median if len(errors) and np.isfinite(median := float(np.median(errors))) else None
