"""What label files hold beyond the annotator's objects, kept at an import for an export in the same format."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from foveal.annotate.objects import Fields
from foveal.datasets.boxed import Boxed
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Header, Original
from foveal.datasets.formats import annotated, coco, labelme, voc_xml, yolo
from foveal.datasets.parsing.drawn import Drawing, is_class
from foveal.labels.labels import VOID


class Originals:
    def __init__(self, labelled: LabelledSet, task: str, ids: dict[int, int]) -> None:
        """`ids` has the store's id for the index of each class."""
        self._task = task
        self._ids = ids
        self._by_name = {labelled.classes[at]: number for at, number in ids.items() if at != VOID}
        self._with_classes = functools.cache(self._header_with_classes)
        readers: dict[str, Callable[[Path], dict[str, Original]]] = {
            "coco": functools.cache(coco.originals),
            "labelme": labelme.originals,
            "voc": voc_xml.originals,
        }
        if labelled.format == "yolo" and task == "detect":  # a line with a polygon has nothing else
            readers["yolo"] = functools.partial(yolo.originals, header=yolo.header_of(labelled.root))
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
        boxes = [each["box"] for each in sources.values() if self._task == "detect"]
        return dataclasses.replace(original, editable=list(sources), boxes=boxes)

    def of_rows(self, rows: Original) -> Original:
        """An image's rows of a table. Those that have a label are editable."""
        editable = [at for at, entry in enumerate(rows.entries) if entry["labels"]]
        return Original(self._with_classes(rows.header), {}, rows.entries, editable)

    def _header_with_classes(self, header: Header) -> Header:
        if header.format != "coco":
            return dataclasses.replace(header, classes=self._by_name)
        names = coco.category_names(header.fields.get("categories", []))
        classes = {str(number): self._by_name[name] for number, name in names.items() if name in self._by_name}
        return dataclasses.replace(header, classes=classes)
