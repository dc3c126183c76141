"""LabelMe: a JSON file of shapes for each image, which may hold the image too."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.folders import folded, natural_key, path_parts
from foveal.base.images import opened
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.originals import Header, Original
from foveal.datasets.parsing.class_table import class_name, find_table
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size
from foveal.datasets.parsing.pairing import NO_IMAGE, ImageFinder, splits_of
from foveal.datasets.parsing.shapes import (
    Categories,
    Drawing,
    Patch,
    Shape,
    closed,
    merge_groups,
    points,
)
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.masks import Size

# As LabelMe draws them when it exports masks.
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_HEADER = Header("labelme")


@dataclass(frozen=True)
class _File:
    path: Path
    image_path: str
    embedded: bool
    size: Size | None
    shapes: list[Shape]
    kinds: set[str]


def find(source: Source) -> list[Path]:
    keys = r'"(shapes"\s*:\s*\[|imageData"|imagePath")'
    return [path for path in source.label_files({".json"}) if mentions(path, keys)]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    files, failures = [], []
    for path in paths:
        try:
            files.append(_read_file(source, path))
        except UsageError as error:
            failures.append(error)
            source.warn("Label files that cannot be read are skipped", str(error).rstrip("."))
    if not files:
        raise failures[0]
    if set().union(*(file.kinds for file in files)) == {"rectangle"}:
        source.findings.warnings.append(
            "The labels have boxes and no masks: every shape is a rectangle, and is filled as one."
        )

    table = find_table(source)
    used = sorted({shape.label for file in files for shape in file.shapes}, key=natural_key)
    categories = Categories.numbered([*(table.names if table else []), *used])
    if table:
        unlisted = [name for name in categories.indices if name not in table.names]
        source.warn(f"Labels that {source.name(table.path)} does not list are added as classes", *unlisted)

    finder = ImageFinder(source)
    photos = {file.path: photo for file in files if (photo := _find_photo(finder, file))}
    splits = splits_of(source, photos.values())
    images = []
    for file in files:
        if photo := photos.get(file.path):
            drawing = Drawing(file.path, file.shapes, categories.indices, file.size, erases=True)
            split = source.split(file.path) or splits[photo]
            parts, extract = ((photo,), _embedded_image) if photo == file.path else ((photo, file.path), None)
            images.append(LabelledImage(source.name(photo), split, parts, drawing, extract))
    return source.finish("labelme", categories.classes, categories.ids, images)


def _find_photo(finder: ImageFinder, file: _File) -> Path | None:
    """The image of a label file, or that file itself if the image is only inside it."""
    source, split = finder.source, finder.source.split(file.path)
    named = finder.candidates(file.image_path, file.path, split)
    # Renaming an image together with its label file leaves the old name inside.
    beside = [path for path in finder.files.with_stem(file.path.stem) if path.parent == file.path.parent]
    if len(beside) == 1:
        if named and named != beside:
            source.warn("Label files that name another image are paired with that of their own name", file.path)
        return beside[0]
    if file.embedded and (len(named) != 1 or folded(named[0].stem) != folded(file.path.stem)):
        return file.path
    # Where labels lie beside their images, a namesake in another folder is another image.
    strayed = "/" not in file.image_path and all(path.parent != file.path.parent for path in named)
    if strayed and file.path.parent in finder.folders:
        source.warn(NO_IMAGE, file.path)
        return None
    return finder.find(file.image_path if named else file.path.stem, file.path, split)


def _embedded_image(path: Path) -> bytes:
    with expecting(path, "the embedded image"):
        return base64.b64decode(read_json(path)["imageData"])


def _read_file(source: Source, path: Path) -> _File:
    content = read_json(path)
    with expecting(path, "the LabelMe file"):
        entries = list(content["shapes"])
        size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        image_path = "/".join(path_parts(content.get("imagePath") or ""))
    shapes, kinds = [], set()
    for position, entry in enumerate(entries, 1):
        with expecting(path, f"shape {position}"):
            shapes.append((shape_of(source, path, entry), entry.get("group_id")))
            kinds.add(_kind(entry))
    return _File(path, image_path, bool(content.get("imageData")), size, merge_groups(shapes), kinds)


def originals(path: Path) -> dict[str, Original]:
    """What a file that `read` has accepted says of its one image, which has no id."""
    fields = read_json(path)
    return {"": Original(_HEADER, fields | {"shapes": [], "imageData": None}, list(fields["shapes"]))}


def _kind(entry: dict[str, Any]) -> str:
    return entry.get("shape_type") or "polygon"


def shape_of(source: Source, path: Path, entry: dict[str, Any]) -> Shape:
    shape, vertices, kind = Shape(class_name(entry["label"])), points(entry["points"]), _kind(entry)
    if kind == "mask":
        with opened(path, base64.b64decode(entry["mask"])) as image:
            rle = masks.encode(np.asarray(image.convert("L")))
        left, top = vertices.min(axis=0)
        shape.patches = [Patch(rle, int(left), int(top))]
    elif kind in ("polygon", "oriented_rectangle", "rotation"):
        shape.polygons = closed(source, [vertices], path)
    elif kind == "rectangle":
        shape.polygons = [polygons.rectangle(vertices.min(axis=0), vertices.max(axis=0))]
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
