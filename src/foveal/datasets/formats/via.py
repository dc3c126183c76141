"""VGG Image Annotator 1 and 2: a JSON export, or a saved project."""

from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import some
from foveal.base.folders import natural_key
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_json
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.shapes import Categories, Drawing, Shape, closed, points
from foveal.datasets.parsing.source import Source
from foveal.labels import polygons

# VIA has no field for the class: people add an attribute. These are its likely names, the likeliest first.
_CLASS_WORDS = (
    "class",
    "classes",
    "category",
    "label",
    "labels",
    "type",
    "object",
    "objects",
    "name",
    "names",
)

Region = tuple[list[np.ndarray], dict[str, str]]
"""The polygon of a region, and those of its attributes that are filled in."""


def find(source: Source) -> list[Path]:
    return [path for path in source.label_files({".json"}) if mentions(path, r'"(regions"\s*:|_via_)')]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    entries = [(path, *entry) for path in paths for entry in _read_file(source, path)]
    filled_in = [attributes for _, _, regions in entries for _, attributes in regions]
    key = _class_attribute(source, filled_in)
    names = sorted({attributes[key] for attributes in filled_in if key in attributes}, key=natural_key)
    categories = Categories.numbered(names or ["object"])
    # With one class there is no doubt about a region that was left blank.
    default = (names or ["object"])[0] if len(names) < 2 else None

    finder = ImageFinder(source)
    images = []
    for path, written, regions in entries:
        shapes = []
        for outline, attributes in regions:
            if label := attributes.get(key, default):
                shapes.append(Shape(label, outline))
            else:
                source.warn(f'Regions with no "{key}" are skipped', written)
        split = source.split_of_labels(path)
        if photo := finder.find(written, path, split):
            drawing = Drawing(path, shapes, categories.indices)
            images.append(LabelledImage(source.name(photo), split or source.split(photo), (photo, path), drawing))
    return source.finish("via", categories.classes, categories.ids, images)


def _read_file(source: Source, path: Path) -> list[tuple[str, list[Region]]]:
    content = read_json(path)
    with expecting(path, "the list of images"):
        entries = _values(content.get("_via_img_metadata", content) if isinstance(content, dict) else content)
        images = [(entry["filename"].strip(), _values(entry["regions"])) for entry in entries]
    result = []
    kinds: set[str] = set()
    for name, stored in images:
        with expecting(path, f"a region of {name}"):
            kinds.update(region["shape_attributes"]["name"] for region in stored)
            regions = [(_outline(source, each["shape_attributes"], name), _attributes(each)) for each in stored]
        result.append((name, [region for region in regions if region[0]]))
    if kinds == {"rect"}:
        source.warn("Files with boxes and no masks have each rectangle filled as it is", path)
    return result


def _values(collection: Any) -> list[Any]:
    """VIA 1 numbers the keys of an object where VIA 2 has a list."""
    return list(collection.values() if isinstance(collection, dict) else collection)


def _outline(source: Source, shape: dict[str, Any], image: str) -> list[np.ndarray]:
    kind = shape["name"]
    if kind in ("polygon", "polyline"):  # a polyline is nearly always a polygon that was left open
        return closed(source, [points(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))], image)
    if kind == "rect":
        corner, extent = points([shape[key] for key in ("x", "y", "width", "height")])
        return [polygons.rectangle(corner, corner + extent)]
    if kind in ("circle", "ellipse"):
        keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
        centre, radii = points([shape[key] for key in keys])
        return [polygons.ellipse(centre, radii[0], radii[1], float(shape.get("theta", 0)))]
    source.warn(f"Regions of the type {kind} are skipped", image)
    return []


def _attributes(region: dict[str, Any]) -> dict[str, str]:
    filled_in = {}
    for key, value in (region.get("region_attributes") or {}).items():
        # Check boxes are saved as an object of the options.
        text = " ".join(sorted(filter(value.get, value))) if isinstance(value, dict) else value
        if text is not None and str(text).strip():
            filled_in[key] = class_name(text)
    return filled_in


def _class_attribute(source: Source, regions: list[dict[str, str]]) -> str:
    """Of the attributes that most regions have, the one whose name is likeliest to mean the class."""

    def rank(key: str) -> tuple[bool, int, int, str]:
        values = [attributes[key] for attributes in regions if key in attributes]
        likely = [_CLASS_WORDS.index(word) for word in layout.words(key) if word in _CLASS_WORDS]
        return len(values) < len(regions) / 2, min(likely, default=len(_CLASS_WORDS)), len(set(values)), key

    keys = sorted(set().union(*regions), key=rank)
    if not keys:
        source.note('The regions have no attributes, so they are of one class, "object".')
        return ""
    others = f', not from {some(keys[1:])}. To use another, rename it "class"' if keys[1:] else ""
    source.note(f'Classes are read from the attribute "{keys[0]}"{others}.')
    return keys[0]
