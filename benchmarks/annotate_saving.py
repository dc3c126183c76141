"""How long the annotator's server takes to save, to tell of changes and to send thumbnails, in large projects.

python benchmarks/annotate_saving.py [--images 5000]
"""

import argparse
import functools
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import launch
import numpy as np
from PIL import Image

from foveal.labels import masks

SCREEN = 40
"""The images that the grid shows at once."""
REPEATS = 20
LARGE = (4000, 3000)
CLASSES = 10


def report(what: str, calls: Iterable[Callable[[], object]]) -> None:
    seconds = []
    for call in calls:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    launch.row(what, f"{1000 * statistics.median(seconds):.1f}")


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> list[str]:
    noise = np.random.default_rng(0).integers(256, size=(size[1] // 10, size[0] // 10, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(content := io.BytesIO(), "JPEG")
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(content.getvalue())
    return [f"{number}.jpg" for number in range(count)]


def saving(name: str, revision: int, objects: list[dict]) -> dict:
    return {"name": name, "revision": revision, "done": True, "objects": objects}


def classes(folder: Path, count: int) -> None:
    names = write_photos(folder, count, (640, 480))
    with launch.Annotator(folder, "--task", "classify", "--order", "name") as server:
        objects = [{"id": "a", "class": server.call("POST", "api/classes", name="cat")["id"], "accepted": True}]

        def batch(own: list[str], revision: int) -> Callable[[], object]:
            saves = [saving(name, revision, objects) for name in own]
            return functools.partial(server.call, "PUT", "api/labels/many", saves=saves)

        report(f"saving the classes of {count:,} images at once", [batch(names, 0)])
        report(f"saving those of {SCREEN} of them", (batch(names[:SCREEN], 1 + at) for at in range(REPEATS)))
        version = server.call("GET", "api/images")["version"]
        report("listing all with their marks", [lambda: server.call("GET", "api/images")] * REPEATS)
        report("asking for changes", [lambda: server.call("GET", f"api/changes?since={version}")] * REPEATS)
        thumbnails = [functools.partial(server.fetch, "GET", f"api/image?name={name}&side=200") for name in names]
        for when in ("the first time", "again"):
            report(f"a thumbnail of a 640×480 photo, {when}", thumbnails[:SCREEN])


def large_masks(folder: Path) -> None:
    (name,) = write_photos(folder, 1, LARGE)
    coarse = np.random.default_rng(0).integers(CLASSES, size=(30, 40), dtype=np.uint8)
    regions = masks.from_ids(np.array(Image.fromarray(coarse).resize(LARGE, Image.Resampling.NEAREST)))
    with launch.Annotator(folder, "--task", "segment", "--order", "name") as server:
        ids = [server.call("POST", "api/classes", name=f"class {at}")["id"] for at in regions]
        objects = [{"id": str(at), "class": ids[at], "accepted": True, "mask": rle} for at, rle in regions.items()]
        saves = (saving(name, at, objects) for at in range(REPEATS))
        calls = (functools.partial(server.call, "PUT", "api/labels", **each) for each in saves)
        report(f"saving {CLASSES} masks of a 12-megapixel photo", calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    launch.header("request", "median ms")
    with tempfile.TemporaryDirectory() as scratch:
        classes(Path(scratch) / "many", parser.parse_args().images)
        large_masks(Path(scratch) / "large")


if __name__ == "__main__":
    main()
