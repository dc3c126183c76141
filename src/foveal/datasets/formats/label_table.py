"""CSV files that give images their classes, with their own columns or those of a labelling tool or a competition."""

import ast
import dataclasses
import functools
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from foveal.base import folders
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.folders import PREDICTIONS_MARK, FileFinder, find_images, path_parts, shared_folders
from foveal.base.grouping import grouped
from foveal.base.text import Row
from foveal.datasets import LabelOptions
from foveal.datasets.classified import Item, classified_set, merged
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Header, Original
from foveal.datasets.formats.class_writers import Columns
from foveal.datasets.parsing import cells, layout
from foveal.datasets.parsing.class_table import is_void
from foveal.datasets.parsing.label_columns import ImageTable, read_image_table
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.separators import separator_of, split_cell
from foveal.datasets.parsing.source import Source
from foveal.datasets.splits import SPLITS, split_named
from foveal.labels.labels import JOINER

_SUFFIXES = (".csv", ".tsv")
_ADDRESS = re.compile(r"\w+://|/data/(upload|local-files)/")
_TEXT = r"""(?:[^{0}\\]|\\u[0-9a-f]{{4}})*"""
_ENTRY = rf""" *(?:"{_TEXT.format('"')}"|'{_TEXT.format("'")}'|0|[1-9]\d{{0,9}})"""
_LIST = re.compile(rf'(?:\{{"choices": *)?([\[({{](?:{_ENTRY}(?:(?:,| ){_ENTRY})*,?)?[\])}}])\}}?')
"""A list as JSON, Python or NumPy writes it. Label Studio wraps its own."""
_MOST_DISPUTED = 0.1
"""If no more than this share of the images has rows that disagree, they are slips, which the check names."""


class _Row(NamedTuple):
    """A row of a table, before it is known whether an image has one label or any number."""

    table: ImageTable
    line: int
    item: Item | None
    """It is None if the row has no path, or says that no one has labelled its image."""
    texts: list[str]
    """The cells with its labels, if they are plain text, which may join several, and not a list or marks."""
    cells: list[str]
    path: Path | None


def find(folder: Path) -> list[Path]:
    """The tables in a folder. A competition's sample of a submission has only made-up labels."""
    tables = [path for path in folders.children(folder) if path.suffix.lower() in _SUFFIXES]
    return [path for path in tables if "submission" not in layout.words(path.stem)]


def read(data: Path, tables: list[Path], options: LabelOptions) -> LabelledSet:
    """The images that `tables` label. `data` is their folder or the one table."""
    findings = Findings()
    images = _Images(data if data.is_dir() else data.parent)
    rows, label_keys = _rows_of_tables(images, tables, options, findings)

    texts = {label for row in rows if row.item and row.texts for label in row.item.labels}
    if separator := separator_of(data, texts, "tags" in label_keys, options, findings):
        rows = [_split_at(separator, row) for row in rows]
        if example := min((text for text in texts if len(split_cell(text, separator)) > 1), default=None):
            undo = "" if options.multi_label else " If each cell is the name of one class, pass --no-multi-label."
            parts = some(map(repr, split_cell(example, separator)))
            findings.notes.append(f"A cell may join several labels: {example!r} is {parts}.{undo}")
    multi_label = _is_multi_label(data, rows, options.multi_label, findings)

    items = _labelled_items(rows, multi_label, findings)
    if repeated := [item.name for item, count in Counter(items).items() if count > 1]:
        findings.warnings.append(f"Used once, though listed more often: {findings.some(repeated)}.")
    items = list(map(merged, _by_image(items))) if multi_label else list(dict.fromkeys(items))
    cells.report_doubts((label for item in items for label in item.labels), findings)
    if data.is_dir():
        _name_unlisted(images, items, findings)
    labelled = classified_set(data, "csv", sorted(items, key=lambda item: item.name), findings, multi_label)
    return dataclasses.replace(labelled, separator=separator or JOINER, tables=tuple(tables))


def originals(labelled: LabelledSet, options: LabelOptions, root: Path) -> dict[Path, Original]:
    """The rows of each image that the tables of `labelled` name, labelled or not. `root` is the folder of images."""
    images = _Images(labelled.root if labelled.root.is_dir() else labelled.root.parent)
    rows, _ = _rows_of_tables(images, list(labelled.tables), options, Findings())
    if labelled.multi_label:
        rows = [_split_at(labelled.separator, row) for row in rows]
    found = {}
    for file, own in grouped((row for row in rows if row.path), lambda row: row.table.file).items():
        by_image = grouped(own, lambda row: row.path or row.table.file)
        columns = dataclasses.replace(
            _columns_of(own[0].table, own, options),
            file=file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name,
            separator=labelled.separator,
            repeats_rows=labelled.multi_label and any(len({row.item for row in its}) > 1 for its in by_image.values()),
        )
        header = Header("csv", vars(columns))
        for path, its in by_image.items():
            entries = [{"line": row.line, "cells": row.cells, "labels": row.item and row.item.labels} for row in its]
            found[path] = Original(header, {"table": str(file)}, entries)
    return found


def _columns_of(table: ImageTable, rows: list[_Row], options: LabelOptions) -> Columns:
    labels = table.label_columns(options.label_column)
    named = {table.path_column: "path", table.split_column: "split"} | (
        {labels[0]: "label"} if labels[1:] == [] else {}
    )
    headings = table.table.header or [named.get(at, str(at + 1)) for at in range(max(len(row.cells) for row in rows))]
    splits = {row.item.split for row in rows if row.item}
    file_split = (splits.pop() if len(splits) == 1 else None) or "train"
    columns = Columns("", headings, table.path_column, labels, table.split_column, file_split)
    if not table.are_marks(labels):
        return dataclasses.replace(columns, has_lists=any(not row.texts for row in rows))
    commonest = Counter(Row(0, row.cells).cell(at) for row in rows if row.item for at in labels).most_common()
    marks = {table.is_marked(cell): cell for cell, _ in reversed(commonest)}
    return dataclasses.replace(columns, marks=[marks.get(False, "0"), marks.get(True, "1")])


def _rows_of_tables(
    images: "_Images", tables: list[Path], options: LabelOptions, findings: Findings
) -> tuple[list[_Row], set[str]]:
    """The rows of each split's table, and the `heading_key` of each column of labels."""
    chosen = _one_for_each_split(images.root, tables)
    if unread := [path.name for path in tables if path not in chosen.values()]:
        findings.notes.append(f"These tables are not read: {findings.some(unread)}. To use one, pass it as the data.")
    rows: list[_Row] = []
    label_keys: set[str] = set()
    for split, file in chosen.items():
        table = read_image_table(file, options.label_column, images.is_id)
        may_be_unlabelled = split == "test" and len(chosen) > 1
        if may_be_unlabelled and not (table and table.has_labels(label_keys)):
            findings.notes.append(f"{file} has no labels, so there is no test split.")
            continue
        if not table:
            raise UsageError(
                f"{file}: it is not clear which column has the paths, as none names the images in {images.root}. "
                "Give it a header with columns named path and label (and split, if you have splits)."
            )
        columns = table.label_columns(options.label_column)
        label_keys |= {table.keys[at] for at in columns if at in table.keys}
        own = _rows(table, columns, images, split, (split or "train") if len(chosen) > 1 else None)
        if not any(row.item and row.item.labels for row in own) and not may_be_unlabelled:
            raise UsageError(f"{file} has no row with both a path and a label.")
        findings.notes.append(f"In {file}, {table.in_words(columns, findings)}.")
        if gaps := table.lines_with_gaps(columns):
            findings.warnings.append(f"{file}: empty and missing values are read as 0, at line {findings.some(gaps)}.")
        rows += own
    return rows, label_keys


def _one_for_each_split(root: Path, tables: list[Path]) -> dict[str | None, Path]:
    """Tables by the split that their names or folders give, train first. `train.csv` and `labels.csv` beat others."""

    def merit(path: Path) -> tuple[bool, bool]:
        return bool(split_named(path.stem)), layout.role_in(path.stem) is layout.Role.MASKS

    def split_of(path: Path) -> str | None:
        return layout.split_of(path.relative_to(root).parts[:-1]) or layout.split_in(path.stem)

    has_plain_names = any(split_named(path.stem) for path in tables)  # beside those, `val_scores.csv` is no split
    by_split = grouped((path for path in tables if any(merit(path)) or not has_plain_names), split_of)
    chosen = {}
    for split in ("train" if "train" in by_split else None, *SPLITS[1:]):
        if split in by_split:
            by_merit = grouped(by_split[split], merit)
            if len(best := by_merit[max(by_merit)]) > 1:
                names = some(path.relative_to(root) for path in best)
                raise UsageError(f"{root} holds several tables ({names}). Name the one with the labels.")
            chosen[split] = best[0]
    return chosen


def _rows(table: ImageTable, columns: list[int], images: "_Images", split: str | None, given: str | None) -> list[_Row]:
    """`split` is where the table's images are looked for first, and `given` is that of a row which names none."""
    are_marks = table.are_marks(columns)
    rows = []
    for row in table.table.rows:
        listed = row.cell(table.path_column)
        table.require_sound(row, columns)
        labels, texts = (_marked(table, row, columns), []) if are_marks else _written(table, row, columns)
        item = path = None
        if listed:
            own_split = table.split_in(row)
            path = images.find(table.file, listed.replace("\\", "/"), own_split or split)
            if labels is not None:
                item = Item.of(images.root, path, tuple(dict.fromkeys(labels)), own_split or given)
        rows.append(_Row(table, row.line, item, texts, row.cells, path))
    return rows


def _marked(table: ImageTable, row: Row, columns: list[int]) -> list[str] | None:
    """The classes whose columns the row marks, or None if no one has labelled it. Roboflow has a column for those."""
    marked = table.marked(row, columns)
    labels = [cells.label_in(name) or name for name in marked if not is_void(name)]
    is_filled_in = any(cells.label_in(row.cell(at)) for at in columns) or not table.has_zeros
    return labels if labels or (is_filled_in and not marked) else None


def _written(table: ImageTable, row: Row, columns: list[int]) -> tuple[list[str] | None, list[str]]:
    """The labels in the cells of a row, or None if they are marked as missing; and the cells, if plain text."""
    texts = [row.cell(at) for at in columns]
    if any(text.startswith("[{") for text in texts):
        raise UsageError(
            f"{table.file}, line {row.line}: it has regions or nested labels, and `classify` learns classes of whole "
            "images. For boxes, use the task `detect`. Otherwise, name a column of classes with --label-column."
        )
    if len(texts) == 1 and (listed := _LIST.fullmatch(texts[0])):
        entries = (str(ast.literal_eval(entry.strip())) for entry in re.findall(_ENTRY, listed[1]))
        return list(filter(None, map(cells.label_in, entries))), []
    labels = list(filter(None, map(cells.label_in, texts)))
    return labels if labels or not any(texts) else None, texts


def _split_at(separator: str, row: _Row) -> _Row:
    if not (row.item and row.texts):
        return row
    labels = dict.fromkeys(label for text in row.texts if cells.label_in(text) for label in split_cell(text, separator))
    return row._replace(item=row.item._replace(labels=tuple(labels)))


def _by_image(items: list[Item]) -> list[list[Item]]:
    return list(grouped(items, lambda item: (item.name, item.split)).values())


def _is_multi_label(data: Path, rows: list[_Row], asked: bool | None, findings: Findings) -> bool:
    """Whether images have any number of labels: as the user says, or as a row shows, or as many repeated rows do."""
    if asked:
        return True
    for row in rows:
        if row.item and len(row.item.labels) > 1:
            if asked is None:
                return True
            raise UsageError(
                f"{row.table.file}, line {row.line}: it has several labels ({some(row.item.labels)}). Keep one in each "
                "row, or drop --no-multi-label."
            )
    images = list(map(merged, _by_image([row.item for row in rows if row.item and row.item.labels])))
    disputed = [f"{image.name} ({some(image.labels)})" for image in images if len(image.labels) > 1]
    if not disputed:
        return False
    problem = (
        f"{data} gives {counted(len(disputed), 'image')} several labels, in several rows: {findings.some(disputed, 3)}."
    )
    if len(disputed) <= max(1, _MOST_DISPUTED * len(images)):
        findings.warnings.append(
            f"{problem} So few are more likely to be slips: keep one row for each. If an image may have several "
            "labels, pass --multi-label."
        )
        return False
    if asked is False:
        raise UsageError(f"{problem} Keep one row for each, or drop --no-multi-label.")
    if any("annotator" in table.keys.values() for table in {row.table.file: row.table for row in rows}.values()):
        raise UsageError(
            f"{problem} Its annotators may disagree: keep one row for each image. If an image may have several labels, "
            "pass --multi-label."
        )
    findings.notes.append(f"{problem} An image has the labels of all its rows.")
    return True


def _labelled_items(rows: list[_Row], multi_label: bool, findings: Findings) -> list[Item]:
    """A row with no label says that its image shows no class, if images have any number and its split has labels."""
    labelled_splits = {row.item.split for row in rows if row.item and row.item.labels} if multi_label else set()
    items = []
    skipped = []
    for row in rows:
        # A line of other text, such as a footnote, has no label either.
        is_negative = row.item and row.item.split in labelled_splits and os.path.isfile(row.item.path)  # noqa: PTH113
        if row.item and (row.item.labels or is_negative):
            items.append(row.item)
        else:
            skipped.append(row)
    for file, own in grouped(skipped, lambda row: row.table.file).items():
        may_be_negatives = not multi_label and any(row.item for row in own)
        findings.warnings.append(
            f"{file}: skipped {counted(len(own), 'row')} without a path or a label, at line "
            f"{findings.some(row.line for row in own)}."
            + may_be_negatives
            * " If they show no class, pass --multi-label."
        )
    return items


def _name_unlisted(images: "_Images", items: list[Item], findings: Findings) -> None:
    listed = {item.path for item in items}
    unlisted = (path for path in images.paths if path not in listed)
    for is_test, paths in grouped(unlisted, lambda path: images.split_of(path) == "test").items():
        names = findings.some(path.relative_to(images.root) for path in paths)
        sentence = f"Skipped {counted(len(paths), 'test image' if is_test else 'image')} with no label: {names}."
        (findings.notes if is_test else findings.warnings).append(sentence)


class _Images:
    """The images below a folder. It is searched only if a table has ids, or a path that does not lead to its file."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._split_of = functools.cache(lambda folder: layout.split_of(folder.relative_to(root).parts))

    @functools.cached_property
    def paths(self) -> list[Path]:
        return find_images(self.root)

    @functools.cached_property
    def _files(self) -> FileFinder:
        return FileFinder(self.paths)

    @functools.cached_property
    def _restored(self) -> Callable[[str], str]:
        return cells.id_restorer(self.paths)

    @functools.cached_property
    def _by_address(self) -> ImageFinder:
        return ImageFinder(Source(self.root, self.paths, LabelOptions()))

    def split_of(self, path: Path) -> str | None:
        return self._split_of(path.parent)

    def is_id(self, cell: str) -> bool:
        return bool(self._files.find(self._restored(cell)))

    def find(self, table: Path, listed: str, split: str | None) -> Path:
        """A listed image: by its path from the table's folder, or else by the end of a path below the root."""
        direct = table.parent / listed
        if os.path.isfile(direct):  # noqa: PTH113, as it never raises
            return direct
        parts = path_parts(listed)

        def fits(path: Path) -> bool:
            """One path must be the end of the other: a bare name in the table, or a path from another machine."""
            return shared_folders(path, parts) >= min(len(parts), len(path.relative_to(self.root).parts)) - 1

        def rank(path: Path) -> tuple[bool, bool]:
            return self.split_of(path) == split is not None, self.split_of(path) != "test"

        matches = _from_where_predict_ran(table, listed) or self._files.find(self._restored(listed), fits, rank)
        if not matches and _ADDRESS.match(listed):
            matches = self._by_address.candidates(listed, table, split)
        if len(matches) > 1:
            raise UsageError(f"{table}: {listed} could be any of {some(matches)}. Give its whole path.")
        return matches[0] if matches else direct


def _from_where_predict_ran(table: Path, listed: str) -> list[Path]:
    """Predictions of format 1 have paths from a working folder: this one, or one above the table."""
    if not (table.parent / PREDICTIONS_MARK).exists():
        return []
    starts = [Path.cwd(), *table.resolve().parents]
    return sorted({(start / listed).resolve() for start in starts if (start / listed).is_file()})
