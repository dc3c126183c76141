"""The AP of rotated boxes against pycocotools' matching on IoUs that plain loops work out."""

import numpy as np
import pytest
import turned
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from foveal.labels.labels import Labels, Objects
from foveal.metrics.boxes import BoxCounts, BoxMetric

KEYS = ("box_ap", "box_ap50", "box_ap75", "box_ap_small", "box_ap_medium", "box_ap_large")


def labels(rows, class_id=None, **columns):
    corners = np.reshape([turned.rectangle(*row) for row in rows], (-1, 4, 2))
    class_id = np.zeros(len(rows), int) if class_id is None else class_id
    return Labels(
        (600, 600), objects=Objects(class_id, np.hstack([corners.min(1), corners.max(1)]), corners, **columns)
    )


def scores(scenes):
    metric = BoxMetric(["a", "b"])
    return metric.score(BoxCounts([metric.count(*each)[0].images[0] for each in scenes]))


def scene(generator):
    rows = turned.random_rows(generator, count := generator.integers(0, 6), spread=100)
    class_id, source = generator.integers(0, 2, count), generator.integers(0, count or 1, 2 * count)
    guesses = rows[source] + generator.normal(0, (2, 2, 0.5, 0.5, 5), (len(source), 5))
    guesses[:, 4] += generator.choice([0, 0, 90, 180], len(source))
    truth = labels(rows, class_id, crowd=generator.random(count) < 0.15)
    return truth, labels(guesses, class_id[source], score=generator.random(len(source)))


def as_coco(images):
    coco, rows = COCO(), [(at, each) for at, image in enumerate(images) for each in image.objects]
    annotations = [
        {"id": number, "image_id": at, "category_id": each.class_id, "iscrowd": each.crowd, "score": each.score}
        | {"corners": each.corners, "area": turned.area(each.corners)}
        for number, (at, each) in enumerate(rows, 1)
    ]
    listed = {"images": [{"id": at} for at in range(len(images))], "categories": [{"id": 0}, {"id": 1}]}
    coco.dataset = listed | {"annotations": annotations}
    coco.createIndex()
    return coco


class ByPolygons(COCOeval):
    def computeIoU(self, image, category):
        found, truths = sorted(self._dts[image, category], key=lambda each: -each["score"]), self._gts[image, category]
        ious = [[turned.iou(one["corners"], other["corners"], other["iscrowd"]) for other in truths] for one in found]
        return np.array(ious) if found and truths else []


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_ap_is_that_of_a_brute_force_for_every_size(seed):
    generator = np.random.default_rng(seed)
    scenes = [scene(generator) for _ in range(5)]
    oracle = ByPolygons(*map(as_coco, zip(*scenes, strict=True)), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    found = scores(scenes)
    assert [found[key] or 0 for key in KEYS] == pytest.approx(oracle.stats[:6].clip(min=0), abs=1e-9)


@pytest.mark.parametrize(
    ("truth", "guess", "expected"),
    [
        ((40, 40, 10), (40, 40, 100), 1),  # a square a quarter turn on is itself
        ((40, 40, 0), (40, 40, 45), 0.5),  # their IoU is 1 / √2, which reaches five of the ten thresholds
        ((100, 20, 89.9), (100, 20, -89.9), 1),
        ((100, 20, 90), (20, 100, 0), 1),
        ((100, 20, 45), (100, 20, -45), 0),  # they cross, within one upright box
    ],
)
def test_squares_and_angles_near_a_quarter_turn(truth, guess, expected):
    pair = labels([(200, 200, *truth)]), labels([(200, 200, *guess)], score=np.ones(1))
    assert scores([pair])["box_ap"] == pytest.approx(expected)
