"""A CSV file of image paths and labels."""

import functools
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from foveal.data.findings import Findings
from foveal.data.folders import IMAGE_SUFFIXES, find_images
from foveal.data.splits import split_named
from foveal.data.tables import Row, readings
from foveal.errors import UsageError, counted, some

TABLE_SUFFIXES = (".csv", ".tsv")
# Headers that people use, likeliest first, in lower case and without spaces or punctuation.
_PATH = [
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "file",
    "filename",
    "imagefile",
    "image",
    "img",
    "imagename",
    "photo",
    "imageid",
    "name",
    "id",
]
_LABEL = [
    "label",
    "labelname",
    "classname",
    "class",
    "category",
    "categoryname",
    "target",
    "labels",
    "classid",
    "species",
    "y",
]
_SPLIT = ["split", "set", "subset", "partition"]
_ROWS_ABOVE_A_HEADER = 30


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    label: str
    split: str | None


@dataclass(frozen=True)
class _Layout:
    rows: list[Row]
    path: int
    label: int | None
    split: int | None = None
    header: list[str] | None = None


def read_table(table: Path, findings: Findings, needs_labels: bool = True) -> list[Entry]:
    layout = next(filter(None, map(_layout, readings(table))), None)
    if layout is None or layout.label is None:
        if not needs_labels:
            return []
        raise UsageError(
            f"{table}: it is not clear which column has the paths and which the labels. "
            "Give it a header with columns named path and label (and split, if you have splits)."
        )
    locate, entries, incomplete = _Locator(table), [], []
    for line, cells in layout.rows:
        if cells == layout.header:  # files that were joined end to end
            continue
        if any("\n" in cell for cell in (*cells[layout.path :][:1], *cells[layout.label :][:1])):
            raise UsageError(f"{table}, line {line}: a path or label runs over several lines. Close its quote.")
        if layout.header and any(cells[len(layout.header) :]):
            raise UsageError(
                f"{table}, line {line}: it has more cells than the header. Quote text that holds the delimiter."
            )
        path, label, split = (_cell(cells, column) for column in (layout.path, layout.label, layout.split))
        if not path or not label:
            incomplete.append(line)
        elif split and not split_named(split):
            raise UsageError(f"{table}, line {line}: the split {split!r} is not train, val or test.")
        else:
            found = locate(path)
            name = found.relative_to(table.parent) if found.is_relative_to(table.parent) else found
            entries.append(Entry(found, name.as_posix(), label, split_named(split)))
    if incomplete:
        findings.warnings.append(
            f"{table}: skipped {counted(len(incomplete), 'row')} without a path or a label, at line {some(incomplete)}."
        )
    if needs_labels and not entries:
        raise UsageError(f"{table} has no row with both a path and a label.")
    return entries


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _layout(rows: list[Row]) -> _Layout | None:
    """Find the header below any title, or else tell the columns by what they hold."""
    top = rows[:_ROWS_ABOVE_A_HEADER]
    start = next((at for at, row in enumerate(top) if any(map(_is_image_name, row.cells))), len(top))
    for at in reversed(range(start)):
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in rows[at].cells]
        path, label, split = (
            next((words.index(w) for w in known if w in words), None) for known in (_PATH, _LABEL, _SPLIT)
        )
        with_images = (
            [column for column, cell in enumerate(rows[start].cells) if _is_image_name(cell)]
            if start < len(top)
            else []
        )
        if with_images and path not in with_images:
            path = with_images[0]
        if path is not None and label is not None and path != label:
            if words.count(words[label]) > 1:
                return None
            return _Layout(rows[at + 1 :], path, label, split, rows[at].cells)
    if start == len(top):
        return None
    body = rows[start:]
    used = sorted({column for row in body for column, cell in enumerate(row.cells) if cell})
    path = next(column for column, cell in enumerate(body[0].cells) if _is_image_name(cell))
    others = [column for column in used if column != path]
    splits = [c for c in others if all(split_named(_cell(row.cells, c)) for row in body)] if len(others) > 1 else []
    labels = [column for column in others if column not in splits[:1]]
    return _Layout(body, path, labels[0], splits[0] if splits else None) if len(labels) == 1 else None


def _is_image_name(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES


class _Locator:
    """Finds a listed image: by its path from the table's folder, or else by the end of a path below that folder."""

    def __init__(self, table: Path) -> None:
        self._table = table

    def __call__(self, listed: str) -> Path:
        listed = listed.replace("\\", "/")
        direct = self._table.parent / listed
        if direct.is_file():
            return direct
        parts = self._folded(PurePosixPath(listed).parts)
        # One path must be the end of the other: a bare name in the table, or a path from another machine.
        matches = [
            path
            for path, own in self._by_name.get(parts[-1] if parts else "", [])
            if all(mine == theirs for mine, theirs in zip(reversed(own[:-1]), reversed(parts[:-1]), strict=False))
        ]
        beside = [
            path for path in matches if split_named(path.parent.name) == split_named(self._table.stem) is not None
        ]
        if len(beside or matches) > 1:
            raise UsageError(f"{self._table}: {listed} could be any of {some(matches)}. Give its whole path.")
        return (beside or matches or [direct])[0]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, list[str]]]]:
        index = defaultdict(list)
        for path in find_images(self._table.parent):
            parts = self._folded(path.relative_to(self._table.parent).parts)
            for name in self._folded((path.name, path.stem)):
                index[name].append((path, parts))
        return index

    @staticmethod
    def _folded(parts: tuple[str, ...]) -> list[str]:
        return [unicodedata.normalize("NFC", part).casefold() for part in parts]
