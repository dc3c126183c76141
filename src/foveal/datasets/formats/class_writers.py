"""Writing the classes of whole images, as class folders or as tables.

A table that was imported keeps its name, its other columns and its way of giving labels.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from foveal.base.errors import UsageError, some
from foveal.base.files import replacing
from foveal.base.folders import folded, path_parts
from foveal.base.grouping import grouped
from foveal.base.text import write_table
from foveal.datasets.export import Entry, Export, Header, Item
from foveal.datasets.parsing.separators import split_cell
from foveal.labels.labels import JOINER

_NOT_IN_A_FOLDER_NAME = re.compile(r'[<>:"/\\|?*]|^\.|[. ]$')
"""What Windows refuses, and a first dot, which would hide the folder."""


@dataclass(frozen=True)
class Columns:
    """How a table gives the labels of its images. It is stored as the fields of a `Header`."""

    file: str
    headings: list[str]
    path: int
    labels: list[int]
    split: int | None = None
    file_split: str | None = None
    """The split of a row that names none."""
    marks: list[str] | None = None
    """If each column of labels stands for a class, what a cell has for no and for yes."""
    separator: str = JOINER
    has_lists: bool = False
    repeats_rows: bool = False
    """Whether an image has a row for each of its labels."""


_PLAIN = Header("csv", vars(Columns("labels.csv", ["path", "label"], 0, [1])))
_NEW_ROW: Entry = {"line": math.inf, "cells": []}


def _labels_of(export: Export, item: Item) -> list[str]:
    assert item.labels.classes is not None
    return [export.data.classes[at] for at in np.flatnonzero(item.labels.classes)]


def write_folders(export: Export) -> None:
    folders = {name: _NOT_IN_A_FOLDER_NAME.sub("_", name) for name in export.data.classes}
    if clashes := [own for own in grouped(folders, lambda name: folded(folders[name])).values() if own[1:]]:
        raise UsageError(f"The classes {some(clashes[0])} would share a folder. Rename one, or export a CSV table.")
    for item in export.items:
        if len(labels := _labels_of(export, item)) > 1:
            raise UsageError(
                f"{item.stem}{item.suffix} has several classes ({some(labels)}), and can lie in only one class folder. "
                "Export a CSV table."
            )
        export.lose("Images with no class are not written", not labels)
        for name in labels:
            export.lose("What a folder's name cannot hold becomes _ in the names of classes", folders[name] != name)
            item.write_image(export.out / item.split / folders[name])


def write_tables(export: Export) -> None:
    """Each image keeps its path below the data folder. A new one goes into the table of its split, or the first."""
    tables = {header: _Table(export, header) for header in export.headers or [_PLAIN]}
    by_split = {table.columns.file_split: table for table in tables.values()}
    for item in export.items:
        item.write_image(export.out / item.folder)
        own = tables[item.original.header] if item.original else by_split.get(item.split or "train")
        (own or next(iter(tables.values()))).add(item)
    for table in tables.values():
        table.write()


class _Table:
    def __init__(self, export: Export, header: Header) -> None:
        self.export = export
        self.columns = Columns(**header.fields)
        self.headings = list(self.columns.headings)
        self.rows: list[tuple[float, dict[int, str]]] = []
        """Each row's line in the imported file, and its cells by column."""
        self.split = self.columns.split
        self.separator = self.columns.separator
        if any(split_cell(name, self.separator) != [name] for name in export.data.classes):
            self.separator = JOINER
        self.marked: dict[str, int] = {}
        """The column of each class, if each has one."""
        if self.columns.marks:
            names = {number: export.data.classes[at] for at, number in export.data.category_ids.items()}
            for at in self.columns.labels:
                self.headings[at] = names.get(header.classes.get(self.headings[at], -1), self.headings[at])
            self.marked = {self.headings[at]: at for at in self.columns.labels}
            self.marked |= {name: self._new_column(name) for name in export.data.classes if name not in self.marked}

    def _new_column(self, heading: str) -> int:
        self.headings.append(heading)
        return len(self.headings) - 1

    def add(self, item: Item) -> None:
        entries = item.original.entries if item.original else [_NEW_ROW]
        rows = [(entry["line"], dict(enumerate(entry["cells"]))) for entry in entries]
        labels = _labels_of(self.export, item)
        imported = [entry.get("labels") or [] for entry in entries]
        is_unchanged = item.original and set(labels) == {label for own in imported for label in own}
        if self.columns.marks:
            was_labelled = entries[0].get("labels") is not None
            if was_labelled or not item.original or item.original.image["is_labelled"]:
                self._mark(rows, labels, bool(is_unchanged) and was_labelled)
        elif self.columns.repeats_rows and not is_unchanged:
            rows = self._one_for_each(rows, imported, labels)
        elif not is_unchanged or self.separator != self.columns.separator:
            for _, cells in rows:
                cells |= self._written(labels)
        path = PurePosixPath(item.folder, item.stem + item.suffix)
        for _, cells in rows:
            if not _leads_to(cells.get(self.columns.path, ""), path):
                cells[self.columns.path] = str(path)
            if item.split and not item.original and (self.split is not None or item.split != self.columns.file_split):
                self.split = self._new_column("split") if self.split is None else self.split
                cells[self.split] = self._split_cell(item.split)
        self.rows += rows

    def _split_cell(self, split: str) -> str:
        assert self.split is not None
        is_flag = re.match(r"is[\W_]*val", self.headings[self.split], re.IGNORECASE)  # as in fastai's tables
        return str(split == "val") if is_flag and split != "test" else split

    def _mark(self, rows: list[tuple[float, dict[int, str]]], labels: list[str], is_unchanged: bool) -> None:
        assert self.columns.marks
        columns = {name: at for name, at in self.marked.items() if not is_unchanged or at not in self.columns.labels}
        for _, cells in rows:
            cells |= {at: self.columns.marks[name in labels] for name, at in columns.items()}

    def _one_for_each(
        self, rows: list[tuple[float, dict[int, str]]], imported: list[list[str]], labels: list[str]
    ) -> list[tuple[float, dict[int, str]]]:
        """A row for each label. A new label takes the row of one that has gone, or else a copy of the last."""
        kept = {own[0]: row for row, own in zip(rows, imported, strict=True) if len(own) == 1 and own[0] in labels}
        free = [row for row in rows if row not in kept.values()]
        for label in labels or [""]:
            if label not in kept:
                line, cells = free.pop(0) if free else rows[-1]
                kept[label] = line, cells | self._written([label])
        return list(kept.values())

    def _written(self, labels: list[str]) -> dict[int, str]:
        """The cells that name these labels. The last column takes all that the others leave."""
        *first, last = self.columns.labels
        rest = labels[len(first) :]
        joined = json.dumps(rest, ensure_ascii=False) if self.columns.has_lists else self.separator.join(rest)
        return dict(zip(first, [*labels, *[""] * len(first)], strict=False)) | {last: joined}

    def write(self) -> None:
        rows = [cells for _, cells in sorted(self.rows, key=lambda row: row[0])]
        with replacing(self.export.out / PurePosixPath(self.columns.file).with_suffix(".csv")) as file:
            write_table(file, self.headings, ([row.get(at) for at in range(len(self.headings))] for row in rows))


def _leads_to(cell: str, path: PurePosixPath) -> bool:
    """Whether a cell has the end of a path, with or without its suffix."""
    parts = tuple(path_parts(cell))
    return bool(parts) and parts in (path.parts[-len(parts) :], path.with_suffix("").parts[-len(parts) :])
