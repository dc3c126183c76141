"""DOTA: a text file for each image. A line has the x and y of four corners in pixels, a class, and any `difficult`."""

import re
from pathlib import Path

import numpy as np

from foveal.base.files import write_text
from foveal.base.folders import FileFinder
from foveal.base.grouping import grouped
from foveal.base.text import read_text
from foveal.datasets.boxed import rectangle_of
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Export, Header, Original
from foveal.datasets.parsing import drawn, layout
from foveal.datasets.parsing.class_table import as_lines, class_name, find_table, is_class_file
from foveal.datasets.parsing.documents import expecting, mentions
from foveal.datasets.parsing.drawn import Drawing, Shape, points, reading_box
from foveal.datasets.parsing.layout import Role
from foveal.datasets.parsing.pairing import pair_by_name, splits_of
from foveal.datasets.parsing.source import Source
from foveal.datasets.splits import split_named
from foveal.labels.labels import Object

_FOLDER = "labelTxt"
_NUMBER = r"[-+]?\.?\d[\d.,]*([eE][-+]?\d+)?"
_SIGNS = rf"(?im)^(\xef\xbb\xbf)?[ \t]*(imagesource:|gsd:|({_NUMBER}[ \t]+){{8}}(?!nan\b|inf\b)[a-z_\x80-\xff])"
"""A header, or a name after eight numbers. A line of YOLO has nothing but numbers."""
_HEADER = re.compile(r"[^\W\d][\w ]*:|#")
_FILES_TO_TELL_BY = 20
_DIGITS = 3
_DIFFICULT = re.compile(r"[012]([.,]0+)?")
_OF_ALL_FILES = Header("dota")


def find(source: Source) -> list[Path]:
    """The text files of the folders that hold such lines. Roboflow puts a data.yaml beside them."""
    if source.chosen and source.chosen.suffix.lower() not in (".yaml", ".yml"):
        return []
    texts = [path for path in source.files if path.suffix.lower() == ".txt"]
    stems = FileFinder(source.images if texts else [])
    texts = [
        path for path in texts if stems.with_stem(path.stem) or not (is_class_file(path) or split_named(path.stem))
    ]
    found = []
    for paths in grouped(texts, lambda path: path.parent).values():
        is_named = any(layout.words(folder)[:2] == ["label", "txt"] for folder in source.folders(paths[0]))
        if is_named or (not source.chosen and any(mentions(path, _SIGNS) for path in paths[:_FILES_TO_TELL_BY])):
            found += paths
    return found


def read(source: Source, paths: list[Path]) -> LabelledSet:
    photos = source.images_of(Role.PHOTOS)
    label_files = pair_by_name(source, photos, paths)
    drawings = drawn.narrowed(source, list(source.read_each(label_files.values(), _read_file).values()))
    if any(shape.crowd for drawing in drawings for shape in drawing.shapes):
        source.note("Objects that are marked as difficult are read as crowds, which scores pass over.")
    used = drawn.labels_in(drawings)
    table = find_table(source, used=used)
    ids = drawn.numbered([*(table.names if table else []), *used])
    by_file = {drawing.path: drawing for drawing in drawings}
    pairs = [(photo, by_file[path]) for photo, path in label_files.items() if path in by_file]
    return drawn.labelled_set(source, "dota", pairs, ids, splits=splits_of(source, label_files))


def _read_file(source: Source, path: Path) -> Drawing:
    shapes: list[Shape] = []
    for row, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := line.split()) or _HEADER.match(line.strip()):
            continue
        shapes.append(shape := Shape(entries=(len(shapes),), is_rectangle=True))
        part = f"line {row}"
        with expecting(path, part) if source.needs_masks else reading_box(source, f"{source.name(path)}: {part}"):
            _read_line(shape, fields)
    return Drawing(path, shapes, split=source.split(path))


def _read_line(shape: Shape, fields: list[str]) -> None:
    """`difficult` is 1, or 2 for an object that the edge of a tile has cut."""
    if len(fields) < 9:
        raise ValueError("it should have the x and y of four corners, and then a class")
    corners, words = points([each.replace(",", ".") for each in fields[:8]]), fields[8:]
    if len(words) > 1 and _DIFFICULT.fullmatch(words[-1]):
        shape.crowd = not words.pop().startswith("0")
    if len(words) > 1 and re.fullmatch(_NUMBER, words[0]):
        raise ValueError("it has more numbers than four corners have")
    shape.label = class_name(" ".join(words))
    shape.corners, shape.polygons = corners, [corners]


def originals(path: Path) -> dict[str, Original]:
    """The lines of a file that `read` has accepted, and apart from them its headers."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.split()]
    entries = [{"line": line} for line in lines if not _HEADER.match(line)]
    return {"": Original(_OF_ALL_FILES, {"headers": list(filter(_HEADER.match, lines))}, entries)}


def write(export: Export) -> None:
    """Write each split as a folder of `images` and one of `labelTxt`."""
    own = {at: export.data.classes[at] for at in export.data.object_ids}
    hyphenated = {at: name.replace(" ", "-") for at, name in own.items()}
    names = hyphenated if len(set(hyphenated.values())) == len(own) else own
    write_text(export.out / "classes.txt", as_lines(list(names.values())))
    for item in export.items:
        objects = list(item.labels.objects)
        export.lose("Spaces in the names of classes become hyphens", names != own)
        export.lose(
            "Crowds are written as difficult objects", any(each.crowd for each in objects) and not item.original
        )
        export.lose_all_but_boxes(item)
        export.lose_keypoints(objects)
        lines = list(item.original.image["headers"]) if item.original else []
        for box, entry, is_in_place in item.in_original_order(objects):
            old = entry["line"].split() if entry else []
            lines.append(" ".join(_fields(box, names[box.class_id], old, is_in_place) if box else old))
        item.write_image(export.out / item.split / "images")
        write_text(export.out / item.split / _FOLDER / f"{item.stem}.txt", "".join(f"{line}\n" for line in lines))


def _fields(box: Object, name: str, old: list[str], is_in_place: bool) -> list[str]:
    """A box's line. Of an `old` one, it keeps `difficult`, and the digits unless the box has moved."""
    numbers = [np.format_float_positional(at + 0.0, trim="-") for at in rectangle_of(box).round(_DIGITS).flat]
    difficult = list(filter(_DIFFICULT.fullmatch, old[9:][-1:])) if old else [str(int(box.crowd))]
    return [*(old[:8] if is_in_place else numbers), name, *difficult]
