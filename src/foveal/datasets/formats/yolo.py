"""YOLO: a text file for each image. A line has a class and a polygon, a box, a rotated box or a box with keypoints."""

import functools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from foveal.base.files import write_text
from foveal.base.folders import FileFinder, children, find_images, path_parts, walk
from foveal.base.grouping import grouped
from foveal.base.text import read_text
from foveal.datasets import LabelOptions, Need
from foveal.datasets.conventions import Convention, Layout, Unit
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Export, Header, Item, Original, same_keypoint
from foveal.datasets.parsing import drawn
from foveal.datasets.parsing.class_table import class_name, find_table, is_class_file
from foveal.datasets.parsing.documents import expecting, mentions, read_yaml, whole, yaml_without
from foveal.datasets.parsing.drawn import Drawing, Shape, closed, points, reading_box
from foveal.datasets.parsing.keypoints import distinct, keypoints_of, mirrored_by
from foveal.datasets.parsing.layout import Role, role_of
from foveal.datasets.parsing.pairing import ImageFinder, first_splits, pair_by_name, splits_of
from foveal.datasets.parsing.source import Source
from foveal.datasets.parsing.yolo_lines import fields_of, has_visibilities, likely_keypoint_shape
from foveal.datasets.splits import SPLITS, split_named
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, VOID, Object, Skeleton
from foveal.labels.masks import Size
from foveal.labels.skeletons import mirror_order

_YAML = {".yaml", ".yml"}
_CONVENTION = Convention(Layout.CENTRED, Unit.FRACTIONS)
# Exports overshoot the image a little; coordinates in pixels overshoot it by far.
_LARGEST_COORDINATE = 2.0
_SKEW = 0.05
"""The diagonals of a rotated box miss each other's middles by less than this share, even if it was drawn freehand."""
_MOSTLY = 0.8
"""Of rotated boxes, this share is such. The others were cut by the image's edge, or drawn around a tapering object."""
_WRITTEN_KEYS = ("path", "names", "nc")
"""These keys of a data.yaml, and the splits, describe an export's own files and classes."""
_KEYPOINT_KEYS = ("kpt_shape", "kpt_names", "flip_idx")


def find(source: Source) -> list[Path]:
    """The data.yaml, or without one, the label files."""
    configs = [path for path in source.label_files(_YAML) if mentions(path, r"""(?m)^\W*(names|nc)["']?\s*:""")]
    if configs or source.chosen:
        return sorted(configs, key=lambda path: (len(path.parts), path.stem.lower() != "data"))[:1]
    images, finder = FileFinder(source.images), ImageFinder(source)
    texts = [
        path for path in source.label_files({".txt"}) if images.with_stem(path.stem) or finder.uploaded_as(path.stem)
    ]
    # A zero byte counts too, so that labels in UTF-16 are refused by name.
    return texts if any(mentions(path, r"^\W*\d+\S*(\s+[-\d.,eE]+){4}|\x00") for path in texts) else []


def _label_texts(source: Source) -> list[Path]:
    """Text files in a folder of labels, or named as an image is, but no list of classes or of a split."""
    images = FileFinder(source.images)

    def is_in_label_folder(path: Path) -> bool:
        return role_of(source.folders(path)) is Role.MASKS and not (is_class_file(path) or split_named(path.stem))

    texts = [path for path in source.files if path.suffix.lower() == ".txt"]
    return [path for path in texts if images.with_stem(path.stem) or is_in_label_folder(path)]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    config = paths[0] if paths[0].suffix.lower() in _YAML else None
    content = read_yaml(config) if config else {}
    with expecting(paths[0], "the description of the data"):
        keypoint_shape = _keypoint_shape(content)
        names = _class_names(source, content)
        listed = _listed_images(source, config, content) if config else {}
    source.add(_outside_files(source, listed))

    photos = source.images_of(Role.PHOTOS)
    label_files = pair_by_name(source, photos, _label_texts(source))
    splits = listed or splits_of(source, photos)
    covered = set(listed.values())
    left_out = {photo for photo in photos if photo not in listed and (source.split(photo) or "train") in covered}
    source.warn(f"Images that {paths[0].name} leaves out of their split are skipped", *sorted(left_out))
    label_files = {photo: path for photo, path in label_files.items() if photo not in left_out}
    # By YOLO's custom an image without a file has no object, unless its whole folder is unlabelled.
    labelled_folders = {photo.parent for photo in label_files}
    negatives = source.unmentioned(p for p in photos if p not in label_files and p.parent in labelled_folders)
    source.warn("Images with no label file are taken to have no object, as YOLO takes them", *negatives)

    may_be_poses = not config or (source.need is Need.KEYPOINTS and not keypoint_shape)
    if may_be_poses and (keypoint_shape := likely_keypoint_shape(list(label_files.values()))):
        source.note(
            f"No data.yaml describes the lines, and each is read as a box and {keypoint_shape[0]} keypoints. "
            "If they are polygons, add a data.yaml with the `names` of the classes."
        )
    read_file = functools.partial(_read_file, names=names, keypoint_shape=keypoint_shape)
    shapes = source.read_each(label_files.values(), read_file)
    shapes |= {photo: [] for photo in negatives}
    _mark_rotated_boxes([shape for found in shapes.values() for shape in found])
    drawings = [Drawing(path, found, relative=True, convention=_CONVENTION) for path, found in shapes.items()]
    drawings = drawn.narrowed(source, drawings)
    if not names:
        source.note("No data.yaml or classes.txt names the classes, so they are named after their numbers.")
        names = {int(label.removeprefix("class_")): label for label in drawn.labels_in(drawings)}
    with expecting(paths[0], "`kpt_names` or `flip_idx`"):
        skeletons = _skeletons(source, paths[0], content, names, keypoint_shape[0]) if keypoint_shape else {}
    skeletons = _without_padding(skeletons, [shape for drawing in drawings for shape in drawing.shapes])
    by_file = {drawing.path: drawing for drawing in drawings}
    pairs = [(photo, drawing) for photo in photos if (drawing := by_file.get(label_files.get(photo, photo)))]
    ids = {name: number for number, name in names.items()}
    return drawn.labelled_set(source, "yolo", pairs, ids, skeletons, splits)


def _keypoint_shape(content: dict[str, Any]) -> tuple[int, int] | None:
    """How many keypoints a line has, and how many numbers each of them has."""
    if "kpt_shape" not in content:
        return None
    count, numbers = map(whole, content["kpt_shape"])
    if count < 1 or numbers not in (2, 3):
        raise ValueError("`kpt_shape` should be the number of keypoints, and then 2 or 3")
    return count, numbers


def _skeletons(
    source: Source, config: Path, content: dict[str, Any], names: dict[int, str], count: int
) -> dict[str, Skeleton]:
    """`kpt_names` is one list for all classes, or has a list under the number or the name of each."""
    listed = content.get("kpt_names") or {}
    by_key = listed if isinstance(listed, dict) else dict.fromkeys(names.values(), listed)
    if any(not isinstance(own, list) or len(own) != count for own in by_key.values()):
        raise ValueError(f"it should have {count} names for a class, as `kpt_shape` says")
    mirrored = None if source.needs_masks else mirrored_by(source, config, content.get("flip_idx"), count)
    if mirrored == tuple(range(count)):
        source.note("A `flip_idx` that swaps nothing is not used, since Roboflow writes it for any skeleton.")
        mirrored = None
    skeletons = {}
    for number, name in names.items():
        own = by_key.get(str(number)) or by_key.get(name) or Skeleton.numbered(count).names
        skeletons[name] = Skeleton(distinct(map(class_name, own)), mirrored=mirrored)
    return skeletons


def _without_padding(skeletons: dict[str, Skeleton], shapes: list[Shape]) -> dict[str, Skeleton]:
    """All lines have as many keypoints, so a class with fewer, or none, ends in some with no name and no label."""
    by_label = grouped((shape for shape in shapes if shape.keypoints is not None), lambda shape: shape.label)
    kept = {}
    for label, skeleton in skeletons.items():
        own = by_label.get(label, [])
        numbers = np.array(Skeleton.numbered(len(skeleton.names)).names)
        is_named = np.array(skeleton.names) != numbers
        is_labelled = np.any([np.asarray(shape.keypoints)[:, 2] for shape in own], axis=0)
        count = np.flatnonzero(is_named | is_labelled).max(initial=-1) + 1
        if count and not is_named.any():
            count = len(numbers)
        for shape in own:
            shape.keypoints = np.asarray(shape.keypoints)[:count] if count else None
        if count:
            mirrored = skeleton.mirrored and skeleton.mirrored[:count]
            kept[label] = Skeleton(
                skeleton.names[:count], mirrored=mirrored if mirrored and max(mirrored) < count else None
            )
    return kept


def _class_names(source: Source, content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names")
    if not names:
        return _listed_names(source)
    if not isinstance(names, list | dict):
        raise TypeError("`names` should be a list of class names")
    numbered = names if isinstance(names, dict) else dict(enumerate(names))
    if None in numbered.values():
        raise ValueError("a class has no name; one that starts with # or is null needs quotes")
    found = dict(sorted((whole(number), class_name(name)) for number, name in numbered.items()))
    counts = Counter(found.values())
    return {number: f"{name} ({number})" if counts[name] > 1 else name for number, name in found.items()}


def _listed_names(source: Source) -> dict[int, str]:
    """The names in a list of classes. Its numbers are not those of the labels if they count from 1 and those from 0."""
    if not (table := find_table(source, functools.partial(_are_names, source))):
        return {}
    count = len(table.names)
    numbers = table.values or list(range(count))
    if sorted(numbers) == list(range(1, count + 1)):
        if _is_in_use(source, 0):
            numbers = [number - 1 for number in numbers]
            source.note(f"{source.name(table.path)} counts from 1 and the labels from 0, so its 1 is their 0.")
        elif not _is_in_use(source, count):
            source.findings.warnings.append(
                f"No label has the class 0 or {count}, so the labels are taken to count from 1, as "
                f"{source.name(table.path)} does. If they count from 0, give the `names` in a data.yaml."
            )
    return dict(zip(numbers, table.names, strict=True))


def _is_in_use(source: Source, number: int) -> bool:
    return any(mentions(path, rf"(?m)^\W*{number}(\.0*)?[ \t]+[\d.]") for path in _label_texts(source))


def _are_names(source: Source, lines: list[str]) -> bool:
    """Whether the lines of a list are whole names. Numbers before them must count from the first class in use."""
    numbers = sorted(int(match[0]) if (match := re.match(r"\d+(?= )", line)) else -1 for line in lines)
    if numbers == list(range(1, len(lines) + 1)):
        return _is_in_use(source, 0)
    return numbers != list(range(len(lines)))


def _listed_images(source: Source, config: Path, content: dict[str, Any]) -> dict[Path, str]:
    """The split of each image that the data.yaml reaches, through folders or lists of files."""
    members: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for key, entries in content.items():
        if not (split := split_named(str(key))) or not entries:
            continue
        for entry in entries if isinstance(entries, list) else [entries]:
            place = _locate(config.parent, str(content.get("path") or ""), str(entry))
            if place is None:
                source.warn(f"Paths in {source.name(config)} that lead nowhere are passed over", str(entry))
            elif place.is_dir():
                members[split] += find_images(place)
            else:
                finder = ImageFinder(source)
                lines = filter(str.strip, read_text(place).splitlines())
                members[split] += filter(None, (finder.find(line, place, split) for line in lines))
    if members["val"] == members["train"]:  # the way to satisfy YOLO when there is no val split
        trained = set(members["train"])
        return {image: "test" for image in members["test"] if image not in trained}
    return first_splits(source, members)


def _locate(folder: Path, base: str, entry: str) -> Path | None:
    """Where a path of the data.yaml leads. It is often of another machine, or starts with a needless `..`."""
    base, entry = base.replace("\\", "/"), entry.replace("\\", "/")
    parts = [part for part in path_parts(f"{base}/{entry}") if part != ".."]
    tails = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
    if len(path_parts(entry)) > 1 and Path(entry).suffix.lower() != ".txt":
        tails = tails[:-1]  # a last folder such as `images` alone would match any split
    guesses = (Path(os.path.normpath(guess)) for guess in [*tails, folder / base / entry])
    return next((guess for guess in guesses if guess.exists()), None)


def _outside_files(source: Source, images: dict[Path, str]) -> list[Path]:
    """The images that a data.yaml names outside its own folder, and their label files."""
    outside = list(filter(source.is_outside, images))
    files = list(outside)
    for folder in dict.fromkeys(image.parent for image in outside):
        before, found, after = f"{folder.as_posix()}/".rpartition("/images/")
        labels = Path(f"{before}/labels/{after}") if found else folder
        files += walk(labels, {".txt"}) if labels.is_dir() else []
    return files


def _read_file(
    source: Source, path: Path, names: dict[int, str], keypoint_shape: tuple[int, int] | None
) -> list[Shape]:
    shapes: list[Shape] = []
    for row, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := fields_of(line)):
            continue
        shapes.append(shape := Shape(entries=(len(shapes),)))
        part = f"line {row}"
        with expecting(path, part) if source.needs_masks else reading_box(source, f"{source.name(path)}: {part}"):
            number = whole(fields[0])
            if number < 0 or (names and number not in names):
                raise ValueError(f"no class has the number {number}")
            shape.label = names.get(number, f"class_{number}")
            if len(fields) < 5 and not source.needs_masks:
                raise ValueError("it should have a class and four numbers")
            if len(fields) == 6 and not keypoint_shape and not source.needs_masks:
                source.note("A sixth number on a line, which is a track or a confidence, is not used.")
            if keypoint_shape or len(fields) == 5 or (len(fields) == 6 and not source.needs_masks):
                centre, sides = _fractions(fields[1:5])
                shape.box = np.array([centre - sides / 2, centre + sides / 2])
                shape.keypoints = _keypoints(fields[5:], keypoint_shape) if keypoint_shape and fields[5:] else None
                shape.where = source.name(path)
            elif has_visibilities(fields[5:]):
                raise ValueError("it has a box and keypoints, so a data.yaml should give their `kpt_shape`")
            else:
                shape.polygons = closed(source, [_fractions(fields[1:])], path)
    return [shape for shape in shapes if shape.has_place or not source.needs_masks]


def _fractions(fields: list[str]) -> np.ndarray:
    pairs = points(fields)
    if np.abs(pairs).max(initial=0) > _LARGEST_COORDINATE:
        raise ValueError("its coordinates should be fractions of the width and height, not pixels or percent")
    return pairs


def _keypoints(fields: list[str], keypoint_shape: tuple[int, int]) -> np.ndarray:
    if len(fields) != np.prod(keypoint_shape):
        raise ValueError(f"it should have a box and {keypoint_shape[0]} keypoints, as `kpt_shape` says")
    return keypoints_of(np.reshape(fields, keypoint_shape))


def _mark_rotated_boxes(shapes: list[Shape]) -> None:
    """A rotated box is written as a polygon is. Data has them if it has only quadrilaterals, mostly parallelograms."""
    placed = [shape for shape in shapes if shape.has_place]
    if placed and all(shape.polygons and len(shape.polygons[0]) == 4 for shape in placed):
        corners = np.array([shape.polygons[0] for shape in placed])
        middles, diagonals = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, :2] - corners[:, 2:]
        misses = np.linalg.norm(middles[:, 0] - middles[:, 1], axis=1)
        if np.mean(misses <= _SKEW * np.linalg.norm(diagonals, axis=2).max(axis=1)) >= _MOSTLY:
            for shape in placed:
                shape.corners = shape.polygons[0]


def header_of(root: Path) -> Header:
    """The keys of the data.yaml in `root` that an export does not write itself, as text."""
    configs = [path for path in find(Source(root, children(root), LabelOptions())) if path.suffix.lower() in _YAML]
    if not configs:
        return Header("yolo")
    text = yaml_without(read_text(configs[0]), lambda key: key in _WRITTEN_KEYS or split_named(key))
    count, numbers = _keypoint_shape(read_yaml(configs[0])) or (0, 0)
    return Header("yolo", {"yaml": text, "keypoint_numbers": count * numbers, "keypoint_shape": [count, numbers]})


def originals(path: Path, header: Header) -> dict[str, Original]:
    """The lines of a file that `read` has accepted. For an image with no such file, `path` is that image."""
    lines = read_text(path).split("\n") if path.suffix.lower() == ".txt" else []
    return {"": Original(header, {}, [{"line": line} for line in lines if fields_of(line)])}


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
        export.lose("Rotated boxes become upright boxes around them", any(map(export.is_rotated_box, boxes)))
        return
    is_posed = any(each.keypoints is not None for each in objects)
    export.lose("Keypoints are not written beside masks, unless you pass --keypoints", is_posed)
    if export.data.rotated:
        corners = np.reshape([each.corners for each in objects if export.is_rotated_box(each)], (-1, 2))
        reach_out = (corners.round(1) != corners.round(1).clip(0, item.size)).any()
        export.lose(
            "Rotated boxes that reach past their image are written whole, which some trainers refuse", reach_out
        )
    is_mixed = export.data.has_masks and boxes and not export.data.rotated
    export.lose("Boxes lie among polygons, though a trainer may take one kind", is_mixed)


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
        before = _keypoints(old, (count, numbers)) * (*size, 1)
    except (
        ValueError
    ):  # the line is new, or of another skeleton, or its keypoints were named as malformed at the import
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
