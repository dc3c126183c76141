"""Labels in any format that foveal reads, as sheets that can be edited."""

import filecmp
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from foveal.annotate.album import Album
from foveal.annotate.classes import colour_of
from foveal.data.formats import read_labelled
from foveal.data.formats.annotated import UNLABELLED
from foveal.data.formats.export import covered
from foveal.data.formats.pairing import folded
from foveal.data.labels import VOID, LabelledImage, LabelledSet, Labels, Object
from foveal.data.store import Sheet, Store
from foveal.errors import UsageError, counted, some
from foveal.geometry import masks, polygons
from foveal.grouping import grouped
from foveal.report.reporter import Reporter
from foveal.tasks.outputs import is_prediction


def read_for(album: Album, source: Path) -> LabelledSet:
    return read_labelled(source, images=[album.root / name for name in album.names])


def import_labels(labelled: LabelledSet, album: Album, store: Store, review: bool, reporter: Reporter) -> None:
    """All or nothing. What someone has worked on is never replaced."""
    reporter.tell(labelled.findings)
    names, found, strangers, failures = _Names(album), {}, [], {}
    with reporter.activity("importing", len(labelled.images)) as advance:
        for image in labelled.images:
            try:
                if name := names.of(image):
                    size = album.size(name)
                    found[name] = size, _objects(labelled, image.labels_for(size))
                else:
                    strangers.append(image.name)
            except UsageError as error:
                failures[image.name] = error
            advance(1)
    if len(strangers) == len(labelled.images):
        raise UsageError(f"The labels in {labelled.root} are of other images than {album.root} has: {some(strangers)}.")

    review = review or any("score" in each for _, objects in found.values() for each in objects)
    review = review or any(is_prediction(path) for path in {image.files[-1] for image in labelled.images})
    with store.transaction():
        old = {name: store.sheet(name) for name in found}
        # An image with no objects may be one that nobody has got to, so it stays to do.
        fresh = {name: new for name, new in found.items() if _is_untouched(old[name]) and (new[1] or old[name].objects)}
        used = {each["class"] for _, objects in fresh.values() for each in objects}
        ids = _class_ids(labelled, store, used) | {UNLABELLED: UNLABELLED}
        for name, (size, objects) in fresh.items():
            status = {"accepted": False, "batch": old[name].revision + 1} if review else {"accepted": True}
            objects = [each | {"class": ids[each["class"]], **status} for each in objects]
            store.save(name, Sheet(objects, bool(objects) and not review, size, old[name].revision))
    if strangers:
        reporter.warn(f"Labels of images that are not in {album.root} are skipped: {some(strangers)}.")
    if failures:
        reporter.warn(f"The labels of {some(failures)} are skipped. {next(iter(failures.values()))}")
    count, how = sum(len(objects) for _, objects in fresh.values()), "to accept" if review else "marked done"
    kept = sum(not _is_untouched(sheet) for sheet in old.values())
    spared = f" {counted(kept, 'image')} with labels here already stay as they are." if kept else ""
    reporter.note(f"Imported {counted(count, 'object')} in {counted(len(fresh), 'image')}, {how}.{spared}")


class _Names:
    """Finds a labelled image in the album: the file itself, or a copy of it, as an export holds."""

    def __init__(self, album: Album) -> None:
        self._by_path = {album.root / name: name for name in album.names}
        self._by_name = grouped(self._by_path, lambda path: folded(path.name))

    def of(self, image: LabelledImage) -> str | None:
        if name := self._by_path.get(image.files[0]):
            return name
        namesakes = self._by_name.get(folded(image.files[0].name), [])
        copies = [path for path in namesakes if path.is_file() and filecmp.cmp(path, image.files[0], shallow=False)]
        return self._by_path[copies[0]] if len(copies) == 1 else None


def _is_untouched(sheet: Sheet) -> bool:
    """Never saved, or just as an import of suggestions left it. Newer suggestions may replace those."""
    return sheet.revision == 0 or all(each.get("batch") == sheet.revision for each in sheet.objects or [{}])


def _class_ids(labelled: LabelledSet, store: Store, used: set[int]) -> dict[int, int]:
    """The store's id for each class's index. A new class keeps the user's own id if that is free."""
    ids, is_first = {}, not store.classes()
    for index, own in labelled.object_ids.items():
        known, name = {each["name"]: each["id"] for each in store.classes()}, labelled.classes[index]
        if name not in known and (is_first or index in used):
            known[name] = own if own >= 0 and own not in known.values() else max([0, *known.values()]) + 1
            store.put_class(known[name], name, colour_of(len(known) - 1))
        ids[index] = known.get(name, UNLABELLED)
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
