"""The labels of `foveal annotate`: the accepted objects of the done images, and the images imported as empty."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError, counted, some
from foveal.datasets import BOXED, LabelOptions, Need
from foveal.datasets.classified import Item, classified_set
from foveal.datasets.dataset import LabelledImage, LabelledSet, require_size
from foveal.datasets.export import Original
from foveal.datasets.parsing import drawn, layout, rasters
from foveal.datasets.parsing.drawn import IGNORE, Drawing, Shape
from foveal.datasets.parsing.keypoints import NO_KEYPOINT, box_around
from foveal.datasets.parsing.pairing import NO_IMAGE
from foveal.datasets.parsing.source import Source
from foveal.datasets.store import KINDS, PLACEHOLDER, Store, StoredLabels
from foveal.datasets.stored_skeletons import StoredSkeleton
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, VOID, Labels, Objects
from foveal.labels.masks import Rle, Size
from foveal.labels.polygons import clipped

FORMAT = "foveal"
UNLABELLED = -1
"""The class of an imported region that no one labelled."""
LEGEND = "legend"
"""The setting that lists the classes of imported masks in their order, each with its value in a mask.

A class is its id, `BACKGROUND` or `UNLABELLED`. If the list has no background, unpainted pixels are unlabelled.
"""
MULTI_LABEL = "multi_label"
"""The setting that is true if the imported labels allow an image any number of classes."""
IMPORTED_FORMAT = "imported_format"
"""The setting that names the format which labels last came from."""
_WITH_UNKEPT_FIELDS = {
    "csv": "a table of boxes",
    "cvat": "CVAT",
    "geojson": "GeoJSON",
    "label-studio": "Label Studio",
    "via": "VIA",
}
"""The formats of regions that may hold more than classes and shapes, and of which no `Original` is stored."""
_ALSO_SERVES = {
    Need.PIXELS: (Need.MASKS, Need.BOXES),
    Need.MASKS: (Need.PIXELS, Need.BOXES),
    Need.KEYPOINTS: (Need.BOXES,),
}
"""The other needs that each kind of label can meet."""


class _Sheet(NamedTuple):
    """An image that is read, with only its accepted objects."""

    path: Path
    objects: list[dict[str, Any]]
    size: Size | None
    split: str | None
    original: Original | None


def read(store: Store, only_done: bool = True, to: str | None = None, need: Need | None = None) -> LabelledSet:
    """Read the store. For an export in the format `to`, labels imported from that format bring their originals."""
    _require_suited(store, need)
    source = Source(store.images, [], LabelOptions(), need=need if need in BOXED else KINDS[store.task].need)
    sheets = _sheets(store, source, only_done, to)
    if store.task == "classify":
        return source.require_images(_classified(store, source, sheets, to is not None))
    if store.task == "segment" and to in (None, "masks"):
        return source.require_images(_painted(store, source, sheets))
    return source.require_images(_drawn(store, source, sheets))


def read_file(path: Path, need: Need | None = None) -> LabelledSet:
    with contextlib.closing(Store(path)) as store:
        return read(store, need=need)


def _require_suited(store: Store, need: Need | None) -> None:
    kind = KINDS[store.task]
    if need not in (None, kind.need, *_ALSO_SERVES.get(kind.need, ())):
        wanted = next(each.name for each in KINDS.values() if each.need is need)
        raise UsageError(f"{store.path.parent} holds {kind.name}, and no {wanted}. Its task is `{store.task}`.")


def _sheets(store: Store, source: Source, only_done: bool, to: str | None) -> list[_Sheet]:
    by_name = store.all_labels(only_done)
    if not by_name:
        fix = "Give some their classes" if store.task == "classify" else "Mark each finished one with M"
        wanted = f"that is marked done. {fix}" if only_done else "with an accepted object"
        raise UsageError(f"{store.path} has no image {wanted} in foveal annotate.")
    imported = store.originals() if to else {}
    originals = {name: each for name, each in imported.items() if each.header.format == to}
    if others := sorted({imported[name].header.format for name in (by_name.keys() & imported) - originals.keys()}):
        source.note(f"Ids, fields and shapes that came from {' and '.join(others)} are kept only in that format.")
    if to and store.task != "classify" and (origin := _WITH_UNKEPT_FIELDS.get(store.get(IMPORTED_FORMAT))):
        source.note(f"Only classes and shapes came from {origin}. Any other columns or fields are not written.")
    if backgrounds := store.backgrounds():
        source.note(
            f"Kept as background, since they were imported with no object: {counted(len(backgrounds), 'image')}."
        )
    by_name = dict.fromkeys(backgrounds, StoredLabels()) | by_name
    # An image with nothing to edit, such as one with only boxes, leaves as it came until someone labels it.
    started = {name: mark for name, mark in store.marks().items() if mark["accepted"]}
    uneditable = {name for name, each in originals.items() if not each.editable}
    by_name |= dict.fromkeys(uneditable - by_name.keys() - started.keys(), StoredLabels())
    if only_done and (waiting := sum(not mark["done"] for mark in started.values())):
        source.note(f"Left out, as not marked done: {counted(waiting, 'image')} with accepted objects.")
    if unlabelled := originals.keys() - by_name.keys() - started.keys():
        left_out = counted(len(unlabelled), "imported image")
        source.note(f"Left out, as not marked done: {left_out} with no accepted label ({some(sorted(unlabelled))}).")
    if pending := sum(not each["accepted"] for stored in by_name.values() for each in stored.objects):
        source.note(f"Left out, as not accepted: {counted(pending, 'suggested object')}.")
    splits = store.splits() if to else store.training_splits()
    sheets = []
    for name, stored in sorted(by_name.items()):
        if (path := source.root / name).is_file():
            accepted = [each for each in stored.objects if each["accepted"]]
            size = stored.size if stored.revision else None
            sheets.append(_Sheet(path, accepted, size, splits.get(name), originals.get(name)))
        else:
            source.warn(NO_IMAGE, str(path))
    return sheets


def _class_names(store: Store, sheets: list[_Sheet]) -> dict[int, str]:
    """The name of each class by its id. The one that a folder starts with is left out unless someone used it."""
    used = {each["class"] for sheet in sheets for each in sheet.objects}
    names = {each["id"]: each["name"] for each in store.classes()}
    return {at: name for at, name in names.items() if at in used or name != PLACEHOLDER or not used}


@dataclass(frozen=True)
class WithOriginal:
    """Reads the classes of an image as `read` does, and knows the rows of a table that they were imported from."""

    read: Callable[[Size], Labels]
    original: Original | None

    def __call__(self, size: Size) -> Labels:
        return self.read(size)


def _classified(store: Store, source: Source, sheets: list[_Sheet], is_exported: bool) -> LabelledSet:
    """For training, a class that no image has is left out. An export has it, and the store's id of every class."""
    names = {each["id"]: each["name"] for each in store.classes()}
    labels = [tuple({names[each["class"]] for each in sheet.objects}) for sheet in sheets]
    is_multi_label = store.get(MULTI_LABEL, False) or any(len(own) > 1 for own in labels)
    items = {}
    for sheet, own in zip(sheets, labels, strict=True):
        # A folder such as `valid` may be named for its class.
        split = sheet.split or layout.split_of([at for at in source.folders(sheet.path) if at not in names.values()])
        if own or is_multi_label or sheet.original:
            # Only an image that nobody has labelled comes without its size.
            original = sheet.original and replace(sheet.original, image={"is_labelled": sheet.size is not None})
            items[Item.of(source.root, sheet.path, own, split)] = original
        else:
            source.warn("Images that are done and have no class are skipped", sheet.path)
    classes = list(names.values()) if is_exported else None
    found = classified_set(source.root, FORMAT, list(items), source.findings, is_multi_label, classes)
    images = [
        replace(image, labels_for=WithOriginal(image.labels_for, original))
        for image, original in zip(found.images, items.values(), strict=True)
    ]
    ids = dict(enumerate(names)) if is_exported else {}
    return replace(source.finish(FORMAT, found.classes, ids, images), multi_label=is_multi_label)


@dataclass(frozen=True)
class _Painting:
    """The class masks of an image, of which a later one covers an earlier. Called with its size, it gives a map."""

    path: Path
    size: Size | None
    rles: list[Rle]
    class_ids: list[int]
    ground: int
    """The class of unpainted pixels."""

    def __call__(self, size: Size) -> Labels:
        require_size(self.path, self.size or size, size)
        return Labels(size, pixels=masks.paint(self.rles, self.class_ids, size, self.ground).astype(np.int16))


def _painted(store: Store, source: Source, sheets: list[_Sheet]) -> LabelledSet:
    names: dict[int | str, str] = {BACKGROUND: BACKGROUND}
    names.update(_class_names(store, sheets).items())
    values = _mask_values(store, names)
    indices = {key: at for at, key in enumerate(key for key in values if key in names)}
    images = []
    for sheet in sheets:
        rles = [each["mask"] for each in sheet.objects]
        class_ids = [indices.get(each["class"], VOID) for each in sheet.objects]
        painting = _Painting(store.path, sheet.size, rles, class_ids, indices.get(BACKGROUND, VOID))
        split = sheet.split or source.split(sheet.path)
        images.append(LabelledImage(source.name(sheet.path), split, (sheet.path, store.path), painting))
    labelled = source.finish(FORMAT, [names[key] for key in indices], {}, images)
    by_index = {at: values[key] for key, at in (indices | {UNLABELLED: VOID}).items() if key in values}
    return replace(labelled, mask_values=by_index)


def _mask_values(store: Store, classes: Iterable[int | str]) -> dict[int | str, int]:
    """The `LEGEND`, followed by the classes that it lacks, each with the lowest value or grey that is free."""
    values = dict(store.get(LEGEND, [(BACKGROUND, 0)]))
    numbers: Iterable[int] = itertools.count(1)
    if any(map(rasters.is_colour, values.values())):
        numbers = (rasters.colour_code(*colour) for colour in itertools.product((128, 64, 192, 32, 160, 96), repeat=3))
    free = (number for number in numbers if number not in values.values() and number not in rasters.WHITES)
    return values | {key: next(free) for key in classes if key not in values and key != BACKGROUND}


def _drawn(store: Store, source: Source, sheets: list[_Sheet]) -> LabelledSet:
    names = _class_names(store, sheets)
    if KINDS[store.task].need in BOXED:
        source.box_file = store.path
    skeletons = {at: each for at, each in store.skeletons_in_use().items() if at in names}
    pairs = []
    for sheet in sheets:
        shapes = [
            _shape_of(each, names.get(each["class"], IGNORE), sheet.size or (0, 0), skeletons.get(each["class"]))
            for each in sheet.objects
        ]
        shapes = [shape for shape in shapes if shape.has_place]
        drawing = Drawing(store.path, shapes, sheet.size, split=sheet.split, original=sheet.original)
        pairs.append((sheet.path, _as_objects(store, source, sheet, drawing) if store.task == "segment" else drawing))
    by_name = {names[at]: each.skeleton for at, each in skeletons.items()}
    return drawn.labelled_set(source, FORMAT, pairs, {name: at for at, name in names.items()}, by_name)


def _as_objects(store: Store, source: Source, sheet: _Sheet, drawing: Drawing) -> Drawing:
    """Class masks for a format of objects. Until they are edited, the objects that were imported stand for them."""
    if sheet.original and sheet.original.digest == digest_of(sheet.objects):
        return replace(drawing, shapes=[], original=replace(sheet.original, editable=[]))
    if sheet.original and sheet.original.editable:
        source.warn("In painted images, one mask for each class replaces the imported objects and fields", sheet.path)
    shapes = [replace(shape, layer=at) for at, shape in enumerate(drawing.shapes)]
    if sheet.size and BACKGROUND not in _mask_values(store, ()):
        rles = [each["mask"] for each in sheet.objects]
        shapes.append(Shape(IGNORE, rle=masks.encode(masks.paint(rles, [0] * len(rles), sheet.size, 1))))
    return replace(drawing, shapes=shapes, original=sheet.original and replace(sheet.original, digest=""))


def digest_of(objects: list[dict[str, Any]]) -> str:
    """A digest that changes with the class masks of an image."""
    return short_digest(json.dumps(sorted((each["class"], each["mask"]["counts"]) for each in objects)).encode())


def objects_of(store: Store, item: dict[str, Any], labelled: Size, displayed: Size) -> Objects:
    """One stored object, whatever its class, or none if it covers no pixel. The image must have kept its size."""
    shapes = [_shape_of(item, "object", labelled)]
    drawing = Drawing(store.path, shapes, labelled, class_ids={"object": 1}, fills=True)
    return drawing(displayed).objects


def _shape_of(item: dict[str, Any], label: str, size: Size, skeleton: StoredSkeleton | None = None) -> Shape:
    """Parse a stored object. It ends at the image's edge, unless it is a turned box, or an outline as imported."""
    shape = Shape(label, rle=item.get("mask"), crowd=item.get("crowd", False), entries=tuple(item.get("entries", ())))
    if "parts" in item and not shape.rle:
        rings = [np.array(part, float) for part in item["parts"]]
        is_as_imported = item.get("source") == "import" and not item.get("edits")
        shape.polygons = rings if is_as_imported else clipped(rings, size) or rings
    elif item.get("angle"):
        shape.place_box(np.reshape(item["box"], (2, 2)).cumsum(axis=0, dtype=float), item["angle"])
    elif "box" in item and not shape.rle:
        corners = np.reshape(item["box"], (2, 2)).cumsum(axis=0, dtype=float).clip(0, size)
        shape.box = corners if (corners[1] > corners[0]).all() else None
    if skeleton:
        shape.keypoints = np.array([item["keypoints"].get(point, NO_KEYPOINT) for point in skeleton.points], float)
    if item.get("keypoints") and not shape.has_place:  # it has only points that its class has not, and is still there
        shape.box = box_around(np.array([*item["keypoints"].values()], float), size).reshape(2, 2)
    return shape
