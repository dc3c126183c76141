"""The labels of `foveal annotate`: the accepted objects of the images that are marked done."""

from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.formats.pairing import NO_IMAGE
from foveal.data.formats.shapes import IGNORE, Categories, Drawing, Shape
from foveal.data.formats.source import Source
from foveal.data.labels import LabelledImage, LabelledSet, LabelOptions
from foveal.data.store import Store
from foveal.errors import UsageError, counted

UNLABELLED = -1
"""The class of an imported region that no one labelled."""


def read(store: Store, only_done: bool = True) -> LabelledSet:
    sheets, source = store.sheets(only_done), Source(store.images, [], LabelOptions())
    if not sheets:
        wanted = "that is marked done. Mark each finished one with M" if only_done else "with an accepted object"
        raise UsageError(f"{store.path} has no image {wanted} in foveal annotate.")
    names = {each["id"]: each["name"] for each in store.classes()}
    used = {each["class"] for sheet in sheets.values() for each in sheet.objects}
    # The class that a new folder starts with is left out unless someone used it.
    categories = Categories({name: at for at, name in names.items() if at in used or name != "object" or not used})
    images = []
    for name, sheet in sheets.items():
        if (path := source.root / name).is_file():
            shapes = [shape_of(each, names.get(each["class"], IGNORE)) for each in sheet.objects if each["accepted"]]
            drawing = Drawing(store.path, shapes, categories.indices, sheet.size)
            images.append(LabelledImage(name, source.split(path), (path, store.path), drawing))
        else:
            source.warn(NO_IMAGE, str(path))
    if waiting := sum(not mark["done"] and bool(mark["accepted"]) for mark in store.marks().values()) * only_done:
        source.note(f"Left out, as not marked done: {counted(waiting, 'image')} with accepted objects.")
    if pending := sum(not each["accepted"] for sheet in sheets.values() for each in sheet.objects):
        source.note(f"Left out, as not accepted: {counted(pending, 'suggested object')}.")
    return source.finish("foveal", categories.classes, categories.ids, images)


def read_file(path: Path) -> LabelledSet:
    store = Store(path)
    try:
        return read(store)
    finally:
        store.close()


def shape_of(item: dict[str, Any], label: str) -> Shape:
    """An imported mask stands, pixel for pixel, until its outline is edited."""
    polygons = [] if "mask" in item else [np.array(part, float) for part in item["parts"]]
    return Shape(label, polygons, rle=item.get("mask"), crowd=item.get("crowd", False))
