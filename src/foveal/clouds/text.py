"""Points as text: tables of coordinates, and Leica's PTS and PTX. They are read line by line, as they may be huge."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.text import heading_key, not_utf8
from foveal.clouds.attributes import Contents, attribute_columns
from foveal.clouds.fields import FEWEST_POINTS, AmbiguousFields, Fields, require_few, require_whole

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
"""It stands where a number should, and must not pass for a comment."""
_FIRST_LINES = 200
_BLOCK = 100_000
_MOSTLY = 0.8
_HEADINGS = (
    ("x", "easting", "east", "rechtswert", "e", "points0"),
    ("y", "northing", "north", "hochwert", "n", "points1"),
    ("z", "elevation", "elev", "height", "altitude", "alt", "level", "rl", "höhe", "up", "el", "h", "points2"),
)
"""What people call x, y and z, likeliest first. East is x and north is y, or the cloud would be its mirror image."""
_QUALIFIER = re.compile(r"^(pos|position|coord|coordinate|point|vertex|grid|local)|(pos|position|coord|coordinate)$")
_UNIT = re.compile(r"\s*[(\[].*?[)\]]")
_QUOTED = re.compile(r'"([^"]*)"')
_GROUPED = re.compile(r"[-−]?[1-9]\d{0,2}([.,]\d{3})*|0")
_BLANKS = " \t\n,;|\x1a"  # a spreadsheet's blank row is a row of delimiters, and old Windows tools end with Ctrl-Z
_LEICA_FIELDS = "xyzirgb"

Line = tuple[int, str]
"""A line's number and its text."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str | None
    """None stands for any run of spaces and tabs."""
    columns: tuple[int, ...] = (0, 1, 2)
    attributes: dict[str, int] = field(default_factory=dict)
    """The column of each attribute. A row may lack it, or have no number there."""

    def plain(self, line: str) -> str:
        """The line without quotes, and with the minus and the decimal point that NumPy reads."""
        if '"' in line:
            line = _QUOTED.sub(lambda cell: cell[1].strip().replace(self.delimiter or " ", "_"), line)
        if "#" in line:
            line = SPREADSHEET_ERROR.sub("nan", line)
        return (line if self.delimiter == "," else line.replace(",", ".")).replace("−", "-")

    def cells(self, line: str) -> list[str]:
        return [cell.strip() for cell in self.plain(line).split(self.delimiter)]

    def padded(self, plain: str) -> str:
        """A row that has its coordinates, with cells for the attributes that it may lack."""
        row = plain.partition("#")[0].rstrip(_BLANKS)
        lacking = max(self.attributes.values()) + 1 - (width := len(row.split(self.delimiter)))
        return row + f"{self.delimiter or ' '}nan" * lacking if width > max(self.columns) else plain


def read_points(path: Path, fields: Fields | None, with_attributes: bool) -> Contents:
    """Points from the columns that a header or else `fields` calls x, y and z, or else from the first three."""
    with _lines_of(path) as lines:
        first = list(itertools.islice(lines, _FIRST_LINES))
        layout, start = _layout_of(path, [line for _, line in first], fields)
        layout = layout if with_attributes else replace(layout, attributes={})
        titles = {line for _, line in first[:start]}
        has_counts = path.suffix.lower() == ".pts"
        # Files that were joined end to end repeat their header, and PTS gives the count before each scan.
        rows = (
            (number, line)
            for number, line in itertools.chain(first[start:], lines)
            if line not in titles and not (has_counts and line.strip(_BLANKS).isdecimal())
        )
        return Contents.of_table(_parsed(path, rows, layout), layout.attributes)


def read_ptx(path: Path, with_attributes: bool) -> Contents:
    """The points of all the file's scans, each moved by its matrix. A ray with no return is 0 0 0, and is left out."""
    layout = _Layout(None, attributes=attribute_columns(_LEICA_FIELDS if with_attributes else ""))
    width = 3 + len(layout.attributes)
    data = bytearray()  # it grows in place, where joining arrays would take twice the memory
    with _lines_of(path) as lines:
        while header := list(itertools.islice(lines, 10)):
            sizes = [line.strip() for _, line in header[:2]]
            if len(header) < 10 or not all(map(str.isdecimal, sizes)):
                raise UsageError(
                    f"{path}, line {header[0][0]}: a PTX scan should begin here, with its columns, its rows and "
                    "8 lines of its pose. Export it again."
                )
            count = int(sizes[0]) * int(sizes[1])
            require_few(count + len(data) // (8 * width))
            pose = _parsed(path, header[6:], _Layout(None))  # by column, so the last row is the shift
            held = 0
            while len(rows := _parsed(path, itertools.islice(lines, min(count - held, _BLOCK)), layout)):
                held += len(rows)
                rows = rows[rows[:, :3].any(axis=1)]
                rows[:, :3] = rows[:, :3] @ pose[:3] + pose[3]
                data += rows.tobytes()
            require_whole(held, count)
    return Contents.of_table(np.frombuffer(data).reshape(-1, width), layout.attributes)


@contextlib.contextmanager
def _lines_of(path: Path) -> Iterator[Iterator[Line]]:
    """The lines that are not blank."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.read(64):  # UTF-16 without its mark is valid UTF-8
                raise not_utf8(path)
            file.seek(0)
            yield ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1) if line.strip(_BLANKS))
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error


def _parsed(path: Path, rows: Iterable[Line], layout: _Layout) -> np.ndarray:
    """A table of x, y and z, and then the layout's attributes."""
    number, line = 0, ""
    columns = [*layout.columns, *layout.attributes.values()]
    lenient: dict[int | str, Callable[[str], float]] = dict.fromkeys(layout.attributes.values(), _number_or_nan)

    def texts() -> Iterator[str]:
        nonlocal number, line
        yield (layout.delimiter or " ").join("0" * (max(columns) + 1))  # NumPy warns of no rows
        for number, line in rows:  # noqa: B007 (NumPy takes one line at a time, so a fault is in the last)
            plain = layout.plain(line).rstrip(_BLANKS)
            yield layout.padded(plain) if lenient else plain

    try:
        return np.loadtxt(texts(), delimiter=layout.delimiter, usecols=columns, converters=lenient or None, ndmin=2)[1:]
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        has_quoted_commas = layout.delimiter == "," and re.search(r'"[-+]?[\d.]+,[\d.,]+"', line)
        fault = "commas both between its numbers and in them" if has_quoted_commas else "no x, y and z"
        raise UsageError(f"{path}, line {number}: {line.strip()[:60]!r} has {fault}. Mend or remove it.") from error


def _number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _layout_of(path: Path, lines: list[str], fields: Fields | None) -> tuple[_Layout, int]:
    """How the rows are laid out, and how many of these first lines lie above them."""
    if "".join(lines[:1]).lower().startswith("ncols"):
        raise UsageError(f"{path} is an Esri grid of heights, which foveal does not read. Save it as XYZ points.")
    delimiter = next((mark for mark in ";\t|," if _splits(lines, mark)), None)
    layout = _Layout(delimiter, fields.xyz) if fields else _Layout(delimiter)
    header: list[str] = []
    for start, line in enumerate(lines):  # noqa: B007 (where it stops is the result)
        cells = layout.plain(line).partition("#")[0].split(delimiter)
        # Two numbers are enough, or a first row with a fault would pass for a title.
        numbers = sum(bool(NUMBER.fullmatch(cells[at].strip())) for at in layout.columns if at < len(cells))
        if numbers >= 2 and len(cells) > max(layout.columns):
            break
        if len(columns := _named_columns(names := _names(line, delimiter))) == 3:
            header, layout = names, _Layout(delimiter, columns)
    else:
        raise UsageError(
            f"{path} has no row of x, y and z in its first {_FIRST_LINES} lines. They must be plain numbers, with no "
            "units or thousands separators, in the columns that a header or --fields names."
        )

    body = [line for line in lines[start:] if not line.lstrip().startswith("#")]
    rows = [layout.cells(line) for line in body]
    has_spaced_names = delimiter is None and len(header) > max(map(len, rows), default=0)
    attributes = {} if has_spaced_names else attribute_columns(header)
    if not header or _is_shifted(header, rows, layout):
        attributes = {} if header else attribute_columns(_usual_fields(path, rows))
        if fields:
            layout, attributes = _Layout(delimiter, fields.xyz), fields.attributes
        elif len(rows) >= FEWEST_POINTS:  # or it is no cloud anyway
            _require_xyz_first(path, header or _names(lines[start - 1] if start else "", delimiter), rows)
    _require_no_thousands(path, body, layout)
    return replace(layout, attributes=attributes), start


def _usual_fields(path: Path, rows: list[list[str]]) -> str:
    """The fields of rows that nothing names, as far as custom settles them. Three more may be colours or a normal."""
    rows = [cells for row in rows if len(cells := list(filter(None, row))) >= 3]
    width = max(map(len, rows), default=0)
    suffix = path.suffix.lower()
    if width == 4 or (width == len(_LEICA_FIELDS) and suffix == ".pts"):
        return _LEICA_FIELDS[:width]
    further = [_number_or_nan(cell) for row in rows for cell in row[3:]]
    are_bytes = all(0 <= value <= 255 and value.is_integer() for value in further) and max(further, default=0) > 1
    return "xyzrgb" if width == 6 and (are_bytes or suffix == ".xyzrgb") else "xyz"


def _splits(lines: list[str], mark: str) -> bool:
    """Whether `mark` parts the rows. A comma that stands between digits in rows parted by spaces is a decimal one."""
    rows = [line for line in lines if line.count(mark) >= 2 and re.search(r"\d", line)]
    is_decimal = mark == "," and any(re.search(r"\d +[-+−]?\d[\d,]* +[-+−]?\d", line) for line in rows[-1:])
    return len(rows) > sum(bool(re.search(r"\d", line)) for line in lines) / 2 and not is_decimal


def _names(line: str, delimiter: str | None) -> list[str]:
    """A header's cells without their units. One in a comment may have another delimiter than the rows."""
    line = _UNIT.sub("", line).lstrip("#/% ")
    return _Layout(delimiter if delimiter and delimiter in line else "," if "," in line else None).cells(line)


def _named_columns(names: list[str]) -> tuple[int, ...]:
    """The columns of those of x, y and z that are named. `X`, `x_m`, `Position X` and `Easting` all name the first."""
    whole = [heading_key(name) for name in names]
    spellings = [whole, [_QUALIFIER.sub("", key) for key in whole], [heading_key(name.split("_")[0]) for name in names]]
    places = ([keys.index(each) for each in known for keys in spellings if each in keys] for known in _HEADINGS)
    return tuple(found[0] for found in places if found)


def _is_shifted(header: list[str], rows: list[list[str]], layout: _Layout) -> bool:
    """Whether a header of another length misplaces the columns, by a name with a space or by ids that have no name."""
    width = max(map(len, rows), default=0)
    if len(header) > width:
        return layout.delimiter is None and sorted(layout.columns) != [0, 1, 2]
    return len(header) < width and 0 in layout.columns and _starts_with_ids(rows)


def _starts_with_ids(rows: list[list[str]]) -> bool:
    """Whether the first column counts the rows, or has distinct names or whole numbers where x would have fractions."""
    rows = [row for row in rows if len(row) > 3 and all(map(NUMBER.fullmatch, row[1:4]))]
    numbers = np.array([row[0] for row in rows if NUMBER.fullmatch(row[0])], float)
    following = np.array([row[1] for row in rows], float)
    are_distinct = len({row[0] for row in rows}) > _MOSTLY * len(rows)
    is_grid = len(np.unique(following)) < len(rows) / 4  # its x counts up too, but its y stays
    if not are_distinct or is_grid or (np.nan_to_num(numbers) % 1).any():
        return False
    return bool((np.nan_to_num(following) % 1).any() or (np.diff(numbers) == 1).sum() >= _MOSTLY * (len(numbers) - 1))


def _require_xyz_first(path: Path, names: list[str], rows: list[list[str]]) -> None:
    """Refuse rows that show, or whose header shows, that they may not start with x, y and z."""
    keys = set(map(heading_key, names))
    if keys & {"lat", "latitude"} and keys & {"lon", "long", "lng", "longitude"}:
        raise UsageError(f"{path} has latitudes and longitudes, which are no lengths. Project it, such as to UTM.")
    if _starts_with_ids(rows):
        raise AmbiguousFields(
            f"{path} seems to start each row with the point's number. What follows may be north, east and height "
            "(--fields pnez), or its mirror image, east, north and height (--fields penz). Pass the flag that is "
            "right, or --fields xyz if the first column is x."
        )
    if len(columns := _named_columns(names)) > 1 and columns[:2] != (0, 1):
        raise AmbiguousFields(
            f"The header of {path} does not show which columns are x, y and z. Name them so, with one name for each "
            "column, or pass a letter for each, as in --fields pxyz."
        )


def _require_no_thousands(path: Path, lines: list[str], layout: _Layout) -> None:
    """1,234 is no decimal beside 2.5, nor in a column whose only other kind of number is whole and under 1000."""
    if layout.delimiter == ",":
        return
    rows = [row for line in lines if len(row := line.replace('"', "").split(layout.delimiter)) > max(layout.columns)]
    columns = [[row[at].strip() for row in rows] for at in layout.columns]
    point, comma = (next((cell for cell in itertools.chain(*columns) if mark in cell), None) for mark in ".,")
    clash = (point, comma) if point and comma else None
    for cells in columns:
        small = [cell for cell in cells if len(cell) < 5 and cell != "0"]
        if all(map(_GROUPED.fullmatch, cells)) and len(small) > 1 and len(longest := max(cells, key=len)) >= 5:
            clash = longest, small[0]
    if clash:
        raise UsageError(
            f"{path} has coordinates such as {clash[0]} and {clash[1]}, so a mark may be decimal or group thousands. "
            "Save it with one decimal mark and no thousands separators."
        )
