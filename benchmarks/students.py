"""Students against their teachers, against the same network with no teacher, and against YOLO26n's time.

python benchmarks/students.py DATA --out DIR [NAME...] [--side-by-side] [--stage train|time]

DATA holds the data sets. Runs that DIR has are used again. With --side-by-side, a student and its rival train at the
same time on one core each, which takes half as long and gives each half the machine.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import launch
import machine

import foveal
from foveal.base.folders import find_images
from foveal.base.process import keep_freed_memory

FOVEAL = [sys.executable, "-m", "foveal"]
TIMED_IMAGES = 40
ROUNDS = 3
WARM_UP_SECONDS = 1.0
"""Each turn starts with this, since the model before leaves its threads spinning and the caches cold."""


class Case(NamedTuple):
    task: str
    metric: str
    images: str
    peer: str | None
    """The YOLO model to time, or None for the teacher. Its time does not depend on its weights, which are random."""


CASES = {
    "trashnet": Case("classify", "top1", "val", "yolo26n-cls"),
    "aquarium": Case("detect", "box_ap50", "valid/images", "yolo26n"),
    "blood-cells": Case("detect", "box_ap50", "JPEGImages", "yolo26n"),
    "camvid": Case("segment", "miou", "images/val", None),
    "pennfudan": Case("instances", "mask_ap", "images/val", "yolo26n-seg"),
}


def start(arguments: list, core: int | None) -> subprocess.Popen:
    pinned = [] if core is None else ["taskset", "-c", str(core), "env", "OMP_NUM_THREADS=1"]
    return subprocess.Popen([*pinned, *FOVEAL, *map(str, arguments)], stdout=sys.stderr)


def finish(process: subprocess.Popen) -> None:
    if process.wait():
        raise SystemExit(f"{process.args} failed.")


def train(name: str, data: Path, out: Path, minutes: float, side_by_side: bool) -> None:
    task, (teacher, student, alone) = CASES[name].task, runs_of(name, out)
    if not (teacher / "result.json").exists():
        finish(start(["train", task, data, "--out", teacher, "--minutes", 5], None))
    distilling = start(["distill", teacher, "--out", student, "--minutes", minutes], 0 if side_by_side else None)
    while distilling.poll() is None and not (side_by_side and (student / "config.toml").exists()):
        time.sleep(0.5)
    plan = tomllib.loads((student / "config.toml").read_text())
    same = ["--model", plan["model"], "--size", plan["size"], "--minutes", minutes]
    finish(start(["train", task, data, "--out", alone, *same], 1 if side_by_side else None))
    finish(distilling)


def runs_of(name: str, out: Path) -> list[Path]:
    return [out / name, out / f"{name}-student", out / f"{name}-alone"]


def score(run: Path, data: Path, metric: str) -> float:
    """On all of val. It is kept beside the run, since a teacher is slow."""
    if not (kept := run.with_suffix(".eval.json")).exists():
        kept.write_text(json.dumps(foveal.load(run).evaluate(data)))
    return json.loads(kept.read_text())[metric]


def exported(run: Path) -> Path:
    if not (path := run.with_suffix(".onnx")).exists():
        foveal.export(run, path)
    return path


def yolo(name: str, out: Path):
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_VERBOSE": "0", "YOLO_AUTOINSTALL": "0"}
    with mock.patch.dict(os.environ):  # it sets OMP_NUM_THREADS to 1, which foveal would obey and its own engine not
        from ultralytics import YOLO

    size, task = (224, "classify") if name.endswith("cls") else (640, "segment" if name.endswith("seg") else "detect")
    if not (path := out / f"{name}.onnx").exists():
        with contextlib.chdir(out), contextlib.redirect_stdout(sys.stderr):
            YOLO(f"{name}.yaml").export(format="onnx", imgsz=size)
    model = YOLO(path, task)
    return lambda image: model.predict(image, imgsz=size, verbose=False)


def milliseconds(models: list, images: list[Path]) -> list[float]:
    """Each model's median from a file to its result. They take turns, since a machine's speed drifts."""
    times = [[] for _ in models]
    for turn in range(ROUNDS):
        for predict, own in zip(models, times, strict=True):
            warm_at = time.perf_counter() + WARM_UP_SECONDS
            while time.perf_counter() < warm_at:
                predict(images[0])
            for image in images[turn::ROUNDS]:
                begun = time.perf_counter()
                predict(image)
                own.append(1000 * (time.perf_counter() - begun))
    return list(map(statistics.median, times))


def measure(name: str, data: Path, out: Path) -> None:
    case, runs = CASES[name], runs_of(name, out)
    teacher, student, alone = (score(run, data, case.metric) for run in runs)
    model = foveal.load(exported(runs[1]), "onnxruntime")
    peer = yolo(case.peer, out) if case.peer else foveal.load(exported(runs[0]), "onnxruntime").predict
    images = find_images(data / case.images)
    own, peers = milliseconds([model.predict, peer], images[:: max(1, len(images) // TIMED_IMAGES)])
    scores = (f"{each:.3f}" for each in (teacher, student, alone))
    times = f"{own:.1f}", f"{peers:.1f} ({case.peer or 'teacher'})", f"{own / peers:.2f}"
    launch.row(name, f"`{case.metric}`", *scores, f"{student / teacher:.0%}", model.predictor.architecture.size, *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--side-by-side", action="store_true")
    parser.add_argument("--stage", choices=["train", "time"])
    arguments = parser.parse_intermixed_args()
    out = arguments.out.absolute()
    for name in arguments.names if arguments.stage != "time" else ():
        train(name, arguments.data / name, out, arguments.minutes, arguments.side_by_side)
    if arguments.stage != "train":
        keep_freed_memory()
        print(machine.describe(), end="\n\n")
        launch.header("data", "score", "teacher", "student", "no teacher", "kept", "size", "ms", "peer's ms", "ratio")
        for name in arguments.names:
            measure(name, arguments.data / name, out)


if __name__ == "__main__":
    main()
