"""Rows of numbers in text files, as scanners, scripts and spreadsheets write them."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.text import read_text

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_AXES = {"x": 0, "easting": 0, "y": 1, "northing": 1, "z": 2, "elevation": 2, "height": 2}
_FIRST_LINES = 200


def number_rows(path: Path) -> Iterator[tuple[int, list[float]]]:
    """Yield the number and the values of each line that is no comment. This is too slow for a cloud."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = re.split(r"[\s,;]+", line.partition("#")[0].strip(" \t,;"))
        if words != [""]:
            if not all(map(_NUMBER.fullmatch, words)):
                raise UsageError(f"{path}, line {number}: {line.strip()[:60]!r} is not a row of numbers.")
            yield number, [float(word) for word in words]


def read_points(path: Path) -> np.ndarray:
    """Points [N, 3] from the columns that a header calls x, y and z, or else from the first three."""
    text = read_text(path)
    has_quoted_commas = '"' in text and re.search(r'"[-+]?[\d.]+,[\d.,]+"', text)
    text = text.replace('"', "").replace("−", "-")
    *first, _ = (text + "\n").split("\n", _FIRST_LINES)
    delimiter = next((mark for mark in ";\t," if _splits(first, mark)), None)
    if has_quoted_commas and delimiter == ",":
        raise UsageError(f"{path} has commas both between its numbers and in them, as in {has_quoted_commas[0]}.")
    if delimiter != ",":
        text, first = text.replace(",", "."), [line.replace(",", ".") for line in first]
    rows = [[cell.strip() for cell in line.split(delimiter)] for line in first]

    columns = [0, 1, 2]
    start = None
    for at, cells in enumerate(rows):
        if named := _named_columns(cells):
            columns = named
        elif len(cells) > max(columns) and sum(bool(_NUMBER.fullmatch(cells[column])) for column in columns) >= 2:
            # Two are enough, or a first row with a fault would pass for a title.
            start = at
            break
    if start is None:
        raise UsageError(f"{path} has no row of x, y and z in its first {_FIRST_LINES} lines.")
    if delimiter:  # a spreadsheet's blank row is a row of delimiters
        text = re.sub(rf"\n[{delimiter} ]+(?=\n|$)", "\n", text)
    try:
        return np.loadtxt(io.StringIO(text), delimiter=delimiter, skiprows=start, usecols=columns, ndmin=2)
    except ValueError as error:
        raise UsageError(
            f"{path}, {_first_fault(text, start, delimiter, columns) or error}. Mend or remove it."
        ) from error


def _splits(lines: list[str], mark: str) -> bool:
    """Whether `mark` parts the rows. A comma that stands between digits in rows parted by spaces is a decimal one."""
    rows = [line for line in lines if line.count(mark) >= 2 and re.search(r"\d", line)]
    is_decimal = mark == "," and any(re.search(r"\d +[-+]?\d", line) for line in rows[-1:])
    return len(rows) > sum(bool(re.search(r"\d", line)) for line in lines) / 2 and not is_decimal


def _named_columns(cells: list[str]) -> list[int] | None:
    """The columns of x, y and z, if this is a header. `X`, `//X`, `x (m)` and `Easting` all name the first."""
    cells = cells[1:] if cells[:1] in (["#"], ["//"]) else cells
    words = [re.sub(r"^\W*|\s*[(\[_].*", "", cell).lower() for cell in cells if not re.fullmatch(r"[(\[].*", cell)]
    places = {_AXES[word]: at for at, word in reversed(list(enumerate(words))) if word in _AXES}
    return [places[axis] for axis in range(3)] if len(places) == 3 else None


def _first_fault(text: str, start: int, delimiter: str | None, columns: list[int]) -> str | None:
    for number, line in enumerate(io.StringIO(text), 1):
        cells = line.partition("#")[0].split(delimiter)
        is_point = len(cells) > max(columns) and all(_NUMBER.fullmatch(cells[at].strip()) for at in columns)
        if number > start and "".join(cells).strip() and not is_point:
            return f"line {number}: {line.strip()[:60]!r} has no x, y and z"
    return None
