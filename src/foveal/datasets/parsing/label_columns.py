"""Which columns of a table have the images, their classes and their splits: by the headings, or else by the cells."""

import functools
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from foveal.base.errors import Findings, UsageError, nearest, some
from foveal.base.folders import IMAGE_SUFFIXES
from foveal.base.text import Row, Table, heading_key, read_table
from foveal.datasets.parsing.cells import label_in
from foveal.datasets.parsing.pairing import path_in
from foveal.datasets.splits import split_named

# The headings that a column may have, the surest first.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "imageid", "name", "id"),
    "label": ("label", "labelname", "classname", "class", "category", "categoryname", "target", "labels", "classid"),
    "split": ("split", "subset", "partition", "isvalid", "isval"),
}
_SCORES = frozenset({"confidence", "conf", "score", "probability", "prob"})
_BOOKKEEPING = re.compile(r"annotator|(created|updated)at|leadtime|agreement|width|height|k?fold")
"""The headings of what tools note beside a label."""
_ROW_NUMBERS = re.compile(r"|unnamed0|index|.*id")
_MARKS = dict.fromkeys(["1", "true", "yes", "x"], True) | dict.fromkeys(["0", "false", "no", ""], False)
_NUMBERED_LABELS = re.compile(r"(label|class|category|tag)\d+")
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # as fastai's tables have it
_UNASSIGNED = "unassigned"  # as Google's AutoML has it
_ROWS_TO_TELL_BY = 30
_LONGEST_CELL = 4096
"""The longest path that Linux allows."""


@dataclass(frozen=True)
class ImageTable:
    """A table with a row for each image."""

    file: Path
    table: Table
    path_column: int

    @functools.cached_property
    def keys(self) -> dict[int, str]:
        """The `heading_key` of each column that is not empty. Without a header, it is the column's number."""
        header = Row(0, self.table.header)
        filled = sorted({at for row in self.table.rows for at, cell in enumerate(row.cells) if cell})
        return {at: heading_key(header.cell(at)) if header.cells else str(at + 1) for at in filled}

    @functools.cached_property
    def split_column(self) -> int | None:
        """The column that is headed as splits are, or else one that holds nothing but their names."""
        if "split" in self.table.columns:
            return self.table.columns["split"]
        others = (at for at in self.keys if at not in (self.path_column, self.table.columns.get("label")))
        named = ((at, {cell for cell in self._cells(at) if cell.lower() != _UNASSIGNED}) for at in others)
        return next((at for at, cells in named if all(map(split_named, cells))), None)

    def split_in(self, row: Row) -> str | None:
        cell = row.cell(self.split_column)
        if self.split_column in self.keys and self.keys[self.split_column].startswith("isval"):
            cell = _IS_VALID.get(label_in(cell).lower(), cell)
        if cell.lower() not in ("", _UNASSIGNED) and not split_named(cell):
            raise UsageError(f"{self.file}, line {row.line}: the split {cell!r} is not train, val or test.")
        return split_named(cell)

    def name_of(self, column: int) -> str:
        return repr(self.table.header[column]) if column < len(self.table.header) else str(column + 1)

    def in_words(self, label_columns: Sequence[int], findings: Findings) -> str:
        """Where the paths, the labels and any splits are."""
        labels = f"column{'s' * (len(label_columns) > 1)} {findings.some(map(self.name_of, label_columns))}"
        splits = "" if self.split_column is None else f", the splits are in column {self.name_of(self.split_column)}"
        return f"the paths are in column {self.name_of(self.path_column)}, the labels are in {labels}{splits}"

    def has_labels(self, keys: Collection[str]) -> bool:
        """Whether a column that is not empty is headed as labels are, or with one of `keys`."""
        return any(key in keys or key in _HEADINGS["label"] for at, key in self.keys.items() if at != self.path_column)

    def label_columns(self, asked: Sequence[str]) -> list[int]:
        """The column of labels, or several that each stand for a class or hold one. `asked` is --label-column."""
        if asked:
            return [column_named(self.file, self.table, name) for name in asked]
        if self.table.columns.get("label", self.path_column) != self.path_column:
            key = heading_key(self.table.header[self.table.columns["label"]])
            found = [at for at, heading in enumerate(self.table.header) if heading_key(heading) == key]
            is_clear = len(found) == 1
        else:
            found = [at for at in self.keys if at not in (self.path_column, self.split_column)]
            found = [at for at in found if not self._is_bookkeeping(at, is_alone=len(found) == 1)]
            is_one_hot = len(found) > 1 and bool(self.table.header) and all(map(self._has_mostly_marks, found))
            are_numbered = len(found) > 1 and all(_NUMBERED_LABELS.fullmatch(self.keys[at]) for at in found)
            is_clear = is_one_hot or are_numbered or (len(found) == 1 and not self._has_scores(found[0]))
        if not self.table.rows:
            raise UsageError(f"{self.file} has no rows below its header. Export the labels again.")
        if not is_clear:
            choices = some(map(self.name_of, found or self.keys), 12)
            marks = [self.table.header[at] for at in found if at < len(self.table.header) and self._has_marks(at)]
            example = shlex.quote(",".join(marks)) if len(marks) > 1 else "A,B"
            raise UsageError(
                f"{self.file}: it is not clear which column has the labels, among {choices}. Head it `label`, or name "
                f"it with --label-column. If several have labels, or 0 and 1, name them all: --label-column {example}"
            )
        return found

    def require_sound(self, row: Row, label_columns: Sequence[int]) -> None:
        """Refuse a row whose cells have run together or fallen apart."""
        texts = [row.cell(at) for at in (self.path_column, *label_columns)]
        if any("\n" in text for text in texts):
            problem = "a path or label runs over several lines. Close its quote."
        elif self.table.header and any(row.cells[len(self.table.header) :]):
            problem = "it has more cells than the header. Quote text that holds the delimiter."
        elif max(map(len, texts)) > _LONGEST_CELL:
            problem = f"a path or label has over {_LONGEST_CELL:,} characters. Name other columns, or shorten it."
        else:
            return
        raise UsageError(f"{self.file}, line {row.line}: {problem}")

    def are_marks(self, columns: Sequence[int]) -> bool:
        """Whether each of `columns` stands for a class. Otherwise their cells are names, as in `label1,label2`."""
        if len(columns) == 1:
            return False
        filled = [_word_in(row.cell(at)) for row in self.table.rows for at in columns if row.cell(at)]
        return 2 * sum(cell in self._marks for cell in filled) > len(filled) or any(map(self._has_scores, columns))

    @functools.cached_property
    def has_zeros(self) -> bool:
        """Whether the table writes out that an image lacks a class, and does not just leave the cell empty."""
        return not self._words.isdisjoint({"0", "-1", "false", "no"})

    @functools.cached_property
    def _words(self) -> set[str]:
        columns = (at for at in self.keys if at not in (self.path_column, self.split_column))
        return {_word_in(c) for at in columns if not self._is_bookkeeping(at, False) for c in self._cells(at)}

    @functools.cached_property
    def _marks(self) -> dict[str, bool]:
        """CelebA has -1 in place of 0. Beside 0, as in CheXpert, it means "unsure", which is no label to learn."""
        return _MARKS if "0" in self._words else _MARKS | {"-1": False}

    def is_marked(self, cell: str) -> bool:
        """Whether a cell that `marked` has accepted is a 1."""
        return self._marks[_word_in(cell)]

    def lines_with_gaps(self, columns: Sequence[int]) -> list[int]:
        """The lines of a table of 0 and 1 on which some of `columns` are filled in, and others are not."""
        rows = self.table.rows if self.has_zeros and self.are_marks(columns) else []
        return [row.line for row in rows if len({bool(label_in(row.cell(at))) for at in columns}) > 1]

    def marked(self, row: Row, columns: Sequence[int]) -> list[str]:
        """The headings of those of `columns` in which the row has a 1."""
        cells = {at: _word_in(row.cell(at)) for at in columns}
        if odd := [at for at, cell in cells.items() if cell not in self._marks]:
            raise UsageError(
                f"{self.file}, line {row.line}: column {self.name_of(odd[0])} has {row.cell(odd[0])!r}, and not 0 or 1."
                " Name one column of labels with --label-column, or one column of 0 and 1 for each class."
            )
        return [Row(0, self.table.header).cell(at) or str(at + 1) for at, cell in cells.items() if self._marks[cell]]

    def _cells(self, column: int) -> set[str]:
        return {row.cell(column) for row in self.table.rows} - {""}

    def _is_bookkeeping(self, column: int, is_alone: bool) -> bool:
        """An `id` that several images share may be their class."""
        if _ROW_NUMBERS.fullmatch(self.keys[column]) and not is_alone:
            return len(self._cells(column)) >= len(self._cells(self.path_column))
        return bool(_BOOKKEEPING.fullmatch(self.keys[column]))

    def _has_marks(self, column: int) -> bool:
        return self.keys.get(column) not in _SCORES and all(_word_in(c) in self._marks for c in self._cells(column))

    def _has_mostly_marks(self, column: int) -> bool:
        """A stray cell among marks is then refused by its line."""
        filled = [_word_in(row.cell(column)) in self._marks for row in self.table.rows if row.cell(column)]
        return self.keys[column] not in _SCORES and 2 * sum(filled) > len(filled)

    def _has_scores(self, column: int) -> bool:
        are_fractions = all(re.fullmatch(r"[01][.,]\d\d+|[01]", cell) for cell in self._cells(column))
        return self.keys.get(column) in _SCORES or (are_fractions and not self._has_marks(column))


def _word_in(cell: str) -> str:
    """A cell as `_MARKS` spells it. NumPy writes 1 as `1.000000e+00`."""
    return re.sub(r"[.,]0+e\+00$", "", label_in(cell).lower())


def column_named(file: Path, table: Table, name: str) -> int:
    """The column that --label-column means: by its heading, or by its number in a table that has no header."""
    headings = table.header or [str(at + 1) for at in range(max((len(row.cells) for row in table.rows), default=0))]
    found = [at for at, heading in enumerate(headings) if heading == name]
    if not (found := found or [at for at, each in enumerate(headings) if heading_key(each) == heading_key(name)]):
        raise UsageError(
            f"{file} has no column {name!r}. Give --label-column one of {some(headings, 12)}.{nearest(name, headings)}"
        )
    return found[0]


def has_label_heading(file: Path) -> bool:
    return bool(read_table(file, _HEADINGS, {"label"}, is_data=_is_image_name).header)


def read_image_table(file: Path, asked: Sequence[str], is_id: Callable[[str], bool]) -> ImageTable | None:
    """A table, if a column of it names images. `is_id` says whether a cell names one without its suffix."""
    keys = tuple(heading_key(name) for name in asked if not name.isdecimal())  # a number could be any row's label
    headings = _HEADINGS | {"label": keys or _HEADINGS["label"]}
    read = functools.partial(read_table, file, headings, is_data=_is_image_name)
    table = bare = read({"label"})
    if not table.header and not (table := read({"path"})).header:
        table = read(())
        if any(any(row.cells[len(table.header) :]) for row in table.rows[:1]):  # that was a title
            table = bare
    if (column := _path_column(table, is_id)) is None:
        return None
    is_first_row = table is not bare and is_id(Row(0, table.header).cell(column))
    return ImageTable(file, bare if is_first_row else table, column)


def _path_column(table: Table, is_id: Callable[[str], bool]) -> int | None:
    rows = table.rows[:_ROWS_TO_TELL_BY]
    keys = list(map(heading_key, table.header))
    headed = [keys.index(key) for key in _HEADINGS["path"] if key in keys]
    files = [at for row in rows for at, cell in enumerate(row.cells) if _is_image_name(cell)]
    if files:
        return next((at for at in headed if at in files), files[0])
    # A column with no heading beside others is a data frame's index, which would fit images that are numbered.
    columns = [at for at in range(max((len(row.cells) for row in rows), default=0)) if keys[at : at + 1] != [""]]
    found = {at: sum(map(is_id, {row.cell(at) for row in rows})) for at in columns}
    unheaded = [at for at in columns if found[at] == max(found.values()) > len(rows) / 2]
    likely = [at for at in headed if found.get(at)] or (unheaded if len(unheaded) == 1 else headed)
    return next(iter(likely), None)


def _is_image_name(cell: str) -> bool:
    return PurePosixPath(path_in(cell)).suffix.lower() in IMAGE_SUFFIXES
