"""Cityscapes: label ids, instance ids or polygon files, read as the benchmark's 19 classes."""

import functools
import re
from pathlib import Path

import numpy as np

from foveal.base.folders import folded
from foveal.base.grouping import grouped
from foveal.datasets.dataset import LabelledImage, LabelledSet, require_size
from foveal.datasets.parsing import rasters
from foveal.datasets.parsing.documents import expecting, read_json, stated_size
from foveal.datasets.parsing.drawn import points
from foveal.datasets.parsing.legend import Legend
from foveal.datasets.parsing.pairing import NO_IMAGE, SHARED_STEM
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import VOID, Labels, Object, Objects
from foveal.labels.masks import Size

# The label id of each class, in the order of the train ids.
_LABEL_IDS = {
    "road": 7, "sidewalk": 8, "building": 11, "wall": 12, "fence": 13, "pole": 17, "traffic light": 19,
    "traffic sign": 20, "vegetation": 21, "terrain": 22, "sky": 23, "person": 24, "rider": 25, "car": 26,
    "truck": 27, "bus": 28, "train": 31, "motorcycle": 32, "bicycle": 33,
}  # fmt: skip
_CLASSES = list(_LABEL_IDS)
_INDEX = {label_id: index for index, label_id in enumerate(_LABEL_IDS.values())}
_THINGS = {index: label_id for label_id, index in _INDEX.items() if label_id >= _LABEL_IDS["person"]}
_LEGENDS = {
    "labelids": Legend(_CLASSES, dict.fromkeys([*range(34), 255], VOID) | _INDEX, advice="Label ids go up to 33."),
    "labeltrainids": Legend(_CLASSES, {255: VOID} | {i: i for i in range(19)}, advice="Train ids go up to 18."),
}
_LABEL_FILE = re.compile(r"(.+)_gt(fine|coarse)_(labelids|labeltrainids|instanceids|polygons)\.(png|json)")


def _read_labels(files: dict[str, Path], size: Size) -> Labels:
    """Read the label files of an image, which are given by the last word of their names."""
    labels = Labels(size)
    if "instanceids" in files:
        labels = _from_instance_ids(rasters.read_values(files["instanceids"], size))
    elif "polygons" in files:
        labels = _from_instance_ids(_draw(files["polygons"], size))
    for kind, legend in _LEGENDS.items():
        if kind in files:
            return Labels(size, objects=labels.objects, pixels=legend.read(files[kind], size))
    return labels


def _from_instance_ids(ids: np.ndarray) -> Labels:
    """Read ids [H, W], each 1000 times a label id plus an object's number. A bare label id of a thing is a crowd."""
    regions = masks.from_ids(ids)
    indices = [_INDEX.get(value // 1000 or value, VOID) for value in regions]
    objects = [
        Object.of_rle(index, rle, crowd=value < 1000)
        for index, (value, rle) in zip(indices, regions.items(), strict=True)
        if index in _THINGS
    ]
    size = ids.shape[1], ids.shape[0]
    semantic = masks.paint(list(regions.values()), indices, size)
    return Labels(size, objects=Objects.of(objects), pixels=semantic.astype(np.int16))


def _draw(path: Path, size: Size) -> np.ndarray:
    """The instance ids of a polygon file, whose polygons are listed from back to front."""
    content = read_json(path)
    regions = []
    ids: list[int] = []
    with expecting(path, "the list of polygons"):
        require_size(path, stated_size(content.get("imgWidth"), content.get("imgHeight")) or size, size)
        for entry in content["objects"]:
            name = entry["label"]
            polygon = points(entry["polygon"])
            if entry.get("deleted") or name == "license plate" or len(polygon) < 3:  # a plate is part of its car
                continue
            label_id = _LABEL_IDS.get(name, 0)
            if label_id in _THINGS.values():
                ids.append(label_id * 1000 + sum(value // 1000 == label_id for value in ids))
            else:
                group = _LABEL_IDS.get(name.removesuffix("group"), 0)
                ids.append(label_id or (group if group in _THINGS.values() else 0))
            regions.append(masks.from_polygons([polygon + 0.5], size))  # its vertices are pixel centres
    return masks.paint(regions, ids, size)


def find(source: Source) -> list[Path]:
    return [path for path in source.files if _LABEL_FILE.fullmatch(path.name.lower())]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    labels: dict[str, dict[str, dict[str, Path]]] = {}
    for path in paths:
        frame, quality, kind, _ = _LABEL_FILE.findall(folded(path.name))[0]
        labels.setdefault(frame, {}).setdefault(quality, {})[kind] = path
    photos = [path for path in source.images if not re.search("_gt(fine|coarse)_", path.name.lower())]
    by_frame = grouped(photos, lambda path: folded(path.stem).removesuffix("_leftimg8bit"))

    chosen = {frame: found.get("fine") or found["coarse"] for frame, found in labels.items()}
    with_objects = {frame for frame, files in chosen.items() if files.keys() & {"instanceids", "polygons"}}
    images = []
    for frame, files in chosen.items():
        found = by_frame.get(frame, [])
        if len(found) != 1:
            source.warn(SHARED_STEM if found else NO_IMAGE, *(found or files.values()))
        elif with_objects and frame not in with_objects:
            source.warn("Images that lack the instance ids or polygons that others have are skipped", *found)
        else:
            split = source.split(found[0]) or source.split(next(iter(files.values())))
            reader = functools.partial(_read_labels, files)
            images.append(LabelledImage(source.name(found[0]), split, (*found, *files.values()), reader))
    source.note("The labels are read as the 19 classes of the Cityscapes benchmark; all others are void.")
    return source.finish("cityscapes", list(_CLASSES), dict(_THINGS) if with_objects else {}, images, photos)
