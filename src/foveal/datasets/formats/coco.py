"""COCO JSON: polygons, RLE, boxes, keypoints and crowds, in COCO's own layout or Roboflow's."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.grouping import grouped
from foveal.base.text import heading_key, read_table
from foveal.datasets import BOXED, Need
from foveal.datasets.conventions import Convention, Layout
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Entry, Header, Original
from foveal.datasets.formats import label_studio
from foveal.datasets.parsing import drawn, layout
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size, whole
from foveal.datasets.parsing.drawn import IGNORE, Drawing, Shape, closed, points, reading_box
from foveal.datasets.parsing.keypoints import Skeletons, distinct, keypoints_of, mirrored_by
from foveal.datasets.parsing.source import Source
from foveal.datasets.splits import SPLITS, split_named
from foveal.labels import masks
from foveal.labels.labels import Skeleton, is_background
from foveal.labels.masks import Rle

# COCO has no way to say "unlabelled". Other tools pass over this key of an image.
VOID_KEY = "unlabelled"
# Nor has it layers. This key of an annotation has the name that CVAT gives them.
LAYER_KEY = "z_order"
# Nor does it say which keypoints a mirror swaps. This key of a category has the name that YOLO gives them.
MIRROR_KEY = "flip_idx"
_CONVENTION = Convention(Layout.XYWH)
_OTHER_TASKS = {"captions", "keypoints", "panoptic", "stuff", "info"}
_LISTED = ("image_id", "path", "split")
"""The columns of the `images.csv` that `predict --boxes` writes beside its `annotations.json`."""


@dataclass
class _File:
    path: Path
    split: str | None
    ids: dict[str, int]
    """The category id of each class name."""
    parents: set[str]
    """The names that are the supercategory of another."""
    drawings: list[Drawing]

    @property
    def has_keypoints(self) -> bool:
        return any(shape.keypoints is not None for drawing in self.drawings for shape in drawing.shapes)


def find(source: Source) -> list[Path]:
    # The name counts too, so that an emptied or cut-off file is reported rather than passed over.
    paths = [
        path
        for path in source.label_files({".json"})
        if mentions(path, r'"(images|annotations|categories)"\s*:\s*\[')
        or re.search(r"^instances_(train|val|test)|\.coco$", path.stem.lower())
    ]
    # Label Studio's own export has "annotations" too, and its YOLO export lists "categories" in notes.json.
    paths = [path for path in paths if path.name != "notes.json" and not label_studio.is_export(path)]
    if source.need is Need.KEYPOINTS and (named := [path for path in paths if "keypoints" in layout.words(path.stem)]):
        return named
    return [path for path in paths if not _OTHER_TASKS & set(layout.words(path.stem))] or paths


def read(source: Source, paths: list[Path]) -> LabelledSet:
    skeletons = Skeletons(source)
    paths = sorted(paths, key=lambda path: SPLITS.index(source.split_of_labels(path) or "train"))
    files = [_read_file(source, path, skeletons) for path in paths]
    if source.need is Need.KEYPOINTS:
        posed = {file.split for file in files if file.has_keypoints}
        plain = [file.path for file in files if file.split in posed and not file.has_keypoints]
        source.warn("Files with no keypoints beside files with keypoints are skipped", *plain)
        files = [file for file in files if file.path not in plain]
    drawings = drawn.narrowed(source, [drawing for file in files for drawing in _as_listed(source, file)])
    used = drawn.labels_in(drawings)
    if any(map(is_background, used)):
        source.note("Annotations of the category background are not objects.")
    ids = _merged_ids(source, files, used)
    return drawn.labelled_set(source, "coco", drawn.pair_with_images(source, drawings), ids, skeletons.by_label)


def _as_listed(source: Source, file: _File) -> list[Drawing]:
    """The drawings of a file. If `predict --boxes` wrote it, those that it finished, with their paths and splits."""
    listing = file.path.with_name("images.csv")
    if file.path.name != "annotations.json" or not listing.is_file() or not mentions(listing, r"\W+".join(_LISTED)):
        return file.drawings
    table = read_table(listing, {name: [heading_key(name)] for name in _LISTED}, _LISTED)
    cells = ([row.cell(table.columns.get(name)) for name in _LISTED] for row in table.rows)
    listed = {key: (path, split_named(split)) for key, path, split in cells}
    drawings = []
    for each in file.drawings:
        if each.key in listed:
            path, split = listed[each.key]
            drawings.append(replace(each, image_name=path, split=split))
        else:
            source.warn(f"Images that {source.name(listing)} does not list are skipped", each.image_name)
    return drawings


def _read_file(source: Source, path: Path, skeletons: Skeletons) -> _File:
    """`skeletons` gains those of the file."""
    content = read_json(path)
    if not isinstance(content, dict) or not {"images", "categories"} <= content.keys():
        raise UsageError(
            f'{path} is not a COCO data set, which is an object with "images", "annotations" and '
            '"categories". Export it again, or move it out of the data folder.'
        )
    with expecting(path, "the list of categories"):
        names = category_names(content["categories"])
        parents = {row.get("supercategory") for row in content["categories"]}
        point_names = {}
        for row in content["categories"]:
            if row.get("keypoints") and not source.needs_masks:
                label, own = names[whole(row["id"])], _skeleton(source, path, row)
                skeletons.declare(label, own, path)
                point_names[label] = own.names
    entries = images_by_key(path, content)
    with expecting(path, "the list of annotations"):
        annotations = list(content.get("annotations", []))
    if "annotations" not in content:  # a bare list of images, which must not train as negatives
        source.warn('Files with no "annotations" are skipped', path)
        entries = {}

    shapes: dict[str, list[Shape]] = defaultdict(list)
    seen = Counter[str]()
    for position, annotation in enumerate(annotations, 1):
        with drawn.reading_shape(source, path, f"annotation {position} of {len(annotations)}"):
            where = f"annotation {annotation.get('id', position)} of {source.name(path)}"
            image = image_key(annotation["image_id"])
            if "segments_info" in annotation:
                raise UsageError(f"{path} holds panoptic labels, which are not read. Use the instances file.")
            if image not in entries:
                source.warn('Annotations of an image that is not in "images" are skipped', where)
                continue
            shape = Shape(entries=(seen[image],))
            seen[image] += 1
            is_drawn = (annotation.get("segmentation") or [[]]) != [[]]
            if _is_brush_mask(annotation):
                source.note("CVAT marks every brush mask as a crowd, so each is read as one object.")
            if source.need in BOXED:
                shapes[image].append(shape)
                _read_class(shape, annotation, names)
                if is_drawn:
                    with reading_box(source, where, "Masks that are malformed leave their objects just a box"):
                        _read_segmentation(source, shape, annotation["segmentation"], where)
                _read_box(shape, annotation, skeletons, point_names)
                continue
            if is_drawn:
                _read_class(shape, annotation, names)
                _read_segmentation(source, shape, annotation["segmentation"], where)
            if not source.needs_masks:  # a large file is read sooner without what no mask needs
                with reading_box(source, where):
                    _read_class(shape, annotation, names)
                    _read_box(shape, annotation, skeletons, point_names)
            if shape.has_place or not is_drawn:
                shape.where = "" if shape.has_region else where
                shapes[image].append(shape)

    if sum(shape.crowd for own in shapes.values() for shape in own) > max(1, len(annotations) / 2):
        source.warn(
            "Files that mark most annotations as crowds, which are neither learned nor scored, "
            'need "iscrowd": 0 on those that are one object',
            path,
        )
    if any("not_exhaustive_category_ids" in entry for entry in entries.values()):
        source.note("LVIS labels only some classes in each image. Objects of the others train as background.")
    is_cvat = any(isinstance(each, dict) and _cvat_attributes(each) for each in annotations[:1])
    split = source.split_of_labels(path)
    drawings = []
    for key, entry in entries.items():
        with expecting(path, f"the image with the id {key}"):
            if VOID_KEY in entry:
                shapes[key].append(Shape(IGNORE, rle=_rle(entry[VOID_KEY])))
            size = stated_size(entry.get("width"), entry.get("height"))
            name = entry["coco_url" if "coco_url" in entry and "file_name" not in entry else "file_name"]  # as in LVIS
            drawing = Drawing(path, shapes[key], size, name.strip(), split, key, convention=_CONVENTION, erases=is_cvat)
            drawings.append(drawing)
    return _File(path, split, {name: number for number, name in names.items()}, parents, drawings)


def originals(path: Path) -> dict[str, Original]:
    """What a file that `read` has accepted says of each image, by the image's id."""
    fields = read_json(path)
    annotations = grouped(fields["annotations"], lambda each: image_key(each["image_id"]))
    orders = {key: [each.get("id") for each in fields[key]] for key in ("images", "annotations")}
    header = Header("coco", fields | orders)
    return {key: Original(header, each, annotations.get(key, [])) for key, each in images_by_key(path, fields).items()}


def images_by_key(path: Path, content: Entry) -> dict[str, Entry]:
    """The entry of each image of a COCO file, by its `image_key`."""
    with expecting(path, "the list of images"):
        by_key = grouped(content["images"], lambda entry: image_key(entry["id"]))
        if repeated := [key for key, entries in by_key.items() if len(entries) > 1]:
            raise ValueError(f"several images have the id {repeated[0]}")
    return {key: entries[0] for key, entries in by_key.items()}


def image_key(image_id: Any) -> str:
    """An id as text that is the same whether a script wrote 7, 7.0 or "7"."""
    return str(image_id).strip().removesuffix(".0")


def category_names(rows: list[Entry]) -> dict[int, str]:
    names: dict[int, str] = {}
    for row in rows:
        number, name = whole(row["id"]), class_name(row["name"])
        if names.setdefault(number, name) != name:
            raise ValueError(f"{names[number]} and {name} both have the id {number}")
    # Roboflow repeats a project's only class as its own supercategory, under the id 0.
    twins = {whole(row["id"]) for row in rows if row.get("supercategory") == "none" and whole(row["id"]) == 0}
    counts = Counter(name for number, name in names.items() if number not in twins)
    return {
        number: f"{name} ({number})" if counts[name] > (number not in twins) else name
        for number, name in sorted(names.items())
    }


def _skeleton(source: Source, path: Path, category: Entry) -> Skeleton:
    """COCO's edges count the keypoints from 1. Other files count from 0, which shows if one has a 0, or use names."""
    if not isinstance(category["keypoints"], list):
        raise TypeError(f"the keypoints of {category['name']} should be a list of names")
    names = distinct(map(class_name, category["keypoints"]))
    pairs = [list(map(image_key, pair)) for pair in category.get("skeleton") or []]
    first = 0 if any("0" in pair for pair in pairs) else 1
    places = {name: at for at, name in enumerate(names)} | {str(at + first): at for at in range(len(names))}
    edges = [(places[pair[0]], places[pair[1]]) for pair in pairs if len(pair) == 2 and places.keys() >= set(pair)]
    if len(edges) < len(pairs):
        source.warn("Edges that do not join two keypoints are skipped", f"{category['name']} in {source.name(path)}")
    return Skeleton(names, tuple(edges), mirrored_by(source, path, category.get(MIRROR_KEY), len(names)))


def _cvat_attributes(annotation: Entry) -> Entry:
    """The attributes of an annotation, if CVAT exported it."""
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) and "occluded" in attributes else {}


def _is_brush_mask(annotation: Entry) -> bool:
    return isinstance(annotation.get("segmentation"), dict) and bool(_cvat_attributes(annotation))


def _read_class(shape: Shape, annotation: Entry, names: dict[int, str]) -> None:
    if (number := whole(annotation["category_id"])) not in names:
        raise ValueError(f'its category {number} is not in "categories"')
    shape.label = names[number]
    is_crowd = bool(whole(annotation.get("iscrowd") or 0)) and not _is_brush_mask(annotation)
    shape.crowd = is_crowd or annotation.get("ignore") == 1
    shape.layer = layer if isinstance(layer := annotation.get(LAYER_KEY), int) else 0
    if isinstance(score := annotation.get("score"), int | float) and math.isfinite(score):
        shape.score = float(score)


def _read_segmentation(source: Source, shape: Shape, segmentation: Any, where: str) -> None:
    if isinstance(segmentation, dict):
        shape.rle = _rle(segmentation)
    elif isinstance(segmentation, list):
        shape.polygons = closed(source, _rings(segmentation), where)
    else:
        raise TypeError("its segmentation is neither polygons nor RLE")


def _read_box(shape: Shape, annotation: Entry, skeletons: Skeletons, point_names: dict[str, tuple[str, ...]]) -> None:
    """Read the box, a rotated box's `corners` as foveal writes them, and the keypoints that `point_names` names."""
    if annotation.get("bbox"):
        corner, sides = points(annotation["bbox"])
        if not shape.has_region:
            shape.place_box(np.array([corner, corner + sides]), float(_cvat_attributes(annotation).get("rotation", 0)))
        elif sides.any():  # scripts that have only masks write four zeros
            shape.box = np.array([corner, corner + sides])
    if annotation.get("corners"):
        shape.corners = points(annotation["corners"]).reshape(4, 2)
    values = np.array(annotation.get("keypoints") or [], float)
    if values.any() or (values.size and shape.label in point_names):
        known = skeletons.by_label.get(shape.label) or Skeleton.numbered(values.size // 3)
        names = point_names.get(shape.label, known.names)
        shape.keypoints = skeletons.arranged(shape.label, dict(zip(names, _keypoints(values, len(names)), strict=True)))
    if not shape.has_place:
        raise ValueError("it has no box")


def _keypoints(values: np.ndarray, count: int) -> np.ndarray:
    if values.size not in (2 * count, 3 * count) or not count:
        raise ValueError(f"it should have x, y and a visibility for each of {count} keypoints")
    return keypoints_of(values.reshape(count, -1))


def _rings(segmentation: list[Any]) -> list[np.ndarray]:
    # One polygon may come without the list around it, flat or as pairs.
    bare = not isinstance(segmentation[0], list) or (
        len(segmentation) > 2 and all(len(part) == 2 for part in segmentation)
    )
    return [points(part) for part in ([segmentation] if bare else segmentation)]


def outlines(segmentation: Any) -> list[np.ndarray]:
    """The polygons that are read from an annotation's segmentation. RLE has none."""
    return [ring for ring in _rings(segmentation) if len(ring) >= 3] if isinstance(segmentation, list) else []


def _rle(stored: Entry) -> Rle:
    height, width = map(whole, stored["size"])
    lengths = masks.runs(stored) if isinstance(stored["counts"], str) else stored["counts"]
    return masks.from_runs(lengths, (width, height))


def _merged_ids(source: Source, files: list[_File], used: list[str]) -> dict[str, int]:
    """The id of each class. Classes are matched by name, since each export of a split may number them anew."""
    ids: dict[str, int] = {}
    for file in files:
        for name, number in file.ids.items():
            is_parent = name.removesuffix(f" ({number})") in file.parents
            if number == 0 and is_parent and name not in used and len(file.ids) > 1:
                continue  # Roboflow's heading above the real classes
            if name not in ids:
                ids[name] = max(ids.values()) + 1 if number in ids.values() else number
            if ids[name] != number:
                source.warn(
                    f"Categories with other ids than in {source.name(files[0].path)} are matched by name",
                    f"{name} in {source.name(file.path)}",
                )
    return ids
