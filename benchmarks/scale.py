"""How an `instances` run scores on its val images at other sizes, and joined into larger ones.

python benchmarks/scale.py RUN DATA [--join]

--join is for square map tiles of one size in COCO form, named PREFIX-X-Y-ZOOM, whose objects have an `osm_id`.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

import foveal
from foveal.datasets import Need
from foveal.datasets.formats.coco_writer import annotation_of
from foveal.datasets.reader import read_labelled
from foveal.labels import masks
from foveal.labels.labels import Object

Scene = tuple[Image.Image, list[tuple[str, np.ndarray]]]
"""An image, and the class and mask of each object."""


def zoomed(data: Path, zoom: float) -> Iterator[Scene]:
    labelled = read_labelled(data, need=Need.MASKS)
    for image, labels in (each.read() for each in labelled.images if each.split == "val"):
        size = round(image.width * zoom), round(image.height * zoom)
        objects = [
            (labelled.classes[each.class_id], np.asarray(Image.fromarray(masks.decode(each.rle)).resize(size)))
            for each in labels.objects
        ]
        yield image.resize(size, Image.Resampling.BICUBIC), objects


def joined(data: Path, as_on_the_map: bool) -> Iterator[Scene]:
    """Four tiles in each. As on the map, a building across two is one object; otherwise the seams cut through it."""
    coco = COCO(data / "annotations/instances_val.json")
    tiles = {tuple(map(int, each["file_name"].split("-")[1:3])): each for each in coco.imgs.values()}
    (left, top), corners = min(tiles), list(itertools.product((0, 1), repeat=2))
    fours = [[tiles[x + dx, y + dy] for dx, dy in corners] for x, y in tiles if (x - left) % 2 == (y - top) % 2 == 0]
    for four in fours if as_on_the_map else zip(*fours, strict=True):
        side, objects = four[0]["width"], {}
        image = Image.new("RGB", (2 * side, 2 * side))
        for tile, (x, y) in zip(four, side * np.array(corners), strict=True):
            image.paste(Image.open(data / "images/val" / Path(tile["file_name"]).name), (x, y))
            for each in coco.imgToAnns[tile["id"]]:
                empty = coco.cats[each["category_id"]]["name"], np.zeros(image.size, bool)
                _, mask = objects.setdefault(each["osm_id" if as_on_the_map else "id"], empty)
                mask[y : y + side, x : x + side] |= coco.annToMask(each) > 0
        yield image, list(objects.values())


def write_coco(scenes: Iterable[Scene], folder: Path) -> None:
    images, annotations, ids = [], [], {}
    for number, (image, objects) in enumerate(scenes):
        image.save(folder / f"{number}.png", compress_level=1)
        images.append({"id": number, "file_name": f"{number}.png", "width": image.width, "height": image.height})
        for name, mask in objects:
            place = {"id": len(annotations) + 1, "image_id": number}
            category_id = ids.setdefault(name, len(ids) + 1)
            annotations.append(place | annotation_of(Object.of_rle(category_id, masks.encode(mask)), category_id))
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(coco))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--join", action="store_true")
    arguments = parser.parse_args()
    model, data = foveal.load(arguments.run), arguments.data
    cases = {f"{zoom}× the size": zoomed(data, zoom) for zoom in (1, 0.5, 3)}
    if arguments.join:
        cases |= {"four neighbours": joined(data, True), "four unrelated tiles": joined(data, False)}
    for name, scenes in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            write_coco(scenes, Path(folder))
            scores = model.evaluate(folder, "all")
        print(f"{data.name:10} {name:22} mask_ap {scores['mask_ap']:.3f}  mask_ap50 {scores['mask_ap50']:.3f}")


if __name__ == "__main__":
    main()
