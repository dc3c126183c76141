"""`foveal predict` for an outline model: the user's boxes, written back with a polygon for each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.base.errors import UsageError
from foveal.base.images import UnreadableImage, read_image
from foveal.datasets.dataset import SizeMismatch, require_size
from foveal.labels import masks
from foveal.labels.labels import Labels
from foveal.predict.boxes import Boxed, BoxFile
from foveal.predict.crops import Frame
from foveal.predict.inputs import Inputs, images_in
from foveal.predict.output_folder import OVERLAY, Input, Layout, distinct, writing_to
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter

Outliner = Callable[[Image.Image, list[Frame]], Labels]


def write_polygons(outliner: Outliner, inputs: Inputs, boxes: Path, out: Path, draw: bool) -> int:
    """Write the labels in `boxes` into `out`, with a polygon for each box. Returns how many images were read."""
    file = BoxFile.read(boxes)
    if file.path.resolve() == (out / "annotations.json").resolve():
        raise UsageError(f"--out {out} would replace --boxes {boxes}. Name another folder.")
    layout = Layout([OVERLAY] if draw else [], {"annotations.json": file.write}, file.content, Input((file.path,)))
    with Reporter() as reporter:
        pairs = file.paired(images_in(inputs, out), reporter.warn)
        work = distinct(Input((path, file.path), path.stem) for path, _ in pairs)
        with writing_to(out, layout, work, reporter) as folder, reporter.activity("outlining", len(work)) as advance:
            for input, (path, boxed) in zip(work, pairs, strict=True):
                try:
                    image = read_image(path)
                    require_size(file.path, boxed.size or image.size, image.size)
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
    outliner: Outliner, image: Image.Image, boxed: Boxed, warn: Callable[[str], None]
) -> tuple[dict[int, dict[str, Any]], list[np.ndarray]]:
    """The fields that each annotation gets, by its place in the file, and the polygons among them."""
    frames, fields = {}, dict[int, dict[str, Any]]()
    for place, annotation in boxed.annotations.items():
        try:
            frames[place] = Frame.around(annotation.get("bbox"), image.size)
        except ValueError as error:
            warn(f"The box of annotation {annotation.get('id')} in {boxed.name} {error}, so it gets no polygon.")
            fields[place] = {"segmentation": []}
    objects = outliner(image, [*frames.values()]).objects
    for place, each in zip(frames, objects, strict=True):
        fields[place] = {"segmentation": [each.polygons[0].ravel().tolist()]}
        if "area" not in boxed.annotations[place]:
            fields[place]["area"] = masks.area(each.rle)
    return fields, [each.polygons[0] for each in objects]


def _overlay(image: Image.Image, rings: list[np.ndarray]) -> Image.Image:
    shrunk = read_image(image, drawing.LARGEST)
    return drawing.polygons(shrunk, [ring * shrunk.width / image.width for ring in rings])
