"""Label Studio's JSON, JSON-MIN and CSV exports: rectangles, polygons, ellipses and brush masks, in percent."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.folders import IMAGE_SUFFIXES
from foveal.base.grouping import grouped
from foveal.base.text import read_table
from foveal.datasets.conventions import Convention, Layout, Unit
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Entry
from foveal.datasets.parsing import drawn
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size
from foveal.datasets.parsing.drawn import Drawing, Shape, closed, points, reading_box
from foveal.datasets.parsing.pairing import path_in
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.masks import Rle, Size

_CONVENTION = Convention(Layout.XYWH, Unit.PERCENT)
_SIZE_KEYS = ("original_width", "original_height")
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle")
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "keypointlabels", "labels")
_TASK_KEYS = ("id", "annotation_id", "updated_at", "created_at")
"""The columns that a CSV export adds to those of the project."""


@dataclass(frozen=True)
class _Annotation:
    """What one person drew on one image."""

    regions: list[Entry]
    rank: tuple[bool, str]
    """Whether it is marked as the ground truth, and when it was last saved. The highest of an image is used."""


def is_export(path: Path) -> bool:
    """Whether a file holds tasks. Its start may have only tasks that no one has labelled yet."""
    if path.suffix.lower() != ".json":
        return mentions(path, r"^[^\n]*\bannotation_id\b") and mentions(path, r"^[^\n]*\blead_time\b")
    is_full = mentions(path, r'"(annotations|completions)"\s*:\s*\[') and mentions(path, r'"(from_name|data)"\s*:')
    is_list = mentions(path, r"^\W*?\[")
    has_results = mentions(path, r'"result"\s*:\s*\[')
    return (is_full and (is_list or has_results)) or (is_list and mentions(path, r'"(annotation_id|original_width)"'))


def find(source: Source) -> list[Path]:
    paths = list(filter(is_export, source.label_files({".json", ".csv", ".tsv"})))
    return [path for path in paths if path.suffix.lower() == ".json"] or paths


def read(source: Source, paths: list[Path]) -> LabelledSet:
    chosen = [(path, *each) for path in paths for each in _regions_by_image(source, path).items()]
    has_labels = any(_labels(region) for _, _, regions in chosen for region in regions)
    if not has_labels:
        source.note('The regions have no labels, so they are of one class, "object".')
    drawings = [_drawing(source, path, image, regions, has_labels) for path, image, regions in chosen]
    drawings = drawn.narrowed(source, drawings)
    ids = drawn.numbered(drawn.labels_in(drawings))
    return drawn.labelled_set(source, "label-studio", drawn.pair_with_images(source, drawings), ids)


def _regions_by_image(source: Source, path: Path) -> dict[str, list[Entry]]:
    """The regions of each image that someone has submitted. Predictions and drafts are no labels."""
    content = read_json(path) if path.suffix.lower() == ".json" else _table_rows(path)
    tasks = []
    for position, task in enumerate(content if isinstance(content, list) else [content], 1):
        with expecting(path, f"task {position}"):
            is_full = isinstance(task.get("data"), dict)
            tasks.append((_image_in(task["data"] if is_full else task), _of_task(task) if is_full else _of_row(task)))
    regions = {}
    for image, own in grouped(tasks, lambda task: task[0]).items():
        annotations = [each for _, found in own for each in found]
        if len(annotations) > 1:
            source.warn(
                "Of an image's several annotations, the ground truth or else the newest is used", path_in(image)
            )
        if annotations:
            regions[image] = max(reversed(annotations), key=lambda each: each.rank).regions
        else:
            source.warn("Tasks that were skipped or never submitted are left out", path_in(image))
    return regions


def _table_rows(path: Path) -> list[Entry]:
    """A CSV export as JSON-MIN, whose lists of regions it holds as text."""
    table = read_table(path, {key: (key.replace("_", ""),) for key in _TASK_KEYS}, {"annotation_id"})
    rows = []
    for row in table.rows:
        with expecting(path, f"line {row.line}"):
            cells = zip(table.header, row.cells, strict=False)
            rows.append({key: json.loads(cell) if cell.startswith("[{") else cell for key, cell in cells})
    return rows


def _image_in(fields: Entry) -> str:
    """The address of a task's image. The project's own configuration names the field that has it."""
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    addresses = [value for value in texts.values() if Path(path_in(value)).suffix.lower() in IMAGE_SUFFIXES]
    return texts["image"] if "image" in texts or not addresses else addresses[0]


def _of_task(task: Entry) -> list[_Annotation]:
    found = []
    for each in task.get("annotations") or task.get("completions") or []:
        if not (each.get("was_cancelled") or each.get("skipped")):
            values = [
                result.get("value", {}) | {key: result.get(key) for key in _SIZE_KEYS} for result in each["result"]
            ]
            found.append(_annotation(each, values))
    return found


def _of_row(row: Entry) -> list[_Annotation]:
    """JSON-MIN has a row for each annotation, and one without an `annotation_id` for a task that has none."""
    values = [each for cell in row.values() if isinstance(cell, list) for each in cell if isinstance(each, dict)]
    return [_annotation(row, values)] if values or row.get("annotation_id") else []


def _annotation(fields: Entry, values: list[Entry]) -> _Annotation:
    """A region is listed again with each label, choice or text that it has, so a copy without a label is dropped."""
    regions = [each for each in values if each.keys() & _GEOMETRY_KEYS]
    labelled = {_geometry(each) for each in regions if _labels(each)}
    bare = {place: each for each in regions if not _labels(each) and (place := _geometry(each)) not in labelled}
    saved = fields.get("updated_at") or fields.get("created_at") or ""
    return _Annotation([*filter(_labels, regions), *bare.values()], (bool(fields.get("ground_truth")), str(saved)))


def _geometry(region: Entry) -> str:
    return repr([region.get(key) for key in _GEOMETRY_KEYS])


def _labels(region: Entry) -> Any:
    return next(filter(None, map(region.get, _LABEL_KEYS)), None)


def _drawing(source: Source, path: Path, image: str, regions: list[Entry], has_labels: bool) -> Drawing:
    name = path_in(image)
    with expecting(path, f"the size of {name}"):
        size = next(filter(None, (stated_size(*map(each.get, _SIZE_KEYS)) for each in regions)), None)
    shapes = []
    for position, region in enumerate(regions, 1):
        part = f"region {position} of {name}"
        if "x" in region and not region.keys() & {"height", "radiusX"}:
            source.warn("Keypoints of Label Studio are skipped", name)
            continue
        shapes.append(shape := Shape(where=f"{source.name(path)}: {part}"))
        with reading_box(source, shape.where) if "height" in region else drawn.reading_shape(source, path, part):
            shape.label = _class_of(region) if has_labels else "object"
            _read_geometry(source, shape, region, size)
    split = source.split_of_labels(path)
    return Drawing(path, shapes, size, name, split, relative=True, convention=_CONVENTION, erases=True)


def _class_of(region: Entry) -> str:
    """Of several labels, the first is the class, as in Label Studio's own exports."""
    labels = _labels(region)
    return class_name(labels[0] if isinstance(labels, list) else labels)


def _read_geometry(source: Source, shape: Shape, region: Entry, size: Size | None) -> None:
    """A rectangle is turned about its top left corner and an ellipse about its centre, which `x` and `y` give."""
    if "points" in region:
        shape.polygons = closed(source, [points(region["points"]) / 100], shape.where)
        return
    radians = np.radians(float(region.get("rotation") or 0))
    if not size and (radians or "rle" in region):
        raise KeyError(_SIZE_KEYS[0])
    scale = np.array(size or (100, 100))  # only in pixels does a turn keep the shape
    if "rle" in region:
        shape.rle = _brush_mask(region["rle"], *scale)
    elif "radiusX" in region:
        centre, radii = points([region[key] for key in ("x", "y", "radiusX", "radiusY")]) / 100 * scale
        shape.polygons = [points(polygons.ellipse(centre, radii[0], radii[1], radians) / scale)]
    else:
        corner, sides = points([region[key] for key in ("x", "y", "width", "height")]) / 100
        box = np.array([corner, corner + sides])
        if radians:
            shape.corners = points(
                polygons.turned(polygons.rectangle(0 * sides, sides * scale), radians) / scale + corner
            )
        shape.box = box if shape.corners is None else polygons.extent(shape.corners)


def _brush_mask(packed: list[int], width: int, height: int) -> Rle:
    """The mask of a brush, which is the alpha channel of an RGBA image that is packed bit by bit.

    A header has the number of values, the bits of a value, and four widths that a length may have. Each run then has
    a bit for whether one value repeats, the choice of a width, its length, and its value or values.
    """
    bits = "".join(f"{byte:08b}" for byte in bytes(packed))
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("its brush mask is cut short")
        return int(bits[position - count : position], 2)

    if (total := take(32)) != 4 * width * height:
        raise ValueError(f"its brush mask is not of {width}×{height} pixels")
    value_bits = take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    values = np.zeros(total, np.uint8 if value_bits <= 8 else np.uint32)
    start = 0
    while start < total:
        repeats = take(1)
        length = take(length_bits[take(2)]) + 1
        values[start : start + length] = take(value_bits) if repeats else [take(value_bits) for _ in range(length)]
        start += length
    alpha = values.reshape(height, width, 4)[..., 3]
    return masks.encode(alpha > alpha.max() // 2)  # a stroke fades out at its edge
