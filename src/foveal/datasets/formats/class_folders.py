"""Images whose classes are given by their folders or by a table."""

import dataclasses
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from foveal.base import folders
from foveal.base.checksums import short_digest
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.grouping import grouped
from foveal.base.images import read_file
from foveal.base.text import as_typed
from foveal.datasets import FOLDERS, LabelOptions
from foveal.datasets.classified import Item, classified_set, merged
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.formats import label_table
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.label_columns import has_label_heading
from foveal.datasets.splits import split_named
from foveal.labels.labels import joined


def read(data: Path, options: LabelOptions) -> LabelledSet:
    """Read a folder with a subfolder for each class, a table of paths and labels, or a folder that holds tables."""
    if not data.exists():
        raise UsageError(f"{data} does not exist. Name a folder with a subfolder for each class, or a CSV file.")
    wants_folders = tuple(options.label_column) == (FOLDERS,)
    options = dataclasses.replace(options, label_column=()) if wants_folders else options
    if data.is_file():
        return label_table.read(data, [data], options)
    passed_over: list[Path] = []
    items = _from_folders(data, passed_over)
    names = {item.labels[0] for item in items}
    beside = label_table.find(data)
    if options.label_column or len(names) < 2 or not (wants_folders or _are_classes(names)):
        inside = (table for folder in folders.children(data) if folder.is_dir() for table in label_table.find(folder))
        if tables := beside or list(inside):
            return label_table.read(data, tables, options)
    if not items:
        raise UsageError(
            f"{data} has no images in class folders. Put each class's images in a subfolder named for it "
            f"({data / 'cat' / '1.jpg'}), or name a CSV file of paths and labels."
        )
    findings = Findings()
    if options.label_column:
        findings.warnings.append(f"{data} has no table for --label-column, so the classes are the folders' names.")
    if beside and not wants_folders:
        _compare_with_tables(data, items, beside, options, findings)
    if passed_over:
        findings.warnings.append(
            f"Skipped {counted(len(passed_over), 'image')} in no class folder: {findings.some(passed_over)}."
        )
    items = _with_copies_merged(items) if options.multi_label else items
    return classified_set(data, "folders", items, findings, options.multi_label)


def _with_copies_merged(items: list[Item]) -> list[Item]:
    """A file that was copied into several class folders is one image with all their labels."""
    sizes = {item: item.path.stat().st_size if item.path.is_file() else 0 for item in items}
    sharing = Counter(sizes.values())

    def content(item: Item) -> str:
        return short_digest(read_file(item.path)) if sizes[item] and sharing[sizes[item]] > 1 else item.name

    return list(map(merged, grouped(items, lambda item: (item.split, content(item))).values()))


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
            items.append(Item.of(root, path, (as_typed(below[0]),), split))
    return items


def _are_classes(names: Collection[str]) -> bool:
    """Whether folders are named for what their images show, unlike `train_images` and `val`, or `images_01`."""
    subjects = {tuple(w for w in layout.own_words(name) if not w.isdigit() and not split_named(w)) for name in names}
    return len(subjects) > 1 or not all(layout.split_in(n) or layout.role_in(n) is layout.Role.PHOTOS for n in names)


def _compare_with_tables(
    data: Path, items: list[Item], tables: list[Path], options: LabelOptions, findings: Findings
) -> None:
    """Refuse class folders beside a table whose labels divide the images of one folder into other classes."""
    try:
        listed = label_table.read(data, tables, options).images
        has_labels = any(map(has_label_heading, tables))
    except UsageError as error:
        findings.notes.append(f"The classes are the folders' names, and no table beside them is used. {error}")
        return
    folder_of = {item.path: joined(item.labels) for item in items}
    pairs = {(folder_of[each.files[0]], str(each.label)) for each in listed if each.files[0] in folder_of}
    divides = len(pairs) > len({folder for folder, _ in pairs})
    if divides and has_labels and not {label for _, label in pairs} <= set(folder_of.values()):
        raise UsageError(
            f"The classes of {data} may be its folders ({some(dict.fromkeys(folder_of.values()))}) or the labels in "
            f"{some(table.name for table in tables)} ({some(sorted({str(each.label) for each in listed}))}). Pass "
            f"--label-column {FOLDERS} for the folders. For the labels, name their column with it."
        )
    sentence = f"The classes are the folders' names. To use {tables[0]} instead, pass it as the data."
    (findings.warnings if divides else findings.notes).append(sentence)
