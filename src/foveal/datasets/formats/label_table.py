"""CSV files that give each image one class, with their own columns or those of a labelling tool or a competition."""

import ast
import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.base import folders
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.folders import PREDICTIONS_MARK, FileFinder, find_images, path_parts, shared_folders
from foveal.base.grouping import grouped
from foveal.base.text import Row
from foveal.datasets import LabelOptions
from foveal.datasets.parsing import cells, layout
from foveal.datasets.parsing.class_table import is_void
from foveal.datasets.parsing.label_columns import ImageTable, read_image_table
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.source import Source
from foveal.datasets.splits import SPLITS, split_named

_SUFFIXES = (".csv", ".tsv")
_ADDRESS = re.compile(r"\w+://|/data/(upload|local-files)/")
_TEXT = r"""(?:[^{0}\\]|\\u[0-9a-f]{{4}})*"""
_ENTRY = rf""" *(?:"{_TEXT.format('"')}"|'{_TEXT.format("'")}'|0|[1-9]\d{{0,9}})"""
_LIST = re.compile(rf'(?:\{{"choices": *)?(\[(?:{_ENTRY}(?:,{_ENTRY})*)?\])\}}?')
"""A list as JSON or Python writes it. Label Studio wraps its own."""
_MOST_DISPUTED = 0.1
"""If no more than this share of the images has rows that disagree, they are slips, which the check names."""
_ONE_CLASS = "`classify` learns one class for each image."


class Item(NamedTuple):
    path: Path
    name: str
    """Its path within the data, the same wherever that is copied to."""
    label: str
    split: str | None

    @classmethod
    def of(cls, root: Path, path: Path, label: str, split: str | None) -> "Item":
        name = path.relative_to(root) if path.is_relative_to(root) else path
        return cls(path, unicodedata.normalize("NFC", name.as_posix()), label, split)  # macOS stores é in two parts


def find(folder: Path) -> list[Path]:
    """The tables in a folder. A competition's sample of a submission has only made-up labels."""
    tables = [path for path in folders.children(folder) if path.suffix.lower() in _SUFFIXES]
    return [path for path in tables if "submission" not in layout.words(path.stem)]


def read(data: Path, tables: list[Path], asked: Sequence[str], findings: Findings) -> list[Item]:
    """The images that `tables` label. `data` is their folder or the one table, and `asked` is --label-column."""
    images = _Images(data if data.is_dir() else data.parent)
    chosen = _one_for_each_split(images.root, tables)
    if unread := [path.name for path in tables if path not in chosen.values()]:
        findings.notes.append(f"These tables are not read: {some(unread)}. To use one, pass it as the data.")
    items: list[Item] = []
    label_keys: set[str] = set()
    for split, file in chosen.items():
        table = read_image_table(file, asked, images.is_id)
        may_be_unlabelled = split == "test" and len(chosen) > 1
        if may_be_unlabelled and not (table and table.has_labels(label_keys)):
            findings.notes.append(f"{file} has no labels, so there is no test split.")
            continue
        if not table:
            raise UsageError(
                f"{file}: it is not clear which column has the paths, as none names the images in {images.root}. "
                "Give it a header with columns named path and label (and split, if you have splits)."
            )
        columns = table.label_columns(asked)
        label_keys |= {table.keys[at] for at in columns if at in table.keys}
        if not (rows := _items(table, columns, images, split, findings)) and not may_be_unlabelled:
            raise UsageError(f"{file} has no row with both a path and a label.")
        _refuse_joined_labels(table, columns, {row.label for row in rows}, bool(asked), findings)
        items += [row._replace(split=row.split or split or "train") for row in rows] if len(chosen) > 1 else rows

    _refuse_disputes(data, items)
    if repeated := [item.name for item, count in Counter(items).items() if count > 1]:
        findings.warnings.append(f"Used once, though listed more often: {some(repeated)}.")
    findings.warnings += cells.doubts_about(item.label for item in items)
    if data.is_dir():
        _name_unlisted(images, items, findings)
    return sorted(dict.fromkeys(items), key=lambda item: item.name)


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


def _items(
    table: ImageTable, columns: list[int], images: "_Images", split: str | None, findings: Findings
) -> list[Item]:
    file = table.file
    items = []
    incomplete = []
    for row in table.table.rows:
        listed = row.cell(table.path_column)
        table.require_sound(row, columns)
        if len(labels := _labels_in(table, row, columns)) > 1:
            raise UsageError(
                f"{file}, line {row.line}: it has several labels ({some(labels)}), and {_ONE_CLASS} Keep one in each "
                "row, or pick a single column of 0 and 1 with --label-column."
            )
        if listed and labels:
            own_split = table.split_in(row)
            path = images.find(file, listed.replace("\\", "/"), own_split or split)
            items.append(Item.of(images.root, path, labels[0], own_split))
        else:
            incomplete.append(row.line)

    findings.notes.append(f"In {file}, {table.in_words(columns)}.")
    if incomplete:
        findings.warnings.append(
            f"{file}: skipped {counted(len(incomplete), 'row')} without a path or a label, at line {some(incomplete)}."
        )
    return items


def _labels_in(table: ImageTable, row: Row, columns: list[int]) -> list[str]:
    if len(columns) > 1:  # Roboflow adds a column for the images that no one has labelled
        return [cells.label_in(name) or name for name in table.marked(row, columns) if not is_void(name)]
    cell = row.cell(columns[0])
    if cell.startswith("[{"):
        raise UsageError(
            f"{table.file}, line {row.line}: it has regions or nested labels, and {_ONE_CLASS} "
            "For boxes, use the task `detect`. Otherwise, name a column of classes with --label-column."
        )
    entries = ast.literal_eval(listed[1]) if (listed := _LIST.fullmatch(cell)) else [cell]
    return [label for entry in entries if (label := cells.label_in(str(entry)))]


def _refuse_joined_labels(
    table: ImageTable, columns: list[int], labels: set[str], is_asked_for: bool, findings: Findings
) -> None:
    """`cat|dog` is two labels. So is `cat dog` or `cat, dog` among tags, or where each part is a label too."""
    are_tags = table.keys.get(columns[0]) == "tags"
    parts = {label: re.split(r" *[,;|] *" if re.search("[,;|]", label) else " ", label) for label in sorted(labels)}
    several = [label for label, own in parts.items() if len(own) > 1]
    of_others = [label for label in several if labels >= set(parts[label])]
    joined = [label for label in several if are_tags or "|" in label]
    joined = joined or (of_others if 10 * len(of_others) > len(labels) else [])  # a lone `tiger shark` is a class
    if joined and len(columns) == 1:
        problem = f"{table.file} seems to have several labels in one cell: {some(map(repr, joined))}."
        if not is_asked_for:
            raise UsageError(
                f"{problem} {_ONE_CLASS} Keep one in each row. If each cell is the name of one class, "
                f"pass --label-column {table.name_of(columns[0])}."
            )
        findings.warnings.append(f"{problem} Each cell is read as one class.")


def _refuse_disputes(data: Path, items: list[Item]) -> None:
    labels = {name: sorted({item.label for item in own}) for name, own in grouped(items, lambda it: it.name).items()}
    disputed = [f"{name} ({some(own)})" for name, own in labels.items() if len(own) > 1]
    if len(disputed) > max(1, _MOST_DISPUTED * len(labels)):
        raise UsageError(
            f"{data} gives {counted(len(disputed), 'image')} several labels, in several rows: {some(disputed, 3)}. "
            f"{_ONE_CLASS} Keep one row for each."
        )


def _name_unlisted(images: "_Images", items: list[Item], findings: Findings) -> None:
    listed = {item.path for item in items}
    unlisted = (path for path in images.paths if path not in listed)
    for is_test, paths in grouped(unlisted, lambda path: images.split_of(path) == "test").items():
        names = some(path.relative_to(images.root) for path in paths)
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
