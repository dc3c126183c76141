"""VGG Image Annotator 1 and 2: a JSON export, or a saved project."""

from pathlib import Path
from typing import Any

from foveal.base.folders import natural_key
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing import drawn, layout
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_json
from foveal.datasets.parsing.drawn import Drawing, Shape, closed, points
from foveal.datasets.parsing.source import Source
from foveal.labels import polygons

# VIA has no field for the class: people add an attribute. These are its likely names, the likeliest first.
_CLASS_WORDS = (
    "class", "classes", "classification", "category", "label", "labels", "type", "object", "objects", "name", "names",
)  # fmt: skip

Attributes = dict[str, str]
"""The attributes of a region that are filled in."""


def find(source: Source) -> list[Path]:
    return [path for path in source.label_files({".json"}) if mentions(path, r'"(regions"\s*:|_via_)')]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    entries = [(path, *entry) for path in paths for entry in _read_file(source, path)]
    filled_in = [attributes for _, _, regions in entries for _, attributes in regions]
    key = class_attribute(source, filled_in)
    names = sorted({attributes[key] for attributes in filled_in if key in attributes}, key=natural_key)
    names = names or ["object"]
    # With one class there is no doubt about a region that was left blank.
    default = names[0] if len(names) == 1 else ""

    drawings = []
    for path, written, regions in entries:
        for shape, attributes in regions:
            shape.label = attributes.get(key, default)
            if not shape.label:
                source.warn(f'Regions with no "{key}" are skipped', written)
        shapes = [shape for shape, _ in regions if shape.label]
        drawings.append(Drawing(path, shapes, image_name=written, split=source.split_of_labels(path), erases=True))
    pairs = drawn.pair_with_images(source, drawn.narrowed(source, drawings))
    return drawn.labelled_set(source, "via", pairs, drawn.numbered(names))


def _read_file(source: Source, path: Path) -> list[tuple[str, list[tuple[Shape, Attributes]]]]:
    """The name and the regions of each image. Their shapes have no labels yet."""
    content = read_json(path)
    with expecting(path, "the list of images"):
        entries = _values(content.get("_via_img_metadata", content) if isinstance(content, dict) else content)
        images = [(entry["filename"].strip(), _values(entry["regions"])) for entry in entries]
    result = []
    for name, stored in images:
        with expecting(path, f"a region of {name}"):
            regions = [(_shape(source, each["shape_attributes"], name), _attributes(each)) for each in stored]
        result.append((name, [(shape, attributes) for shape, attributes in regions if shape.has_region]))
    return result


def _values(collection: Any) -> list[Any]:
    """The items of a list. VIA 1 has an object with numbered keys where VIA 2 has a list."""
    return list(collection.values() if isinstance(collection, dict) else collection)


def _shape(source: Source, fields: dict[str, Any], image: str) -> Shape:
    kind = fields["name"]
    shape = Shape(is_rectangle=kind == "rect")
    if kind in ("polygon", "polyline"):  # a polyline is nearly always a polygon that was left open
        vertices = points(list(zip(fields["all_points_x"], fields["all_points_y"], strict=True)))
        shape.polygons = closed(source, [vertices], image)
    elif kind == "rect":
        corner, sides = points([fields[key] for key in ("x", "y", "width", "height")])
        shape.polygons = [polygons.rectangle(corner, corner + sides)]
    elif kind in ("circle", "ellipse"):
        keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
        centre, radii = points([fields[key] for key in keys])
        shape.polygons = [polygons.ellipse(centre, radii[0], radii[1], float(fields.get("theta", 0)))]
    else:
        source.warn(f"Regions of the type {kind} are skipped", image)
    return shape


def _attributes(region: dict[str, Any]) -> Attributes:
    filled_in = {}
    for key, value in (region.get("region_attributes") or {}).items():
        # Check boxes are saved as an object of the options.
        text = " ".join(sorted(filter(value.get, value))) if isinstance(value, dict) else value
        if text is not None and str(text).strip():
            filled_in[key] = class_name(text)
    return filled_in


def names_class(key: str) -> bool:
    """Whether an attribute has one of the usual names for the class."""
    return any(word in _CLASS_WORDS for word in layout.words(key))


def class_attribute(source: Source, regions: list[Attributes]) -> str:
    """The attribute whose name is likeliest to mean the class, among those that most regions have."""

    def rank(key: str) -> tuple[bool, int, bool, int, str]:
        values = [attributes[key] for attributes in regions if key in attributes]
        likely = [_CLASS_WORDS.index(word) for word in layout.words(key) if word in _CLASS_WORDS]
        is_rare = len(values) < len(regions) / 2
        is_number = all(value.isdigit() for value in values)  # `class_name` says more than `class_id`
        return is_rare, min(likely, default=len(_CLASS_WORDS)), is_number and bool(likely), len(set(values)), key

    keys = sorted(set().union(*regions), key=rank)
    if not keys:
        source.note('The regions have no attributes, so they are of one class, "object".')
        return ""
    others = f', not from {source.findings.some(keys[1:])}. To use another, rename it "class"' if keys[1:] else ""
    source.note(f'Classes are read from the attribute "{keys[0]}"{others}.')
    return keys[0]
