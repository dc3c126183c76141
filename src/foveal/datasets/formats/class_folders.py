"""Images that each have one class, which their folder or a table gives."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from foveal.base import folders
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.text import as_typed
from foveal.datasets import FOLDERS, LabelOptions
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.formats import label_table
from foveal.datasets.formats.label_table import Item
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.label_columns import has_label_heading
from foveal.datasets.splits import split_named
from foveal.labels.labels import Labels
from foveal.labels.masks import Size


def read(data: Path, options: LabelOptions) -> LabelledSet:
    """Read a folder with a subfolder for each class, a table of paths and labels, or a folder that holds tables."""
    findings = Findings()
    format, items = _list_items(data, options.label_column, findings)
    classes = sorted({item.label for item in items}, key=folders.natural_key)
    readers = {name: functools.partial(_one_hot, class_id, len(classes)) for class_id, name in enumerate(classes)}
    images = [LabelledImage(name, split, (path,), readers[label], label=label) for path, name, label, split in items]
    return LabelledSet(data, format, classes, {}, images, findings)


def _one_hot(class_id: int, classes: int, size: Size) -> Labels:
    return Labels(size, classes=(np.arange(classes) == class_id).astype(np.float32))


def _list_items(data: Path, label_column: Sequence[str], findings: Findings) -> tuple[str, list[Item]]:
    """The name of the format, and every labelled image."""
    if not data.exists():
        raise UsageError(f"{data} does not exist. Name a folder with a subfolder for each class, or a CSV file.")
    wants_folders = tuple(label_column) == (FOLDERS,)
    asked = () if wants_folders else label_column
    if data.is_file():
        return "csv", label_table.read(data, [data], asked, findings)
    passed_over: list[Path] = []
    items = _from_folders(data, passed_over)
    names = {item.label for item in items}
    beside = label_table.find(data)
    if asked or len(names) < 2 or not (wants_folders or _are_classes(names)):
        inside = (table for folder in folders.children(data) if folder.is_dir() for table in label_table.find(folder))
        if tables := beside or list(inside):
            return "csv", label_table.read(data, tables, asked, findings)
    if not items:
        raise UsageError(
            f"{data} has no images in class folders. Put each class's images in a subfolder named for it "
            f"({data / 'cat' / '1.jpg'}), or name a CSV file of paths and labels."
        )
    if asked:
        findings.warnings.append(f"{data} has no table for --label-column, so the classes are the folders' names.")
    if beside and not wants_folders:
        _compare_with_tables(data, items, beside, findings)
    if passed_over:
        findings.warnings.append(
            f"Skipped {counted(len(passed_over), 'image')} in no class folder: {some(passed_over)}."
        )
    return "folders", items


def _from_folders(root: Path, passed_over: list[Path]) -> list[Item]:
    images = {path: path.relative_to(root).parts for path in folders.find_images(root)}
    splits = {top: layout.split_of([top]) for top in {parts[0] for parts in images.values() if len(parts) > 1}}
    exact = set(map(split_named, splits))  # beside `train`, a `train_masks` is no part of it
    splits = {top: split_named(top) or (None if split in exact else split) for top, split in splits.items()}
    # A class may be named "train" or "valid" too. A split is told from it by the class folders that it holds.
    has_splits = any(len(parts) > 2 and splits[parts[0]] for parts in images.values())
    has_splits |= all(splits.values()) and {"train", "test"} <= set(splits.values())
    items = []
    for path, parts in images.items():
        split, below = (splits.get(parts[0]), parts[1:]) if has_splits else (None, parts)
        if len(below) < 2 or (has_splits and split is None):
            passed_over.append(path)
        else:
            items.append(Item.of(root, path, as_typed(below[0]), split))
    return items


def _are_classes(names: Collection[str]) -> bool:
    """Whether folders are named for what their images show, unlike `train_images` and `val`, or `images_01`."""
    subjects = {tuple(w for w in layout.own_words(name) if not w.isdigit() and not split_named(w)) for name in names}
    return len(subjects) > 1 or not all(layout.split_in(n) or layout.role_in(n) is layout.Role.PHOTOS for n in names)


def _compare_with_tables(data: Path, items: list[Item], tables: list[Path], findings: Findings) -> None:
    """Refuse class folders beside a table whose labels divide the images of one folder into other classes."""
    try:
        listed = label_table.read(data, tables, (), Findings())
        has_labels = any(map(has_label_heading, tables))
    except UsageError as error:
        findings.notes.append(f"The classes are the folders' names, and no table beside them is used. {error}")
        return
    folder_of = {item.path: item.label for item in items}
    pairs = {(folder_of[each.path], each.label) for each in listed if each.path in folder_of}
    divides = len(pairs) > len({folder for folder, _ in pairs})
    if divides and has_labels and not {label for _, label in pairs} <= set(folder_of.values()):
        raise UsageError(
            f"The classes of {data} may be its folders ({some(dict.fromkeys(folder_of.values()))}) or the labels in "
            f"{some(table.name for table in tables)} ({some(sorted({each.label for each in listed}))}). Pass "
            f"--label-column {FOLDERS} for the folders. For the labels, name their column with it."
        )
    sentence = f"The classes are the folders' names. To use {tables[0]} instead, pass it as the data."
    (findings.warnings if divides else findings.notes).append(sentence)
