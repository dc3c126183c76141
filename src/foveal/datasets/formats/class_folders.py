"""Images that each have one class, which their folder or a CSV file gives."""

import functools
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.folders import children, find_images, natural_key
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.formats.label_table import TABLE_SUFFIXES, read_table
from foveal.datasets.splits import split_named
from foveal.labels.labels import Labels
from foveal.labels.masks import Size


class _Item(NamedTuple):
    path: Path
    name: str
    """Its path within the data, the same wherever that is copied to."""
    label: str
    split: str | None


def read(data: Path) -> LabelledSet:
    """Read a folder with a subfolder for each class, a table of paths and labels, or a folder that holds tables."""
    findings = Findings()
    format, items = _list_items(data, findings)
    classes = sorted({item.label for item in items}, key=natural_key)
    readers = {name: functools.partial(_one_hot, class_id, len(classes)) for class_id, name in enumerate(classes)}
    images = [LabelledImage(name, split, (path,), readers[label], label=label) for path, name, label, split in items]
    return LabelledSet(data, format, classes, {}, images, findings)


def _one_hot(class_id: int, classes: int, size: Size) -> Labels:
    return Labels(size, classes=(np.arange(classes) == class_id).astype(np.float32))


def _list_items(data: Path, findings: Findings) -> tuple[str, list[_Item]]:
    """The name of the format, and every labelled image."""
    if not data.exists():
        raise UsageError(f"{data} does not exist. Name a folder with a subfolder for each class, or a CSV file.")
    if data.is_file():
        return "csv", _from_tables([data], findings)
    passed_over: list[Path] = []
    items = _from_folders(data, passed_over)
    tables = [path for path in children(data) if path.suffix.lower() in TABLE_SUFFIXES]
    if tables and len({item.label for item in items}) < 2:
        by_split = [path for path in tables if split_named(path.stem)]
        if len(tables) > 1 and not by_split:
            raise UsageError(
                f"{data} holds several tables ({some(t.name for t in tables)}). Name the one with the labels."
            )
        return "csv", _from_tables(by_split or tables, findings)
    if not items:
        raise UsageError(
            f"{data} has no images in class folders. Put each class's images in a subfolder named for it "
            f"({data / 'cat' / '1.jpg'}), or name a CSV file of paths and labels."
        )
    if tables:
        findings.notes.append(f"The classes are the folders' names. To use {tables[0]} instead, pass it as the data.")
    if passed_over:
        findings.warnings.append(
            f"Skipped {counted(len(passed_over), 'image')} in no class folder: {some(passed_over)}."
        )
    return "folders", items


def _from_folders(root: Path, passed_over: list[Path]) -> list[_Item]:
    images = {path: path.relative_to(root).parts for path in find_images(root)}
    # A class may be named "train" or "valid" too. A split is told from it by the class folders that it holds.
    has_splits = any(len(parts) > 2 and split_named(parts[0]) for parts in images.values())
    only_splits = all(len(parts) == 1 or split_named(parts[0]) for parts in images.values())
    has_splits |= only_splits and {"train", "test"} <= {split_named(parts[0]) for parts in images.values()}
    items = []
    for path, parts in images.items():
        split, below = (split_named(parts[0]), parts[1:]) if has_splits else (None, parts)
        if len(below) < 2 or (has_splits and split is None):
            passed_over.append(path)
        else:
            items.append(_Item(path, _composed("/".join(parts)), _composed(below[0]), split))
    return items


def _from_tables(tables: list[Path], findings: Findings) -> list[_Item]:
    items = []
    for table in tables:
        default = split_named(table.stem) if len(tables) > 1 else None
        rows = read_table(table, findings, needs_labels=default != "test")
        items += [_Item(row.path, _composed(row.name), _composed(row.label), row.split or default) for row in rows]
    if repeated := [item.name for item, count in Counter(items).items() if count > 1]:
        findings.warnings.append(f"Used once, though listed more often: {some(repeated)}.")
    return sorted(dict.fromkeys(items), key=lambda item: item.name)


def _composed(text: str) -> str:
    """The text with each accented letter as one character. macOS stores é as two."""
    return unicodedata.normalize("NFC", text)
