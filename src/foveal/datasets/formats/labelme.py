"""LabelMe: a JSON file of shapes for each image, which may hold the image too."""

import base64
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.folders import folded, path_parts
from foveal.base.images import opened, read_samples
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Entry, Header, Original
from foveal.datasets.parsing import drawn, loose_points
from foveal.datasets.parsing.class_table import class_name, find_table
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size
from foveal.datasets.parsing.drawn import Drawing, Shape, closed, merge_groups, points
from foveal.datasets.parsing.keypoints import Skeletons, keypoints_of
from foveal.datasets.parsing.loose_points import Sheet, points_of
from foveal.datasets.parsing.pairing import NO_IMAGE, ImageFinder, splits_of
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, VISIBLE

# LabelMe draws lines and points in these sizes when it exports masks.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
POINT_TYPES = ("point", "points")
HIDDEN_FLAGS = ("occluded", "hidden")
_HEADER = Header("labelme")


def find(source: Source) -> list[Path]:
    keys = r'"(shapes"\s*:\s*\[|imageData"|imagePath")'
    return [path for path in source.label_files({".json"}) if mentions(path, keys)]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    files = list(source.read_each(paths, _read_file).values())
    of_points = {point.name for file in files for point in file.points}
    table = find_table(source, used={*drawn.labels_in(file.drawing for file in files)})
    listed = table.names if table else []
    skeletons = Skeletons(source)
    posed = (
        loose_points.as_keypoints(source, list(map(_without_points, files)), listed, skeletons) if of_points else None
    )
    if of_points and not posed:
        source.note(f"Points are discs of radius {_POINT_RADIUS}, as LabelMe exports them.")
    drawings = drawn.narrowed(source, posed or [_merged(file.drawing) for file in files])
    used = drawn.labels_in(drawings)
    ids = drawn.numbered([*(name for name in listed if not posed or name in used or name not in of_points), *used])
    if table:
        unlisted = [name for name in ids if name not in table.names]
        source.warn(f"Labels that {source.name(table.path)} does not list are added as classes", *unlisted)
    finder = ImageFinder(source)
    pairs = [(photo, each) for each in drawings if (photo := _find_photo(finder, each))]
    splits = splits_of(source, [photo for photo, _ in pairs])
    return drawn.labelled_set(source, "labelme", pairs, ids, skeletons.by_label, splits)


def _merged(drawing: Drawing) -> Drawing:
    return replace(drawing, shapes=merge_groups((replace(shape), shape.group) for shape in drawing.shapes))


def _without_points(sheet: Sheet) -> Sheet:
    """A sheet whose shapes are merged by their groups, without the discs that stand for its points."""
    discs = {at for point in sheet.points for at in point.entries}
    shapes = [Shape(shape.label) if at in discs else shape for at, shape in enumerate(sheet.drawing.shapes)]
    return Sheet(_merged(replace(sheet.drawing, shapes=shapes)), sheet.points)


def _find_photo(finder: ImageFinder, drawing: Drawing) -> Path | None:
    """The image of a label file, or that file itself if the image is only inside it."""
    file = drawing.path
    named = finder.candidates(drawing.image_name, file, drawing.split)
    # Renaming an image together with its label file leaves the old name inside.
    beside = [path for path in finder.files.with_stem(file.stem) if path.parent == file.parent]
    if len(beside) == 1:
        if named and named != beside:
            finder.source.warn("Label files that name another image are paired with that of their own name", file)
        return beside[0]
    if drawing.extract and (len(named) != 1 or folded(named[0].stem) != folded(file.stem)):
        return file
    # Where labels lie beside their images, a namesake in another folder is another image.
    strayed = "/" not in drawing.image_name and all(path.parent != file.parent for path in named)
    if strayed and file.parent in finder.folders:
        finder.source.warn(NO_IMAGE, file)
        return None
    return finder.find(drawing.image_name if named else file.stem, file, drawing.split)


def _embedded_image(path: Path) -> bytes:
    with expecting(path, "the embedded image"):
        return base64.b64decode(read_json(path)["imageData"])


def _read_file(source: Source, path: Path) -> Sheet:
    """A shape for each entry, where points are discs, and those points again."""
    content = read_json(path)
    with expecting(path, "the LabelMe file"):
        entries = list(content["shapes"])
        size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        image_path = "/".join(path_parts(content.get("imagePath") or ""))
    shapes = [Shape() for _ in entries]
    loose = []
    for at, entry in enumerate(entries):
        with drawn.reading_shape(source, path, f"shape {at + 1}"):
            shapes[at] = shape = shape_of(source, path, entry, at)
            shape.group = None if (group := entry.get("group_id")) is None else str(group)
            if entry.get("shape_type") in POINT_TYPES:
                loose += points_of(shape.label, keypoints_in(entry), shape.group, at)
    extract = _embedded_image if content.get("imageData") else None
    return Sheet(Drawing(path, shapes, size, image_path, source.split(path), extract=extract, erases=True), loose)


def keypoints_in(entry: Entry) -> np.ndarray:
    """The keypoints [K, 3] of a shape of points. Scripts write null, or nothing, for one that is not labelled."""
    is_hidden = entry.get("difficult") or any((entry.get("flags") or {}).get(flag) for flag in HIDDEN_FLAGS)
    places = np.array([each or [None, None] for each in entry.get("points") or [None]], float).reshape(-1, 2)
    return keypoints_of(np.insert(places, 2, HIDDEN if is_hidden else VISIBLE, axis=1))


def originals(path: Path) -> dict[str, Original]:
    """What a file that `read` has accepted says of its one image, which has no id."""
    fields = read_json(path)
    return {"": Original(_HEADER, fields | {"shapes": [], "imageData": None}, list(fields["shapes"]))}


def shape_of(source: Source, path: Path, entry: dict[str, Any], position: int) -> Shape:
    shape = Shape(class_name(entry["label"]), layer=position)  # LabelMe paints each shape over those before it
    kind = entry.get("shape_type") or "polygon"
    if kind in POINT_TYPES:
        shape.polygons = [polygons.ellipse(at[:2], _POINT_RADIUS, _POINT_RADIUS) for at in keypoints_in(entry) if at[2]]
        return shape
    vertices = points(entry["points"])
    if kind == "mask":
        with opened(path, base64.b64decode(entry["mask"])) as image:
            rle = masks.encode(read_samples(image).values[..., 0])
        left, top = vertices.min(axis=0)
        shape.patches = [(rle, int(left), int(top))]
    elif kind in ("polygon", "oriented_rectangle", "rotation"):
        shape.polygons = closed(source, [vertices], path)
        if kind != "polygon" and len(vertices) == 4:
            shape.corners = vertices
            shape.is_rectangle = True
    elif kind == "rectangle":
        shape.polygons = [polygons.rectangle(*polygons.extent(vertices))]
        shape.is_rectangle = True
    elif kind == "circle":
        radius = float(np.hypot(*(vertices[1] - vertices[0])))
        shape.polygons = [polygons.ellipse(vertices[0], radius, radius)]
    elif kind in ("line", "linestrip"):
        source.note(f"Lines are objects {_LINE_WIDTH} pixels wide, as LabelMe exports them.")
        shape.polygons = polygons.stroke(vertices, _LINE_WIDTH)
    else:
        source.warn(f"Shapes of the unknown type {kind} are skipped", path)
    return shape
