"""The peak memory of `foveal predict` on a 30,000×30,000 GeoTIFF, and whether rasterio finds its outputs in place.

python benchmarks/large_map.py RUN IMAGES --out DIR       RUN is of `segment`; the map is a mosaic of IMAGES
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import machine
import numpy as np
import rasterio
import rasterio.features
import shapely
from PIL import Image

from foveal.base.folders import find_images

GRID = {"crs": "EPSG:32636", "transform": rasterio.Affine(0.3, 0, 450_000, 0, -0.3, 40_000)}
BLOCK = 512
PROBE = 2048
"""The side of the windows in which the polygons are burnt into pixels again."""


def write_map(path: Path, images: Path, side: int) -> None:
    pieces = [np.asarray(Image.open(each).convert("RGB").resize((BLOCK, BLOCK))) for each in find_images(images)[:47]]
    blocks = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "compress": "jpeg", "photometric": "ycbcr"}
    options = GRID | blocks | {"dtype": "uint8", "bigtiff": "yes"}
    with rasterio.Env(GDAL_CACHEMAX=64 << 20), rasterio.open(path, "w", "GTiff", side, side, 3, **options) as file:
        for (_, window), piece in zip(file.block_windows(), itertools.cycle(pieces)):
            file.write(piece[: window.height, : window.width].transpose(2, 0, 1), window=window)


def report(out: Path, side: int) -> None:
    features = json.loads((out / "map.geojson").read_text())["features"]
    classes = (out / "classes.txt").read_text().splitlines()
    shapes = [shapely.geometry.shape(each["geometry"]) for each in features]
    tree, differing = shapely.STRtree(shapes), 0
    with rasterio.open(out / "masks/map.tif") as mask:
        is_in_place = (mask.crs, mask.transform, mask.shape) == (*GRID.values(), (side, side))
        print(f"the mask has the source's grid: {is_in_place}")
        for corner in (0, (side - PROBE) // 2, side - PROBE):
            window = rasterio.windows.Window(corner, corner, PROBE, PROBE)
            near = tree.query(shapely.box(*mask.window_bounds(window)))
            burnt = [(shapes[at], classes.index(features[at]["properties"]["label"])) for at in near]
            pixels = rasterio.features.rasterize(burnt, (PROBE, PROBE), transform=mask.window_transform(window))
            differing += np.count_nonzero(pixels != mask.read(1, window=window))
    print(f"{len(features):,} polygons; burnt into three windows, they differ from the mask in {differing} pixels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--side", type=int, default=30_000)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    write_map(path := arguments.out / "map.tif", arguments.images, arguments.side)

    start, out = time.monotonic(), arguments.out / "predictions"
    subprocess.run([sys.executable, "-m", "foveal", "predict", arguments.run, path, "--out", out, "--draw"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(machine.describe())
    print(f"peak memory {peak / 1e9:.2f} GB, {time.monotonic() - start:.0f} s")
    report(out, arguments.side)


if __name__ == "__main__":
    main()
