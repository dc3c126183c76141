"""A CSV file of image paths and labels."""

import functools
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import IMAGE_SUFFIXES, find_images
from foveal.base.tables import Row, readings
from foveal.datasets.findings import Findings
from foveal.datasets.splits import split_named
from foveal.predict.output_record import MARK

TABLE_SUFFIXES = (".csv", ".tsv")
# Headers that people use, likeliest first, in lower case and without spaces or punctuation.
_PATH = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "imageid", "name", "id")
_LABEL = ("label", "labelname", "classname", "class", "category", "categoryname", "target", "labels", "classid")
_SPLIT = ("split", "subset", "partition", "isvalid", "isval")
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # as fastai's tables have it
_MISSING = ("", "NaN", "nan", "NA", "N/A", "#N/A", "NULL", "null")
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

    @property
    def is_valid_flag(self) -> bool:
        return bool(self.header) and _word(_cell(self.header or [], self.split)).startswith("isval")

    def __str__(self) -> str:
        columns = {"paths": self.path, "labels": self.label, "splits": self.split}
        names = {
            what: repr(self.header[at]) if self.header else at + 1 for what, at in columns.items() if at is not None
        }
        return ", ".join(f"the {what} are in column {name}" for what, name in names.items())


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
        split = _IS_VALID.get(split.lower(), split) if layout.is_valid_flag else split
        if not path or label in _MISSING:
            incomplete.append(line)
        elif split and not split_named(split):
            raise UsageError(f"{table}, line {line}: the split {split!r} is not train, val or test.")
        else:
            found = locate(path)
            name = found.relative_to(table.parent) if found.is_relative_to(table.parent) else found
            entries.append(Entry(found, name.as_posix(), re.sub(r"^(-?\d+)\.0$", r"\1", label), split_named(split)))
    findings.notes.append(f"In {table}, {layout}.")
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
    first = rows[start].cells if start < len(top) else []
    with_images = [column for column, cell in enumerate(first) if _is_image_name(cell)]
    for at in reversed(range(start)):
        words, body = list(map(_word, rows[at].cells)), rows[at + 1 :]
        path, label, split = (_first_of(known, words) for known in (_PATH, _LABEL, _SPLIT))
        path = with_images[0] if with_images and path not in with_images else path
        if path is not None and label not in (None, path):
            split = _split_column(body, {path, label}) if split is None else split
            return _Layout(body, path, label, split, rows[at].cells) if words.count(_cell(words, label)) == 1 else None
    if not with_images:
        return None
    body, path = rows[start:], with_images[0]
    split = _split_column(body, {path})
    labels = {column for row in body for column, cell in enumerate(row.cells) if cell} - {path, split}
    return _Layout(body, path, labels.pop(), split) if len(labels) == 1 else None


def _word(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _first_of(known: tuple[str, ...], words: list[str]) -> int | None:
    return next((words.index(word) for word in known if word in words), None)


def _split_column(rows: list[Row], taken: set[int | None]) -> int | None:
    """The column, whatever its heading, that holds nothing but the names of splits."""
    for column in range(max((len(row.cells) for row in rows), default=0)):
        values = {_cell(row.cells, column) for row in rows} - {""}
        if column not in taken and values and all(map(split_named, values)):
            return column
    return None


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
        matches = self._from_where_predict_ran(listed) or [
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

    def _from_where_predict_ran(self, listed: str) -> list[Path]:
        """Predictions of format 1 have paths from a working folder: this one, or one above the table."""
        if not (self._table.parent / MARK).exists():
            return []
        starts = [Path.cwd(), *self._table.resolve().parents]
        return sorted({(start / listed).resolve() for start in starts if (start / listed).is_file()})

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
