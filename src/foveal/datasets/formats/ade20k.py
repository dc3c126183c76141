"""ADE20K: the full release with its objects, and the scene parsing benchmark of 150 classes."""

import functools
import re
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
_MASK = re.compile(r"(ade_.*)_seg\.png", re.IGNORECASE)


def find(source: Source) -> list[Path]:
    """The benchmark's table of classes, or the `_seg.png` files that have a description beside them."""
    return [path for path in source.files if path.name.lower() == _BENCHMARK_TABLE] or list(_descriptions(source))


def _descriptions(source: Source) -> dict[Path, Path]:
    """The JSON file of each mask that has one."""
    by_name = {path.with_suffix(""): path for path in source.label_files({".json"})}
    named = {mask: mask.with_name(match[1]) for mask in source.images if (match := _MASK.fullmatch(mask.name))}
    return {mask: by_name[name] for mask, name in named.items() if name in by_name}


def read(source: Source, paths: list[Path]) -> LabelledSet:
    if paths[0].name.lower() == _BENCHMARK_TABLE:
        return _read_benchmark(source, paths[0])
    photos = [path for path in source.images if path.suffix.lower() != ".png"]
    pairs = pair_by_name(source, photos, paths)
    descriptions = _descriptions(source)

    names: dict[int, str] = {}
    for mask in pairs.values():
        with expecting(descriptions[mask], "the list of objects"):
            for entry in read_json(descriptions[mask])["annotation"]["object"]:
                if whole(entry["parts"]["part_level"]) == 0:
                    names[whole(entry["name_ndx"])] = class_name(entry["name"])
    indices = {number: index for index, number in enumerate(sorted(names))}
    images = []
    for photo, mask in pairs.items():
        reader = functools.partial(_read_labels, mask, indices)
        images.append(LabelledImage(source.name(photo), source.split(photo), (photo, mask, descriptions[mask]), reader))
    source.note("Whole objects are read, and their parts are not. Pixels of no object are void.")
    category_ids = {index: number for number, index in indices.items()}
    return source.finish("ade20k", [names[number] for number in indices], category_ids, images, photos)


def _read_labels(path: Path, indices: dict[int, int], size: Size) -> Labels:
    """Read a mask. `indices` has the class index of each of ADE20K's name numbers."""
    objects = []
    for code, rle in masks.from_ids(rasters.read_values(path, size, by_colour=True)).items():
        # Red and green give the class. Blue tells the objects apart, so each colour is one object.
        red, green, _ = rasters.channels(code)
        if number := red // 10 * 256 + green:
            if number not in indices:
                raise UnknownValue(
                    f"{path} has the class number {number}, which no JSON file names. Unpack the data again."
                )
            objects.append(Object.of_rle(indices[number], rle))
    semantic = masks.paint([each.rle for each in objects], [each.class_id for each in objects], size, VOID)
    return Labels(size, objects=Objects.of(objects), pixels=semantic.astype(np.int16))


def _read_benchmark(source: Source, path: Path) -> LabelledSet:
    """Read the benchmark. Its table has the columns Idx, Ratio, Train, Val and Name. 0 in a mask is unlabelled."""
    with expecting(path, "the table of classes"):
        rows = [line.split(None, 4) for line in read_text(path).strip().split("\n")[1:] if line.strip()]
        names = [class_name(row[4]) for row in rows]
        values = [whole(row[0]) for row in rows]
    files = MaskFiles(source.images_of(Role.PHOTOS), source.images_of(Role.MASKS), [])
    return read_files(source, "ade20k", files, ClassTable(path, ["unlabelled", *names], [0, *values]))
