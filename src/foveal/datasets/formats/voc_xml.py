"""Pascal VOC's boxes: an XML file for each image. Coordinates are taken as they are written."""

from pathlib import Path

from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing import drawn
from foveal.datasets.parsing.class_table import class_name, find_table
from foveal.datasets.parsing.documents import expecting, mentions, read_xml, stated_size
from foveal.datasets.parsing.drawn import Drawing, Shape, points, reading_box
from foveal.datasets.parsing.pairing import ImageFinder, splits_of
from foveal.datasets.parsing.source import Source


def find(source: Source) -> list[Path]:
    paths = [path for path in source.label_files({".xml"}) if mentions(path, r"<annotation[\s>]")]
    return paths if any(mentions(path, "<bndbox>") for path in paths) else []


def read(source: Source, paths: list[Path]) -> LabelledSet:
    drawings = drawn.narrowed(source, list(source.read_each(paths, _read_file).values()))
    table = find_table(source)
    ids = drawn.numbered([*(table.names if table else []), *drawn.labels_in(drawings)])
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
    for element in document.findall("object"):
        shapes.append(shape := Shape(where=source.name(path)))
        with reading_box(source, shape.where):
            shape.label = class_name(element.findtext("name"))
            shape.box = points([element.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")])
    with expecting(path, "the size of the image"):
        size = stated_size(document.findtext("size/width"), document.findtext("size/height"))
    return Drawing(path, shapes, size, document.findtext("filename") or path.stem, source.split(path))
