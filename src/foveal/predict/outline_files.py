"""`foveal predict` for an outline model: the user's boxes, written back with a polygon for each."""

import io
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import as_json, encoded
from foveal.base.folders import FileFinder, find_images
from foveal.base.images import UnreadableImage, read_image
from foveal.datasets import Need
from foveal.datasets.dataset import SizeMismatch, require_size
from foveal.datasets.export import Entry
from foveal.datasets.formats.coco import image_key, images_by_key, outlines
from foveal.datasets.formats.coco_writer import annotation_of, categories_of, write_coco
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size, whole
from foveal.datasets.parsing.layout import Role, role_of
from foveal.datasets.reader import read_labelled
from foveal.labels import masks
from foveal.labels.labels import Labels
from foveal.labels.masks import Size
from foveal.predict.crops import Frame
from foveal.predict.object_table import OBJECTS, ObjectRow, write_objects
from foveal.predict.output_folder import OVERLAY, Input, Inputs, Layout, Rows, distinct, images_in, writing_to
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter

Outliner = Callable[[Image.Image, list[Frame]], Labels]


@dataclass(frozen=True)
class ImageBoxes:
    """An image of the file, with those of its annotations that are no crowds."""

    key: str
    name: str
    size: Size | None
    annotations: dict[int, Entry]
    """The annotations by their places in the file's list."""


def _read_boxes(path: Path, inputs: list[Path], reporter: Reporter) -> Entry:
    """The labels in a file or a folder as COCO, which keeps every field of a COCO file of the user's own."""
    content = read_json(path) if path.is_file() and mentions(path, r"^\W*\{") else {}
    is_coco = isinstance(content, dict) and {"images", "annotations"} <= content.keys()
    return content if is_coco else _as_coco(path, inputs, reporter)


def _boxed_images(path: Path, content: Entry, warn: Callable[[str], None]) -> list[ImageBoxes]:
    by_image = defaultdict[str, dict[int, Entry]](dict)
    with expecting(path, "the list of annotations"):
        for place, annotation in enumerate(content["annotations"]):
            if not whole(annotation.get("iscrowd") or 0):
                by_image[image_key(annotation["image_id"])][place] = annotation
    images = []
    with expecting(path, "the list of images"):
        for key, entry in images_by_key(path, content).items():
            if key in by_image:
                size = stated_size(entry.get("width"), entry.get("height"))
                images.append(ImageBoxes(key, entry["file_name"].strip(), size, by_image.pop(key)))
    if orphans := [each.get("id") for left in by_image.values() for each in left.values()]:
        warn(f'Annotations of an image that is not in "images" are left as they are: {some(orphans)}.')
    return images


def _paired(
    boxes: Path, images: list[ImageBoxes], paths: list[Path], warn: Callable[[str], None]
) -> list[tuple[Path, ImageBoxes]]:
    """Pair each image with the one of `paths` that has its name, and the most of its folders."""
    finder = FileFinder(paths)
    pairs = []
    unpaired = defaultdict(list)
    for image in images:
        if len(best := finder.find(image.name)) == 1:
            pairs.append((best[0], image))
        else:
            unpaired["matches several inputs" if best else "is not among the inputs"].append(image.name)
    for cause, names in unpaired.items():
        if not pairs:
            raise UsageError(f"No image of {boxes} can be outlined: {names[0]} {cause}. Pass the folder of its images.")
        warn(f"The boxes of {counted(len(names), 'image')} are left as they are, since each {cause}: {some(names)}.")
    return pairs


@dataclass(frozen=True)
class _Tables:
    """Writes the files that all images share. An image's row has pairs of an annotation's place and its new fields."""

    content: Entry
    paths: dict[str, Path]
    """The absolute path of each image that was found, by its key."""
    names: dict[str, str]
    """The name of each category, by its key."""

    def write_coco(self, file: BinaryIO, rows: Rows) -> None:
        added = dict(itertools.chain.from_iterable(rows()))
        annotations = [each | added.get(place, {}) for place, each in enumerate(self.content["annotations"])]
        file.write(encoded(as_json(self.content | {"annotations": annotations}) + "\n"))

    def write_objects(self, file: BinaryIO, rows: Rows) -> None:
        write_objects(file, self._objects(rows))

    def _objects(self, rows: Rows) -> Iterator[ObjectRow]:
        """Each object that got a polygon, with the box and any score that it came with."""
        for place, fields in itertools.chain.from_iterable(rows()):
            given = self.content["annotations"][place]
            if rings := fields["segmentation"] and outlines(fields["segmentation"]):
                # The file's own `area` is often that of the box.
                width, height = np.concatenate(rings).max(axis=0).astype(int) + 1
                area = masks.area(masks.from_polygons(rings, (int(width), int(height))))
                path = self.paths[image_key(given["image_id"])].as_posix()
                label = self.names.get(image_key(given.get("category_id")), "")
                yield ObjectRow(path, label, given.get("score"), [float(each) for each in given["bbox"]], area)


def _category_names(path: Path, content: Entry) -> dict[str, str]:
    with expecting(path, "the list of categories"):
        return {image_key(each["id"]): str(each.get("name", "")) for each in content.get("categories") or []}


def _as_coco(path: Path, inputs: list[Path], reporter: Reporter) -> Entry:
    """The boxes of labels in another format. They have no `area` yet, since that is to be the polygon's."""
    absolute = dict.fromkeys(Path(os.path.abspath(each)) for each in inputs)  # noqa: PTH100, as the reader has them
    own = find_images(path) if path.is_dir() else []
    has_photos = any(role_of(each.relative_to(path).parts[:-1]) is Role.PHOTOS for each in own)
    labelled = read_labelled(path, images=[] if has_photos else list(absolute), need=Need.BOXES)
    reporter.tell(labelled.findings)
    ids = labelled.category_ids
    if not ids:
        raise UsageError(f"--boxes {path} gives the class of each pixel, and has no objects. Pass labels with boxes.")
    images = []
    # If the inputs are copies of the labels' own images, they are paired by name.
    for image in [each for each in labelled.images if each.files[0] in absolute] or labelled.images:
        try:
            labels = image.read_labels()
        except UsageError as error:
            reporter.warn(f"The boxes of {image.name} are left out. {error}")
            continue
        annotations = []
        for each in labels.objects:
            box = each if each.crowd else replace(each, region=None)
            annotations.append(annotation_of(box, ids[each.class_id], labelled.skeletons.get(each.class_id)))
            if not each.crowd:
                del annotations[-1]["area"]
        width, height = labels.size
        images.append(({"file_name": image.files[0].as_posix(), "width": width, "height": height}, annotations))
    write_coco(content := io.BytesIO(), categories_of(labelled), images)
    return json.loads(content.getvalue())


def write_polygons(outliner: Outliner, inputs: Inputs, boxes: Path, out: Path, draw: bool) -> int:
    """Write the labels in `boxes` into `out`, with a polygon for each box. Returns how many images were read."""
    if boxes.resolve() == (out / "annotations.json").resolve():
        raise UsageError(f"--out {out} would replace --boxes {boxes}. Name another folder.")
    if out.resolve().is_relative_to(boxes.resolve()):
        raise UsageError(f"--out {out} is inside --boxes {boxes}, which is only ever read. Name a folder outside it.")
    paths = images_in(inputs, out)
    with Reporter() as reporter:
        content = _read_boxes(boxes, paths, reporter)
        pairs = _paired(boxes, _boxed_images(boxes, content, reporter.warn), paths, reporter.warn)
        found = {boxed.key: Input((path,)).absolute for path, boxed in pairs}
        tables = _Tables(content, found, _category_names(boxes, content))
        writers = {"annotations.json": tables.write_coco, OBJECTS: tables.write_objects}
        layout = Layout([OVERLAY] if draw else [], writers, content, Input((boxes,)))
        work = distinct(Input((path, boxes), path.stem) for path, _ in pairs)
        with writing_to(out, layout, work, reporter) as folder, reporter.activity("outlining", len(work)) as advance:
            for input, (path, boxed) in zip(work, pairs, strict=True):
                try:
                    image = read_image(path)
                    require_size(boxes, boxed.size or image.size, image.size)
                except (UnreadableImage, SizeMismatch) as error:
                    reporter.warn(f"The boxes of {boxed.name} are left as they are. {error}")
                    folder.stop_if_asked()
                else:
                    fields, rings = _fields_for(outliner, image, boxed, reporter.warn)
                    folder.add(input, [*fields.items()], {OVERLAY: jpeg(_overlay(image, rings))} if draw else {})
                advance(1)
            if pairs and not folder.added:
                raise UsageError("None of the images could be outlined, so nothing was written.")
    return folder.added


def _fields_for(
    outliner: Outliner, image: Image.Image, boxed: ImageBoxes, warn: Callable[[str], None]
) -> tuple[dict[int, Entry], list[np.ndarray]]:
    """The fields that each annotation gets, by its place in the file, and the polygons among them."""
    frames = {}
    fields: dict[int, Entry] = {}
    for place, annotation in boxed.annotations.items():
        try:
            frames[place] = Frame.around(annotation.get("bbox"), image.size)
        except ValueError as error:
            warn(f"The box of annotation {annotation.get('id')} in {boxed.name} {error}, so it gets no polygon.")
            fields[place] = {"segmentation": []}
    objects = outliner(image, [*frames.values()]).objects
    for place, each in zip(frames, objects, strict=True):
        drawn = annotation_of(each, each.class_id)
        keys = ["segmentation"] if "area" in boxed.annotations[place] else ["segmentation", "area"]
        fields[place] = {key: drawn[key] for key in keys}
    return fields, [each.polygons[0] for each in objects]


def _overlay(image: Image.Image, rings: list[np.ndarray]) -> Image.Image:
    shrunk = read_image(image, drawing.LARGEST)
    return drawing.polygons(shrunk, [ring * shrunk.width / image.width for ring in rings])
