"""Box AP against pycocotools, and the threshold and the confusions against cases worked by hand."""

import functools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from foveal.labels.labels import Labels, Objects
from foveal.metrics.boxes import BoxMetric, Outcomes

NAMES = ["a", "b", "c"]
KEYS = ("box_ap", "box_ap50", "box_ap75", "box_ap_small", "box_ap_medium", "box_ap_large")


def labels(class_id, xyxy, **columns):
    columns = {name: np.array(column) for name, column in columns.items()}
    return Labels((400, 400), objects=Objects(np.array(class_id, int), np.array(xyxy, float).reshape(-1, 4), **columns))


def scene(generator):
    """Coarse coordinates and scores, so that IoUs and scores tie, and areas fall on the borders of the sizes."""
    count = generator.integers(0, 9)
    corners = generator.integers(0, 8, (count, 2)) * 8
    xyxy = np.hstack([corners, corners + generator.choice([16, 32, 48, 96, 128], (count, 2))])
    class_id = generator.integers(0, 3, count)
    source = generator.integers(0, count or 1, 3 * count)
    guesses = xyxy[source] + generator.choice([-4, 0, 0, 0, 4], (len(source), 4))
    guessed = np.where(generator.random(len(source)) < 0.8, class_id[source], 0)
    truth = labels(class_id, xyxy, crowd=generator.random(count) < 0.15)
    return truth, labels(guessed, guesses, score=generator.integers(1, 20, len(source)) / 20)


def counted(metric, scenes):
    return functools.reduce(operator.add, (metric.count(*each)[0] for each in scenes))


def as_coco(images):
    coco = COCO()
    rows = [(at, each) for at, image in enumerate(images) for each in image.objects]
    coco.dataset = {
        "images": [{"id": at} for at in range(len(images))],
        "categories": [{"id": at} for at in range(len(NAMES))],
        "annotations": [
            {"id": number, "image_id": at, "category_id": each.class_id, "iscrowd": each.crowd, "score": each.score}
            | {"bbox": [*each.xyxy[:2], *(sides := each.xyxy[2:] - each.xyxy[:2])], "area": sides.prod()}
            for number, (at, each) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


@given(st.integers(0, 10_000))
def test_ap_is_pycocotools_for_every_size_and_class(seed):
    generator = np.random.default_rng(seed)
    scenes = [scene(generator) for _ in range(6)]
    oracle = COCOeval(*map(as_coco, zip(*scenes, strict=True)), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()

    scores = BoxMetric(NAMES).score(counted(BoxMetric(NAMES), scenes))
    by_class = [scores["per_class"][name]["box_ap"] for name in NAMES]
    own = [-1 if each is None else each for each in (*map(scores.get, KEYS), *by_class)]
    assert own == pytest.approx([*oracle.stats[:6], *oracle.eval["precision"][..., 0, 2].mean((0, 1))], abs=1e-9)


def test_every_one_of_thousands_of_objects_counts():
    corners = np.indices((50, 50)).reshape(2, -1).T * 8
    xyxy, class_id = np.hstack([corners, corners + 7]), np.zeros(2500)
    found = labels(class_id[:2000], xyxy[:2000], score=np.linspace(1, 0.5, 2000))
    scores = BoxMetric(NAMES).score(counted(BoxMetric(NAMES), [(labels(class_id, xyxy), found)]))
    assert (scores["box_ap"], scores["recall"], scores["predicted"]) == (pytest.approx(81 / 101), 0.8, 2000)


BOXES = [[10 * at, 0, 10 * at + 8, 8] for at in range(7)]


def test_the_chosen_threshold_gives_the_true_count_and_a_given_one_is_kept():
    truth = labels([0, 0, 1, 0], BOXES[:4], crowd=[False, False, False, True])
    found = labels([0, 0, 0, 1, 0], [BOXES[at] for at in (0, 3, 5, 2, 1)], score=[0.9, 0.8, 0.7, 0.6, 0.5])
    counts = counted(BoxMetric(NAMES), [(truth, found)])
    assert BoxMetric(NAMES).threshold(counts) == 0.55  # the box on the crowd is not counted
    assert BoxMetric(NAMES).threshold(counted(BoxMetric(NAMES), [(truth, labels([0], BOXES[:1], score=[0.9]))])) == 0.45
    for min_score, expected in ((None, (3, 2 / 3, 2 / 3)), (0.85, (1, 1, 1 / 3)), (0.95, (0, None, 0))):
        scores = BoxMetric(NAMES, min_score).score(counts)
        assert (scores["predicted"], scores["precision"], scores["recall"]) == expected


def test_confusions_have_a_background_and_prefer_the_right_class():
    truth = labels([0, 0, 1, 2], BOXES[:4])
    found = labels([1, 0, 2, 1, 2], [BOXES[at] for at in (0, 0, 1, 6, 3)], score=[0.9, 0.8, 0.7, 0.6, 0.1])
    (image,) = counted(BoxMetric(NAMES), [(truth, found)]).images
    outcomes = Outcomes.of(image, 0.5)
    assert sorted(outcomes.pairs.tolist()) == [[-1, 1], [-1, 1], [0, 0], [0, 2], [1, -1], [2, -1]]
    assert (outcomes.missed.tolist(), outcomes.false.tolist()) == ([1, 2, 3], [0, 2, 3])


def test_a_split_with_no_objects_or_no_predictions_scores_zero():
    nothing, one = labels([], []), labels([0], BOXES[:1], score=[0.9])
    for pair in ((nothing, one), (one, nothing), (nothing, nothing)):
        assert BoxMetric(NAMES).score(counted(BoxMetric(NAMES), [pair]))["box_ap"] == 0
