"""The memory of `foveal predict --track --draw` over a long video of moving shapes, on Linux.

python benchmarks/long_video.py [--run FILE.onnx] [--minutes 20] [--rate 25]

Without --run it trains and exports a tiny detector of those shapes, so that the time goes to all that is around the
network. Shapes keep leaving and coming, so the tables and the number of tracks grow throughout.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import launch
import machine
import numpy as np
from PIL import Image

import foveal
from foveal.base.video_writer import playable_video

WIDTH, HEIGHT = 96, 64
SIDE = 16
LANES = (6, 40)
TRAINING_IMAGES = 40


def scene(number: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """A frame in which a square crosses each lane again and again, and the corners of those that it shows."""
    pixels = np.full((HEIGHT, WIDTH, 3), 60, np.uint8)
    corners = [(number * (lane + 1) % (2 * WIDTH), top) for lane, top in enumerate(LANES)]
    corners = [(left, top) for left, top in corners if left + SIDE <= WIDTH]
    for left, top in corners:
        cv2.rectangle(pixels, (left, top, SIDE, SIDE), (250, 200, 40), cv2.FILLED)
    return pixels, corners


def tiny_detector(folder: Path) -> Path:
    (data := folder / "data").mkdir()
    lines = ["filename,class,xmin,ymin,xmax,ymax"]
    for at in range(TRAINING_IMAGES):
        pixels, corners = scene(2 * at)
        Image.fromarray(pixels).save(data / f"{at}.png")
        lines += [f"{at}.png,square,{left},{top},{left + SIDE},{top + SIDE}" for left, top in corners]
    (data / "boxes.csv").write_text("\n".join(lines))
    settings = {"model": "test_resnet", "pretrained": False, "scale": 1, "width": 32, "steps": 150, "val_every": 150}
    foveal.train("detect", data, out=folder / "run", device="cpu", **settings)
    foveal.export(folder / "run", folder / "model.onnx")
    return folder / "model.onnx"


def megabytes_over_time(command: list) -> list[float]:
    """The resident memory of a command, ten times a second."""
    process, samples = subprocess.Popen(command, stdout=sys.stderr), []
    while process.poll() is None:
        if found := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            samples.append(int(found[1]) * 1024 / 1e6)
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="an exported detector")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=25, help="frames a second")
    arguments = parser.parse_args()
    frames = round(60 * arguments.minutes * arguments.rate)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run = arguments.run or tiny_detector(folder)
        with playable_video(video := folder / "long.mp4", arguments.rate) as add:
            for number in range(frames):
                add(scene(number)[0], number / arguments.rate)
        out, start = folder / "out", time.monotonic()
        command = [sys.executable, "-m", "foveal", "predict", run, video, "--out", out, "--track", "--draw"]
        tenths = [part.max() for part in np.array_split(megabytes_over_time(command), 10)]
        seconds = time.monotonic() - start
        rows = len((out / "objects.csv").read_text().splitlines()) - 1
    print(machine.describe())
    print(f"{frames:,} frames and {rows:,} objects in {seconds:.0f} s")
    launch.header("tenth of the time", *map(str, range(1, 11)))
    launch.row("peak MB", *(f"{each:.0f}" for each in tenths))


if __name__ == "__main__":
    main()
