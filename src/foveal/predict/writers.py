"""Predicted labels as the files of a predictions folder: tables, masks, COCO and overlays."""

import io
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import tifffile
from PIL import Image

from foveal.base.files import encoded
from foveal.base.text import write_table
from foveal.datasets.formats.coco_writer import annotation_of, skeleton_fields, write_coco
from foveal.datasets.parsing.class_table import as_lines
from foveal.labels.labels import BACKGROUND, VISIBLE, Labels, Skeleton, joined
from foveal.labels.palette import palette, with_palette
from foveal.predict.object_table import (
    CORNER_HEADER,
    CORNERS,
    KEYPOINT_HEADER,
    KEYPOINTS,
    OBJECTS,
    ObjectRow,
    write_objects,
)
from foveal.predict.output_folder import Input, Layout, OutputFolder, Rows, write_list
from foveal.predict.strips import ROWS, StreamedLabels, Strip
from foveal.report import drawing

Outputs = tuple[Any, Mapping[str, bytes | Path]]
"""An image's row for the shared tables, as JSON values, and the content of each of its own files.

A frame of a video has no files, and its row is a dict, to which its `frame` and `seconds` are added.
"""

MASK = "masks/{}.png"
MASK_VIDEO = "masks/{}.mkv"
PROBABILITIES = "probabilities/{}.tif"
_PROBABILITY_STEPS = 4096
"""Probabilities are rounded to one part in this many, so that their files compress."""
_PIXELS_PER_CAPTION = 10_000
"""A caption covers about 1,000 pixels, so with this much room for each they hide a tenth of the image at most."""
_TRACK_COLOURS = palette(60)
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


def label_of(labels: Labels, classes: list[str]) -> str:
    """The predicted class's name. Several are joined, and none is an empty text."""
    return joined(classes[at] for at in labels.predicted_classes)


def areas_in(classes: np.ndarray, count: int) -> np.ndarray:
    """The pixels [count] of each class in a map. It goes row by row, as counting takes eight bytes a pixel."""
    return np.sum([np.bincount(row, minlength=count)[:count] for row in classes], axis=0)


def with_class(image: Image.Image, label: str, confidence: float, is_unfamiliar: bool) -> Image.Image:
    return drawing.captioned(image, f"{'unfamiliar: ' * is_unfamiliar}{label or 'no label'} {confidence:.0%}")


def _frame_columns(rows: Rows) -> tuple[str, ...]:
    """The columns that a table ends in if it has any frame of a video."""
    return ("frame", "seconds") if any("frame" in row for row in rows()) else ()


def rounded(probabilities: np.ndarray) -> np.ndarray:
    return np.rint(probabilities * _PROBABILITY_STEPS) / _PROBABILITY_STEPS


@dataclass(frozen=True)
class ClassWriter:
    classes: list[str]
    marks_unfamiliar: bool = False

    def layout(self) -> Layout:
        tables = {"predictions.csv": self._write_csv, "predictions.json": write_list}
        return Layout(tables=tables, legend=sorted(self.classes))

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        top = [{"label": name, "confidence": chance} for name, chance in ranked_classes(labels, self.classes)[:5]]
        row = {
            "path": image.cell,
            "label": label_of(labels, self.classes),
            "confidence": labels.confidence,
            "top5": top,
        }
        if labels.thresholds is not None:
            row["labels"] = [self.classes[at] for at in labels.predicted_classes]
        if self.marks_unfamiliar:
            row["unfamiliar"] = labels.is_unfamiliar
        return row, {}

    def overlay(self, image: Image.Image, labels: Labels) -> Image.Image:
        return with_class(image, label_of(labels, self.classes), labels.confidence, labels.is_unfamiliar)

    def _write_csv(self, file: BinaryIO, rows: Rows) -> None:
        header = ("path", "label", "confidence", *_frame_columns(rows), *["unfamiliar"] * self.marks_unfamiliar)

        def cells(row: dict[str, Any]) -> list[Any]:
            texts = {
                "confidence": f"{row['confidence']:.6f}",
                "unfamiliar": "true" if row.get("unfamiliar") else "false",
            }
            return [texts.get(column, row.get(column)) for column in header]

        write_table(file, header, map(cells, rows()))


@dataclass(frozen=True)
class MaskWriter:
    classes: list[str]
    has_probabilities: bool = False

    def layout(self) -> Layout:
        tables = {"classes.txt": self._write_classes, "masks.csv": self._write_index, "areas.csv": self._write_areas}
        return Layout([MASK] + [PROBABILITIES] * self.has_probabilities, tables, self.classes)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        areas = areas_in(labels.class_map, len(self.classes))
        if image.video:
            return self.row(image, folder.name(image, MASK_VIDEO), areas), {}
        files: dict[str, bytes | Path] = {MASK: self.png(labels)}
        if self.has_probabilities:
            files[PROBABILITIES] = folder.scratch()
            self._write_probabilities(files[PROBABILITIES], labels)
        return self.row(image, folder.name(image, MASK), areas), files

    @staticmethod
    def row(image: Input, mask: str, areas: np.ndarray) -> dict[str, Any]:
        return {"path": image.cell, "mask": mask, "areas": areas.tolist()}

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
        more = _frame_columns(rows)
        cells = (
            (row["path"], *pair, *map(row.get, more))
            for row in rows()
            for pair in zip(self.classes, row["areas"], strict=True)
        )
        write_table(file, ("path", "label", "pixels", *more), cells)

    def _write_classes(self, file: BinaryIO, _: Rows) -> None:
        file.write(encoded(as_lines(self.classes)))

    @staticmethod
    def _write_index(file: BinaryIO, rows: Rows) -> None:
        by_input = itertools.groupby(rows(), lambda row: (row["path"], row["mask"]))
        write_table(file, ("path", "mask"), (cells for cells, _ in by_input))


@dataclass(frozen=True)
class ObjectWriter:
    """Writes objects that have masks, or that have boxes and perhaps keypoints."""

    classes: list[str]
    category_ids: dict[int, int]
    """The id to write for the index of each class that has objects."""
    rotated: bool = False
    skeletons: Mapping[int, Skeleton] = field(default_factory=dict)

    def layout(self) -> Layout:
        # The record keeps the rows under the first name, which is all that earlier versions wrote.
        tables = {"annotations.json": self._write_coco, OBJECTS: self._write_csv}
        tables |= {CORNERS: self._write_corners} if self.rotated else {}
        tables |= {KEYPOINTS: self._write_keypoints} if self.skeletons else {}
        return Layout(tables=tables, legend=self._categories)

    def outputs(self, image: Input, labels: Labels, folder: OutputFolder) -> Outputs:
        width, height = labels.size
        entry = {
            "file_name": image.absolute.as_posix() if image.paths else image.cell,
            "width": width,
            "height": height,
        }
        annotations = [
            annotation_of(each, self.category_ids[each.class_id], self.skeletons.get(each.class_id))
            for each in labels.objects
        ]
        for annotation, each in zip(annotations, labels.objects, strict=True) if image.video else ():
            annotation.pop("segmentation", None)  # a video's masks have a file of their own
            annotation["track"] = each.track_id
        return {"image": entry, "annotations": annotations}, {}

    def overlay(self, image: Image.Image, labels: Labels) -> Image.Image:
        objects = labels.objects
        room = np.clip(image.width * image.height // _PIXELS_PER_CAPTION, *_CAPTIONS_ALLOWED)
        captioned = objects if len(objects) <= room else ()
        captions = [f"{self.classes[each.class_id]} {each.score:.2f}" for each in captioned]
        colours = palette(len(self.classes))[objects.class_id]
        if objects.track_id is not None:
            colours = _TRACK_COLOURS[objects.track_id % len(_TRACK_COLOURS)]
            names = [
                f" {self.classes[each.class_id]}" if captioned and len(set(self.classes) - {BACKGROUND}) > 1 else ""
                for each in objects
            ]
            captions = [f"#{own}{name}" for own, name in zip(objects.track_id, names, strict=True)]
        if objects.regions:
            return drawing.objects(image, objects.rles, captions, None if objects.track_id is None else colours)
        objects = objects.moved(image.width / labels.size[0])
        picture = drawing.boxes(image, objects.xyxy, colours, captions, objects.corners)
        return drawing.keypoints(picture, objects, self.skeletons) if self.skeletons else picture

    @property
    def _categories(self) -> list[dict[str, Any]]:
        points = {index: skeleton_fields(each) for index, each in self.skeletons.items()}
        return [{"id": own, "name": self.classes[at], **points.get(at, {})} for at, own in self.category_ids.items()]

    def _write_coco(self, file: BinaryIO, rows: Rows) -> None:
        """Frames are left out, since COCO names an image by its file."""
        images = ((row["image"], row["annotations"]) for row in rows() if "frame" not in row)
        write_coco(file, self._categories, images)

    def _write_csv(self, file: BinaryIO, rows: Rows) -> None:
        objects = (
            ObjectRow(path, label, each["score"], each["bbox"], each["area"], frame, track)
            for (path, frame, track), _, label, each in self._objects_in(rows)
        )
        write_objects(file, objects)

    def _write_corners(self, file: BinaryIO, rows: Rows) -> None:
        cells = ((*place, label, each["score"], *each["corners"]) for place, _, label, each in self._objects_in(rows))
        write_table(file, CORNER_HEADER, cells)

    def _write_keypoints(self, file: BinaryIO, rows: Rows) -> None:
        names = {each["id"]: each["keypoints"] for each in self._categories}

        def cells_of(each: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
            x, y, visibility = (each["keypoints"][at::3] for at in range(3))
            visible = ("true" if own == VISIBLE else "false" for own in visibility)
            return zip(names[each["category_id"]], x, y, each["keypoint_scores"], visible, strict=True)

        objects = self._objects_in(rows)
        cells = ((*place, number, label, *point) for place, number, label, each in objects for point in cells_of(each))
        write_table(file, KEYPOINT_HEADER, cells)

    def _objects_in(self, rows: Rows) -> Iterator[tuple[tuple[Any, ...], int, str, dict[str, Any]]]:
        """For each object: its path, frame and track, its number in its image, its label, and its annotation."""
        names = {each["id"]: each["name"] for each in self._categories}
        for row in rows():
            for number, each in enumerate(row["annotations"], start=1):
                place = row["image"]["file_name"], row.get("frame"), each.get("track")
                yield place, number, names[each["category_id"]], each
