"""Where an image's labels differ from what a model that has not seen the image predicts.

A score is from 0 to 1, and orders the suspects of all kinds. It is no probability.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.special import softmax

from foveal.labels import boxes, masks
from foveal.labels.labels import VOID, Labels, Objects, joined

Box = tuple[float, float, float, float]

_SAME_OBJECT = 0.5
"""From this IoU, a prediction and a label are of one object."""
_NEAR_OBJECT = 0.1
_LEAST_SCORE = 0.25
"""Weaker suspects are nearly all the model's own mistakes."""
_LARGE_SIDE = 0.1
"""An object whose side is this share of its image's is hardly overlooked by a model."""
_EXTRA_SCORE = 0.45
_LARGEST_MAP = 512
"""Masks are compared at a long side of at most this many pixels."""
_BORDER = 2
"""Within this many of those pixels of an edge between classes, people and models are both inexact."""
_TELLING_AREA = 0.01
"""A disputed region that is this share of its image counts for half as much as a huge one."""
_MOST_REGIONS = 3


class Reason(enum.StrEnum):
    WRONG_CLASS = "wrong class"
    MISSING = "missing object"
    EXTRA = "extra object"
    MISPLACED = "misplaced object"
    WRONG_MASK = "wrong mask"
    NEAR_COPY = "near copy"
    OUTLIER = "outlier"


@dataclass(frozen=True)
class Suspect:
    reason: Reason
    score: float
    label: str = ""
    suggestion: str = ""
    xyxy: Box | None = None
    """The labelled object's box, or for one that is missing or misplaced the predicted box."""


def class_suspects(truth: np.ndarray, chances: np.ndarray, names: Sequence[str], several: bool) -> list[Suspect]:
    """The suspect of an image whose classes [C] are less likely than others. It scores from 1/2 up."""
    if several:
        suggested = chances >= 0.5
        margin = np.abs(2 * chances - 1)[suggested != (truth > 0)].max(initial=0)
    else:
        suggested = np.arange(len(chances)) == chances.argmax()
        margin = chances.max() - chances[truth.argmax()]
    label, suggestion = (joined([names[at] for at in np.flatnonzero(each)]) for each in (truth, suggested))
    return [Suspect(Reason.WRONG_CLASS, float(1 + margin) / 2, label, suggestion)] if margin > 0 else []


def object_suspects(truth: Labels, predicted: Labels, names: Sequence[str]) -> list[Suspect]:
    """The suspects among boxes, or among masks if both have them. `predicted` has its weak objects too."""
    found = [each for each in _object_suspects(truth, predicted.objects, names) if each.score >= _LEAST_SCORE]
    return sorted(found, key=lambda each: -each.score)


def _object_suspects(truth: Labels, predicted: Objects, names: Sequence[str]) -> Iterator[Suspect]:
    labelled = truth.objects.without_crowds()
    scores = np.zeros(0) if predicted.score is None else predicted.score
    of_label, of_prediction = boxes.touching(labelled.xyxy, predicted.xyxy)
    overlaps = _overlaps(labelled, of_label, predicted, of_prediction)
    is_same_class = labelled.class_id[of_label] == predicted.class_id[of_prediction]
    best_overlap = np.zeros(len(predicted))
    np.maximum.at(best_overlap, of_prediction, overlaps)
    is_unexplained = (best_overlap < _SAME_OBJECT) & ~_lies_on_unlabelled(truth, predicted)

    def strongest(pairs: np.ndarray) -> tuple[int, float]:
        candidates = of_prediction[pairs]
        return (at := candidates[scores[candidates].argmax()], float(scores[at])) if len(pairs) else (-1, 0.0)

    ends = of_label.searchsorted(range(len(labelled)), side="right")
    for at, pairs in enumerate(np.split(np.arange(len(of_label)), ends)[:-1]):
        name, box = names[labelled.class_id[at]], _box(labelled.xyxy[at])
        is_on = overlaps[pairs] >= _SAME_OBJECT
        _, support = strongest(pairs[is_on & is_same_class[pairs]])
        rival, rivalry = strongest(pairs[is_on & ~is_same_class[pairs]])
        is_beside = is_same_class[pairs] & (overlaps[pairs] >= _NEAR_OBJECT) & is_unexplained[of_prediction[pairs]]
        better, pull = strongest(pairs[is_beside])
        if rivalry > max(support, pull):
            yield Suspect(Reason.WRONG_CLASS, _lead(rivalry, support), name, names[predicted.class_id[rival]], box)
        elif pull > support:
            is_unexplained[better] = False
            yield Suspect(Reason.MISPLACED, pull - support, name, name, _box(predicted.xyxy[better]))
        elif not support:
            side = np.sqrt(boxes.areas(labelled.xyxy[at]) / np.prod(truth.size))
            yield Suspect(Reason.EXTRA, _EXTRA_SCORE * min(1.0, side / _LARGE_SIDE), name, "", box)

    missing = np.flatnonzero(is_unexplained & (scores >= _LEAST_SCORE))
    missing = missing[np.argsort(-scores[missing], kind="stable")]
    is_twice = (np.tril(boxes.iou(predicted.xyxy[missing], predicted.xyxy[missing]), -1) >= _SAME_OBJECT).any(1)
    for at in missing[~is_twice]:
        score = float(scores[at] * (1 - best_overlap[at]))
        yield Suspect(Reason.MISSING, score, "", names[predicted.class_id[at]], _box(predicted.xyxy[at]))


def _lead(rival: float, own: float) -> float:
    return float(np.sqrt(rival) * (1 - own / rival))


def _overlaps(labelled: Objects, of_label: np.ndarray, predicted: Objects, of_prediction: np.ndarray) -> np.ndarray:
    """The IoU of each pair."""
    if labelled.regions and predicted.regions:
        pairs = zip(labelled.taken(of_label).rles, predicted.taken(of_prediction).rles, strict=True)
        return np.array([masks.iou([one], other)[0] for one, other in pairs])
    return boxes.paired_iou(labelled.xyxy[of_label], predicted.xyxy[of_prediction])


def _lies_on_unlabelled(truth: Labels, predicted: Objects) -> np.ndarray:
    """Whether most of each prediction is on a crowd, or on pixels that were left unlabelled on purpose."""
    if predicted.regions and truth.pixels is not None:
        is_void = truth.pixels.ravel(order="F") == VOID
        return np.array([is_void[masks.pixels(rle)].mean() >= _SAME_OBJECT for rle in predicted.rles])
    crowds = truth.objects.xyxy[truth.objects.crowd if truth.objects.crowd is not None else []]
    return boxes.intersections(predicted.xyxy, crowds).sum(1) >= _SAME_OBJECT * boxes.areas(predicted.xyxy)


def mask_suspects(truth: Labels, predicted: Labels, names: Sequence[str]) -> list[Suspect]:
    """The regions of one labelled class that are predicted as another, by how sure and how large they are."""
    assert predicted.logits is not None
    factor = min(1.0, _LARGEST_MAP / max(truth.size))
    size = max(1, round(factor * truth.size[0])), max(1, round(factor * truth.size[1]))
    labelled = cv2.resize(truth.class_map.astype(np.int16), size, interpolation=cv2.INTER_NEAREST_EXACT)
    chances = softmax(np.stack([cv2.resize(plane.astype(np.float32), size) for plane in predicted.logits]), axis=0)
    said = chances.argmax(0)
    lead = chances.max(0) - np.take_along_axis(chances, labelled.clip(0, len(chances) - 1)[None], axis=0)[0]

    # A pixel is excused if its label is predicted nearby and its prediction is labelled nearby.
    near = np.ones((2 * _BORDER + 1,) * 2, np.uint8)
    is_label_said, is_said_labelled = np.zeros((2, *labelled.shape), bool)
    for number in np.intersect1d(labelled, said):
        is_label_said |= (labelled == number) & (cv2.dilate((said == number).astype(np.uint8), near) > 0)
        is_said_labelled |= (said == number) & (cv2.dilate((labelled == number).astype(np.uint8), near) > 0)
    is_disputed = (labelled != VOID) & ~(is_label_said | is_said_labelled)

    found = []
    for own, other in np.unique(np.column_stack([labelled[is_disputed], said[is_disputed]]), axis=0):
        pixels = (is_disputed & (labelled == own) & (said == other)).astype(np.uint8)
        _, regions, statistics, _ = cv2.connectedComponentsWithStats(pixels)
        areas = statistics[1:, cv2.CC_STAT_AREA]
        # A thin or rare class has small regions, so they are weighed against all of it that the image has.
        extent = min(max((labelled == own).sum(), areas.max()), max((said == other).sum(), areas.max()))
        telling = np.clip(extent / 2, _TELLING_AREA * labelled.size / 10, _TELLING_AREA * labelled.size)
        scores = np.bincount(regions.ravel(), lead.ravel())[1:] / (areas + telling)
        for at in np.flatnonzero(scores >= _LEAST_SCORE):
            left, top, width, height = statistics[1 + at, :4]
            box = _box(np.array([left, top, left + width, top + height]) * np.tile(np.divide(truth.size, size), 2))
            found.append(Suspect(Reason.WRONG_MASK, float(scores[at]), names[own], names[other], box))
    return sorted(found, key=lambda each: -each.score)[:_MOST_REGIONS]


def _box(xyxy: np.ndarray) -> Box:
    left, top, right, bottom = xyxy.astype(float).round(2).tolist()
    return left, top, right, bottom
