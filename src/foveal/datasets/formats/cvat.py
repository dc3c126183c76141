"""CVAT for images 1.1: one XML file of polygons, masks, ellipses, boxes, skeletons and points."""

import html
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.grouping import grouped
from foveal.datasets import Need
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing import drawn, layout, loose_points
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_xml, stated_size, whole
from foveal.datasets.parsing.drawn import Drawing, Shape, closed, merge_groups, points, reading_box
from foveal.datasets.parsing.keypoints import NO_KEYPOINT, Skeletons
from foveal.datasets.parsing.loose_points import Point, Sheet, points_of
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, VISIBLE, Skeleton

_AREAS = ("polygon", "mask", "ellipse")


def find(source: Source) -> list[Path]:
    return [path for path in source.label_files({".xml"}) if mentions(path, r"<annotations[\s>]")]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    labels: list[tuple[str, str]] = []
    skeletons = Skeletons(source)
    sheets = []
    for path in paths:
        document = read_xml(path)
        if document.find("track") is not None:
            raise UsageError(f'{path} is "CVAT for video". Export it as "CVAT for images 1.1".')
        labels += _declared(source, path, document, skeletons)
        sheets += [_sheet(source, path, image, skeletons) for image in document.findall("image")]
    posed = loose_points.as_keypoints(source, sheets, [name for name, _ in labels], skeletons)
    named = [(point.name, sheet.drawing.image_name) for sheet in sheets for point in sheet.points]
    if not posed:
        source.warn("Shapes of the type points are skipped", *(f"{name} in {image}" for name, image in named))
    drawings = drawn.narrowed(source, posed or [sheet.drawing for sheet in sheets])
    types = ("any", *_AREAS) if source.needs_masks else ("any", *_AREAS, "rectangle", "skeleton")
    of_points = {name for name, _ in named} if posed else set()
    declared = [name for name, kind in labels if kind in types and name not in of_points]
    ids = drawn.numbered([*declared, *drawn.labels_in(drawings)])
    return drawn.labelled_set(source, "cvat", drawn.pair_with_images(source, drawings), ids, skeletons.by_label)


def _declared(source: Source, path: Path, document: Element, skeletons: Skeletons) -> list[tuple[str, str]]:
    """The name and the type of each label of the project. The points of a skeleton are labels whose parent it is."""
    with expecting(path, "the list of labels"):
        labels = [(class_name(each.findtext("name")), each) for each in document.findall("meta//labels/label")]
        parts = grouped(labels, lambda pair: class_name(pair[1].findtext("parent") or "-"))
        for name, label in labels:
            if name in parts and not source.needs_masks:
                names = tuple(dict.fromkeys(part for part, _ in parts[name]))
                skeletons.declare(name, Skeleton(names, _edges(label.findtext("svg", ""), names)), path)
        return [(name, each.findtext("type", "any").strip()) for name, each in labels if not each.findtext("parent")]


def _edges(svg: str, names: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
    """The lines of a skeleton's picture. They join circles, each of which has a point's name or its place from 1."""
    tags = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', tag)) for tag in svg.split("<")]
    by_name = {name: at for at, name in enumerate(names)}
    by_place = {str(at + 1): at for at in range(len(names))}
    nodes = {
        tag["node-id"]: by_name.get(html.unescape(tag.get("label-name", "")), by_place.get(tag.get("element-id", "")))
        for tag in tags
        if "node-id" in tag
    }
    ends = [(nodes.get(tag.get("node-from")), nodes.get(tag.get("node-to"))) for tag in tags]
    return tuple((one, other) for one, other in ends if one is not None and other is not None)


def _sheet(source: Source, path: Path, image: Element, skeletons: Skeletons) -> Sheet:
    with expecting(path, f"the image with the id {image.get('id')}"):
        name = image.attrib["name"]
        size = stated_size(image.get("width"), image.get("height"))
    areas: list[tuple[Shape, str | None]] = []
    boxes: list[Shape] = []
    posed: list[Shape] = []
    loose: list[Point] = []
    for position, element in enumerate(image):
        where = f"{element.get('label')} in {name}"
        if element.tag in _AREAS:
            areas.append((Shape(), None))
            with drawn.reading_shape(source, path, f"a {element.tag} of {name}"):
                areas[-1] = _area(source, element, name), _group(element)
        elif element.tag in ("box", "skeleton"):
            shape = Shape(where=where)
            with reading_box(source, where):
                shape.label, shape.group = class_name(element.attrib["label"]), _group(element)
                shape.crowd = _is_crowd(element)
                if element.tag == "box":
                    _read_box(shape, element)
                else:
                    named = {class_name(each.attrib["label"]): _keypoints(each)[0] for each in element.iter("points")}
                    shape.keypoints = skeletons.arranged(shape.label, named)
            (boxes if shape.keypoints is None else posed).append(shape)
        elif element.tag == "points" and (source.need is Need.KEYPOINTS or ";" not in element.get("points", "")):
            with reading_box(source, where):
                own = points_of(class_name(element.attrib["label"]), _keypoints(element), _group(element), position)
                loose += [point._replace(entries=()) for point in own]  # CVAT lists shapes by their type
        elif element.tag != "tag":
            source.warn(f"Shapes of the type {element.tag} are skipped", where)
    shapes = merge_groups(areas) + boxes
    shapes = shapes + posed if source.needs_masks else _with_skeletons(shapes, posed)
    split = layout.split_in(image.get("subset", "")) or source.split_of_labels(path)
    return Sheet(Drawing(path, shapes, size, name, split, erases=True), loose)


def _group(element: Element) -> str | None:
    return str(number) if (number := whole(element.get("group_id") or 0)) else None


def _with_skeletons(shapes: list[Shape], posed: list[Shape]) -> list[Shape]:
    """A skeleton that is alone in a group with one box or mask is the same object as that, and gives it its class."""
    groups = grouped(shapes + posed, lambda shape: shape.group)
    alone = []
    for skeleton in posed:
        first, *others = groups[skeleton.group]
        if skeleton.group and first.keypoints is None and len(others) == 1:
            first.label, first.keypoints = skeleton.label, skeleton.keypoints
        elif skeleton.has_place:
            alone.append(skeleton)
    return shapes + alone


def _is_crowd(element: Element) -> bool:
    """CVAT has no crowds of its own: a project adds the attribute `is_crowd`."""
    marks = [each.text or "" for each in element.findall("attribute") if each.get("name") in ("is_crowd", "iscrowd")]
    return any(mark.strip().lower() in ("1", "true") for mark in marks)


def _read_box(shape: Shape, element: Element) -> None:
    box = points([element.attrib[key] for key in ("xtl", "ytl", "xbr", "ybr")])
    shape.place_box(box, float(element.get("rotation", 0)))


def _keypoints(element: Element) -> np.ndarray:
    """The keypoints [K, 3] of a `points` element. One that is `outside` is not labelled."""
    if element.get("outside") == "1":
        return np.array([NO_KEYPOINT], float)
    places = points(re.findall(r"[^,;\s]+", element.attrib["points"]))
    return np.insert(places, 2, HIDDEN if element.get("occluded") == "1" else VISIBLE, axis=1)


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
