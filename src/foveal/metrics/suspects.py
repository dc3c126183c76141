"""Where an image's labels differ from what a model that has not seen the image predicts.

A score is from 0 to 1, and orders the suspects of all kinds. It is no probability.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from foveal.labels import boxes, masks, rectangles
from foveal.labels.labels import VOID, Labels, Objects, joined

Box = tuple[float, float, float, float]

_SOFTENING = 0.25
"""Probabilities are raised to this, so that a label ranks by how far it is behind all classes, not just the best."""
_SAME_OBJECT = 0.5
"""From this IoU, a prediction and a label are of one object."""
_NEAR_OBJECT = 0.1
_HARDLY_FOUND = 0.5
"""A label is in place if its own prediction scores this share of what a prediction beside it does."""
_LEAST_SCORE, _LEAST_REGION_SCORE = 0.35, 0.45
"""Weaker suspects are nearly all the model's own mistakes."""
_UNSEEN_SCORE = 0.05
"""It is added to every class's score, since a detector misses objects."""
_TELLING_LEAD = 2.5
"""Another class that leads the label by these log odds, about twelve to one, gives a score of a half."""
_LARGE_SIDE = 0.2
"""An object whose side is this share of its image's is hardly overlooked by a model."""
_EXTRA_SCORE = 0.45
_LARGEST_MAP = 512
"""Masks are compared at a long side of at most this many pixels."""
_BORDER = 2
"""Within this many of those pixels of an edge between classes, people and models are both inexact."""
_TELLING_AREA = 0.001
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
    suggested = chances >= 0.5 if several else np.arange(len(chances)) == chances.argmax()
    if (suggested == (truth > 0)).all():
        return []
    softened = chances.astype(float) ** _SOFTENING
    if several:
        softened /= softened + (1 - chances.astype(float)) ** _SOFTENING
        score = np.abs(softened - truth).max()
    else:
        score = 1 - softened[truth.argmax()] / softened.sum()
    label, suggestion = (joined([names[at] for at in np.flatnonzero(each).tolist()]) for each in (truth, suggested))
    return [Suspect(Reason.WRONG_CLASS, float(score), label, suggestion)]


def object_suspects(
    truth: Labels, predicted: Labels, names: Sequence[str], opinion: np.ndarray | None = None
) -> list[Suspect]:
    """The suspects among boxes, or among masks if both have them. `predicted` has its weak objects too.

    `opinion` has other log odds [objects, classes] for the labelled objects that are no crowds.
    """
    labelled, found = truth.objects.without_crowds(), predicted.objects
    scores = np.zeros(0) if found.score is None else found.score
    of_label, of_found = boxes.touching(labelled.xyxy, found.xyxy)
    overlaps = _overlaps(labelled, of_label, found, of_found)
    best_overlap = np.zeros(len(found))
    np.maximum.at(best_overlap, of_found, overlaps)
    is_stray = (best_overlap < _SAME_OBJECT) & (scores >= _LEAST_SCORE) & ~_lies_on_unlabelled(truth, found)

    # For each labelled object, the best score that a prediction of it gives each class.
    said = np.zeros((len(labelled), len(names)))
    is_on = overlaps >= _SAME_OBJECT
    np.maximum.at(said, (of_label[is_on], found.class_id[of_found[is_on]]), scores[of_found[is_on]])
    odds = np.log(said + _UNSEEN_SCORE) + (0 if opinion is None else opinion)

    # A stray prediction beside a label of its class that the model hardly finds is where that label should be.
    own_class = labelled.class_id[of_label]
    pulls = (scores[of_found] - said[of_label, own_class] / _HARDLY_FOUND) * (1 - overlaps)
    is_pull = is_stray[of_found] & (found.class_id[of_found] == own_class) & (overlaps >= _NEAR_OBJECT)
    pairs = np.flatnonzero(is_pull & (pulls >= _LEAST_SCORE))
    strongest = {of_label[pair]: pair for pair in pairs[pulls[pairs].argsort()]}

    suspects = []
    for at, item in enumerate(labelled):
        name, box = names[item.class_id], _box(item.xyxy)
        lead = odds[at].max() - odds[at, item.class_id]
        options = [Suspect(Reason.WRONG_CLASS, lead / (lead + _TELLING_LEAD), name, names[odds[at].argmax()], box)]
        if (pair := strongest.get(at)) is not None:
            options.append(Suspect(Reason.MISPLACED, pulls[pair], name, name, _box(found.xyxy[of_found[pair]])))
        elif not said[at].any():
            side = np.sqrt(boxes.areas(item.xyxy) / np.prod(truth.size))
            options.append(Suspect(Reason.EXTRA, _EXTRA_SCORE * min(1.0, side / _LARGE_SIDE), name, "", box))
        suspects.append(best := max(options, key=lambda each: each.score))
        if best.reason is Reason.MISPLACED:
            is_stray[of_found[pair]] = False

    suspects += _missing(found.taken(is_stray), (scores * (1 - best_overlap))[is_stray], names)
    return sorted((each for each in suspects if each.score >= _LEAST_SCORE), key=lambda each: -each.score)


def _missing(strays: Objects, scores: np.ndarray, names: Sequence[str]) -> list[Suspect]:
    """One suspect for each place. An object may be predicted as several classes."""
    order = np.argsort(-scores, kind="stable")
    ones, others = boxes.touching(strays.xyxy[order], strays.xyxy[order])
    overlaps = rectangles.paired_iou(strays.taken(order[ones]), strays.taken(order[others]))
    is_twice = np.isin(range(len(order)), ones[(others < ones) & (overlaps >= _SAME_OBJECT)])
    return [
        Suspect(Reason.MISSING, scores[at], "", names[strays.class_id[at]], _box(strays.xyxy[at]))
        for at in order[~is_twice]
    ]


def _overlaps(labelled: Objects, of_label: np.ndarray, predicted: Objects, of_prediction: np.ndarray) -> np.ndarray:
    """The IoU of each pair."""
    if labelled.regions and predicted.regions:
        pairs = zip(labelled.taken(of_label).rles, predicted.taken(of_prediction).rles, strict=True)
        return np.array([masks.iou([one], other)[0] for one, other in pairs])
    return rectangles.paired_iou(labelled.taken(of_label), predicted.taken(of_prediction))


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
    logits = np.stack([cv2.resize(plane.astype(np.float32), size) for plane in predicted.logits])
    said = logits.argmax(0)
    lead = logits.max(0) - np.take_along_axis(logits, labelled.clip(min=0)[None], axis=0)[0]

    # A pixel is excused if its label is predicted nearby and its prediction is labelled nearby.
    near = np.ones((2 * _BORDER + 1,) * 2, np.uint8)
    is_label_said, is_said_labelled = np.zeros((2, *labelled.shape), bool)
    for number in np.intersect1d(labelled, said):
        is_label_said |= (labelled == number) & (cv2.dilate((said == number).astype(np.uint8), near) > 0)
        is_said_labelled |= (said == number) & (cv2.dilate((labelled == number).astype(np.uint8), near) > 0)
    is_disputed = (labelled != VOID) & ~(is_label_said & is_said_labelled)

    found = []
    for own, other in np.unique(np.column_stack([labelled[is_disputed], said[is_disputed]]), axis=0):
        pixels = (is_disputed & (labelled == own) & (said == other)).astype(np.uint8)
        _, regions, statistics, _ = cv2.connectedComponentsWithStats(pixels)
        areas = statistics[1:, cv2.CC_STAT_AREA]
        leads = np.bincount(regions.ravel(), lead.ravel())[1:] / areas
        scores = leads / (leads + _TELLING_LEAD) * areas / (areas + _TELLING_AREA * labelled.size)
        for at in np.flatnonzero(scores >= _LEAST_REGION_SCORE):
            left, top, width, height = statistics[1 + at, :4]
            box = _box(np.array([left, top, left + width, top + height]) * np.tile(np.divide(truth.size, size), 2))
            found.append(Suspect(Reason.WRONG_MASK, float(scores[at]), names[own], names[other], box))
    return sorted(found, key=lambda each: -each.score)[:_MOST_REGIONS]


def _box(xyxy: np.ndarray) -> Box:
    left, top, right, bottom = xyxy.astype(float).round(2).tolist()
    return left, top, right, bottom
