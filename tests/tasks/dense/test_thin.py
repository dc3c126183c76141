import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from sklearn import metrics as sk

import foveal
from foveal.labels.labels import VOID, Labels
from foveal.metrics.pixels import PixelMetric

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "lr": 0.01, "val_every": 999}


def write_lines(root, thickness):
    generator = np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 4)):
        for number in range(count):
            mask = cv2.polylines(np.zeros((64, 64), np.uint8), [generator.integers(0, 64, (3, 2))], False, 1, thickness)
            image = (generator.normal(150, 12, (64, 64)) - 80.0 * mask).clip(0, 255).astype(np.uint8)
            for kind, pixels in (("images", image), ("masks", mask)):
                (root / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / kind / split / f"{number}.png")
    return root


def test_lines_of_one_pixel_are_drawn_exactly_with_no_flag_and_also_once_exported(tmp_path):
    data = write_lines(tmp_path / "data", 1)
    run = foveal.train("segment", data, out=tmp_path / "run", steps=80, zoom=1, **TINY)
    foveal.export(run.folder, tmp_path / "model.onnx")
    for model in (run.folder, tmp_path / "model.onnx"):
        assert min(each["iou"] for each in foveal.load(model).evaluate(data)["per_class"].values()) > 0.9


def test_broad_classes_keep_the_usual_network(tmp_path):
    run = foveal.train("segment", write_lines(tmp_path / "data", 12), out=tmp_path / "run", steps=1, **TINY)
    assert json.loads((run.folder / "model.json").read_text())["architecture"]["cell"] == 4


@given(st.integers(0, 1000), st.sampled_from([9, 515]))
def test_the_scores_of_each_class_agree_with_scikit_learn_and_with_distances(seed, height):
    generator = np.random.default_rng(seed)
    truth = generator.choice([VOID, 0, 1, 2], (height, 14), p=[0.1, 0.74, 0.08, 0.08])
    predicted = generator.choice(3, (height, 14), p=[0.84, 0.08, 0.08])
    metric, known = PixelMetric(["a", "b", "c"]), truth != VOID
    counts, _ = metric.count(*(Labels((14, height), pixels=each) for each in (truth, predicted)))
    references = sk.precision_recall_fscore_support(truth[known], predicted[known])[:3]
    for number, scores in enumerate(metric.score(counts)["per_class"].values()):
        assert [scores[key] for key in ("precision", "recall", "dice")] == pytest.approx(
            [own[number] for own in references]
        )
        to_truth, to_predicted = (ndimage.distance_transform_edt(each != number) for each in (truth, predicted))
        precision = (to_truth[(predicted == number) & known] <= 2).mean()
        recall = (to_predicted[truth == number] <= 2).mean()
        assert scores["f1_2px"] == pytest.approx(2 * precision * recall / (precision + recall))
