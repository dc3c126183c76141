"""Keypoint AP against pycocotools, and the errors in pixels against cases worked by hand."""

import functools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from foveal.labels.labels import Labels, Object, Objects, Region, Skeleton
from foveal.metrics.keypoints import KeypointMetric

SIZE = (400, 400)
PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON = Skeleton(("nose", *(f"{side}_{part}" for part in PARTS for side in ("left", "right"))))


def scene(generator, count):
    """Objects that overlap, with crowds, masks, hidden points and some with none, and noisy guesses at them."""
    truths, guesses = [], []
    for _ in range(generator.integers(1, 6)):
        corner, sides = generator.integers(0, 150, 2), generator.integers(20, 150, 2)
        xyxy, class_id = np.hstack([corner, corner + sides]).astype(float), int(generator.integers(2))
        points = corner + sides * generator.random((count, 2))
        visibility = generator.integers(0, 3, count) * (generator.random() < 0.8)
        half = Region(SIZE, (xyxy[[[0, 1], [2, 1], [2, 3]]],)) if generator.random() < 0.3 else None
        keypoints = np.column_stack([points * (visibility[:, None] > 0), visibility])
        truths.append(Object(class_id, xyxy, None, half, keypoints, crowd=generator.random() < 0.1))
        for _ in range(generator.integers(0, 4)):
            moved = points + generator.normal(0, generator.choice([1, 4, 12, 200]), points.shape)
            guessed = class_id if generator.random() < 0.9 else 1 - class_id
            marked = np.column_stack([moved, np.full(count, 2)])
            guesses.append(Object(guessed, xyxy, keypoints=marked, score=generator.integers(1, 20) / 20))
    return Labels(SIZE, objects=Objects.of(truths)), Labels(SIZE, objects=Objects.of(guesses))


def scored(metric, scenes):
    return metric.score(functools.reduce(operator.add, (metric.count(*each)[0] for each in scenes)))


def as_coco(images):
    coco = COCO()
    rows = [(at, each) for at, image in enumerate(images) for each in image.objects]
    coco.dataset = {
        "images": [{"id": at} for at in range(len(images))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [
            {"id": number, "image_id": at, "category_id": each.class_id, "iscrowd": each.crowd, "score": each.score}
            | {"bbox": [*each.xyxy[:2], *(sides := each.xyxy[2:] - each.xyxy[:2])]}
            | {"area": float(mask.area(each.rle)) if each.region else sides.prod()}
            | {"keypoints": each.keypoints.ravel().tolist(), "num_keypoints": (each.keypoints[:, 2] > 0).sum()}
            for number, (at, each) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


@given(st.integers(0, 10_000), st.sampled_from(["person", "usual", "given", "one point"]))
def test_ap_is_pycocotools_with_the_same_sigmas(seed, case):
    generator = np.random.default_rng(seed)
    skeleton = PERSON if case == "person" else Skeleton.numbered(1 if case == "one point" else 3)
    sigmas = (0.02, 0.1, 0.25) if case == "given" else ()
    scenes = [scene(generator, len(skeleton.names)) for _ in range(4)]
    evaluation = COCOeval(*map(as_coco, zip(*scenes, strict=True)), "keypoints")
    if case != "person":  # for people, pycocotools' own apply
        evaluation.params.kpt_oks_sigmas = np.resize(sigmas or 0.05, len(skeleton.names))
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    scores = scored(KeypointMetric(["a", "b"], skeletons=[skeleton] * 2, sigmas=sigmas), scenes)
    own = [scores[key] for key in ("keypoint_ap", "keypoint_ap50", "keypoint_ap75")]
    assert own == pytest.approx(evaluation.stats[:3].clip(min=0), abs=1e-9)
    assert [each["sigma"] for each in scores["per_point"].values()] == pytest.approx(evaluation.params.kpt_oks_sigmas)


def one(class_id, left, keypoints, **others):
    return Object(class_id, np.array([left, 0.0, left + 50, 50]), keypoints=np.array(keypoints, float), **others)


@pytest.mark.parametrize(("min_score", "median", "of_tips"), [(0.1, 3, 3), (0.5, 5, None), (0.85, None, None)])
def test_errors_count_labelled_points_and_a_missed_object_is_infinitely_far(min_score, median, of_tips):
    skeletons = [Skeleton(("base", "tip")), Skeleton(("tip",)), Skeleton(())]
    truths = [
        one(0, 0, [(10, 10, 2), (0, 0, 0)]),
        one(0, 100, [(110, 10, 1), (120, 20, 2)]),
        one(1, 200, [(210, 10, 2), (0, 0, 0)]),
        one(0, 300, [(310, 10, 2), (0, 0, 0)]),
        one(2, 0, [(0, 0, 0)] * 2),
    ]
    guesses = [
        one(0, 0, [(13, 14, 2), (40, 40, 2)], score=0.9),
        one(0, 100, [(110, 11, 2), (120, 22, 1)], score=0.8),
        one(1, 200, [(214, 10, 2), (0, 0, 0)], score=0.2),
        one(0, 300, [(310, 13, 2), (0, 0, 2)], score=0.2),
    ]
    scenes = [[Labels(SIZE, objects=Objects.of(each)) for each in pair] for pair in ((truths, guesses), ([], []))]
    scores = scored(KeypointMetric(["a", "b", "c"], min_score, skeletons=skeletons), scenes)
    assert (scores["median_error_px"], scores["per_point"]["tip"]["median_error_px"]) == (median, of_tips)
    assert {name: each["labelled"] for name, each in scores["per_point"].items()} == {"base": 3, "tip": 2}
    assert scores["per_class"]["c"]["keypoint_ap"] is None
