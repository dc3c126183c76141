"""Writing YOLO. Labels that came from YOLO keep the digits and the settings that no edit has outdated."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import yaml

from foveal.base.files import write_text
from foveal.datasets.export import Export, Item, same_keypoint
from foveal.datasets.formats import yolo
from foveal.datasets.parsing.documents import yaml_without
from foveal.datasets.parsing.yolo_lines import fields_of, has_visibilities
from foveal.datasets.splits import SPLITS
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, VOID, Object, Skeleton
from foveal.labels.masks import Size
from foveal.labels.skeletons import mirror_order

_KEYPOINT_KEYS = ("kpt_shape", "kpt_names", "flip_idx")


def write(export: Export) -> None:
    imported = export.headers[0].fields if export.headers else {}
    ids = export.data.object_ids
    numbers = {index: number for number, index in enumerate(ids)}
    # A line has a polygon or keypoints, and never both.
    skeletons = {} if export.data.has_masks else export.data.skeletons
    keypoint_count = max((len(skeleton.names) for skeleton in skeletons.values()), default=0)
    is_described = _still_described(export)
    old_count, old_numbers = imported.get("keypoint_shape", (0, 0))
    keypoint_shape = [old_count if is_described else keypoint_count, old_numbers or 3]
    is_rotated = export.data.rotated and not skeletons
    flips = {_flip_idx(skeleton, keypoint_count) for skeleton in skeletons.values()}
    splits = set()
    for item in export.items:
        objects = export.objects(item)
        single = export.without_crowds(objects)
        export.lose("Layers are not written, so smaller objects cover larger ones", any(each.layer for each in single))
        export.lose("Void becomes background", (item.labels.class_map == VOID).any())
        export.lose("Category ids are numbered again from 0", export.data.category_ids and numbers != ids)
        _count_losses(export, item, single, bool(skeletons))
        if len(flips) > 1:
            export.lose_mirroring(single)
        if export.headers:
            lines = _edited_lines(export, item, single, numbers, keypoint_shape)
        else:
            lines = []
            for each in single:
                is_turned = is_rotated and (not each.region or export.is_rotated_box(each))
                line = _corners(each, item.size) if is_turned else _line(each, item.size, keypoint_count)
                lines.append(f"{numbers[each.class_id]} {line}\n")
        item.write_image(export.out / "images" / item.split)
        write_text(export.out / "labels" / item.split / f"{item.stem}.txt", "".join(lines))
        splits.add(item.split)
    folders = {split: f"images/{split}" for split in SPLITS if split in splits} or {"train": "images"}
    if "train" in folders:
        folders.setdefault("val", folders["train"])  # YOLO insists on both
    content: dict[str, Any] = {**folders, "names": {at: export.data.classes[index] for index, at in numbers.items()}}
    kept = imported.get("yaml", "")
    if skeletons and not is_described:
        kept = yaml_without(kept, lambda key: key in _KEYPOINT_KEYS)
        unnamed = Skeleton.numbered(keypoint_count).names
        content["kpt_shape"] = keypoint_shape
        content["kpt_names"] = {numbers[at]: [*own.names, *unnamed[len(own.names) :]] for at, own in skeletons.items()}
        if len(flips) == 1 and (order := flips.pop()):
            content["flip_idx"] = list(order)
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    write_text(export.out / "data.yaml", text + kept)


def _flip_idx(skeleton: Skeleton, count: int) -> tuple[int, ...] | None:
    order = mirror_order(skeleton)
    return order and (*order, *range(len(order), count))


def _count_losses(export: Export, item: Item, objects: list[Object], has_keypoints: bool) -> None:
    """Count what is lost because all lines are of one kind."""
    boxes = [each for each in objects if not each.region]
    if has_keypoints:
        export.lose_edges(objects)
        points = [row[:2] for each in objects if each.keypoints is not None for row in each.keypoints if row[2]]
        export.lose("Keypoints outside their image are kept, which some trainers refuse", _reach_out(points, item.size))
        export.lose("Rotated boxes become upright boxes around them", any(map(export.is_rotated_box, boxes)))
        return
    is_posed = any(each.keypoints is not None for each in objects)
    export.lose("Keypoints are not written beside masks, unless you pass --keypoints", is_posed)
    if export.data.rotated:
        reach_out = _reach_out([each.corners for each in objects if export.is_rotated_box(each)], item.size)
        export.lose(
            "Rotated boxes that reach past their image are written whole, which some trainers refuse", reach_out
        )
    is_mixed = export.data.has_masks and boxes and not export.data.rotated
    export.lose("Boxes lie among polygons, though a trainer may take one kind", is_mixed)


def _reach_out(points: Sequence[Any], size: Size) -> bool:
    rounded = np.reshape(points, (-1, 2)).round(1)
    return bool((rounded != rounded.clip(0, size)).any())


def _corners(item: Object, size: Size) -> str:
    """What follows the class of a rotated box."""
    return _numbers((polygons.rectangle(*item.xyxy.reshape(2, 2)) if item.corners is None else item.corners) / size)


def _still_described(export: Export) -> bool:
    """Whether an imported data.yaml says of the keypoints what holds now. Its `kpt_names` go by the classes."""
    names = [export.data.classes[at] for at in export.data.object_ids]
    return any(
        any(each.fields.get("keypoint_shape", ())) and each.has_its_points and list(each.classes) == names
        for each in export.headers[:1]
    )


def _edited_lines(
    export: Export, item: Item, boxes: list[Object], numbers: dict[int, int], keypoint_shape: Sequence[int]
) -> list[str]:
    """The lines of an image that was imported from YOLO. What no edit has changed keeps its digits."""
    header = item.original.header if item.original else export.headers[0]
    keypoint_numbers = header.fields.get("keypoint_numbers", 0)
    lines = []
    is_angle_lost = is_line_lost = is_sixth_lost = False
    for box, entry, is_in_place in item.in_original_order(boxes):
        old = fields_of(entry["line"]) if entry else []
        is_posed = bool(keypoint_numbers or (box and has_visibilities(old[5:])))
        is_upright = is_posed or len(old) in (5, 6)
        needs_corners = export.data.rotated and not is_posed
        if not box:
            is_outdated = (needs_corners and is_upright) or not header.has_its_points
            is_line_lost |= is_outdated
            lines += [] if is_outdated else [old]
            continue
        if export.data.skeletons:
            place = old[1:5] if is_in_place and is_upright else [_line(box, item.size, 0)]
            fields = place + _edited_keypoints(box, item.size, old[5:], keypoint_shape)
        elif is_in_place and not (needs_corners and is_upright):
            fields = old[1:]
        elif needs_corners:
            fields = [_corners(box, item.size)]
            is_sixth_lost |= len(old) == 6
        else:
            fields = [_line(box, item.size, 0), *((old[5:] if is_upright else []) or ["0"] * keypoint_numbers)]
            is_angle_lost |= box.corners is not None
        lines.append([str(numbers[box.class_id]), *fields])
    is_hidden = any(HIDDEN in each.keypoints[:, 2] for each in boxes if each.keypoints is not None)
    export.lose(
        "Hidden keypoints become visible, as `kpt_shape` has no visibility", is_hidden and keypoint_shape[1] < 3
    )
    export.lose("Lines that held no usable object, and no longer fit the others, are left out", is_line_lost)
    export.lose("Rotated boxes become upright boxes around them, since their lines have keypoints", is_angle_lost)
    export.lose("The sixth number of a line is not written among rotated boxes", is_sixth_lost)
    return [" ".join(fields) + "\n" for fields in lines]


def _edited_keypoints(item: Object, size: Size, old: list[str], keypoint_shape: Sequence[int]) -> list[str]:
    count, numbers = keypoint_shape
    points = np.zeros((count, 3))
    if item.keypoints is not None:
        points[: len(item.keypoints)] = item.keypoints[:count]
    rows = [_numbers((each / (*size, 1))[:numbers]).split() for each in points]
    try:
        before = yolo.keypoints_in(old, (count, numbers)) * (*size, 1)
    except ValueError:  # the line is new, or of another skeleton, or was named as malformed at the import
        before = np.zeros((0, 3))
    for at, was in enumerate(before):
        if same_keypoint(was.tolist(), points[at].tolist()):
            rows[at] = old[at * numbers : (at + 1) * numbers]
    return [number for row in rows for number in row]


def _line(item: Object, size: Size, keypoint_count: int) -> str:
    """What follows an object's class: its polygon, or else its box within the image and any keypoints."""
    if item.region:
        return _outline(item, size)
    box = (item.xyxy.reshape(2, 2) / size).clip(0, 1)
    keypoints = np.zeros((keypoint_count, 3)) if item.keypoints is None else item.keypoints[:keypoint_count]
    return _numbers(np.concatenate([box.mean(axis=0), box[1] - box[0], (keypoints / (*size, 1)).ravel()]))


def _outline(item: Object, size: Size) -> str:
    """One polygon that fills to exactly the mask: the object's own if that does, or else a traced one."""
    if len(item.polygons) == 1:
        own = (item.polygons[0] / size).clip(0, 1).round(8)
        if masks.from_polygons([own * size], size) == item.rle:
            return _numbers(own)
    patch, left, top = masks.patch(item.rle)
    return _numbers((polygons.bridge(polygons.trace(patch)) + np.array([left, top])) / size)


def _numbers(values: np.ndarray) -> str:
    return " ".join(np.format_float_positional(value, 8, trim="-") for value in values.ravel())
