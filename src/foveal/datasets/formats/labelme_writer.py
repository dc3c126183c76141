"""Writing LabelMe. Labels that came from it keep their shape types and every field that no edit has outdated."""

import base64
import io
import itertools
from dataclasses import replace

import numpy as np
from PIL import Image

from foveal.base.files import write_json, write_text
from foveal.datasets import LabelOptions
from foveal.datasets.export import Entry, Export, Item, look_alike, same_place, same_polygons
from foveal.datasets.formats.labelme import HIDDEN_FLAGS, POINT_TYPES, keypoints_in, shape_of
from foveal.datasets.parsing import drawn, loose_points
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.drawn import IGNORE, Drawing, Shape, merge_groups
from foveal.datasets.parsing.keypoints import box_around
from foveal.datasets.parsing.loose_points import points_of
from foveal.datasets.parsing.source import Source
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, VISIBLE, VOID, Object, Skeleton, back_to_front, is_background
from foveal.labels.masks import Rle, Size

_ALL_BUT_WHOLE = 0.99
"""A quadrilateral that fills this share of its smallest rectangle is that rectangle, but for rounding."""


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
    parsed = [shape_of(source, export.out, entry, at) for at, entry in enumerate(entries) if export.data.has_masks]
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
    shapes = merge_groups((shape_of(source, source.root, entry, at), None) for at, entry in enumerate(entries))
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
    is_point = entry.get("shape_type") in POINT_TYPES and not export.data.has_masks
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
        was = [
            each for each in points_of(class_name(entry["label"]), keypoints_in(entry), None, at) if each.keypoint[2]
        ]
        now = [wanted.pop(names[each.name]) for each in was if names.get(each.name) in wanted]
        is_named_alike = [each.name for each in was] == [part["label"] for part in now]
        if is_named_alike and same_place([each.keypoint for each in was], [keypoints_in(part)[0] for part in now]):
            shapes.append((at, entry))
        else:
            shapes += [(at, _as_point(entry, part)) for part in now]
    return shapes + [(None, part) for part in wanted.values()]


def _as_point(entry: Entry, part: Entry) -> Entry:
    """An imported shape with the name, the place and the visibility of the point `part`."""
    edited = entry | {key: part[key] for key in ("label", "points", "shape_type")}
    if keypoints_in(edited)[0, 2] == keypoints_in(part)[0, 2]:
        return edited
    flags = {flag: is_set and flag not in HIDDEN_FLAGS for flag, is_set in (entry.get("flags") or {}).items()}
    return edited | {"flags": flags | part["flags"]} | ({"difficult": False} if "difficult" in entry else {})


def _point_parts(item: Object, skeleton: Skeleton | None) -> list[Entry]:
    """A shape for each labelled keypoint, under its own name."""
    if item.keypoints is None or not skeleton:
        return []
    flags = {VISIBLE: {}, HIDDEN: {HIDDEN_FLAGS[0]: True}}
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
