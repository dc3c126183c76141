"""Time and peak memory of `detect`'s commands, with ten times the images and with ten times the boxes in each.

python benchmarks/detect_growth.py

The images are generated, and show cells on a grid. More boxes are the same cells on ten times the area, or ten times
as many of the grid's places taken. A backbone of one block keeps its own cost from hiding any growth. Linux.
"""

import tempfile
from pathlib import Path

import launch
import machine
import numpy as np
from growth import measured
from PIL import Image, ImageDraw

SPACING = 24
# The number of images, the places along a side, and the places that are taken.
CASES = {"start": (10, 16, 25), "images ×10": (100, 16, 25), "boxes ×10": (10, 16, 250), "boxes ×100": (10, 50, 2500)}
COMMANDS = {
    "train": "train detect {data} --out {data}-run --epochs 2 --blocks 1 --scale 1 --views 1",
    "eval": "eval {data}-run {data} --split all --json",
    "predict": "predict {data}-run {data}/images --out {data}-predictions",
}


def write_cells(root: Path, images: int, places: int, taken: int) -> None:
    generator, side = np.random.default_rng(0), places * SPACING
    for number in range(images):
        split = "train" if number % 5 else "val"
        ground = Image.fromarray(generator.integers(30, 110, (8, 8, 3), np.uint8)).resize((side, side))
        grid = np.column_stack(np.divmod(generator.choice(places**2, taken, replace=False), places))
        centres = (grid + generator.uniform(0.45, 0.55, grid.shape)) * SPACING
        radii = generator.uniform(7, 10, taken)
        for centre, radius in zip(centres.tolist(), radii, strict=True):
            ImageDraw.Draw(ground).circle(centre, radius, "salmon")
        rows = np.column_stack([np.zeros(taken), centres, 2 * radii, 2 * radii]) / side
        for folder in ("images", "labels"):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
        ground.save(root / "images" / split / f"{number}.jpg")
        np.savetxt(root / "labels" / split / f"{number}.txt", rows, "%.6g")
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cell]\n")


def main() -> None:
    print(machine.describe(), end="\n\n")
    launch.header("case", "images", "side", "boxes in each", *(f"`{name}`: s, peak GB" for name in COMMANDS))
    for case, (images, places, taken) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_cells(data := Path(scratch) / "cells", images, places, taken)
            figures = ["{:.1f}, {:.2f}".format(*measured(command, data)) for command in COMMANDS.values()]
        launch.row(case, images, places * SPACING, f"{taken:,}", *figures)


if __name__ == "__main__":
    main()
