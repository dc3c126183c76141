"""Images that each have one class, which their folder or a CSV file gives."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from foveal.base import folders
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.folders import IMAGE_SUFFIXES, PREDICTIONS_MARK, FileFinder, find_images, path_parts, shared_folders
from foveal.base.text import Row, Table, heading_key, read_table
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.splits import split_named
from foveal.labels.labels import Labels
from foveal.labels.masks import Size

_TABLE_SUFFIXES = (".csv", ".tsv")
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "imageid", "name", "id"),
    "label": ("label", "labelname", "classname", "class", "category", "categoryname", "target", "labels", "classid"),
    "split": ("split", "subset", "partition", "isvalid", "isval"),
}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # as fastai's tables have it
_ROWS_TO_TELL_BY = 30
_MISSING = ("", "NaN", "nan", "NA", "N/A", "#N/A", "NULL", "null")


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
    classes = sorted({item.label for item in items}, key=folders.natural_key)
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
    tables = [path for path in folders.children(data) if path.suffix.lower() in _TABLE_SUFFIXES]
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
        rows = _from_table(table, findings, needs_labels=default != "test")
        items += [row._replace(split=row.split or default) for row in rows]
    if repeated := [item.name for item, count in Counter(items).items() if count > 1]:
        findings.warnings.append(f"Used once, though listed more often: {some(repeated)}.")
    return sorted(dict.fromkeys(items), key=lambda item: item.name)


def _from_table(table: Path, findings: Findings, needs_labels: bool) -> list[_Item]:
    """The image, the label and the split of each row. Unless it `needs_labels`, a table may have none."""
    content = read_table(table, _HEADINGS, {"label"}, is_data=_is_image_name)
    header = content.header
    if not (columns := _columns(content)):
        if not needs_labels:
            return []
        raise UsageError(
            f"{table}: it is not clear which column has the paths and which the labels. "
            "Give it a header with columns named path and label (and split, if you have splits)."
        )
    has_valid_flags = "split" in content.columns and heading_key(header[columns["split"]]).startswith("isval")
    finder = functools.cache(lambda: FileFinder(find_images(table.parent)))
    items = []
    incomplete = []
    for row in content.rows:
        path, label, split = (row.cell(columns.get(name)) for name in ("path", "label", "split"))
        if "\n" in path + label:
            raise UsageError(f"{table}, line {row.line}: a path or label runs over several lines. Close its quote.")
        if header and any(row.cells[len(header) :]):
            raise UsageError(
                f"{table}, line {row.line}: it has more cells than the header. Quote text that holds the delimiter."
            )
        split = _IS_VALID.get(split.lower(), split) if has_valid_flags else split
        if not path or label in _MISSING:
            incomplete.append(row.line)
        elif split and not split_named(split):
            raise UsageError(f"{table}, line {row.line}: the split {split!r} is not train, val or test.")
        else:
            found = _image_of(table, path.replace("\\", "/"), finder)
            name = found.relative_to(table.parent) if found.is_relative_to(table.parent) else found
            label = re.sub(r"^(-?\d+)\.0$", r"\1", label)
            items.append(_Item(found, _composed(name.as_posix()), _composed(label), split_named(split)))
    places = [f"the {name}s are in column {repr(header[at]) if header else at + 1}" for name, at in columns.items()]
    findings.notes.append(f"In {table}, {', '.join(places)}.")
    if incomplete:
        findings.warnings.append(
            f"{table}: skipped {counted(len(incomplete), 'row')} without a path or a label, at line {some(incomplete)}."
        )
    if needs_labels and not items:
        raise UsageError(f"{table} has no row with both a path and a label.")
    return items


def _columns(table: Table) -> dict[str, int]:
    """Where the paths, the labels and any splits are: by the header, or else by what the columns hold."""
    with_images = next(filter(None, map(_image_columns, table.rows[:_ROWS_TO_TELL_BY])), [])
    path = table.columns.get("path")
    if with_images and path not in with_images:
        path = with_images[0]
    label = table.columns.get("label")
    split = table.columns["split"] if "split" in table.columns else _split_column(table.rows, {path, label})
    if label in (None, path):
        labels = {column for row in table.rows for column, cell in enumerate(row.cells) if cell} - {path, split}
    else:
        keys = list(map(heading_key, table.header))
        labels = {column for column, key in enumerate(keys) if key == keys[table.columns["label"]]}
    if path is None or len(labels) != 1:
        return {}
    return {"path": path, "label": labels.pop()} | ({} if split is None else {"split": split})


def _image_columns(row: Row) -> list[int]:
    return [column for column, cell in enumerate(row.cells) if _is_image_name(cell)]


def _split_column(rows: list[Row], taken: set[int | None]) -> int | None:
    """The column, whatever its heading, that holds nothing but the names of splits."""
    for column in range(max((len(row.cells) for row in rows), default=0)):
        values = {row.cell(column) for row in rows} - {""}
        if column not in taken and values and all(map(split_named, values)):
            return column
    return None


def _is_image_name(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES


def _image_of(table: Path, listed: str, finder: Callable[[], FileFinder]) -> Path:
    """A listed image: by its path from the table's folder, or else by the end of a path below that folder."""
    direct = table.parent / listed
    if direct.is_file():
        return direct
    parts = path_parts(listed)

    def fits(path: Path) -> bool:
        """One path must be the end of the other: a bare name in the table, or a path from another machine."""
        return shared_folders(path, parts) >= min(len(parts), len(path.relative_to(table.parent).parts)) - 1

    def is_in_split(path: Path) -> tuple[bool]:
        return (split_named(path.parent.name) == split_named(table.stem) is not None,)

    matches = _from_where_predict_ran(table, listed) or finder().find(listed, fits, is_in_split)
    if len(matches) > 1:
        raise UsageError(f"{table}: {listed} could be any of {some(matches)}. Give its whole path.")
    return matches[0] if matches else direct


def _from_where_predict_ran(table: Path, listed: str) -> list[Path]:
    """Predictions of format 1 have paths from a working folder: this one, or one above the table."""
    if not (table.parent / PREDICTIONS_MARK).exists():
        return []
    starts = [Path.cwd(), *table.resolve().parents]
    return sorted({(start / listed).resolve() for start in starts if (start / listed).is_file()})


def _composed(text: str) -> str:
    """The text with each accented letter as one character. macOS stores é as two."""
    return unicodedata.normalize("NFC", text)
