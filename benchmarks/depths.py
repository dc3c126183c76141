"""What `classify` scores on the same images in grey, stored with 8 bits and in three deeper ways.

python benchmarks/depths.py DATA [--minutes 1]      DATA has a folder for each class in each split
"""

import argparse
import tempfile
from pathlib import Path

import launch
import machine
import numpy as np
import tifffile
from PIL import Image

from foveal.base.folders import find_images

FORMS = {
    "8 bits": lambda grey: grey,
    "10 bits in 16": lambda grey: grey.astype(np.uint16) * 4,
    "signed 16 bits": lambda grey: grey.astype(np.int16) * 8 - 1024,
    "decibels, as floats": lambda grey: (20 * np.log10((grey + 1.0) / 256)).astype(np.float32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=1)
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    launch.header("stored as", "top-1", "seconds")
    for name, stored in FORMS.items():
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch) / "data"
            for path in find_images(arguments.data):
                (copy := data / path.relative_to(arguments.data)).parent.mkdir(parents=True, exist_ok=True)
                tifffile.imwrite(copy.with_suffix(".tif"), stored(np.asarray(Image.open(path).convert("L"))))
            result = launch.foveal("classify", data, Path(scratch) / "run", arguments.minutes)
        launch.row(name, f"{result['top1']:.3f}", round(result["seconds"]))


if __name__ == "__main__":
    main()
