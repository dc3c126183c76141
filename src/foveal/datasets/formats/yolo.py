"""YOLO segmentation: a text file for each image, with a class and a polygon on each line."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from foveal.base.errors import UsageError
from foveal.base.files import write_text
from foveal.base.folders import find_images, folded, path_parts, walk
from foveal.base.text import read_text
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Export
from foveal.datasets.parsing.class_table import class_name, find_table, is_class_file
from foveal.datasets.parsing.documents import expecting, mentions, read_yaml, whole
from foveal.datasets.parsing.layout import Role, role_of
from foveal.datasets.parsing.pairing import ImageFinder, pair_by_name, splits_of
from foveal.datasets.parsing.shapes import BOX_SKIPPED, Categories, Drawing, Shape, closed, points
from foveal.datasets.parsing.source import BoxesOnly, Source
from foveal.datasets.splits import SPLITS, split_named
from foveal.labels import masks, polygons
from foveal.labels.labels import VOID
from foveal.labels.masks import Size
from foveal.labels.objects import Object

_YAML = {".yaml", ".yml"}
# Exports overshoot the image a little; coordinates in pixels overshoot it by far.
_LARGEST_COORDINATE = 2.0


def find(source: Source) -> list[Path]:
    """The data.yaml, or without one, the label files."""
    configs = [path for path in source.label_files(_YAML) if mentions(path, r"""(?m)^\W*(names|nc)["']?\s*:""")]
    if configs or source.chosen:
        return sorted(configs, key=lambda path: (len(path.parts), path.stem.lower() != "data"))[:1]
    stems = {folded(path.stem) for path in source.images}
    texts = [path for path in _label_texts(source) if folded(path.stem) in stems]
    # A zero byte counts too, so that labels in UTF-16 are refused by name.
    return texts if any(mentions(path, r"^\W*\d+\S*(\s+[-\d.,eE]+){4}|\x00") for path in texts) else []


def _label_texts(source: Source) -> list[Path]:
    """Text files in a folder of labels, or named as an image is, but no list of classes or of a split."""
    stems = {folded(path.stem) for path in source.images}
    return [
        path
        for path in source.files
        if path.suffix.lower() == ".txt"
        and (
            folded(path.stem) in stems
            or (role_of(source.folders(path)) is Role.MASKS and not (is_class_file(path) or split_named(path.stem)))
        )
    ]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    config = paths[0] if paths[0].suffix.lower() in _YAML else None
    content = read_yaml(config) if config else {}
    with expecting(paths[0], "the description of the data"):
        if "kpt_shape" in content:
            raise UsageError(f"{config} describes keypoints, not masks. Export the labels for segmentation.")
        names = _class_names(source, content)
        listed = _listed_images(source, config, content) if config else {}
    source.add(_outside_files(source, listed))

    photos = source.images_of(Role.PHOTOS)
    label_files = pair_by_name(source, photos, _label_texts(source))
    splits = {photo: source.split(photo) for photo in photos} | listed if listed else splits_of(source, photos)
    covered = set(listed.values())
    left_out = {photo for photo in photos if photo not in listed and (splits[photo] or "train") in covered}
    source.warn(f"Images that {paths[0].name} leaves out of their split are skipped", *sorted(left_out))
    label_files = {photo: path for photo, path in label_files.items() if photo not in left_out}
    # By YOLO's custom an image without a file has no object, unless its whole folder is unlabelled.
    labelled_folders = {photo.parent for photo in label_files}
    negatives = source.unmentioned(p for p in photos if p not in label_files and p.parent in labelled_folders)
    source.warn("Images with no label file are taken to have no object, as YOLO takes them", *negatives)

    shapes: dict[Path, list[Shape]] = {photo: [] for photo in negatives}
    shapes |= _read_all(source, label_files, names)
    if not names:
        source.note("No data.yaml or classes.txt names the classes, so they are named after their numbers.")
        used = {int(shape.label.removeprefix("class_")) for found in shapes.values() for shape in found}
        names = {number: f"class_{number}" for number in sorted(used)}
    categories = Categories({name: number for number, name in names.items()})
    images = []
    for photo in filter(shapes.__contains__, photos):
        files = (photo, label_files[photo]) if photo in label_files else (photo,)
        drawing = Drawing(files[-1], shapes[photo], categories.indices, relative=True)
        images.append(LabelledImage(source.name(photo), splits[photo], files, drawing))
    return source.finish("yolo", categories.classes, categories.ids, images)


def _class_names(source: Source, content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names")
    if not names:
        table = find_table(source)
        return dict(zip(table.values or range(len(table.names)), table.names, strict=True)) if table else {}
    if not isinstance(names, list | dict):
        raise TypeError("`names` should be a list of class names")
    numbered = names if isinstance(names, dict) else dict(enumerate(names))
    if any(isinstance(name, bool) for name in numbered.values()):
        raise TypeError("YAML takes yes, no, on and off for true or false: put such names in quotes")
    found = dict(sorted((whole(number), class_name(name)) for number, name in numbered.items()))
    listed = list(found.values())
    return {number: f"{name} ({number})" if listed.count(name) > 1 else name for number, name in found.items()}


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
                finder, lines = ImageFinder(source), filter(str.strip, read_text(place).splitlines())
                members[split] += filter(None, (finder.find(line, place, split) for line in lines))
    if members["val"] == members["train"]:  # the way to satisfy YOLO when there is no val split
        return {image: "test" for image in members["test"] if image not in set(members["train"])}
    listed: dict[Path, str] = {}
    for split, images in members.items():
        for image in images:
            if listed.setdefault(image, split) != split:
                source.warn("Images listed in several splits are kept in the first of train, val and test", image)
    return listed


def _locate(folder: Path, base: str, entry: str) -> Path | None:
    """Where a path of the data.yaml leads. It is often of another machine, or starts with a needless `..`."""
    base, entry = base.replace("\\", "/"), entry.replace("\\", "/")
    parts = [part for part in path_parts(f"{base}/{entry}") if part != ".."]
    tails = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
    # A last folder such as `images` alone would match any split.
    tails = [tail for tail in tails if tail.parent != folder or len(path_parts(entry)) == 1 or _is_list(tail)]
    guesses = (Path(os.path.normpath(guess)) for guess in [*tails, folder / base / entry])
    return next((guess for guess in guesses if guess.exists()), None)


def _is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _outside_files(source: Source, images: dict[Path, str]) -> list[Path]:
    """The images that a data.yaml names outside its own folder, and their label files."""
    outside = [image for image in images if source.folders(image)[:1] == ("..",)]
    files = list(outside)
    for folder in dict.fromkeys(image.parent for image in outside):
        before, found, after = f"{folder.as_posix()}/".rpartition("/images/")
        labels = Path(f"{before}/labels/{after}") if found else folder
        files += walk(labels, {".txt"}) if labels.is_dir() else []
    return files


def _read_all(source: Source, label_files: dict[Path, Path], names: dict[int, str]) -> dict[Path, list[Shape]]:
    shapes: dict[Path, list[Shape]] = {}
    failures, boxed = [], []
    for photo, path in label_files.items():
        try:
            shapes[photo], boxes = _read_file(source, path, names)
            boxed += [path] * boxes
        except UsageError as error:
            failures.append(error)
            source.warn("Label files that cannot be read are skipped", str(error).rstrip("."))
    if not any(shapes.values()) and (boxed or failures):
        raise BoxesOnly(boxed[0]) if boxed else failures[0]
    source.warn(BOX_SKIPPED, *boxed)
    return shapes


def _read_file(source: Source, path: Path, names: dict[int, str]) -> tuple[list[Shape], int]:
    """The polygons of a file, and how many boxes it has."""
    shapes, boxes = [], 0
    for row, line in enumerate(read_text(path).split("\n"), 1):
        # Between spaces, a comma is a decimal comma.
        fields = line.partition("#")[0].replace(",", ".").split()
        if not fields:
            continue
        with expecting(path, f"line {row}"):
            number, vertices = whole(fields[0]), points(fields[1:])
            if number < 0 or (names and number not in names):
                raise ValueError(f"no class has the number {number}")
            if np.abs(vertices).max(initial=0) > _LARGEST_COORDINATE:
                raise ValueError("its coordinates should be fractions of the width and height, not pixels")
        if len(vertices) == 2:
            boxes += 1
        elif outline := closed(source, [vertices], path):
            shapes.append(Shape(names.get(number, f"class_{number}"), outline))
    return shapes, boxes


def write(export: Export) -> None:
    ids = export.category_ids
    numbers = {index: number for number, index in enumerate(ids)}
    splits = set()
    for item in export.items:
        objects = export.objects(item)
        export.lose("Crowds are not written as objects", any(each.crowd for each in objects))
        export.lose("Void becomes background", (item.labels.class_map == VOID).any())
        export.lose("Category ids are numbered again from 0", export.data.category_ids and numbers != ids)
        lines = [f"{numbers[each.class_id]} {_outline(each, item.size)}\n" for each in objects if not each.crowd]
        item.write_image(export.out / "images" / item.split)
        write_text(export.out / "labels" / item.split / f"{item.stem}.txt", "".join(lines))
        splits.add(item.split)
    folders = {split: f"images/{split}" for split in SPLITS if split in splits} or {"train": "images"}
    if "train" in folders:
        folders.setdefault("val", folders["train"])  # YOLO insists on both
    names = {number: export.data.classes[index] for index, number in numbers.items()}
    write_text(
        export.out / "data.yaml",
        yaml.safe_dump(folders | {"names": names}, sort_keys=False, allow_unicode=True),
    )


def _outline(item: Object, size: Size) -> str:
    """One polygon that fills to exactly the mask: the object's own if that does, or else a traced one."""
    if item.polygons and len(item.polygons) == 1:
        own = (item.polygons[0] / size).clip(0, 1).round(8)
        if masks.from_polygons([own * size], size) == item.rle:
            return _numbers(own)
    x, y, width, height = masks.box_xywh(item.rle)
    rings = polygons.trace(masks.decode(item.rle)[y : y + height, x : x + width])
    return _numbers((polygons.bridge(rings) + np.array([x, y])) / size)


def _numbers(polygon: np.ndarray) -> str:
    return " ".join(np.format_float_positional(value, 8, trim="-") for value in polygon.ravel())
