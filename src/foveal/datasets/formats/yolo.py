"""YOLO: a text file for each image. A line has a class and a polygon, a box, a rotated box or a box with keypoints."""

import functools
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.folders import FileFinder, children, find_images, path_parts, walk
from foveal.base.grouping import grouped
from foveal.base.text import read_text
from foveal.datasets import LabelOptions, Need
from foveal.datasets.conventions import Convention, Layout, Unit
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Header, Original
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
from foveal.labels.labels import Skeleton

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
                shape.keypoints = keypoints_in(fields[5:], keypoint_shape) if keypoint_shape and fields[5:] else None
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


def keypoints_in(fields: list[str], keypoint_shape: tuple[int, int]) -> np.ndarray:
    """The keypoints [K, 3], in shares of the image, of the fields that follow a line's box."""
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
