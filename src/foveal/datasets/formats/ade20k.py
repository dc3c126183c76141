"""ADE20K: the full release with its objects, and the scene parsing benchmark of 150 classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.text import read_text
from foveal.datasets.dataset import LabelledImage, LabelledSet, UnknownValue
from foveal.datasets.formats.masks import MaskFiles, read_files
from foveal.datasets.parsing import rasters
from foveal.datasets.parsing.class_table import ClassTable, class_name
from foveal.datasets.parsing.documents import expecting, read_json, whole
from foveal.datasets.parsing.layout import Role
from foveal.datasets.parsing.pairing import pair_by_name
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import VOID, Labels, Object, Objects
from foveal.labels.masks import Size

_BENCHMARK_TABLE = "objectinfo150.txt"


@dataclass(frozen=True)
class _Reader:
    path: Path
    indices: Mapping[int, int]
    """The class index of each of ADE20K's name numbers."""

    def __call__(self, size: Size) -> Labels:
        regions = masks.from_ids(rasters.read_values(self.path, size, by_colour=True))
        objects = []
        for code, rle in regions.items():
            # Red and green give the class. Blue tells the objects apart, so each colour is one object.
            red, green, _ = rasters.channels(code)
            if number := red // 10 * 256 + green:
                if number not in self.indices:
                    raise UnknownValue(
                        f"{self.path} has the class number {number}, which no JSON file names. Unpack the data again."
                    )
                objects.append(Object.of_rle(self.indices[number], rle))
        semantic = masks.paint([each.rle for each in objects], [each.class_id for each in objects], size, VOID)
        return Labels(size, objects=Objects.of(objects), pixels=semantic.astype(np.int16))


def find(source: Source) -> list[Path]:
    """The benchmark's table of classes, or the `_seg.png` files that have a description beside them."""
    if source.chosen:
        return []
    described = {path.with_suffix("") for path in source.label_files({".json"})}
    return [path for path in source.files if path.name.lower() == _BENCHMARK_TABLE] or [
        path
        for path in source.images
        if path.name.lower().startswith("ade_")
        and path.name.lower().endswith("_seg.png")
        and path.with_name(path.name[: -len("_seg.png")]) in described
    ]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    if paths[0].name.lower() == _BENCHMARK_TABLE:
        return _read_benchmark(source, paths[0])
    photos = [path for path in source.images if path.suffix.lower() != ".png"]
    pairs = pair_by_name(source, photos, paths)
    descriptions = {path.with_suffix(""): path for path in source.label_files({".json"})}
    described = {photo: descriptions[mask.with_name(mask.name[: -len("_seg.png")])] for photo, mask in pairs.items()}

    names: dict[int, str] = {}
    for path in described.values():
        with expecting(path, "the list of objects"):
            for entry in read_json(path)["annotation"]["object"]:
                if whole(entry["parts"]["part_level"]) == 0:
                    names[whole(entry["name_ndx"])] = class_name(entry["name"])
    indices = {number: index for index, number in enumerate(sorted(names))}
    images = [
        LabelledImage(source.name(photo), source.split(photo), (photo, mask, described[photo]), _Reader(mask, indices))
        for photo, mask in pairs.items()
    ]
    source.note("Whole objects are read, and their parts are not. Pixels of no object are void.")
    category_ids = {index: number for number, index in indices.items()}
    return source.finish("ade20k", [names[number] for number in indices], category_ids, images, photos)


def _read_benchmark(source: Source, path: Path) -> LabelledSet:
    """Read the benchmark. Its table has the columns Idx, Ratio, Train, Val and Name. 0 in a mask is unlabelled."""
    with expecting(path, "the table of classes"):
        rows = [line.split(None, 4) for line in read_text(path).strip().split("\n")[1:] if line.strip()]
        names = [class_name(row[4]) for row in rows]
        values = [whole(row[0]) for row in rows]
    files = MaskFiles(source.images_of(Role.PHOTOS), source.images_of(Role.MASKS), [])
    return read_files(source, "ade20k", files, ClassTable(path, ["unlabelled", *names], [0, *values]))
