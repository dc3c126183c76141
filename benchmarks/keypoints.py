"""`foveal train keypoints` against a heat-map network on a pretrained ResNet-18, on data with one object an image.

python benchmarks/keypoints.py DATA --out DIR --minutes 3

DATA has COCO's `annotations/keypoints_val.json`. Both are scored from their predictions for val: the median distance
to the labelled points, and keypoint AP by pycocotools with foveal's sigmas. `foveal eval` must give the same AP.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import launch
import machine
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def by_foveal(data: Path, run: Path, minutes: float, seed: int) -> tuple[dict, list[dict]]:
    """Its own scores, and its predictions, each with the name of its image."""
    scores = launch.foveal("keypoints", data, run, minutes, "--seed", str(seed))
    predict = [sys.executable, "-m", "foveal", "predict", run, data / "images" / "val", "--min-score", "0"]
    subprocess.run([*predict, "--out", run / "val"], check=True, stdout=sys.stderr)
    written = json.loads((run / "val" / "annotations.json").read_text())
    names = {each["id"]: Path(each["file_name"]).name for each in written["images"]}
    return scores, [each | {"image": names[each["image_id"]]} for each in written["annotations"]]


def scored(truth: COCO, predictions: list[dict], sigmas: list[float]) -> tuple[float, float, float]:
    """The median and the mean error of each image's best prediction, and the AP."""
    ids = {each["file_name"]: each["id"] for each in truth.imgs.values()}
    (category,) = truth.cats
    found = [
        {
            "image_id": ids[each["image"]],
            "category_id": category,
            "keypoints": each["keypoints"],
            "score": each["score"],
        }
        for each in predictions
    ]
    best = {each["image_id"]: each["keypoints"] for each in sorted(found, key=lambda each: each["score"])}
    errors = []
    for each in truth.anns.values():
        given = np.reshape(each["keypoints"], (-1, 3))
        marked = np.reshape(best.get(each["image_id"], np.full(given.shape, np.inf)), (-1, 3))
        errors += np.linalg.norm(marked[:, :2] - given[:, :2], axis=1)[given[:, 2] > 0].tolist()
    evaluation = COCOeval(truth, truth.loadRes(found), "keypoints")
    evaluation.params.kpt_oks_sigmas = np.array(sigmas)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return float(np.median(errors)), float(np.mean(errors)), evaluation.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data, minutes, seed = arguments.data, arguments.minutes, arguments.seed

    own, predictions = by_foveal(data, arguments.out / f"keypoints-{minutes:g}-{seed}", minutes, seed)
    peer = launch.peer("keypoint_peers.py", data, minutes, seed)
    sigmas = [each["sigma"] for each in own["per_point"].values()]
    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO()
        truth.dataset = {"info": {}} | json.loads((data / "annotations" / "keypoints_val.json").read_text())
        truth.createIndex()
        ours, theirs = (scored(truth, each, sigmas) for each in (predictions, peer["predictions"]))

    print(f"{data.resolve().name}, {minutes:g} minutes, seed {seed}. {machine.describe()}\n")
    launch.header("", "median error, px", "mean error, px", "keypoint AP", "seconds")
    for name, (median, mean, ap), result in (("foveal", ours, own), ("heat maps on ResNet-18", theirs, peer)):
        launch.row(name, f"{median:.2f}", f"{mean:.2f}", f"{ap:.3f}", f"{result['seconds']:.0f}")
    print(f"\nfoveal eval: median error {own['median_error_px']}, AP {own['keypoint_ap']:.6f} against {ours[2]:.6f}")
    print(f"The peer took {peer['how']}.")


if __name__ == "__main__":
    main()
