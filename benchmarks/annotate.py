"""The simulated annotator labels a data set's train split through the real server, at one object a second.

python benchmarks/annotate.py DATA RUN [--objects 300]
"""

import argparse
import functools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import launch
import machine
import numpy as np

import foveal
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave
from foveal.labels import masks
from foveal.metrics.outlines import Truth
from foveal.predict.crops import polygon_of
from foveal.predict.options import MENDED_IOU

LAST = 100


def label(call: Callable[..., dict], work: list[tuple[str, tuple, Truth]]) -> tuple[list[tuple], list[float]]:
    """Each object's first IoU and edits, and the seconds that each request for a polygon took."""
    results, waits, saved, start = [], [], {}, time.monotonic()

    def outline(name: str, box: tuple, fixed: np.ndarray) -> np.ndarray:
        begun = time.monotonic()
        answer = call("POST", "api/outline", name=name, box=box, fixed=fixed.tolist())
        waits.append(time.monotonic() - begun)
        return np.array(answer["polygon"])

    for number, (name, box, truth) in enumerate(work):
        time.sleep(max(0, start + number - time.monotonic()))
        labels = saved.setdefault(name, {"revision": 0, "done": False, "objects": []})
        first = outline(name, box, np.zeros((0, 2)))
        mended = truth.mend(first, MENDED_IOU, functools.partial(outline, name, box))
        record = {"first": first.tolist(), "edits": mended.edits, "source": "model", "box": box}
        labels["objects"].append(
            {"id": str(number), "class": 1, "parts": [mended.polygon.tolist()], "accepted": True} | record
        )
        labels |= call("PUT", "api/labels", name=name, **labels)
        results.append((truth.ious([first])[0], mended.edits))
    return results, waits


def frozen(run: Path, images: Path, work: list[tuple[str, tuple, Truth]]) -> Iterator[tuple]:
    model = foveal.load(run)
    for name, box, truth in work:

        def outline(fixed: object = (), name: str = name, box: tuple = box) -> np.ndarray:
            return np.array(model.outline(images / name, box, fixed).vertices)

        first = outline()
        yield truth.ious([first])[0], truth.mend(first, MENDED_IOU, outline).edits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--objects", type=int, default=300)
    arguments = parser.parse_args()
    train = [image for image in read_labelled(arguments.data, need=Need.MASKS).images if image.split == "train"]
    with tempfile.TemporaryDirectory() as scratch:
        images, work = Path(scratch) / "images", []
        images.mkdir()
        for image in (train[at] for at in interleave([image.name for image in train])):
            shutil.copy(image.files[0], images)
            objects = [each for each in image.read_labels().objects if not each.crowd and masks.area(each.rle) >= 100]
            work += [
                (image.files[0].name, masks.box_xywh(each.rle), Truth(each.rle, polygon_of(each))) for each in objects
            ]
        work = work[: arguments.objects]
        with launch.Annotator(images, "--run", arguments.run) as server:
            results, waits = label(server.call, work)
            learning = server.call("GET", "api/learning")
        print(machine.describe())
        for name, rows in (
            ("learning", results[-LAST:]),
            ("frozen", list(frozen(arguments.run, images, work[-LAST:]))),
        ):
            iou, edits = np.mean(rows, axis=0)
            print(f"{name:9} last {len(rows)} objects: first-try iou {iou:.3f}, {edits:.2f} edits an object")
    median, tail = np.percentile(waits, (50, 95)) * 1000
    print(f"box to polygon: median {median:.0f} ms, 95th percentile {tail:.0f} ms, over {len(waits)} requests")
    print(f"the model in use at the end is version {learning['version']}, of {learning['objects']} objects")


if __name__ == "__main__":
    main()
