"""COCO's mask AP, over the true and predicted objects of a whole split."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from foveal.datasets.formats.coco_writer import annotation_of
from foveal.labels import masks
from foveal.labels.labels import VOID, Labels, Object, Objects
from foveal.labels.masks import Size
from foveal.metrics.metric import Scores, Tally
from foveal.metrics.pixels import PixelCounts, PixelMetric

_THRESHOLDS = 10
"""COCO's AP is the mean over the IoU thresholds 0.5, 0.55, ..., 0.95."""
_MATCHING_IOU = 0.5
_OF_PIXELS = ("iou", "accuracy", "pixels")
"""Beside a class's AP, a precision or a recall would be taken for that of its objects."""


class ImageAnnotations(NamedTuple):
    """One image's objects, as COCO's annotations without their ids."""

    size: Size
    truths: list[dict]
    predictions: list[dict]


@dataclass(frozen=True)
class ObjectCounts(Tally):
    images: list[ImageAnnotations]
    pixels: PixelCounts


@dataclass(frozen=True)
class MaskMetric:
    """Mask AP, beside the scores of the pixels."""

    names: list[str]
    things: list[int]
    """The classes that have objects, in rising order."""
    sure_score: float
    """An image's own score is the F1 of the predictions that score at least this."""

    def count(self, truth: Labels, predicted: Labels) -> tuple[ObjectCounts, float]:
        truths = list(map(_annotation, truth.objects))
        predictions = list(map(_annotation, predicted.objects))
        image = ImageAnnotations(truth.size, truths + _void_as_crowds(truth, predicted.objects), predictions)
        pixels, _ = PixelMetric(self.names).count(truth, predicted)
        sure = predicted.objects.scoring_at_least(self.sure_score)
        return ObjectCounts([image], pixels), _f1(truth.objects.without_crowds(), sure)

    def score(self, counts: ObjectCounts) -> Scores:
        true = (each for image in counts.images for each in image.truths if not each["iscrowd"])
        objects = Counter(each["category_id"] for each in true)
        table = (
            _average_precisions(counts.images, self.things) if objects else np.zeros((len(self.things), _THRESHOLDS))
        )
        present = {index: row for index, row in zip(self.things, table, strict=True) if objects[index]}
        pixels = PixelMetric(self.names).score(counts.pixels)
        per_class = {
            name: _summary(present.get(index))
            | {"objects": objects[index]}
            | {key: pixels["per_class"][name][key] for key in _OF_PIXELS}
            for index, name in enumerate(self.names)
            if index in self.things
        }
        overall = np.mean(list(present.values()), axis=0) if present else np.zeros(_THRESHOLDS)
        return _summary(overall) | pixels | {"per_class": per_class}


def _annotation(item: Object) -> dict:
    return annotation_of(item, item.class_id) | {"segmentation": item.rle}


def _void_as_crowds(truth: Labels, predicted: Objects) -> list[dict]:
    """The unlabelled pixels as a crowd of each predicted class, so that a prediction there is no error."""
    unlabelled = truth.class_map == VOID
    for crowd in (each for each in truth.objects if each.crowd):
        unlabelled &= ~masks.decode(crowd.rle)
    if not unlabelled.any():
        return []
    rle = masks.encode(unlabelled)
    return [_annotation(Object.of_rle(index, rle, crowd=True)) for index in np.unique(predicted.class_id).tolist()]


def _f1(truths: Objects, predictions: Objects) -> float:
    if not truths or not predictions:
        return float(len(truths) == len(predictions))
    overlaps = np.array([masks.iou(predictions.rles, rle) for rle in truths.rles])
    matches = (overlaps > _MATCHING_IOU) & np.equal.outer(truths.class_id, predictions.class_id)
    return 2 * int(matches.any(axis=1).sum()) / (len(truths) + len(predictions))


def _average_precisions(images: list[ImageAnnotations], things: list[int]) -> np.ndarray:
    """The average precision [things, thresholds] of each class at each IoU threshold."""
    if not (most := max(len(image.predictions) for image in images)):
        return np.zeros((len(things), _THRESHOLDS))

    def as_coco(by_image: list[list[dict]]) -> COCO:
        ids = itertools.count(1)
        entries = [{"id": at, "width": each.size[0], "height": each.size[1]} for at, each in enumerate(images)]
        annotations = [each | {"id": next(ids), "image_id": at} for at, own in enumerate(by_image) for each in own]
        return COCO({"images": entries, "categories": [{"id": each} for each in things], "annotations": annotations})

    truths = as_coco([image.truths for image in images])
    evaluation = COCOeval_faster(truths, as_coco([image.predictions for image in images]), "segm")
    evaluation.params.maxDets = [most]  # COCO's limit of 100 would make a crowded image's other objects misses
    evaluation.params.areaRng = [[0, math.inf]]
    evaluation.params.areaRngLbl = ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, 0].mean(axis=1).T


def _summary(by_threshold: np.ndarray | None) -> Scores:
    if by_threshold is None:
        return dict.fromkeys(("mask_ap", "mask_ap50", "mask_ap75"))
    return {"mask_ap": float(by_threshold.mean()), "mask_ap50": by_threshold[0], "mask_ap75": by_threshold[5]}
