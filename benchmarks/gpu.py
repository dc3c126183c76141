"""Each task's defaults for a minute on a CUDA GPU, and what compiling and 16 bits change.

python benchmarks/gpu.py DATA       DATA holds the data sets of docs/benchmarks.md. Without a GPU it says so, and ends.
"""

import argparse
import json
import tempfile
from pathlib import Path

import launch
import machine
import torch

RUNS = [
    ("classify", "trashnet", "top1", []),
    ("classify", "trashnet", "top1", ["--precision", "fp32"]),
    ("classify", "trashnet", "top1", ["--compile"]),
    ("detect", "aquarium", "box_ap", []),
    ("detect", "rooftops", "box_ap50", ["--rotated"]),
    ("keypoints", "mouse-keypoints", "keypoint_ap", []),
    ("segment", "camvid", "miou", []),
    ("instances", "pennfudan", "mask_ap", []),
    ("outline", "coco-mini", "iou", []),
    ("register", "indoor-scans", "recall", []),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA GPU.")
        return
    print(machine.describe(), end="\n\n")
    launch.header("task", "flags", "score", "samples a second", "waiting for data", "peak MB")
    for task, data, metric, flags in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            out, device = Path(scratch), ["--device", arguments.device]
            result = launch.foveal(task, arguments.data / data, out, arguments.minutes, *flags, *device)
            steps = [each for each in map(json.loads, (out / "metrics.jsonl").open()) if "step_seconds" in each]
        steady = steps[len(steps) // 2 :]
        busy = sum(each["step_seconds"] for each in steady)
        speed = f"{sum(each['samples'] for each in steady) / busy:.0f}" if busy else "no step"
        waiting = f"{sum(each['data_seconds'] for each in steady) / busy:.0%}" if busy else ""
        peak = max((each["memory_mb"] for each in steps), default="")
        launch.row(task, " ".join(flags), f"`{metric}` {result[metric]:.3f}", speed, waiting, peak)


if __name__ == "__main__":
    main()
