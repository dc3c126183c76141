"""The peak memory of `foveal predict` on a 10,000×10,000 image, which is a mosaic of the given ones.

python benchmarks/large_image.py RUN IMAGES --out DIR       leaves the mask and its overlay in DIR, to look for seams
"""

import argparse
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path

import machine
from PIL import Image

from foveal.base.folders import find_images

SIDE = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    pieces, mosaic = itertools.cycle(find_images(arguments.images)), Image.new("RGB", (SIDE, SIDE))
    size = Image.open(next(pieces)).size
    for corner in itertools.product(range(0, SIDE, size[0]), range(0, SIDE, size[1])):
        mosaic.paste(Image.open(next(pieces)).resize(size), corner)
    arguments.out.mkdir(parents=True, exist_ok=True)
    mosaic.save(path := arguments.out / "large.jpg", quality=90)
    del mosaic

    start = time.monotonic()
    command = [sys.executable, "-m", "foveal", "predict", arguments.run, path, "--out", arguments.out, "--draw"]
    subprocess.run(command, check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(machine.describe())
    print(f"peak memory {peak / 1e9:.2f} GB, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
