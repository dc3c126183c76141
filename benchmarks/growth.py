"""Time for each image, and peak memory, of `check`, `train` and `predict` on 10,000 and on 100,000 images.

python benchmarks/growth.py IMAGES [NAME...]       IMAGES has a folder for each class

Each image is one of those given, enlarged to 128 px and tinted, so that the larger set is over twice the cache's size.
The time of the same command on 500 images is taken off, or starting up would hide any growth. Linux.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launch
import machine
from PIL import Image

from foveal.base.folders import find_images

COUNTS = (500, 10_000, 100_000)
# The small size only shortens the benchmark. `predict` takes the model of `train`.
COMMANDS = {
    "check": "check classify {data}",
    "train": "train classify {data} --out {data}-run --epochs 1 --size 42",
    "tune": "train classify {data} --out {data}-tuned --epochs 1 --size 42 --model resnet18",
    "predict": "predict {data}-run {data} --out {data}-predictions",
}


def write_sets(sources: list[Path], root: Path) -> None:
    """Each set is the start of the next, and a fiftieth of it is val."""
    chance = random.Random(0)
    images = [(path.parent.name, Image.open(path).convert("RGB").resize((128, 128))) for path in sources]
    for number in range(COUNTS[-1]):
        label, image = chance.choice(images)
        name = Path("train" if number % 50 else "val", label, f"{number}.jpg")
        paths = [root / str(count) / name for count in COUNTS if number < count]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.blend(image, Image.new("RGB", image.size, tuple(chance.randbytes(3))), 0.1).save(paths[0])
        for path in paths[1:]:
            path.hardlink_to(paths[0])


def measured(command: str, data: Path) -> tuple[float, float]:
    """The seconds and the peak gigabytes of a command."""
    arguments, start = [word.format(data=data) for word in command.split()], time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "foveal", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"foveal {arguments[0]} failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {' '.join(COMMANDS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - COMMANDS.keys():
        parser.error(f"there is no command {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        write_sets(find_images(arguments.images), root := Path(scratch))
        print(machine.describe(), end="\n\n")
        launch.header("command", "ms an image: 10,000", "100,000", "change", "peak GB: 10,000", "100,000")
        for name in arguments.names or COMMANDS:
            (fixed, _), *results = (measured(COMMANDS[name], root / str(count)) for count in COUNTS)
            few, many = ((results[at][0] - fixed) / (COUNTS[at + 1] - COUNTS[0]) for at in (0, 1))
            peaks = (f"{gigabytes:.2f}" for _, gigabytes in results)
            launch.row(name, f"{1000 * few:.2f}", f"{1000 * many:.2f}", f"{many / few - 1:+.0%}", *peaks)


if __name__ == "__main__":
    main()
