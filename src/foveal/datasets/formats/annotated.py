"""The labels of `foveal annotate`: the accepted objects of the done images, and the images imported as empty."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import UsageError, counted
from foveal.datasets import LabelOptions, Need
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing import drawn
from foveal.datasets.parsing.drawn import IGNORE, Drawing, Shape
from foveal.datasets.parsing.pairing import NO_IMAGE
from foveal.datasets.parsing.source import Source
from foveal.datasets.store import Store, StoredLabels
from foveal.labels.labels import Objects
from foveal.labels.masks import Size
from foveal.labels.polygons import clipped

FORMAT = "foveal"
UNLABELLED = -1
"""The class of an imported region that no one labelled."""


def read(store: Store, only_done: bool = True, to: str | None = None, need: Need = Need.MASKS) -> LabelledSet:
    """Read the store. For an export in the format `to`, labels imported from that format bring their originals."""
    by_name = store.all_labels(only_done)
    source = Source(store.images, [], LabelOptions(), need=need)
    if not by_name:
        wanted = "that is marked done. Mark each finished one with M" if only_done else "with an accepted object"
        raise UsageError(f"{store.path} has no image {wanted} in foveal annotate.")
    imported = store.originals() if to else {}
    originals = {name: each for name, each in imported.items() if each.header.format == to}
    if others := sorted({imported[name].header.format for name in (by_name.keys() & imported) - originals.keys()}):
        source.note(f"Ids, fields and shapes that came from {' and '.join(others)} are kept only in that format.")
    if backgrounds := store.backgrounds():
        source.note(
            f"Kept as background, since they were imported with no object: {counted(len(backgrounds), 'image')}."
        )
    by_name |= dict.fromkeys(backgrounds, StoredLabels())
    # An image with nothing to edit, such as one with only boxes, leaves as it came until someone labels it.
    started = {name: mark for name, mark in store.marks().items() if mark["accepted"]}
    uneditable = {name for name, each in originals.items() if not each.editable}
    by_name |= dict.fromkeys(uneditable - by_name.keys() - started.keys(), StoredLabels())
    names = {each["id"]: each["name"] for each in store.classes()}
    used = {each["class"] for stored in by_name.values() for each in stored.objects}
    # The class that a new folder starts with is left out unless someone used it.
    ids = {name: at for at, name in names.items() if at in used or name != "object" or not used}
    pairs = []
    splits = store.splits()
    for name, stored in sorted(by_name.items()):
        if (path := source.root / name).is_file():
            accepted = [each for each in stored.objects if each["accepted"]]
            shapes = [_shape_of(each, names.get(each["class"], IGNORE), stored.size) for each in accepted]
            size = stored.size if stored.revision else None
            drawing = Drawing(store.path, shapes, size, split=splits.get(name), original=originals.get(name))
            pairs.append((path, drawing))
        else:
            source.warn(NO_IMAGE, str(path))
    if only_done and (waiting := sum(not mark["done"] for mark in started.values())):
        source.note(f"Left out, as not marked done: {counted(waiting, 'image')} with accepted objects.")
    if pending := sum(not each["accepted"] for stored in by_name.values() for each in stored.objects):
        source.note(f"Left out, as not accepted: {counted(pending, 'suggested object')}.")
    return source.require_images(drawn.labelled_set(source, FORMAT, pairs, ids))


def read_file(path: Path, to: str | None = None, need: Need = Need.MASKS) -> LabelledSet:
    with contextlib.closing(Store(path)) as store:
        return read(store, to=to, need=need)


def objects_of(store: Store, item: dict[str, Any], labelled: Size, displayed: Size) -> Objects:
    """One stored object, whatever its class, or none if it covers no pixel. The image must have kept its size."""
    shapes = [_shape_of(item, "object", labelled)]
    drawing = Drawing(store.path, shapes, labelled, class_ids={"object": 1}, fills=True)
    return drawing(displayed).objects


def _shape_of(item: dict[str, Any], label: str, size: Size) -> Shape:
    """Parse a stored object. Its outline ends at the image's edge, unless it was imported and never edited."""
    rings = [] if "mask" in item else [np.array(part, float) for part in item["parts"]]
    if item.get("source") != "import" or item.get("edits"):
        rings = clipped(rings, size) or rings
    entries = tuple(item.get("entries", ()))
    return Shape(label, rings, rle=item.get("mask"), crowd=item.get("crowd", False), entries=entries)
