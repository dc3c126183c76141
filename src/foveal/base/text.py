"""Users' text files, and CSV tables: read as spreadsheets save them, and written so that spreadsheets run nothing.

Text must be UTF-8. A guess at any other encoding could garble names without a word.
"""

import codecs
import csv
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from foveal.base.errors import UsageError

_CTRL_Z = "\x1a"  # old Windows tools end a file with it
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with `\\n` line ends and no byte-order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    if "\0" in text:  # UTF-16 without its mark is valid UTF-8
        raise not_utf8(path)
    return text.rstrip(_CTRL_Z).replace("\n\ufeff", "\n")  # files that were joined end to end have a mark each


def not_utf8(path: Path) -> UsageError:
    return UsageError(f'{path} is not UTF-8 text. Save it as UTF-8; in Excel, choose Save As and the type "CSV UTF-8".')


def as_typed(text: str) -> str:
    """Text without the differences that no one sees: no-break and zero-width spaces, and macOS's two-part accents."""
    return unicodedata.normalize("NFC", re.sub(r"[^\S\x00-\x7f]", " ", re.sub("[\u200b\ufeff]", "", text)))


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """The text in a column. It is empty if the row is too short or there is no such column."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    header: list[str]
    """The cells of the row that names the columns. It is empty if there is no such row."""
    columns: dict[str, int]
    """The position of each column that the header names."""
    rows: list[Row]
    """The rows that are not blank, below any title and the header."""


def read_table(
    path: Path,
    headings: Mapping[str, Sequence[str]],
    needed: Collection[str],
    *,
    delimiters: str = ",;\t|",
    title_rows: int = 30,
    comment: str | None = None,
    is_data: Callable[[str], bool] | None = None,
) -> Table:
    """Read a table with whichever of `delimiters` it uses, below at most `title_rows` rows of titles.

    `headings` has what people call each column, likeliest first and spelt as `heading_key` gives it. A header names
    all `needed` columns, and lies above the first cell that `is_data`. Lines that start with the pattern `comment`
    are skipped.
    """
    lines = ["" if comment and re.match(comment, line) else line for line in read_text(path).split("\n")]
    tables = []
    for delimiter in sorted(delimiters, key=lambda mark: -sum(mark in line for line in lines)):
        rows = _split(path, lines, delimiter)
        top = rows[: title_rows + 1]
        start = next((at for at, row in enumerate(top) if is_data and any(map(is_data, row.cells))), None)
        named = {at: _columns_named(row.cells, headings) for at, row in enumerate(top[:start])}
        # One known word such as "Labels" may be a title, or else data if nothing shows where the data starts.
        filled = {at: sum(map(bool, rows[at].cells)) for at in named}
        wide = [at for at in named if filled[at] > 1]
        may_have_one = [0, *wide[:1]] if start is None else wide
        headers = [at for at, found in named.items() if len(found) > 1 or at in may_have_one]
        if headers := [at for at in headers if named[at].keys() >= set(needed)]:
            at = max(headers, key=lambda at: (len(named[at]), filled[at]))
            header = rows[at].cells
            # Files that were joined end to end repeat their header.
            return Table(header, named[at], [row for row in rows[at + 1 :] if row.cells != header or len(header) == 1])
        tables.append(Table([], {}, rows[start:]))
        if start is not None:
            return tables[-1]
    return tables[0]


def heading_key(heading: str) -> str:
    """A heading in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", heading.lower())


def _columns_named(cells: list[str], headings: Mapping[str, Sequence[str]]) -> dict[str, int]:
    keys = list(map(heading_key, cells))
    places = {column: [keys.index(each) for each in known if each in keys] for column, known in headings.items()}
    return {column: found[0] for column, found in places.items() if found}


def _split(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [_unescaped(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from error
    return [row for row in rows if any(row.cells)]


def write_table(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    """Write a CSV file, with an empty cell for None."""
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    writer.writerow(header)
    writer.writerows([_escaped(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _escaped(cell: str) -> str:
    """A leading `'` marks text that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
