"""Writing COCO JSON. Labels that came from COCO keep their ids and every field that no edit has outdated."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from foveal.base.files import as_json, encoded, replacing, write_json_list
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Entry, Export, Header, Item, covered, same_keypoint, same_polygons, unturned
from foveal.datasets.formats import coco
from foveal.datasets.parsing.documents import whole
from foveal.labels import masks, polygons
from foveal.labels.labels import VOID, Object, Skeleton

_DIGITS = 6
"""Coordinates are rounded to this many places, so that 0.1 + 0.2 is written as 0.3."""
_KEYPOINT_KEYS = ("keypoints", "num_keypoints", "keypoint_scores")


def annotation_of(item: Object, category_id: int, skeleton: Skeleton | None = None) -> Entry:
    """An object as a COCO annotation without ids. The `area` and `bbox` of one that has a mask are that mask's.

    With its class's `skeleton`, the keypoints end where that does.
    """
    annotation = {"category_id": category_id, **_geometry(item)}
    if item.corners is not None:
        annotation["corners"] = item.corners.ravel().round(_DIGITS).tolist()
        if not item.region:
            annotation["area"] = round(abs(polygons.signed_area(item.corners)), _DIGITS)
    if item.layer:
        annotation[coco.LAYER_KEY] = item.layer
    if item.score is not None:
        annotation["score"] = item.score
    if item.keypoints is not None:
        rows = item.keypoints[: len(skeleton.names) if skeleton else None].round(_DIGITS).tolist()
        annotation["keypoints"] = [value for x, y, seen in rows for value in (x, y, int(seen))]
        annotation["num_keypoints"] = int((item.keypoints[:, 2] > 0).sum())
        if item.keypoint_score is not None:
            annotation["keypoint_scores"] = item.keypoint_score[: len(rows)].tolist()
    return annotation


def categories_of(data: LabelledSet) -> list[Entry]:
    """The classes of a data set's objects as COCO categories, each with any skeleton."""
    rows: dict[int, Entry] = {at: {"id": number, "name": data.classes[at]} for at, number in data.object_ids.items()}
    for at, skeleton in data.skeletons.items():
        rows[at] |= skeleton_fields(skeleton)
    return list(rows.values())


def skeleton_fields(skeleton: Skeleton) -> Entry:
    """What a category says of its keypoints. COCO counts them from 1."""
    edges = [[one + 1, other + 1] for one, other in skeleton.edges]
    mirror = {coco.MIRROR_KEY: list(skeleton.mirrored)} if skeleton.mirrored else {}
    return {"keypoints": list(skeleton.names), "skeleton": edges, **mirror}


def write_coco(
    file: BinaryIO, categories: list[Entry], images: Iterable[tuple[Entry, list[Entry]]], header: Entry | None = None
) -> None:
    """Write each image's entry and its annotations as they come. What has no `id` is numbered from 1.

    `header` has the file's other keys. Under `images` and `annotations` it may list the ids of an imported file,
    whose order is then restored; only that holds all annotations in memory.
    """
    header = header or {}
    entries: list[Entry] = []

    def annotations() -> Iterator[Entry]:
        numbers = itertools.count(1)
        for image, own in images:
            entries.append({"id": len(entries) + 1} | image)
            yield from ({"id": next(numbers), "image_id": entries[-1]["id"]} | each for each in own)

    # The annotations come first, since going through them is what gathers the images' entries.
    lists: dict[str, Iterable[Entry]] = {"categories": categories, "annotations": annotations(), "images": entries}
    lists = {key: _in_order(rows, header[key]) if key in header else rows for key, rows in lists.items()}
    for at, (key, value) in enumerate((header | lists).items()):
        file.write(encoded(f"{', ' if at else '{'}{as_json(key)}: "))
        if key in lists:
            write_json_list(file, value)
        else:
            file.write(encoded(as_json(value)))
    file.write(b"}\n")


@dataclass
class _File:
    """The labels of one split."""

    fields: Entry = field(default_factory=dict)
    images: list[tuple[Entry, list[Entry]]] = field(default_factory=list)
    """Each image with its annotations. Those that are new have no id yet."""

    def adopt(self, header: Header, image: Entry) -> None:
        """Take in the header of the file that `image` came from. Two files may give one id to different licences."""
        self.fields |= {key: value for key, value in header.fields.items() if key not in self.fields}
        own, known = header.fields.get("licenses"), self.fields.get("licenses")
        if own == known or not (_has_ids(own) and _has_ids(known)):
            return
        if row := next((each for each in header.fields["licenses"] if each["id"] == image.get("license")), None):
            rows = self.fields["licenses"]
            if not (same := _same_but_for_id(row, rows)):
                same = row | {"id": _above([each["id"] for each in rows])}
                self.fields["licenses"] = [*rows, same]
            image["license"] = same["id"]


def _adopt_categories(categories: dict[int, Entry], header: Header) -> None:
    """Give the export's `categories` the fields that they had in an imported file, and add those that are no class."""
    names = coco.category_names(header.fields["categories"])
    for row in header.fields["categories"]:
        own = whole(row["id"])
        if (number := header.classes.get(str(own))) is None:
            _category_id(categories, header, own)
        elif now := categories.get(number):
            kept = row if header.has_its_points else _without(row, coco.MIRROR_KEY)
            categories[number] = kept | now | ({"name": row["name"]} if now["name"] == names[own] else {})


def _category_id(categories: dict[int, Entry], header: Header, own: Any) -> Any:
    """The id in the export of a file's category. `categories` gains it if it is no class, or one that was removed."""
    key = coco.image_key(own)
    if (number := header.classes.get(key)) in categories:
        return number
    row = next((each for each in header.fields["categories"] if coco.image_key(each["id"]) == key), None)
    if row is None:
        return own
    if same := _same_but_for_id(row, categories.values()):
        return same["id"]
    number = _above(list(categories)) if whole(own) in categories else whole(own)
    categories[number] = row | {"id": number}
    return number


def _same_but_for_id(row: Entry, others: Iterable[Entry]) -> Entry | None:
    return next((each for each in others if each == row | {"id": each["id"]}), None)


def write(export: Export) -> None:
    files = defaultdict[str, _File](_File)
    categories = {row["id"]: row for row in categories_of(export.data)}
    adopted = set()
    used_ids = []  # those of deleted annotations too, which no new one may take
    for item in export.items:
        objects = export.objects(item)
        image = _image_entry(export, item, objects)
        is_layered = any(each.layer for each in objects)
        export.lose(f'Layers are kept under "{coco.LAYER_KEY}", which other tools pass over', is_layered)
        if item.original:
            files[item.split].adopt(item.original.header, image)
            if item.original.header not in adopted:
                adopted.add(item.original.header)
                _adopt_categories(categories, item.original.header)
            used_ids += [entry.get("id") for entry in item.original.entries]
        files[item.split].images.append((image, _annotations(export, item, objects, categories)))

    image_ids = itertools.count(_above([image.get("id") for file in files.values() for image, _ in file.images]))
    annotation_ids = itertools.count(_above(used_ids))
    for split, file in files.items():
        taken_by_images, taken_by_annotations = set[str](), set[str]()
        for image, annotations in file.images:
            clashes = [_identify(image, taken_by_images, image_ids)]
            for annotation in annotations:
                annotation["image_id"] = image["id"]
                clashes.append(_identify(annotation, taken_by_annotations, annotation_ids))
            export.lose("Ids that were used twice in a split are numbered again", any(clashes))
        category_order = [row["id"] for row in file.fields.get("categories", [])]
        header = {"info": {}, **file.fields, "categories": category_order}
        name = f"instances_{split}.json" if split else "instances.json"
        with replacing(export.out / "annotations" / name) as written:
            write_coco(written, list(categories.values()), file.images, header)


def _in_order(rows: Iterable[Entry], ids: list[Any]) -> list[Entry]:
    """The rows in the order of `ids`, followed by those whose id is not among them."""
    places = {coco.image_key(each): at for at, each in enumerate(ids)}
    return sorted(rows, key=lambda row: places.get(coco.image_key(row["id"]), len(ids)))


def _has_ids(rows: object) -> bool:
    return isinstance(rows, list) and all(isinstance(row, dict) and "id" in row for row in rows)


def _above(ids: list[Any]) -> int:
    """The first whole number after all of `ids`, which may be numbers, text or missing."""
    return max((int(key) for key in map(coco.image_key, ids) if key.isdecimal()), default=0) + 1


def _identify(entry: Entry, taken: set[str], fresh: Iterator[int]) -> bool:
    """Give an entry an id unless it has one of its own. Returns whether another entry had taken that."""
    clashes = coco.image_key(entry.get("id")) in taken
    if clashes or entry.get("id") is None:
        entry["id"] = next(fresh)
    taken.add(coco.image_key(entry["id"]))
    return clashes


def _image_entry(export: Export, item: Item, objects: list[Object]) -> Entry:
    width, height = item.size
    path = item.write_image(export.out / "images" / item.split)
    own = item.original.image if item.original else {}
    entry = {"id": None, **own, "file_name": path.name, "width": width, "height": height}
    if item.original and (item.original.digest or not export.data.has_masks):  # no one has edited its void
        return entry
    entry.pop(coco.VOID_KEY, None)
    void = item.labels.class_map == VOID
    if (void & ~covered([each for each in objects if each.crowd], item.size)).any():
        entry[coco.VOID_KEY] = masks.encode(void)
        export.lose(f'COCO has no void: it is kept under "{coco.VOID_KEY}", which other tools take for background')
    return entry


def _annotations(export: Export, item: Item, objects: list[Object], categories: dict[int, Entry]) -> list[Entry]:
    """The annotations of an image: those that were imported in their old order, and then the new ones."""
    old: dict[int, Entry] = {}
    new = []
    for each, entries in zip(objects, item.entries_of(objects), strict=True):
        category = {"category_id": export.data.object_ids[each.class_id]}
        skeleton = export.data.skeletons.get(each.class_id)
        annotation = {"id": None, "image_id": None, **annotation_of(each, category["category_id"], skeleton)}
        for at, entry in entries.items():
            # An object that has a mask and no polygons has not been edited.
            is_unchanged = not each.polygons or same_polygons(each.polygons, coco.outlines(entry["segmentation"]))
            required = _without(annotation, "corners", *_KEYPOINT_KEYS)
            old[at] = required | entry | category | ({} if is_unchanged else _geometry(each))
            if export.data.skeletons:
                old[at] = _with_keypoints(old[at], annotation)
            if not each.region and not item.has_its_box(each, at):
                old[at] = _with_box(old[at], each)
        if not entries:
            new.append(annotation)
    if item.original:
        is_outdated = not item.original.header.has_its_points
        is_posed = any("keypoints" in entry for entry in item.original.carried.values())
        export.lose("Annotations that held no usable object lose their outdated keypoints", is_outdated and is_posed)
        for at, entry in item.original.carried.items():
            old[at] = _without(entry, *(_KEYPOINT_KEYS if is_outdated else ()))
            if "category_id" in entry:
                old[at]["category_id"] = _category_id(categories, item.original.header, entry["category_id"])
    return [old[at] for at in sorted(old)] + new


def _with_box(entry: Entry, item: Object) -> Entry:
    """An annotation whose box was edited. The area of one that has a mask is still that mask's."""
    now = annotation_of(item, entry["category_id"])
    edited = _without(entry, "corners") | {key: now[key] for key in ("bbox", "corners") if key in now}
    if isinstance(attributes := entry.get("attributes"), dict) and "rotation" in attributes:
        degrees = 0.0
        if item.corners is not None and "occluded" in attributes and not entry.get("segmentation"):  # as CVAT has it
            *box, degrees = np.round(unturned(item.corners), _DIGITS).tolist()
            edited = _without(edited, "corners") | {"bbox": box}
        edited["attributes"] = attributes | {"rotation": degrees % 360}
    return edited if entry.get("segmentation") else edited | {"area": now["area"]}


def _with_keypoints(entry: Entry, now: Entry) -> Entry:
    """An annotation of a project of keypoints, with those of `now`. One that has not changed keeps its numbers."""
    listed = entry.get("keypoints")
    old = listed if isinstance(listed, list) and all(isinstance(each, int | float) for each in listed) else []
    if (new := now.get("keypoints")) is None:  # its class has none
        return _without(entry, *_KEYPOINT_KEYS) if any(old) else entry
    merged = list(new)
    for at in range(0, len(new) if len(old) == len(new) else 0, 3):
        if same_keypoint(old[at : at + 3], new[at : at + 3]):
            merged[at : at + 3] = old[at : at + 3]
    if merged == old or not (old or any(new)):
        return entry
    return _without(entry, "keypoint_scores") | {"keypoints": merged, "num_keypoints": now["num_keypoints"]}


def _without(entry: Entry, *keys: str) -> Entry:
    return {key: value for key, value in entry.items() if key not in keys}


def _geometry(item: Object) -> Entry:
    if not item.region:
        corner, opposite = item.xyxy.reshape(2, 2)
        left, top, width, height = np.concatenate([corner, opposite - corner]).round(_DIGITS).tolist()
        return {"area": round(width * height, _DIGITS), "bbox": [left, top, width, height], "iscrowd": int(item.crowd)}
    segmentation: Any = item.rle
    if item.crowd:  # by COCO's custom, uncompressed
        segmentation = {"size": item.rle["size"], "counts": masks.runs(item.rle).tolist()}
    elif item.polygons:
        segmentation = [polygon.ravel().tolist() for polygon in item.polygons]
    return {
        "segmentation": segmentation,
        "area": masks.area(item.rle),
        "bbox": list(masks.box_xywh(item.rle)),
        "iscrowd": int(item.crowd),
    }
