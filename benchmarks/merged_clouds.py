"""The time and the memory that it takes to read scans of 2 million coloured points, and to merge 2 or 6 of them.

python benchmarks/merged_clouds.py

The times are the process's own, summed over its threads.
"""

import functools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import laspy
import numpy as np

from foveal.clouds.files import read_cloud
from foveal.clouds.geometry import compose, random_rotation
from foveal.clouds.merge import Part, Summary, write_merged

POINTS = 2_000_000
read = functools.partial(read_cloud, with_attributes=True)


def write_scans(folder: Path) -> None:
    """Rolling ground in rows, as a scanner sweeps it, as LAZ and as PLY."""
    generator = np.random.default_rng(0)
    x, y = np.divmod(np.arange(POINTS), 2000) + generator.normal(0, 0.1, (2, POINTS))
    data = laspy.LasData(laspy.LasHeader(version="1.4", point_format=7))
    data.header.scales = [0.001] * 3
    data.x, data.y, data.z = x / 20, y / 20, np.sin(x / 90) + np.cos(y / 70)
    data.gps_time = np.arange(POINTS) / 1e6
    for name in ("red", "green", "blue", "intensity"):
        data[name] = generator.normal(30000, 500, POINTS)
    data.write(folder / "scan.laz")
    merge(folder / "scan.laz", 1, folder / "scan.ply")


def merge(scan: Path, count: int, out: Path) -> None:
    """As `foveal align` does, it reads each scan once for its summary, and once to write it."""
    generator = np.random.default_rng(0)
    poses = [compose(random_rotation(generator), generator.normal(0, 50, 3)) for _ in range(count)]
    parts = [Part(scan, Summary.of(read(scan)), pose, number) for number, pose in enumerate(poses, 1)]
    with out.open("w+b") as file:
        write_merged(file, out.suffix, parts, parts[0].summary, read, print)


def measure(name: str, work: Callable[..., object], *arguments: object) -> None:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    work(*arguments)
    seconds, kilobytes = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{name}: {seconds:.2f} s, {kilobytes / 1024:.0f} MB")


def apart(function: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.Process(target=function, args=arguments)  # a peak is only ever known of a process
    process.start()
    process.join()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        apart(write_scans, Path(scratch))
        for scan in sorted(Path(scratch).iterdir()):
            apart(measure, f"{scan.name}, coordinates", read_cloud, scan)
            apart(measure, f"{scan.name}, with attributes", read, scan)
            for count in (2, 6):
                apart(measure, f"{scan.name}, merging {count}", merge, scan, count, scan.with_stem("merged"))


if __name__ == "__main__":
    main()
