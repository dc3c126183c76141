"""`foveal predict` for an outline model: the user's boxes, written back with a polygon for each."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import UsageError, counted, some
from foveal.base.files import as_json, encoded
from foveal.base.images import UnreadableImage, read_image
from foveal.base.pictures import shown, shrunk
from foveal.base.text import write_table
from foveal.datasets.dataset import SizeMismatch, require_size
from foveal.datasets.export import Entry
from foveal.datasets.formats.coco import image_key, outlines
from foveal.datasets.formats.coco_writer import annotation_of
from foveal.labels import masks
from foveal.labels.labels import Labels, Object
from foveal.predict.crops import Frame
from foveal.predict.object_table import OBJECTS, ObjectRow, write_objects
from foveal.predict.outline_boxes import BoxSet, ImageBoxes, read_boxes
from foveal.predict.output_folder import OVERLAY, Input, Inputs, Job, Layout, Rows, distinct, writing_to
from foveal.predict.sources import images_in
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter

Outliner = Callable[[Image.Image, list[Frame]], Labels]


def write_polygons(
    outliner: Outliner,
    inputs: Inputs,
    boxes: Path,
    out: Path,
    draw: bool,
    contrast_for: Callable[[list[Path]], Contrast] = lambda paths: PHOTOS,
    job: Job | None = None,
) -> int:
    """Write the labels in `boxes` into `out`, with a polygon for each box. Returns how many images were read."""
    if boxes.resolve() == (out / "annotations.json").resolve():
        raise UsageError(f"--out {out} would replace --boxes {boxes}. Name another folder.")
    if out.resolve().is_relative_to(boxes.resolve()):
        raise UsageError(f"--out {out} is inside --boxes {boxes}, which is only ever read. Name a folder outside it.")
    with Reporter() as reporter:
        paths = images_in(inputs, out, reporter.warn)
        contrast = contrast_for(paths)
        labels = read_boxes(boxes, paths, reporter)
        pairs = [(path, boxed) for path, boxed in labels.pairs if boxed.annotations]
        layout = Layout([OVERLAY] if draw else [], _Tables(labels).by_name(), labels.content, Input((boxes,)))
        work = distinct(Input((path, boxes), path.stem) for path, _ in pairs)
        unfound: list[str] = []
        pair_of = dict(zip(work, pairs, strict=True))
        with (
            writing_to(out, layout, work, reporter, job) as folder,
            reporter.activity("outlining", len(folder.due)) as advance,
        ):
            for input in folder.due:
                path, boxed = pair_of[input]
                try:
                    image = shown(read_image(path, None, contrast))
                    require_size(boxes, boxed.size or image.size, image.size)
                except (UnreadableImage, SizeMismatch) as error:
                    reporter.warn(f"The boxes of {boxed.name} are left as they are. {error}")
                    folder.stop_if_asked()
                else:
                    found = _outlined(outliner, image, boxed, reporter.warn)
                    unfound += [_named(boxed, place) for place, each in found.items() if each.score == 0]
                    row = [(place, _new_fields(given, found.get(place))) for place, given in boxed.annotations.items()]
                    folder.add(input, row, {OVERLAY: jpeg(overlay_of(image, [*found.values()]))} if draw else {})
                advance(1)
            if folder.has_nothing:
                raise UsageError("None of the images could be outlined, so nothing was written.")
        if unfound:
            count = counted(len(unfound), "box", "boxes")
            reporter.warn(f"No object was found in {count}, so the polygon is the box itself: {some(unfound)}.")
    return folder.count


def _outlined(
    outliner: Outliner, image: Image.Image, boxed: ImageBoxes, warn: Callable[[str], None]
) -> dict[int, Object]:
    """The object in each box that covers some of the image, by its annotation's place in the file."""
    frames = {}
    for place, annotation in boxed.annotations.items():
        try:
            frames[place] = Frame.around(annotation.get("bbox"), image.size)
        except ValueError as error:
            warn(f"The box of {_named(boxed, place)} {error}, so it gets no polygon.")
    return dict(zip(frames, outliner(image, [*frames.values()]).objects, strict=True))


def _named(boxed: ImageBoxes, place: int) -> str:
    return f"annotation {boxed.annotations[place].get('id')} in {boxed.name}"


def _new_fields(given: Entry, found: Object | None) -> Entry:
    if found is None:
        return {"segmentation": []}
    drawn = annotation_of(found, found.class_id)
    return {key: drawn[key] for key in (["segmentation"] if "area" in given else ["segmentation", "area"])}


def overlay_of(image: Image.Image, objects: list[Object]) -> Image.Image:
    small = shown(shrunk(image, drawing.LARGEST))
    return drawing.polygons(small, [each.polygons[0] * small.width / image.width for each in objects])


class _Tables:
    """Writes the files that all images share. An image's row has pairs of an annotation's place and its new fields."""

    def __init__(self, labels: BoxSet) -> None:
        self._labels = labels
        self._given = labels.content["annotations"]
        self._paths = {image.key: Input((path,)).absolute.as_posix() for path, image in labels.pairs}

    def by_name(self) -> dict[str, Callable[[BinaryIO, Rows], None]]:
        return {"annotations.json": self._write_coco, OBJECTS: self._write_objects, "images.csv": self._write_images}

    def _write_coco(self, file: BinaryIO, rows: Rows) -> None:
        added = dict(itertools.chain.from_iterable(rows()))
        annotations = [each | added.get(place, {}) for place, each in enumerate(self._given)]
        file.write(encoded(as_json(self._labels.content | {"annotations": annotations}) + "\n"))

    def _write_images(self, file: BinaryIO, rows: Rows) -> None:
        """List what training needs and COCO does not say, for the images that have no box left to outline."""
        done = {place for place, _ in itertools.chain.from_iterable(rows())}
        keys = [image.key for _, image in self._labels.pairs if image.annotations.keys() <= done]
        cells = ((key, self._paths[key], self._labels.splits[key] or "train") for key in keys)
        write_table(file, ("image_id", "path", "split"), cells)

    def _write_objects(self, file: BinaryIO, rows: Rows) -> None:
        write_objects(file, self._objects(rows))

    def _objects(self, rows: Rows) -> Iterator[ObjectRow]:
        """Each object that got a polygon, with the box and any score that it came with."""
        for place, fields in itertools.chain.from_iterable(rows()):
            if fields["segmentation"]:
                given = self._given[place]
                path = self._paths[image_key(given["image_id"])]
                label = self._labels.class_names.get(image_key(given.get("category_id")), "")
                box = [float(each) for each in given["bbox"]]
                yield ObjectRow(path, label, given.get("score"), box, _pixels_in(outlines(fields["segmentation"])))


def _pixels_in(polygons: list[np.ndarray]) -> int:
    """An annotation's own `area` is kept as it was given, and so is often that of the box."""
    width, height = (np.concatenate(polygons).max(axis=0).astype(int) + 1).tolist()
    return masks.area(masks.from_polygons(polygons, (width, height)))
