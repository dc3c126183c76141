"""A detector's counts at a threshold from other images, and its AP against pycocotools' on the file that it writes.

python benchmarks/counts.py RUN DATA

Val is halved at random many times. The threshold is chosen on one half, and the objects are counted on the other.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import launch
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import foveal
from foveal.datasets import Need
from foveal.datasets.formats.coco_writer import annotation_of
from foveal.datasets.reader import read_labelled
from foveal.labels.labels import Labels, Objects
from foveal.metrics.boxes import BoxCounts, BoxMetric

HALVINGS = 200
TOLERANCE = 0.15


def objects_of(annotations: list[dict], class_ids: dict[int, int]) -> Objects:
    xywh = np.array([each["bbox"] for each in annotations]).reshape(-1, 4)
    class_id = np.array([class_ids[each["category_id"]] for each in annotations], int)
    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    return Objects(class_id, xyxy, score=np.array([each["score"] for each in annotations]))


def pycocotools_ap(written: dict, truths: list[dict]) -> np.ndarray:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = written | {"annotations": [each | {"id": at} for at, each in enumerate(truths, 1)]}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(written["annotations"]), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    data = read_labelled(arguments.data, need=Need.BOXES)
    val = {image.files[0].as_posix(): image for image in data.images if image.split == "val"}
    with tempfile.TemporaryDirectory() as scratch:
        foveal.load(arguments.run).write_predictions(list(val), scratch, min_score=0)
        written = json.loads((Path(scratch) / "annotations.json").read_text())

    metric, images, truths = BoxMetric(data.classes), [], []
    class_ids = {own: index for index, own in data.category_ids.items()}
    for entry in written["images"]:
        truth = val[entry["file_name"]].read_labels()
        found = objects_of([each for each in written["annotations"] if each["image_id"] == entry["id"]], class_ids)
        images += metric.count(truth, Labels(truth.size, objects=found))[0].images
        annotations = (annotation_of(each, data.category_ids[each.class_id]) for each in truth.objects)
        truths += [each | {"image_id": entry["id"]} for each in annotations]

    errors = []
    for seed in range(HALVINGS):
        halves = np.array_split(np.random.default_rng(seed).permutation(len(images)), 2)
        chosen_on, counted_on = (BoxCounts([images[at] for at in half]) for half in halves)
        scores = BoxMetric(data.classes, metric.threshold(chosen_on)).score(counted_on)
        errors.append(abs(scores["predicted"] / scores["objects"] - 1))

    own = metric.score(BoxCounts(images))
    launch.header("data", "`box_ap` / `box_ap50`", "pycocotools", "median error of the count", "within 15%")
    launch.row(
        arguments.data.name,
        f"{own['box_ap']:.4f} / {own['box_ap50']:.4f}",
        "{:.4f} / {:.4f}".format(*pycocotools_ap(written, truths)),
        f"{np.median(errors):.1%}",
        f"{np.mean(np.array(errors) <= TOLERANCE):.0%} of {HALVINGS}",
    )


if __name__ == "__main__":
    main()
