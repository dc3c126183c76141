"""LabelMe: a JSON file of shapes for each image, which may hold the image too."""

import base64
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.folders import folded, natural_key, path_parts
from foveal.base.images import opened
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.originals import Header, Original
from foveal.datasets.parsing.class_table import class_name, find_table
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size
from foveal.datasets.parsing.drawings import Categories, Drawing, labels_in, narrowed
from foveal.datasets.parsing.pairing import NO_IMAGE, ImageFinder, splits_of
from foveal.datasets.parsing.shapes import Shape, closed, merge_groups, points
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons

# LabelMe draws lines and points in these sizes when it exports masks.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_HEADER = Header("labelme")


def find(source: Source) -> list[Path]:
    keys = r'"(shapes"\s*:\s*\[|imageData"|imagePath")'
    return [path for path in source.label_files({".json"}) if mentions(path, keys)]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    files = source.read_each(paths, _read_file)
    drawings = narrowed(source, [drawing for drawing, _ in files.values()])
    embedding = {path for path, (_, has_image) in files.items() if has_image}
    table = find_table(source)
    used = sorted(labels_in(drawings), key=natural_key)
    categories = Categories.numbered([*(table.names if table else []), *used])
    if table:
        unlisted = [name for name in categories.indices if name not in table.names]
        source.warn(f"Labels that {source.name(table.path)} does not list are added as classes", *unlisted)

    finder = ImageFinder(source)
    photos = {each.path: _find_photo(finder, each, each.path in embedding) for each in drawings}
    splits = splits_of(source, filter(None, photos.values()))
    images = []
    for drawing in drawings:
        if photo := photos[drawing.path]:
            labels_for = replace(drawing, categories=categories)
            parts, extract = ((photo,), _embedded_image) if photo == drawing.path else ((photo, drawing.path), None)
            images.append(LabelledImage(source.name(photo), drawing.split or splits[photo], parts, labels_for, extract))
    return source.finish("labelme", categories.classes, categories.ids, images)


def _find_photo(finder: ImageFinder, drawing: Drawing, embeds_image: bool) -> Path | None:
    """The image of a label file, or that file itself if the image is only inside it."""
    file = drawing.path
    named = finder.candidates(drawing.image_name, file, drawing.split)
    # Renaming an image together with its label file leaves the old name inside.
    beside = [path for path in finder.files.with_stem(file.stem) if path.parent == file.parent]
    if len(beside) == 1:
        if named and named != beside:
            finder.source.warn("Label files that name another image are paired with that of their own name", file)
        return beside[0]
    if embeds_image and (len(named) != 1 or folded(named[0].stem) != folded(file.stem)):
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


def _read_file(source: Source, path: Path) -> tuple[Drawing, bool]:
    """The shapes of a file, and whether it embeds its image."""
    content = read_json(path)
    with expecting(path, "the LabelMe file"):
        entries = list(content["shapes"])
        size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        image_path = "/".join(path_parts(content.get("imagePath") or ""))
    shapes = []
    for position, entry in enumerate(entries, 1):
        with expecting(path, f"shape {position}"):
            shapes.append((shape_of(source, path, entry), entry.get("group_id")))
    drawing = Drawing(path, merge_groups(shapes), size, image_path, source.split(path), erases=True)
    return drawing, bool(content.get("imageData"))


def originals(path: Path) -> dict[str, Original]:
    """What a file that `read` has accepted says of its one image, which has no id."""
    fields = read_json(path)
    return {"": Original(_HEADER, fields | {"shapes": [], "imageData": None}, list(fields["shapes"]))}


def shape_of(source: Source, path: Path, entry: dict[str, Any]) -> Shape:
    shape = Shape(class_name(entry["label"]))
    vertices = points(entry["points"])
    kind = entry.get("shape_type") or "polygon"
    if kind == "mask":
        with opened(path, base64.b64decode(entry["mask"])) as image:
            rle = masks.encode(np.asarray(image.convert("L")))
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
    elif kind in ("point", "points"):
        source.note(f"Points are discs of radius {_POINT_RADIUS}, as LabelMe exports them.")
        shape.polygons = [polygons.ellipse(point, _POINT_RADIUS, _POINT_RADIUS) for point in vertices]
    else:
        source.warn(f"Shapes of the unknown type {kind} are skipped", path)
    return shape
