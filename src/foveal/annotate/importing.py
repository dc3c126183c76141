"""Labels in any format that foveal reads, in the form that the annotator edits."""

import dataclasses
import filecmp
import functools
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from foveal.annotate.image_folder import ImageFolder
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import FileFinder
from foveal.base.images import read_file
from foveal.datasets.convert import upright
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Header, Original, covered
from foveal.datasets.formats import coco, labelme
from foveal.datasets.formats.annotated import UNLABELLED
from foveal.datasets.parsing.drawn import Drawing
from foveal.datasets.store import Store, StoredLabels
from foveal.labels import masks, polygons
from foveal.labels.labels import VOID, Labels, Object
from foveal.predict.output_folder import is_prediction
from foveal.report.reporter import Reporter

_ORIGINALS = {"coco": coco.originals, "labelme": labelme.originals}


@dataclasses.dataclass(frozen=True)
class _Imported:
    """The labels of an image of the folder. The class of each object is still an index of the labelled set."""

    image: LabelledImage
    size: tuple[int, int]
    objects: list[dict[str, Any]]


def import_labels(labelled: LabelledSet, photos: ImageFolder, store: Store, review: bool, reporter: Reporter) -> None:
    """Put the labels into the store, in one transaction. What someone has worked on is never replaced."""
    reporter.tell(labelled.findings)
    names = {photos.root / name: name for name in photos.names}
    finder = FileFinder(list(names))
    found = {}
    unmatched = []
    failures = {}
    with reporter.activity("importing", len(labelled.images)) as advance:
        for image in labelled.images:
            try:
                path = image.files[0]
                own = [path] if path in names else finder.find(str(path), functools.partial(_is_copy, path))
                if len(own) == 1:
                    name = names[own[0]]
                    size = photos.size(name)
                    found[name] = _Imported(image, size, _objects(labelled, image.labels_for(size)))
                else:
                    unmatched.append(image.name)
            except UsageError as error:
                failures[image.name] = error
            advance(1)
    if len(unmatched) == len(labelled.images):
        raise UsageError(
            f"The labels in {labelled.root} are of other images than {photos.root} has: {some(unmatched)}."
        )

    is_predicted = any("score" in each for new in found.values() for each in new.objects)
    is_predicted |= any(is_prediction(path) for path in {image.files[-1] for image in labelled.images})
    review = review or is_predicted
    with store.transaction():
        untouched = {name: new for name, new in found.items() if store.is_untouched(name)}
        # An image with no objects may be one that nobody has got to, so it stays to do. See `_backgrounds`.
        fresh = {name: new for name, new in untouched.items() if new.objects or store.labels(name).objects}
        used = {each["class"] for new in fresh.values() for each in new.objects}
        ids = _class_ids(labelled, store, used) | {UNLABELLED: UNLABELLED}
        for name, new in fresh.items():
            objects = [each | {"class": ids[each["class"]], "accepted": not review} for each in new.objects]
            if is_predicted or labelled.format not in _ORIGINALS:  # the store keeps no entries for them
                objects = [{key: value for key, value in each.items() if key != "entries"} for each in objects]
            stored = StoredLabels(objects, bool(objects) and not review, new.size, store.labels(name).revision)
            store.save(name, stored, untouched=not stored.done)
        if not is_predicted:
            store.put_originals(originals := _originals(labelled, untouched, ids))
            for name, new in found.items():
                if new.image.split:
                    store.put_split(name, new.image.split)
            for name in () if review else _backgrounds(found, originals, reporter):
                store.put_background(name)
    if unmatched:
        reporter.warn(f"Labels of images that are not in {photos.root} are skipped: {some(unmatched)}.")
    if failures:
        reporter.warn(f"The labels of {some(failures)} are skipped. {next(iter(failures.values()))}")
    count = sum(len(new.objects) for new in fresh.values())
    how = "to accept" if review else "marked done"
    kept = len(found) - len(untouched)
    spared = f" {counted(kept, 'image')} with labels here already stay as they are." if kept else ""
    reporter.note(f"Imported {counted(count, 'object')} in {counted(len(fresh), 'image')}, {how}.{spared}")


def _backgrounds(found: dict[str, _Imported], originals: dict[str, Original], reporter: Reporter) -> list[str]:
    """The images that the labels show to have no object. They train as they would from the label files.

    Tools list an image that nobody has labelled yet in the same way, so labels that leave most images empty are
    taken to be unfinished.
    """
    boxed = {name for name, each in originals.items() if each.entries}
    empty = [name for name, new in found.items() if not new.objects and name not in boxed]
    if 2 * len(empty) <= len(found):
        return empty
    reporter.note(f"{len(empty):,} of {len(found):,} images have no object yet, and train only once marked done.")
    return []


def _is_copy(copy: Path, photo: Path) -> bool:
    """Whether a file is a photo as an export holds it: with the same bytes, or saved upright."""
    if not photo.is_file():
        return False
    return filecmp.cmp(photo, copy, shallow=False) or upright(photo, read_file(photo)) == read_file(copy)


def _class_ids(labelled: LabelledSet, store: Store, used: set[int]) -> dict[int, int]:
    """The store's id for each class's index. A new class keeps the user's own id if that is free.

    A class is known by its former names too, since a model predicts the names that it was trained with.
    """
    ids = {}
    is_first = not store.classes()
    for index, own in labelled.object_ids.items():
        name = labelled.classes[index]
        if known := store.classes_once_named(name):
            ids[index] = own if own in known else known[0]
        elif is_first or index in used:
            number = own if own >= 0 and own not in store.class_ids() else None
            ids[index] = store.put_class(number, name)
    return ids


def _originals(labelled: LabelledSet, found: dict[str, _Imported], ids: dict[int, int]) -> dict[str, Original]:
    """What the label files say of each image, if their format has more than the annotator edits."""
    if labelled.format not in _ORIGINALS:
        return {}
    read = functools.cache(_ORIGINALS[labelled.format])
    by_name = {labelled.classes[at]: number for at, number in ids.items() if at != UNLABELLED}

    @functools.cache
    def with_classes(header: Header) -> Header:
        names = coco.category_names(header.fields.get("categories", []))
        classes = {str(number): by_name[name] for number, name in names.items() if name in by_name}
        return dataclasses.replace(header, classes=classes)

    originals = {}
    for name, new in found.items():
        drawing = new.image.labels_for
        assert isinstance(drawing, Drawing)
        original = read(drawing.path)[drawing.key]
        editable = [at for each in new.objects for at in each.get("entries", ())]
        originals[name] = dataclasses.replace(original, header=with_classes(original.header), editable=editable)
    return originals


def _objects(labelled: LabelledSet, labels: Labels) -> list[dict[str, Any]]:
    size = labels.size
    objects = list(labels.objects)
    # What is left: regions of a class, and void ones, which may lie over an object. A crowd is void by itself.
    crowded = covered([each for each in objects if each.crowd], size)
    is_taken = np.where(labels.class_map == VOID, crowded, covered(objects, size))
    objects += [
        Object.of_rle(index, rle, crowd=index == VOID)
        for index, rle in masks.from_ids(np.where(is_taken, VOID - 1, labels.class_map)).items()
        if index == VOID or index in labelled.object_ids
    ]
    return [{"id": f"imported-{at}", "source": "import", **_fields(each)} for at, each in enumerate(objects)]


def _fields(item: Object) -> dict[str, Any]:
    fields: dict[str, Any] = {"class": item.class_id, "parts": [p.tolist() for p in item.polygons or _traced(item.rle)]}
    optional: dict[str, Any] = {
        "mask": None if item.polygons else item.rle,
        "score": item.score,
        "crowd": item.crowd or None,
        "entries": list(item.entries) or None,
    }
    return fields | {name: value for name, value in optional.items() if value is not None}


def _traced(rle: masks.Rle) -> list[np.ndarray]:
    """A polygon for each part, within about a pixel of the mask, with holes reached by bridges."""
    patch, left, top = masks.patch(rle)
    count, numbers = cv2.connectedComponents(patch.astype(np.uint8))
    parts = []
    for number in range(1, count):
        rings = polygons.trace(numbers == number)
        thinned = [cv2.approxPolyDP(ring.astype(np.float32), 1.0, closed=True)[:, 0] for ring in rings]
        parts.append(polygons.bridge([new if len(new) > 2 else old for old, new in zip(rings, thinned, strict=True)]))
    return [part.astype(float) + np.array([left, top]) for part in parts]
