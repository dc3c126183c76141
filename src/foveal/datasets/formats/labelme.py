"""LabelMe: a JSON file of shapes for each image, which may hold the image too.

Labels that came from LabelMe are written with their shape types and every field that no edit has outdated.
"""

import base64
import io
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.base.files import write_json, write_text
from foveal.base.folders import folded, path_parts
from foveal.base.images import opened, read_samples
from foveal.datasets import LabelOptions
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Entry, Export, Header, Item, Original, look_alike, same_place, same_polygons
from foveal.datasets.parsing import drawn, loose_points
from foveal.datasets.parsing.class_table import class_name, find_table
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size
from foveal.datasets.parsing.drawn import IGNORE, Drawing, Shape, closed, merge_groups, points
from foveal.datasets.parsing.keypoints import Skeletons, box_around, keypoints_of
from foveal.datasets.parsing.loose_points import Sheet, points_of
from foveal.datasets.parsing.pairing import NO_IMAGE, ImageFinder, splits_of
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, VISIBLE, VOID, Object, Skeleton, back_to_front, is_background
from foveal.labels.masks import Rle, Size

# LabelMe draws lines and points in these sizes when it exports masks.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_POINTS = ("point", "points")
_HIDDEN_FLAGS = ("occluded", "hidden")
_ALL_BUT_WHOLE = 0.99
"""A quadrilateral that fills this share of its smallest rectangle is that rectangle, but for rounding."""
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
            shapes[at] = shape = _shape_of(source, path, entry, at)
            shape.group = None if (group := entry.get("group_id")) is None else str(group)
            if entry.get("shape_type") in _POINTS:
                loose += points_of(shape.label, _keypoints(entry), shape.group, at)
    extract = _embedded_image if content.get("imageData") else None
    return Sheet(Drawing(path, shapes, size, image_path, source.split(path), extract=extract, erases=True), loose)


def _keypoints(entry: Entry) -> np.ndarray:
    """The keypoints [K, 3] of a shape of points. Scripts write null, or nothing, for one that is not labelled."""
    is_hidden = entry.get("difficult") or any((entry.get("flags") or {}).get(flag) for flag in _HIDDEN_FLAGS)
    places = np.array([each or [None, None] for each in entry.get("points") or [None]], float).reshape(-1, 2)
    return keypoints_of(np.insert(places, 2, HIDDEN if is_hidden else VISIBLE, axis=1))


def originals(path: Path) -> dict[str, Original]:
    """What a file that `read` has accepted says of its one image, which has no id."""
    fields = read_json(path)
    return {"": Original(_HEADER, fields | {"shapes": [], "imageData": None}, list(fields["shapes"]))}


def _shape_of(source: Source, path: Path, entry: dict[str, Any], position: int) -> Shape:
    shape = Shape(class_name(entry["label"]), layer=position)  # LabelMe paints each shape over those before it
    kind = entry.get("shape_type") or "polygon"
    if kind in _POINTS:
        shape.polygons = [polygons.ellipse(at[:2], _POINT_RADIUS, _POINT_RADIUS) for at in _keypoints(entry) if at[2]]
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


def write(export: Export) -> None:
    ids = export.data.object_ids
    written = set()
    for item in export.items:
        objects = export.objects(item)
        single = export.without_crowds(objects)
        renumbered = export.data.category_ids and list(ids.values()) != list(range(1, len(ids) + 1))
        export.lose("Category ids become the order of labels.txt", renumbered)
        is_mixed = export.data.has_masks and not all(each.region for each in objects)
        export.lose("Boxes become rectangles, which are filled like the masks beside them", is_mixed)
        export.lose_edges(single)
        export.lose_mirroring(single)
        export.lose(
            "Quadrilaterals become their smallest rectangles",
            any(each.corners is not None and not each.region and not _is_rectangle(each) for each in single),
        )
        shapes = _shapes(export, item, single)
        if item.original and not export.data.has_masks and shapes != item.original.entries:
            shapes = _shapes(export, item, single, ties=True)
        written |= {each["label"] for each in shapes if isinstance(each, dict) and each.get("shape_type") == "point"}
        image = item.write_image(export.out / item.split)
        content = {
            "version": "5.4.1",
            "flags": {},
            **(item.original.image if item.original else {}),
            "shapes": shapes,
            "imagePath": image.name,
            "imageData": None,
        }
        write_json(image.with_suffix(".json"), content | {"imageHeight": item.size[1], "imageWidth": item.size[0]})
    of_points = [name for each in export.data.skeletons.values() for name in each.names if name in written]
    names = dict.fromkeys([IGNORE, "_background_", *(export.data.classes[index] for index in ids), *of_points])
    write_text(export.out / "labels.txt", "".join(f"{name}\n" for name in names))


def _shapes(export: Export, item: Item, objects: list[Object], ties: bool = False) -> list[Entry]:
    """The shapes of an image: those that were imported in their old order, and then the new ones.

    With `ties`, imported points get their object's group id too: after an edit, places may not tell whose they are.
    """
    entries = item.original.entries if item.original else []
    if item.original and item.original.digest:
        names = {number: export.data.classes[at] for at, number in export.data.object_ids.items()}
        now = {
            old: names[number] for old, number in item.original.header.classes.items() if names.get(number, old) != old
        }
        return [each | {"label": now.get(class_name(each["label"]), each["label"])} for each in entries]
    source = Source(export.out, [], LabelOptions())  # its remarks were made at the import
    parsed = [_shape_of(source, export.out, entry, at) for at, entry in enumerate(entries) if export.data.has_masks]
    old = {at: [entry] for at, entry in item.original.carried.items()} if item.original else {}
    new: list[Entry] = []
    # A background shape cuts a hole in those before it, which an outline that was edited has already.
    last_hole = max((at for at, shape in enumerate(parsed) if is_background(shape.label)), default=-1)
    groups = _Groups(entries)

    entries_of = dict(zip(objects, item.entries_of(objects), strict=True))
    as_listed = [replace(each, layer=at) for at, each in enumerate(objects)]
    for each in objects if look_alike(objects, as_listed, item.size) else back_to_front(objects):
        dots = {at: entry for at, entry in entries_of[each].items() if _is_keypoint(export, item, entry)}
        own = {at: entry for at, entry in entries_of[each].items() if at not in dots}
        label = export.data.classes[each.class_id]
        is_box = not each.region or (not own and export.is_rotated_box(each) and _is_rectangle(each))
        kept, redrawn = _box_parts(item, each, own) if is_box else _parts(each, own, parsed, item.size)
        if dots and not own and _needs_no_box(item, each, label, min(dots)):
            redrawn = []
        points = _edited_points(export, item, each, dots)
        # The first of these gives the object's label and group, and points alone have no label of its class.
        leads = [*own.values(), *(entry | {"label": label} for entry in dots.values())]
        fields = groups.fields(label, leads, len(kept) + len(redrawn) + len(points) * (ties or not leads))
        group = {"group_id": (leads[0] | fields if leads else fields).get("group_id")}
        old |= {at: [own[at] | fields] for at in kept}
        parts = [(at, {"label": label} | part | (group if dots and not own else {}) | fields) for at, part in redrawn]
        for at, part in parts + [(at, part | group if ties or at is None else part) for at, part in points]:
            (old.setdefault(at, []) if at is not None and at > last_hole else new).append(part)

    ignored = [at for at, shape in enumerate(parsed) if shape.label == IGNORE and shape.has_region]
    void = item.labels.class_map == VOID
    others = [part for at in sorted(old.keys() - ignored) for part in old[at]] + new
    if ignored:  # they stay in their place, or else move over the shapes that now cover them
        in_place = [part for at in sorted(old) for part in old[at]] + new
        for shapes in (in_place, others + [part for at in ignored for part in old.get(at, [])]):
            if np.array_equal(void, _void_of(source, shapes, item.size)):
                return shapes
    return others + ([{"label": IGNORE, **_mask_part(masks.encode(void))}] if void.any() else [])


def _void_of(source: Source, entries: list[Entry], size: Size) -> np.ndarray:
    """The pixels [H, W] that these shapes leave unlabelled."""
    shapes = merge_groups((_shape_of(source, source.root, entry, at), None) for at, entry in enumerate(entries))
    class_ids = drawn.numbered(shape.label for shape in shapes)
    return Drawing(source.root, shapes, class_ids=class_ids, erases=True)(size).class_map == VOID


def _parts(
    item: Object, own: dict[int, Entry], parsed: list[Shape], size: Size
) -> tuple[list[int], list[tuple[int | None, Entry]]]:
    """The positions of an object's entries that still hold, and its other parts with the position each replaces."""
    if not item.polygons:  # an imported mask stays one only until it is edited
        return list(own), [] if own else [(None, _mask_part(item.rle))]
    kept = []
    rest = list(item.polygons)
    for at in own:
        # An edit to one part of an object clips the others too.
        for rings in (parsed[at].polygons, polygons.clipped(parsed[at].polygons, size)):
            others = [ring for ring in rest if not any(same_polygons([ring], [each]) for each in rings)]
            if not parsed[at].patches and len(rest) - len(others) == len(rings):
                kept.append(at)
                rest = others
                break
    changed = [at for at in own if at not in kept]
    redrawn = []
    for ring, place in zip(rest, itertools.chain(changed, itertools.repeat(max(own, default=None))), strict=False):
        before = {"group_id": None, "flags": {}} if place is None else own[place]
        outline = {"points": ring.tolist(), "shape_type": "polygon"} | ({"mask": None} if "mask" in before else {})
        redrawn.append((place, before | outline))
    return kept, redrawn


def _box_parts(item: Item, box: Object, own: dict[int, Entry]) -> tuple[list[int], list[tuple[int | None, Entry]]]:
    """`_parts` for a box. One that was edited becomes a rectangle, in the place of its first entry."""
    if not own:
        return [], [(None, _box_part(box))]
    if item.has_its_box(box, first := min(own)):
        return list(own), []
    rectangle = {key: _box_part(box)[key] for key in ("points", "shape_type")}
    return [], [(first, own[first] | rectangle | ({"mask": None} if "mask" in own[first] else {}))]


class _Groups:
    """Shapes with one label and one group id are one object, so no two objects of an image may share both."""

    def __init__(self, entries: list[Entry]) -> None:
        labelled = [entry for entry in entries if isinstance(entry, dict) and entry.get("label")]
        self._taken = {(class_name(entry["label"]), str(entry.get("group_id"))) for entry in labelled}
        used = {group for _, group in self._taken}
        self._fresh = (number for number in itertools.count(1) if str(number) not in used)

    def fields(self, label: str, own: list[Entry], parts: int) -> Entry:
        """The label and the group id of an object's shapes, where they differ from those of its `own` entries."""
        group = own[0].get("group_id") if own else None
        is_relabelled = not own or class_name(own[0]["label"]) != label
        needs_group = parts > 1 if group is None else is_relabelled and (label, str(group)) in self._taken
        self._taken.add((label, str(group)))
        fields: Entry = {"label": label} if is_relabelled else {}
        return fields | ({"group_id": next(self._fresh)} if needs_group else {})


def _box_part(item: Object) -> Entry:
    kind = "rectangle" if item.corners is None else "oriented_rectangle"
    corners = item.xyxy.reshape(2, 2) if item.corners is None else polygons.smallest_rectangle(item.corners)
    return {"points": corners.tolist(), "group_id": None, "shape_type": kind, "flags": {}}


def _is_rectangle(item: Object) -> bool:
    assert item.corners is not None
    own, whole = (abs(polygons.signed_area(each)) for each in (item.corners, polygons.smallest_rectangle(item.corners)))
    return own >= _ALL_BUT_WHOLE * whole


def _is_keypoint(export: Export, item: Item, entry: Entry) -> bool:
    """Whether an imported shape was read as keypoints of an object, and not as a disc that is one."""
    assert item.original
    is_point = entry.get("shape_type") in _POINTS and not export.data.has_masks
    return is_point and bool(export.data.skeletons or class_name(entry["label"]) not in item.original.header.classes)


def _needs_no_box(item: Item, posed: Object, label: str, position: int) -> bool:
    """Whether an object that was imported as points alone would be read from them as it is now."""
    points = np.zeros((0, 3)) if posed.keypoints is None else posed.keypoints
    follows = points[:, 2].any() and same_place(posed.xyxy, box_around(points, item.size))
    is_in_place = posed.keypoints is None and item.has_its_box(posed, position)
    return label == loose_points.CLASS_OF_POINTS and bool(follows or is_in_place)


def _edited_points(export: Export, item: Item, posed: Object, own: dict[int, Entry]) -> list[tuple[int | None, Entry]]:
    """An object's keypoints as the imported shapes that they were, each with its position, and then the new ones.

    A shape of several is taken apart once one of them changes.
    """
    if not export.data.skeletons:  # a project of boxes only carries them
        return list(own.items())
    names = item.original.header.renamed_points(export.data.object_ids[posed.class_id]) if item.original else {}
    wanted = {part["label"]: part for part in _point_parts(posed, export.data.skeletons.get(posed.class_id))}
    shapes: list[tuple[int | None, Entry]] = []
    for at, entry in own.items():
        was = [each for each in points_of(class_name(entry["label"]), _keypoints(entry), None, at) if each.keypoint[2]]
        now = [wanted.pop(names[each.name]) for each in was if names.get(each.name) in wanted]
        is_named_alike = [each.name for each in was] == [part["label"] for part in now]
        if is_named_alike and same_place([each.keypoint for each in was], [_keypoints(part)[0] for part in now]):
            shapes.append((at, entry))
        else:
            shapes += [(at, _as_point(entry, part)) for part in now]
    return shapes + [(None, part) for part in wanted.values()]


def _as_point(entry: Entry, part: Entry) -> Entry:
    """An imported shape with the name, the place and the visibility of the point `part`."""
    edited = entry | {key: part[key] for key in ("label", "points", "shape_type")}
    if _keypoints(edited)[0, 2] == _keypoints(part)[0, 2]:
        return edited
    flags = {flag: is_set and flag not in _HIDDEN_FLAGS for flag, is_set in (entry.get("flags") or {}).items()}
    return edited | {"flags": flags | part["flags"]} | ({"difficult": False} if "difficult" in entry else {})


def _point_parts(item: Object, skeleton: Skeleton | None) -> list[Entry]:
    """A shape for each labelled keypoint, under its own name."""
    if item.keypoints is None or not skeleton:
        return []
    flags = {VISIBLE: {}, HIDDEN: {_HIDDEN_FLAGS[0]: True}}
    return [
        {"label": name, "points": [[x, y]], "group_id": None, "shape_type": "point", "flags": flags[seen]}
        for name, (x, y, seen) in zip(skeleton.names, item.keypoints.tolist(), strict=False)
        if seen
    ]


def _mask_part(rle: Rle) -> Entry:
    patch, x, y = masks.patch(rle)
    height, width = patch.shape
    content = io.BytesIO()
    Image.fromarray(patch).convert("L").save(content, "PNG")
    return {
        "points": [[x, y], [x + width - 1, y + height - 1]],
        "group_id": None,
        "shape_type": "mask",
        "flags": {},
        "mask": base64.b64encode(content.getvalue()).decode("ascii"),
    }
