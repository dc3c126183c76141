"""Predicted labels as the files of a predictions folder: tables, masks, COCO and overlays."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import Image

from foveal.base.files import encoded
from foveal.base.images import read_image
from foveal.base.text import write_table
from foveal.datasets.formats.coco_writer import annotation_of, write_coco
from foveal.datasets.parsing.class_table import as_lines
from foveal.labels.labels import BACKGROUND, Labels
from foveal.labels.palette import palette, with_palette
from foveal.predict.object_table import OBJECTS, ObjectRow, write_objects
from foveal.predict.output_folder import Input, Layout, OutputFolder, Rows, write_list
from foveal.report import drawing

Outputs = tuple[Any, dict[str, bytes]]
"""An image's row for the shared tables, as JSON values, and the content of each of its own files."""

_MASK = "masks/{}.png"
_CAPTIONED_SIDE = 512
_PIXELS_PER_CAPTION = 10_000
"""A caption covers about 1,000 pixels, so with this much room for each they hide a tenth of the image at most."""
_CAPTIONS_ALLOWED = (5, 80)
"""Any image may have a few captions. In a large one the letters grow with the image, so no more of them fit."""


class Writer(Protocol):
    def layout(self) -> Layout:
        """The files that it writes, besides overlays."""

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs: ...

    def overlay(self, path: Path, labels: Labels) -> Image.Image: ...


def ranked_classes(labels: Labels, classes: list[str]) -> list[tuple[str, float]]:
    """Each class with its probability, likeliest first."""
    assert labels.classes is not None
    return sorted(zip(classes, labels.classes.tolist(), strict=True), key=lambda pair: -pair[1])


@dataclass(frozen=True)
class ClassWriter:
    classes: list[str]

    def layout(self) -> Layout:
        tables = {"predictions.csv": self._write_csv, "predictions.json": write_list}
        return Layout(tables=tables, legend=sorted(self.classes))

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        top = [{"label": name, "confidence": chance} for name, chance in ranked_classes(labels, self.classes)[:5]]
        return {"path": str(image.absolute), **top[0], "top5": top}, {}

    def overlay(self, path: Path, labels: Labels) -> Image.Image:
        name, chance = ranked_classes(labels, self.classes)[0]
        return drawing.captioned(read_image(path, _CAPTIONED_SIDE), f"{name} {chance:.0%}")

    @staticmethod
    def _write_csv(file: BinaryIO, rows: Rows) -> None:
        cells = ((row["path"], row["label"], f"{row['confidence']:.6f}") for row in rows())
        write_table(file, ("path", "label", "confidence"), cells)


@dataclass(frozen=True)
class MaskWriter:
    classes: list[str]

    def layout(self) -> Layout:
        return Layout([_MASK], {"classes.txt": self._write_classes, "masks.csv": self._write_index}, self.classes)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        png = io.BytesIO()
        with_palette(labels.class_map, self.classes[0] == BACKGROUND).save(png, "PNG")
        return [str(image.absolute), folder.name(image, _MASK)], {_MASK: png.getvalue()}

    def overlay(self, path: Path, labels: Labels) -> Image.Image:
        return drawing.overlay(read_image(path, drawing.LARGEST), labels.class_map, self.classes)

    def _write_classes(self, file: BinaryIO, _: Rows) -> None:
        file.write(encoded(as_lines(self.classes)))

    @staticmethod
    def _write_index(file: BinaryIO, rows: Rows) -> None:
        write_table(file, ("path", "mask"), rows())


@dataclass(frozen=True)
class ObjectWriter:
    """Writes objects that have masks, or that have only boxes."""

    classes: list[str]
    category_ids: dict[int, int]
    """The id to write for the index of each class that has objects."""

    def layout(self) -> Layout:
        # The record keeps the rows under the first name, which is all that earlier versions wrote.
        tables = {"annotations.json": self._write_coco, OBJECTS: self._write_csv}
        return Layout(tables=tables, legend=self._categories)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        width, height = labels.size
        entry = {"file_name": image.absolute.as_posix(), "width": width, "height": height}
        annotations = [annotation_of(each, self.category_ids[each.class_id]) for each in labels.objects]
        return {"image": entry, "annotations": annotations}, {}

    def overlay(self, path: Path, labels: Labels) -> Image.Image:
        image, objects = read_image(path, drawing.LARGEST), labels.objects
        room = np.clip(image.width * image.height // _PIXELS_PER_CAPTION, *_CAPTIONS_ALLOWED)
        captioned = objects if len(objects) <= room else ()
        captions = [f"{self.classes[each.class_id]} {each.score:.2f}" for each in captioned]
        if objects.regions:
            return drawing.objects(image, objects.rles, captions)
        colours = palette(len(self.classes))[objects.class_id]
        return drawing.boxes(image, objects.xyxy * image.width / labels.size[0], colours, captions)

    @property
    def _categories(self) -> list[dict[str, Any]]:
        return [{"id": own, "name": self.classes[index]} for index, own in self.category_ids.items()]

    def _write_coco(self, file: BinaryIO, rows: Rows) -> None:
        write_coco(file, self._categories, ((row["image"], row["annotations"]) for row in rows()))

    def _write_csv(self, file: BinaryIO, rows: Rows) -> None:
        names = {each["id"]: each["name"] for each in self._categories}
        objects = (
            ObjectRow(row["image"]["file_name"], names[each["category_id"]], each["score"], each["bbox"], each["area"])
            for row in rows()
            for each in row["annotations"]
        )
        write_objects(file, objects)
