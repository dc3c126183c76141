"""Predicted labels as the files of a predictions folder: tables, masks, COCO and overlays."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import tifffile
from PIL import Image

from foveal.base.files import encoded
from foveal.base.text import write_table
from foveal.datasets.formats.coco_writer import annotation_of, write_coco
from foveal.datasets.parsing.class_table import as_lines
from foveal.labels.labels import BACKGROUND, Labels
from foveal.labels.palette import palette, with_palette
from foveal.predict.object_table import OBJECTS, ObjectRow, write_objects
from foveal.predict.output_folder import Input, Layout, OutputFolder, Rows, write_list
from foveal.predict.strips import ROWS, StreamedLabels, Strip
from foveal.report import drawing

Outputs = tuple[Any, Mapping[str, bytes | Path]]
"""An image's row for the shared tables, as JSON values, and the content of each of its own files."""

MASK = "masks/{}.png"
PROBABILITIES = "probabilities/{}.tif"
_PROBABILITY_STEPS = 4096
"""Probabilities are rounded to one part in this many, so that their files compress."""
_PIXELS_PER_CAPTION = 10_000
"""A caption covers about 1,000 pixels, so with this much room for each they hide a tenth of the image at most."""
_CAPTIONS_ALLOWED = (5, 80)
"""Any image may have a few captions. In a large one the letters grow with the image, so no more of them fit."""


class Writer(Protocol):
    def layout(self) -> Layout:
        """The files that it writes, besides overlays."""

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs: ...

    def overlay(self, image: Image.Image, labels: Labels) -> Image.Image: ...


def ranked_classes(labels: Labels, classes: list[str]) -> list[tuple[str, float]]:
    """Each class with its probability, likeliest first."""
    assert labels.classes is not None
    return sorted(zip(classes, labels.classes.tolist(), strict=True), key=lambda pair: -pair[1])


def areas_in(classes: np.ndarray, count: int) -> np.ndarray:
    """The pixels [count] of each class in a map. It goes row by row, as counting takes eight bytes a pixel."""
    return np.sum([np.bincount(row, minlength=count)[:count] for row in classes], axis=0)


def rounded(probabilities: np.ndarray) -> np.ndarray:
    return np.rint(probabilities * _PROBABILITY_STEPS) / _PROBABILITY_STEPS


@dataclass(frozen=True)
class ClassWriter:
    classes: list[str]

    def layout(self) -> Layout:
        tables = {"predictions.csv": self._write_csv, "predictions.json": write_list}
        return Layout(tables=tables, legend=sorted(self.classes))

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        top = [{"label": name, "confidence": chance} for name, chance in ranked_classes(labels, self.classes)[:5]]
        return {"path": str(image.absolute), **top[0], "top5": top}, {}

    def overlay(self, image: Image.Image, labels: Labels) -> Image.Image:
        name, chance = ranked_classes(labels, self.classes)[0]
        return drawing.captioned(image, f"{name} {chance:.0%}")

    @staticmethod
    def _write_csv(file: BinaryIO, rows: Rows) -> None:
        cells = ((row["path"], row["label"], f"{row['confidence']:.6f}") for row in rows())
        write_table(file, ("path", "label", "confidence"), cells)


@dataclass(frozen=True)
class MaskWriter:
    classes: list[str]
    has_probabilities: bool = False

    def layout(self) -> Layout:
        tables = {"classes.txt": self._write_classes, "masks.csv": self._write_index, "areas.csv": self._write_areas}
        return Layout([MASK] + [PROBABILITIES] * self.has_probabilities, tables, self.classes)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        files: dict[str, bytes | Path] = {MASK: self.png(labels)}
        if self.has_probabilities:
            files[PROBABILITIES] = folder.scratch()
            self._write_probabilities(files[PROBABILITIES], labels)
        areas = areas_in(labels.class_map, len(self.classes))
        return [str(image.absolute), folder.name(image, MASK), areas.tolist()], files

    def png(self, labels: Labels) -> bytes:
        with_palette(labels.class_map, self.classes[0] == BACKGROUND).save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    def overlay(self, image: Image.Image, labels: Labels) -> Image.Image:
        classes = labels.preview if isinstance(labels, StreamedLabels) else labels.class_map
        return drawing.overlay(image, classes, self.classes)

    def _write_probabilities(self, path: Any, labels: Labels) -> None:
        """One band for each class."""
        planes = map(rounded, Strip.whole(labels).probabilities())
        blocks = (
            plane[top : top + ROWS, left : left + ROWS]
            for plane in planes
            for top in range(0, labels.size[1], ROWS)
            for left in range(0, labels.size[0], ROWS)
        )
        shape = len(self.classes), *labels.size[::-1]
        bands: Any = {
            "photometric": "minisblack",
            "planarconfig": "separate",
            "tile": (ROWS, ROWS),
            "compression": "zlib",
        }
        tifffile.imwrite(path, blocks, shape=shape, dtype=np.float32, **bands)

    def _write_areas(self, file: BinaryIO, rows: Rows) -> None:
        cells = ((path, *pair) for path, _, areas in rows() for pair in zip(self.classes, areas, strict=True))
        write_table(file, ("path", "label", "pixels"), cells)

    def _write_classes(self, file: BinaryIO, _: Rows) -> None:
        file.write(encoded(as_lines(self.classes)))

    @staticmethod
    def _write_index(file: BinaryIO, rows: Rows) -> None:
        write_table(file, ("path", "mask"), (row[:2] for row in rows()))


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

    def overlay(self, image: Image.Image, labels: Labels) -> Image.Image:
        objects = labels.objects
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
