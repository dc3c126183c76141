"""CVAT for images 1.1: one XML file of polygons, masks and ellipses."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.folders import natural_key
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_xml, stated_size, whole
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.shapes import (
    BOX_SKIPPED,
    Categories,
    Drawing,
    Patch,
    Shape,
    closed,
    merge_groups,
    points,
)
from foveal.datasets.parsing.source import BoxesOnly, Source
from foveal.labels import masks, polygons

_AREAS = ("polygon", "mask", "ellipse")


def find(source: Source) -> list[Path]:
    return [path for path in source.label_files({".xml"}) if mentions(path, r"<annotations[\s>]")]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    documents = {path: read_xml(path) for path in paths}
    for path, document in documents.items():
        if document.find("track") is not None:
            raise UsageError(f'{path} is "CVAT for video". Export it as "CVAT for images 1.1".')
    entries = [(path, entry) for path, document in documents.items() for entry in document.findall("image")]
    drawn = [_shapes(source, path, entry) for path, entry in entries]
    if not any(drawn) and (boxed := [path for path, entry in entries if entry.find("box") is not None]):
        raise BoxesOnly(boxed[0])

    declared = [name for path, document in documents.items() for name in _declared_classes(path, document)]
    used = sorted({shape.label for shapes in drawn for shape in shapes}, key=natural_key)
    categories = Categories.numbered([*declared, *used])
    finder = ImageFinder(source)
    images = []
    for (path, entry), shapes in zip(entries, drawn, strict=True):
        with expecting(path, f"the image with the id {entry.get('id')}"):
            written, size = entry.attrib["name"], stated_size(entry.get("width"), entry.get("height"))
        split = layout.split_in(entry.get("subset", "")) or source.split_of_labels(path)
        if photo := finder.find(written, path, split):
            drawing = Drawing(path, shapes, categories.indices, size)
            images.append(LabelledImage(source.name(photo), split or source.split(photo), (photo, path), drawing))
    return source.finish("cvat", categories.classes, categories.ids, images)


def _declared_classes(path: Path, document: Element) -> list[str]:
    """The labels of the project that can be drawn as areas: not its tags, boxes or skeletons."""
    labels = document.findall("meta//labels/label")
    with expecting(path, "the list of labels"):
        return [
            class_name(label.findtext("name"))
            for label in labels
            if label.findtext("type", "any").strip() in ("any", *_AREAS)
        ]


def _shapes(source: Source, path: Path, image: Element) -> list[Shape]:
    name = image.get("name", "an image")
    shapes = []
    for element in image:
        if element.tag in _AREAS:
            with expecting(path, f"a {element.tag} of {name}"):
                shapes.append((_shape(source, element, name), whole(element.get("group_id") or 0) or None))
        elif element.tag != "tag":
            concern = BOX_SKIPPED if element.tag == "box" else f"Shapes of the type {element.tag} are skipped"
            source.warn(concern, f"{element.get('label')} in {name}")
    return merge_groups(shapes)


def _shape(source: Source, element: Element, image: str) -> Shape:
    fields = element.attrib
    shape = Shape(class_name(fields["label"]))
    if element.tag == "polygon":
        shape.polygons = closed(source, [points(re.findall(r"[^,;\s]+", fields["points"]))], image)
    elif element.tag == "ellipse":
        centre, radii = points([fields[key] for key in ("cx", "cy", "rx", "ry")])
        shape.polygons = [polygons.ellipse(centre, radii[0], radii[1], np.radians(float(fields.get("rotation", 0))))]
    else:
        left, top, width, height = (whole(fields[key]) for key in ("left", "top", "width", "height"))
        # CVAT's runs go along rows, so they are COCO's runs of the transposed patch.
        transposed = masks.from_runs([int(length) for length in fields["rle"].split(",")], (height, width))
        shape.patches = [Patch(masks.encode(masks.decode(transposed).T), left, top)]
    return shape
