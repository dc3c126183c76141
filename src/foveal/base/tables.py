"""CSV files: reading them as spreadsheets save them, and writing them so that spreadsheets run nothing."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from foveal.base.errors import UsageError
from foveal.base.text import read_text

DELIMITERS = ",;\t|"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    line: int
    cells: list[str]


def readings(path: Path) -> Iterator[list[Row]]:
    """The rows that are not blank, once for each delimiter that the file may be using, likeliest first."""
    text = read_text(path)
    lines = text.splitlines()
    for delimiter in sorted(DELIMITERS, key=lambda mark: -sum(mark in line for line in lines)):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [Row(reader.line_num, [_unescaped(cell.strip()) for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed."
            ) from error
        yield [row for row in rows if any(row.cells)]


def write_table(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A leading `'` marks text that a spreadsheet would otherwise run as a formula."""
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    writer.writerow(header)
    writer.writerows([f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell for cell in row] for row in rows)


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell
