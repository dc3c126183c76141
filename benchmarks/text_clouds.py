"""The time and the memory that it takes to read 3 million points from each form of text.

python benchmarks/text_clouds.py
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from foveal.clouds.files import read_cloud

POINTS = 3_000_000
_BLOCK = 10_000
_PLY = f"ply\nformat ascii 1.0\nelement vertex {POINTS}\n" + "".join(f"property float {axis}\n" for axis in "xyz")
_PTX = f"{POINTS}\n1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n5 5 5 1\n"
FORMS = {
    "plain.xyz": ("", "{} {} {}\n"),
    "survey.csv": ("Point,North,East,Elev,Code\n", '1,{1},{0},{2},"oak, old"\n'),
    "colours.pts": (f"{POINTS}\n", "{} {} {} -712 255 128 0\n"),
    "scan.ptx": (_PTX, "{} {} {} 0.5\n"),
    "text.ply": (_PLY + "end_header\n", "{} {} {}\n"),
}


def measure(path: Path) -> None:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    count = len(read_cloud(path).points)
    seconds, kilobytes = time.monotonic() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{path.name}: {count:,} points in {seconds:.1f} s, {1024 * kilobytes / count:.0f} bytes a point")


def main() -> None:
    points = np.random.default_rng(0).uniform(0, 500, (_BLOCK, 3)) + np.array([637000, 5849000, 0])
    with tempfile.TemporaryDirectory() as scratch:
        for name, (header, row) in FORMS.items():
            block = "".join(row.format(*point) for point in points.round(3))
            with (path := Path(scratch) / name).open("w") as file:
                file.writelines([header, *[block] * (POINTS // _BLOCK)])
            process = multiprocessing.Process(target=measure, args=[path])  # a peak is only ever known of a process
            process.start()
            process.join()
            path.unlink()


if __name__ == "__main__":
    main()
