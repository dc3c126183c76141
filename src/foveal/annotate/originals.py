"""What label files hold beyond the annotator's objects, kept at an import for an export in the same format."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from foveal.annotate.objects import Fields, PointIds
from foveal.datasets import BOXED
from foveal.datasets.boxed import Boxed
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Header, Original
from foveal.datasets.formats import annotated, coco, deeplabcut, dota, labelme, voc_xml, yolo
from foveal.datasets.parsing.drawn import Drawing, is_class
from foveal.datasets.store import KINDS
from foveal.labels.labels import VOID


class Originals:
    def __init__(self, labelled: LabelledSet, task: str, ids: dict[int, int], point_ids: PointIds) -> None:
        """`ids` has the store's id for the index of each class."""
        self._task = task
        self._ids = ids
        self._has_boxes = KINDS[task].need in BOXED
        self._points = {
            str(ids[at]): dict(zip(map(str, point_ids[ids[at]]), skeleton.names, strict=True))
            for at, skeleton in labelled.skeletons.items()
            if ids.get(at) in point_ids
        }
        self._by_name = {labelled.classes[at]: number for at, number in ids.items() if at != VOID}
        self._with_classes = functools.cache(self._header_with_classes)
        readers: dict[str, Callable[[Path], dict[str, Original]]] = {
            "coco": functools.cache(coco.originals),
            "dota": dota.originals,
            "labelme": labelme.originals,
            "voc": voc_xml.originals,
        }
        if labelled.format == "yolo" and self._has_boxes:  # a line with a polygon has nothing else
            readers["yolo"] = functools.partial(yolo.originals, header=yolo.header_of(labelled.root))
        if task == "keypoints":
            readers["deeplabcut"] = functools.cache(deeplabcut.originals)
        self._read = readers.get(labelled.format)

    def of_image(self, image: LabelledImage, objects: list[Fields]) -> Original | None:
        """An image's entries, with those that became its `objects` and what they became."""
        drawing = image.labels_for.read if isinstance(image.labels_for, Boxed) else image.labels_for
        if not self._read or not isinstance(drawing, Drawing):
            return None
        original = self._read(drawing.path)[drawing.key]
        original = dataclasses.replace(original, header=self._with_classes(original.header))
        if self._task == "segment":
            editable = [at for shape in drawing.shapes if is_class(shape.label) for at in shape.entries]
            digest = annotated.digest_of([each | {"class": self._ids[each["class"]]} for each in objects])
            return dataclasses.replace(original, editable=editable, digest=digest)
        sources = {at: each for each in objects for at in each.get("entries", ())}
        boxes = [_place_of(each) for each in sources.values() if self._has_boxes]
        return dataclasses.replace(original, editable=list(sources), boxes=boxes)

    def of_rows(self, rows: Original) -> Original:
        """An image's rows of a table. Those that have a label are editable."""
        editable = [at for at, entry in enumerate(rows.entries) if entry["labels"]]
        return Original(self._with_classes(rows.header), {}, rows.entries, editable)

    def _header_with_classes(self, header: Header) -> Header:
        header = dataclasses.replace(header, points=self._points)
        if header.format != "coco":
            return dataclasses.replace(header, classes=self._by_name)
        names = coco.category_names(header.fields.get("categories", []))
        classes = {str(number): self._by_name[name] for number, name in names.items() if name in self._by_name}
        return dataclasses.replace(header, classes=classes)


def _place_of(item: Fields) -> list[float]:
    return [*item["box"], item["angle"]] if "angle" in item else item["box"]
