"""COCO's mask AP, over the objects and predictions of a whole split."""

import math
from collections import Counter
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as coco_mask

from foveal.engine.task import Counts
from foveal.labels import masks
from foveal.labels.labels import VOID, Labels
from foveal.labels.objects import Objects
from foveal.predict.pyramids import PyramidLabels

SURE = 0.3
"""The score from which people would call a prediction an object."""


def count(index: int, labels: Labels, predicted: PyramidLabels) -> Counts:
    found = predicted.objects
    sure = found.scoring_at_least(SURE)

    def entry(category: int, rle: masks.Rle, **more: Any) -> dict[str, Any]:
        return {"image_id": index, "category_id": category, **masks.as_annotation(rle), **more}

    truths = [entry(each.class_id, each.rle, iscrowd=int(each.crowd)) for each in labels.objects]
    unlabelled = labels.class_map == VOID
    for crowd in (each for each in labels.objects if each.crowd):
        unlabelled &= ~masks.decode(crowd.rle)
    if unlabelled.any():  # as a crowd of every class, so that a prediction there is no error
        rle = masks.encode(unlabelled)
        truths += [entry(category, rle, iscrowd=1) for category in sorted({each.class_id for each in found})]
    height, width = labels.class_map.shape
    return {
        "images": [{"id": index, "height": height, "width": width}],
        "truths": truths,
        "predictions": [entry(each.class_id, each.rle, score=each.score) for each in found],
        "pyramids": Counter(int(stride) for stride in predicted.roots[: len(sure), 2]),
        "ranks": [(_f1(labels, sure), index)],
    }


def _f1(labels: Labels, found: Objects) -> float:
    objects = [each for each in labels.objects if not each.crowd]
    if not objects or not found:
        return float(len(objects) == len(found))
    overlaps = coco_mask.iou([each.rle for each in found], [each.rle for each in objects], [0] * len(objects))
    alike = np.equal.outer([each.class_id for each in found], [each.class_id for each in objects])
    return 2 * int(((overlaps > 0.5) & alike).any(0).sum()) / (len(objects) + len(found))


def score(counts: Counts, names: dict[int, str]) -> dict[str, Any]:
    """`names` has the classes that have objects, by index."""
    categories = [{"id": index, "name": name} for index, name in sorted(names.items())]
    truth, predictions = (
        COCO(
            {
                "images": counts["images"],
                "categories": categories,
                "annotations": [{**entry, "id": at} for at, entry in enumerate(counts[key], start=1)],
            }
        )
        for key in ("truths", "predictions")
    )
    objects = Counter(entry["category_id"] for entry in counts["truths"] if not entry["iscrowd"])
    precision = np.zeros((10, 1, len(categories)))
    if counts["predictions"] and objects:
        evaluation = COCOeval_faster(truth, predictions, "segm")
        # COCO scores only an image's best 100, which would make a crowded image's other objects misses.
        evaluation.params.maxDets = [max(Counter(each["image_id"] for each in counts["predictions"]).values())]
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, math.inf]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval["precision"][..., 0, 0]
    by_threshold = {
        each["id"]: precision[:, :, at].mean(1) for at, each in enumerate(categories) if objects[each["id"]]
    }

    def summary(table: np.ndarray | None) -> dict[str, float | None]:
        values = (None,) * 3 if table is None else map(float, (table.mean(), table[0], table[5]))
        return dict(zip(("mask_ap", "mask_ap50", "mask_ap75"), values, strict=True))

    return {
        **summary(np.mean(list(by_threshold.values()), axis=0) if by_threshold else np.zeros(10)),
        "per_class": {
            name: {**summary(by_threshold.get(index)), "objects": objects[index]}
            for index, name in sorted(names.items())
        },
    }
