"""`foveal train detect --rotated` against the smallest rectangles around the masks of `foveal train instances`.

python benchmarks/rotated.py DATA --out DIR --minutes 5

DATA has polygons or masks, and a val split. Both models are scored by the exact IoU with the smallest rectangles around
those, from all their predictions however low they score. Finished runs in DIR are used again.
"""

import argparse
import json
from pathlib import Path

import launch
import machine
import numpy as np

import foveal
from foveal.datasets import LabelOptions, Need
from foveal.datasets.boxed import rectangle_of
from foveal.datasets.reader import read_labelled
from foveal.labels import rectangles
from foveal.labels.labels import Labels, Objects
from foveal.metrics.boxes import BoxCounts, BoxMetric

TRAINERS = {"detect --rotated": ("detect", "--rotated"), "rectangles around the masks of instances": ("instances",)}
SCORES = ("box_ap", "box_ap50", "box_ap75")


def trained(data: Path, run: Path, minutes: float, task: str, *flags: str) -> dict:
    """What `launch.foveal` gave for this run, now or earlier."""
    if not (record := run.with_name(f"{run.name}.json")).exists():
        record.write_text(json.dumps(launch.foveal(task, data, run, minutes, *flags)))
    return json.loads(record.read_text())


def scored(run: Path, data: Path) -> dict:
    labelled = read_labelled(data, LabelOptions(rotated=True), need=Need.BOXES)
    model, metric = foveal.load(run), BoxMetric(labelled.classes)
    predictor = model.predictor.with_options(min_score=0)
    numbers = np.array([labelled.classes.index(name) for name in model.classes])
    images = []
    for image, truth in (each.read() for each in labelled.images if each.split == "val"):
        found = predictor([image])[0].objects
        corners = np.reshape([rectangle_of(each) for each in found], (-1, 4, 2))
        boxes = Objects(numbers[found.class_id], rectangles.around(corners), corners, score=found.score)
        images += metric.count(truth, Labels(image.size, objects=boxes))[0].images
    return metric.score(BoxCounts(images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data, minutes, seed = arguments.data, arguments.minutes, arguments.seed

    print(f"{data.resolve().name}, {minutes:g} minutes, seed {seed}. {machine.describe()}\n")
    launch.header("", *SCORES, "`box_ap50` by `foveal eval`", "seconds")
    for name, (task, *flags) in TRAINERS.items():
        run = arguments.out / f"{data.resolve().name}-{task}-{minutes:g}-{seed}"
        own, scores = trained(data, run, minutes, task, *flags, "--seed", str(seed)), scored(run, data)
        by_eval = f"{own['box_ap50']:.3f}" if "box_ap50" in own else ""
        launch.row(name, *(f"{scores[key]:.3f}" for key in SCORES), by_eval, f"{own['seconds']:.0f}")


if __name__ == "__main__":
    main()
