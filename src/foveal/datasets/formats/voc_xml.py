"""Pascal VOC's boxes: an XML file for each image. Coordinates are taken as they are written."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from foveal.base.files import write_text
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Entry, Export, Header, Item, Original, unturned
from foveal.datasets.parsing import drawn
from foveal.datasets.parsing.class_table import class_name, find_table
from foveal.datasets.parsing.documents import expecting, mentions, read_xml, stated_size
from foveal.datasets.parsing.drawn import Drawing, Shape, points, reading_box
from foveal.datasets.parsing.pairing import ImageFinder, splits_of
from foveal.datasets.parsing.source import Source
from foveal.labels import boxes, polygons
from foveal.labels.labels import Object
from foveal.labels.masks import Size

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
_DIGITS = 3
"""A thousandth of a pixel loses nothing, and leaves whole numbers whole after a way through YOLO's fractions."""
_ROTATION = "attributes/attribute[name='rotation']/value"
_HEADER = Header("voc")


def find(source: Source) -> list[Path]:
    paths = [path for path in source.label_files({".xml"}) if mentions(path, r"<annotation[\s>]")]
    return paths if any(mentions(path, "<(ro)?bndbox>") for path in paths) else []


def read(source: Source, paths: list[Path]) -> LabelledSet:
    drawings = drawn.narrowed(source, list(source.read_each(paths, _read_file).values()))
    used = drawn.labels_in(drawings)
    table = find_table(source, used=used)
    ids = drawn.numbered([*(table.names if table else []), *used])
    if any(shape.crowd for drawing in drawings for shape in drawing.shapes):
        source.note("Objects that are marked as difficult are read as crowds, which scores pass over.")
    finder = ImageFinder(source)
    pairs = []
    for drawing in drawings:
        path = drawing.path
        # Renaming an image together with its label file leaves the old name inside.
        is_renamed = finder.files.with_stem(path.stem) and Path(drawing.image_name).stem != path.stem
        if photo := finder.find(path.stem if is_renamed else drawing.image_name, path, drawing.split):
            pairs.append((photo, drawing))
    splits = splits_of(source, [photo for photo, _ in pairs], challenge="main")
    return drawn.labelled_set(source, "voc", pairs, ids, splits=splits)


def _read_file(source: Source, path: Path) -> Drawing:
    document = read_xml(path)
    shapes = []
    for at, element in enumerate(document.findall("object")):
        shapes.append(shape := Shape(where=source.name(path), entries=(at,)))
        with reading_box(source, shape.where):
            shape.label = class_name(element.findtext("name"))
            shape.crowd = element.findtext("difficult", "").strip().lower() in ("1", "true")
            _read_box(shape, element)
    with expecting(path, "the size of the image"):
        size = stated_size(document.findtext("size/width"), document.findtext("size/height"))
    return Drawing(path, shapes, size, document.findtext("filename") or path.stem, source.split(path))


def _read_box(shape: Shape, element: Element) -> None:
    """A `robndbox` has roLabelImg's centre, sides and clockwise radians, or else DIOR-R's corners."""
    if (rotated := element.find("robndbox")) is None:
        box = points([element.findtext(f"bndbox/{key}") for key in _EDGES])
        shape.place_box(box, float(element.findtext(_ROTATION) or 0))
    elif rotated.find("cx") is None:
        shape.corners = points([rotated.findtext(f"{axis}_{corner}") for corner in _CORNERS for axis in "xy"])
        shape.box = polygons.extent(shape.corners)
    else:
        centre, sides = points([rotated.findtext(key) for key in ("cx", "cy", "w", "h")])
        degrees = np.degrees(float(rotated.findtext("angle", "0")))
        shape.place_box(np.array([centre - sides / 2, centre + sides / 2]), degrees)


def originals(path: Path) -> dict[str, Original]:
    """What a file that `read` has accepted says of its one image, which has no id."""
    document = read_xml(path)
    entries = []
    for element in document.findall("object"):
        document.remove(element)
        entries.append({"xml": ElementTree.tostring(element, "unicode")})
    return {"": Original(_HEADER, {"xml": ElementTree.tostring(document, "unicode")}, entries)}


def write(export: Export) -> None:
    """Write boxes in Pascal's folders, which all splits share. No two items may have the same stem."""
    ids = export.data.object_ids
    write_text(export.out / "classes.txt", "".join(f"{export.data.classes[index]}\n" for index in ids))
    stems = defaultdict[str, list[str]](list)
    for item in export.items:
        objects = list(item.labels.objects)
        export.lose_all_but_boxes(item)
        export.lose(
            "Crowds are written as difficult objects", any(each.crowd for each in objects) and not item.original
        )
        is_rotated = any(each.corners is not None for each in objects)
        export.lose("Rotated boxes are kept as robndbox, and most tools read the upright bndbox beside it", is_rotated)
        export.lose_keypoints(objects)
        image = item.write_image(export.out / "JPEGImages")
        document = _document(item, image)
        document.extend(_object_element(export, item, *each) for each in item.in_original_order(objects))
        ElementTree.indent(document)
        write_text(export.out / "Annotations" / f"{item.stem}.xml", ElementTree.tostring(document, "unicode") + "\n")
        stems[item.split or "train"].append(item.stem)
    for split, own in stems.items():
        write_text(export.out / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{stem}\n" for stem in own))


def _document(item: Item, image: Path) -> Element:
    """An image's file without its objects."""
    if item.original:
        document = ElementTree.fromstring(item.original.image["xml"])
    else:
        document = _filled(Element("annotation"), folder=image.parent.name)
    _filled(document, filename=image.name)
    size = _filled(_child(document, "size"), width=item.size[0], height=item.size[1])
    _filled(size, depth=size.findtext("depth", "3"))
    return document


def _object_element(export: Export, item: Item, box: Object | None, entry: Entry | None, is_in_place: bool) -> Element:
    element = ElementTree.fromstring(entry["xml"]) if entry else Element("object")
    if box is None:
        return element
    _filled(element, name=export.data.classes[box.class_id])
    if not entry:
        _filled(element, pose="Unspecified", truncated=0, difficult=int(box.crowd))
    if not is_in_place:
        _place(element, box, item.size)
    return element


def _place(element: Element, box: Object, size: Size) -> None:
    """Write a box into an object's element. One that came from CVAT says in CVAT's way how it is turned."""
    xyxy, degrees = boxes.clipped(box.xyxy, (0, 0, *size)), 0.0
    rotations = element.findall(_ROTATION)
    for stale in element.findall("robndbox"):
        element.remove(stale)
    if box.corners is not None and rotations:
        x, y, width, height, degrees = unturned(box.corners)
        xyxy = np.array([x, y, x + width, y + height])
    edges = [np.format_float_positional(at, _DIGITS, trim="-") for at in xyxy]
    _filled(_child(element, "bndbox"), **dict(zip(_EDGES, edges, strict=True)))
    if box.corners is not None and not rotations:
        element.append(_rotated_element(polygons.smallest_rectangle(box.corners)))
    for rotation in rotations:
        rotation.text = str(round(degrees, _DIGITS) % 360)
    if element.findtext("type") in ("bndbox", "robndbox"):  # roLabelImg reads the box that this names
        _filled(element, type="bndbox" if box.corners is None else "robndbox")


def _rotated_element(corners: np.ndarray) -> Element:
    (x, y), (along, across) = corners.mean(axis=0), np.diff(corners[:3], axis=0)
    sides = {"cx": x, "cy": y, "w": np.hypot(*along), "h": np.hypot(*across)}
    texts = {key: np.format_float_positional(value, _DIGITS, trim="-") for key, value in sides.items()}
    return _filled(Element("robndbox"), **texts, angle=f"{np.arctan2(along[1], along[0]) % np.pi:.6f}")


def _child(element: Element, tag: str) -> Element:
    return SubElement(element, tag) if (found := element.find(tag)) is None else found


def _filled(element: Element, **children: object) -> Element:
    for tag, text in children.items():
        _child(element, tag).text = str(text)
    return element
