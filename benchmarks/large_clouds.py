"""Two clouds of 5 million points through `foveal predict`: its time, its memory and its error.

python benchmarks/large_clouds.py RUN SCANS
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from foveal.clouds import geometry
from foveal.clouds.files import read_cloud, write_ply

POINTS = 5_000_000


def densified(points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Random places in the triangles that each point forms with its near neighbours."""
    near = geometry.tree_of(points).query(points, 7)[1]
    rows, weights = generator.integers(len(points), size=POINTS), generator.dirichlet([1, 1, 1], POINTS)
    corners = [rows, *(near[rows, generator.integers(1, 7, POINTS)] for _ in range(2))]
    return sum(weights[:, [at]] * points[corner] for at, corner in enumerate(corners))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument(
        "scans", type=Path, help="two overlapping dense clouds are made from the first PLY file below it"
    )
    arguments = parser.parse_args()
    generator, points = np.random.default_rng(0), read_cloud(min(arguments.scans.rglob("*.ply"))).points
    low, high = np.quantile(points[:, 0], (0.25, 0.75))
    pose = geometry.compose(geometry.random_rotation(generator), generator.normal(size=3))
    with tempfile.TemporaryDirectory() as scratch:
        source, target, out = (Path(scratch) / name for name in ("source.ply", "target.ply", "out"))
        write_ply(source, densified(points[points[:, 0] < high], generator))
        write_ply(target, geometry.moved(densified(points[points[:, 0] > low], generator), pose))
        start = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "foveal", "predict", arguments.run, source, target, "--out", out], check=True
        )
        seconds, result = time.monotonic() - start, json.loads((out / "transform.json").read_text())
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    error = np.linalg.norm(
        geometry.moved(points, np.array(result["transform"])) - geometry.moved(points, pose), axis=1
    ).max()
    print(f"{seconds:.1f} s, {gigabytes:.2f} GB, confidence {result['confidence']:.2f}, largest error {error:.4f}")


if __name__ == "__main__":
    main()
