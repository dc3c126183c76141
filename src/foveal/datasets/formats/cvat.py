"""CVAT for images 1.1: one XML file of polygons, masks, ellipses, boxes and skeletons."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from foveal.base.errors import UsageError
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing import drawn, layout
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_xml, stated_size, whole
from foveal.datasets.parsing.drawn import Drawing, Shape, closed, merge_groups, points, reading_box
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.labels import Skeleton

_AREAS = ("polygon", "mask", "ellipse")


def find(source: Source) -> list[Path]:
    return [path for path in source.label_files({".xml"}) if mentions(path, r"<annotations[\s>]")]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    declared: list[str] = []
    skeletons: dict[str, Skeleton] = {}
    drawings = []
    for path in paths:
        document = read_xml(path)
        if document.find("track") is not None:
            raise UsageError(f'{path} is "CVAT for video". Export it as "CVAT for images 1.1".')
        declared += _declared_classes(source, path, document)
        drawings += [_drawing(source, path, image, skeletons) for image in document.findall("image")]
    drawings = drawn.narrowed(source, drawings)
    ids = drawn.numbered([*declared, *drawn.labels_in(drawings)])
    return drawn.labelled_set(source, "cvat", drawn.pair_with_images(source, drawings), ids, skeletons)


def _declared_classes(source: Source, path: Path, document: Element) -> list[str]:
    """The labels of the project that can be drawn as the task needs them. Its tags are none."""
    labels = document.findall("meta//labels/label")
    types = ("any", *_AREAS) if source.needs_masks else ("any", *_AREAS, "rectangle", "skeleton")
    with expecting(path, "the list of labels"):
        return [
            class_name(label.findtext("name")) for label in labels if label.findtext("type", "any").strip() in types
        ]


def _drawing(source: Source, path: Path, image: Element, skeletons: dict[str, Skeleton]) -> Drawing:
    with expecting(path, f"the image with the id {image.get('id')}"):
        name = image.attrib["name"]
        size = stated_size(image.get("width"), image.get("height"))
    areas: list[tuple[Shape, int | None]] = []
    boxes = []
    for element in image:
        where = f"{element.get('label')} in {name}"
        if element.tag in _AREAS:
            areas.append((Shape(), None))
            with drawn.reading_shape(source, path, f"a {element.tag} of {name}"):
                areas[-1] = _area(source, element, name), whole(element.get("group_id") or 0) or None
        elif element.tag in ("box", "skeleton"):
            boxes.append(shape := Shape(where=where))
            with reading_box(source, where):
                shape.label = class_name(element.attrib["label"])
                shape.crowd = _is_crowd(element)
                if element.tag == "box":
                    _read_box(shape, element)
                else:
                    _read_keypoints(shape, element, skeletons)
        elif element.tag != "tag":
            source.warn(f"Shapes of the type {element.tag} are skipped", where)
    split = layout.split_in(image.get("subset", "")) or source.split_of_labels(path)
    return Drawing(path, merge_groups(areas) + boxes, size, name, split, erases=True)


def _is_crowd(element: Element) -> bool:
    """CVAT has no crowds of its own: a project adds the attribute `is_crowd`."""
    marks = [each.text or "" for each in element.findall("attribute") if each.get("name") in ("is_crowd", "iscrowd")]
    return any(mark.strip().lower() in ("1", "true") for mark in marks)


def _read_box(shape: Shape, element: Element) -> None:
    box = points([element.attrib[key] for key in ("xtl", "ytl", "xbr", "ybr")])
    shape.place_box(box, float(element.get("rotation", 0)))


def _read_keypoints(shape: Shape, element: Element, skeletons: dict[str, Skeleton]) -> None:
    """The first skeleton of a class gives the order of its points."""
    named = {}
    for point in element.findall("points"):
        [(x, y)] = points(point.attrib["points"].split(","))
        visibility = 0 if point.get("outside") == "1" else 1 if point.get("occluded") == "1" else 2
        named[point.attrib["label"]] = (x, y, visibility)
    skeleton = skeletons.setdefault(shape.label, Skeleton(tuple(named)))
    shape.keypoints = np.array([named.get(name, (0, 0, 0)) for name in skeleton.names], float).reshape(-1, 3)


def _area(source: Source, element: Element, image: str) -> Shape:
    fields = element.attrib
    shape = Shape(class_name(fields["label"]), crowd=_is_crowd(element), layer=whole(fields.get("z_order") or 0))
    if element.tag == "polygon":
        shape.polygons = closed(source, [points(re.findall(r"[^,;\s]+", fields["points"]))], image)
    elif element.tag == "ellipse":
        centre, radii = points([fields[key] for key in ("cx", "cy", "rx", "ry")])
        shape.polygons = [polygons.ellipse(centre, radii[0], radii[1], np.radians(float(fields.get("rotation", 0))))]
    else:
        left, top, width, height = (whole(fields[key]) for key in ("left", "top", "width", "height"))
        # CVAT's runs go along rows, so they are COCO's runs of the transposed patch.
        transposed = masks.from_runs([int(length) for length in fields["rle"].split(",")], (height, width))
        shape.patches = [(masks.encode(masks.decode(transposed).T), left, top)]
    return shape
