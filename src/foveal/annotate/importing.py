"""Labels in any format that foveal reads, as sheets that can be edited."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from foveal.annotate.album import Album
from foveal.annotate.classes import colour_of
from foveal.data.formats import read_labelled
from foveal.data.formats.annotated import UNLABELLED
from foveal.data.formats.export import covered
from foveal.data.formats.pairing import folded, grouped
from foveal.data.labels import VOID, LabelledSet, Labels, Object
from foveal.data.store import Sheet, Store
from foveal.errors import UsageError, counted, some
from foveal.geometry import masks, polygons
from foveal.report.reporter import Reporter


def read_for(album: Album, source: Path) -> LabelledSet:
    return read_labelled(source, images=[album.root / name for name in album.names])


def import_labels(labelled: LabelledSet, album: Album, store: Store, review: bool, reporter: Reporter) -> None:
    """All or nothing. An image that has a sheet keeps it."""
    reporter.tell(labelled.findings)
    by_path = {album.root / name: name for name in album.names}
    by_name, taken = grouped(by_path, lambda path: folded(path.name)), store.marks()
    found, strangers, failures = {}, [], {}
    with reporter.activity("importing", len(labelled.images)) as advance:
        for image in labelled.images:
            path = image.files[0]
            namesakes = [path] if path in by_path else by_name.get(folded(path.name), [])  # an export holds copies
            if len(namesakes) != 1:
                strangers.append(image.name)
            elif (name := by_path[namesakes[0]]) not in taken:
                try:
                    size = album.size(name)
                    found[name] = size, _objects(labelled, image.labels_for(size))
                except UsageError as error:
                    failures[name] = error
            advance(1)
    if len(strangers) == len(labelled.images):
        raise UsageError(f"The labels in {labelled.root} are of other images than {album.root} has: {some(strangers)}.")

    review = review or any("score" in each for _, objects in found.values() for each in objects)
    with store.transaction():
        ids = _class_ids(labelled, store) | {UNLABELLED: UNLABELLED}
        for name, (size, objects) in found.items():
            objects = [each | {"class": ids[each["class"]], "accepted": not review} for each in objects]
            store.save(name, Sheet(objects, not review, size))
    if strangers:
        reporter.warn(f"Labels of images that are not in {album.root} are skipped: {some(strangers)}.")
    if failures:
        reporter.warn(f"The labels of {some(failures)} are skipped. {next(iter(failures.values()))}")
    if found:
        objects, status = sum(len(each) for _, each in found.values()), "to accept" if review else "marked done"
        reporter.note(f"Imported {counted(objects, 'object')} in {counted(len(found), 'image')}, {status}.")


def _class_ids(labelled: LabelledSet, store: Store) -> dict[int, int]:
    """The store's id for each class's index. A new class keeps the user's own id if that is free."""
    ids = {}
    for index, own in labelled.object_ids.items():
        known, name = {each["name"]: each["id"] for each in store.classes()}, labelled.classes[index]
        if name not in known:
            known[name] = own if own >= 0 and own not in known.values() else max([0, *known.values()]) + 1
            store.put_class(known[name], name, colour_of(len(known) - 1))
        ids[index] = known[name]
    return ids


def _objects(labelled: LabelledSet, labels: Labels) -> list[dict[str, Any]]:
    size, objects = labels.semantic.shape[::-1], list(labels.objects)
    rest = np.where(covered(objects, size), VOID - 1, labels.semantic)  # regions of a class, and void ones
    objects += [
        Object(index, rle, crowd=index == VOID)
        for index, rle in masks.from_ids(rest).items()
        if index == VOID or index in labelled.object_ids
    ]
    return [{"id": f"imported-{at}", "source": "import", **_fields(each)} for at, each in enumerate(objects)]


def _fields(item: Object) -> dict[str, Any]:
    fields: dict[str, Any] = {"class": item.category, "parts": [p.tolist() for p in item.polygons or _traced(item.rle)]}
    optional = {"mask": None if item.polygons else item.rle, "score": item.score, "crowd": item.crowd or None}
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
