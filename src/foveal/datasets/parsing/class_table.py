"""Files that list the classes: names alone, or with the value or colour that each has in a mask."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.base.errors import UsageError, some
from foveal.base.text import as_typed, read_table, read_text
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.documents import expecting, mentions, read_json
from foveal.datasets.parsing.rasters import colour_code
from foveal.datasets.parsing.source import Source

_FILE_NAME = re.compile(
    r"_?(class(es)?|labels?|colou?rs?|categories|palette)[-_ ]?(names?|dict|map|list|table|colou?rs?)?"
    r"(_seg)?\.(txt|csv|tsv)|.*\.names|_darknet\.labels|(classes|id2label)\.json",
    re.IGNORECASE,
)
# The headings that a column may have, the surest first, in the order in which a line gives its fields.
_HEADINGS = {
    "value": ("pixelvalue", "value", "classid", "labelid", "id", "index", "idx"),
    "name": ("name", "names", "classname", "classnames", "labelname", "class", "classes", "label", "category"),
    "colour": ("colour", "color", "rgb", "hex"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}
_CHANNELS = ("red", "green", "blue")
_COMMENT = r"\s*(#(?!\d|[0-9a-fA-F]{6}\b)|sep=)"
_QUOTED = re.compile(r'(?<![^\s,;:=|])"([^"]*)"(?![^\s,;:=|])')
"""A whole field in quotes. Any other quotation mark is part of a name, as in `12" pipe`."""
_LONGEST_NAME = 1000

_COUNTED_NAME = r"\d+ +[^\W\d_]([^,;]*\D)?"
_GAP = r"(?: +[-\u2013] +|[\s,;:=|]+)"
_MARK = r" *[,;:=|\t]\s*"
_NAME = r"(?P<name>.*?[^\W\d_].*?)"
_VALUE = r"(?P<value>-?\d+)[.)]?"
_COLOUR = rf"[\[(]?(?P<colour>\d+{_GAP}\d+{_GAP}\d+|#[0-9a-fA-F]{{6}})[\])]?"
# The first form that fits every line is the file's. A value after a name needs a mark: "class 2" is a name.
_FORMS = [
    re.compile(form)
    for form in (
        _VALUE + _GAP + _NAME + _GAP + _COLOUR,
        _VALUE + _GAP + _COLOUR + _GAP + _NAME,
        _NAME + _MARK + _VALUE + _MARK + _COLOUR,
        _COLOUR + _GAP + _NAME,
        _NAME + _GAP + _COLOUR + "(:.*)?",  # CVAT adds a class's parts and actions
        _VALUE + _GAP + _NAME,
        _NAME + _MARK + _VALUE,
    )
]


@dataclass(frozen=True)
class ClassTable:
    path: Path
    names: list[str]
    values: list[int] | None = None
    colours: list[int] | None = None
    """The colour of each class, as `colour_code` gives it."""


def class_name(label: Any) -> str:
    """A label as a class name: on one line, and without what typing and exporting leave around it."""
    name = " ".join(as_typed(str(label)).replace("\0", "").split())
    if not name or not isinstance(label, str | int | float):
        raise ValueError("it has no class name")
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"a class name has over {_LONGEST_NAME:,} characters")
    return name


def as_lines(names: Sequence[str]) -> str:
    """The text of a `classes.txt`. If it would be read as other names, those that cause this are put in quotes."""
    is_misread = sum(map(bool, _best_form(names))) > len(names) / 2 or not all(map(_stays_whole, names))
    is_misread |= len(names) == 1 and _is_special(names[0])
    return "".join(f'"{name}"\n' if is_misread and _is_special(name) else f"{name}\n" for name in names)


def _is_special(name: str) -> bool:
    """Whether a line with just this name could be taken for something else: a comment, or several fields."""
    return not _stays_whole(name) or any(_best_form([name])) or re.search("[,;]", name) is not None


def _stays_whole(line: str) -> bool:
    return not re.match(_COMMENT, line) and _unwrapped(line) == line


def _unwrapped(line: str) -> str:
    return _QUOTED.sub(r"\1", as_typed(line)).strip(" \t,;:")


def is_void(name: str) -> bool:
    return layout.words(name) in (["void"], ["ignore"], ["unlabeled"], ["unlabelled"])


def is_class_file(path: Path) -> bool:
    """Whether this lists classes. A `labels.csv` that names images is about something else."""
    return bool(_FILE_NAME.fullmatch(path.name)) and not mentions(path, r"(?i)\.(jpe?g|png|tiff?|bmp)\b")


def find_table(
    source: Source, are_names: Callable[[list[str]], bool] = lambda lines: False, used: Collection[str] = ()
) -> ClassTable | None:
    """The list of classes nearest to the root. One with colours is preferred, as it says more.

    `are_names` tells from the labels whether lines such as `50 cents` are whole names, and not a value and a name.
    Where the labels have names of their own, those that are `used` tell it.
    """
    paths = [path for path in source.files if is_class_file(path)]
    depth = min((len(path.parts) for path in paths), default=0)
    tables = [_read_classes(path, are_names, used) for path in paths if len(path.parts) == depth]
    if not tables:
        return None
    table = max(tables, key=lambda table: table.colours is not None)
    for other in tables:
        if other.names == table.names:
            continue
        if other.path.name == table.path.name:
            raise UsageError(f"{table.path} and {other.path} list different classes. Make them the same.")
        source.warn(f"The classes are those of {source.name(table.path)}; other lists differ", other.path)
    return table


def _read_classes(path: Path, are_names: Callable[[list[str]], bool], used: Collection[str]) -> ClassTable:
    with expecting(path, "the list of classes"):
        names = _whole_lines(path, used)
        rows = names or (_json_rows(path) if path.suffix.lower() == ".json" else _text_rows(path))
        rows = [row for row in rows if row not in ("", "__ignore__")]  # LabelMe puts that above class 0
        if not rows:
            raise UsageError(f"{path} names no class. Write one name a line, or remove the file.")
        is_plain = names or (any(re.fullmatch(_COUNTED_NAME, row) for row in rows) and are_names(rows))
        table = ClassTable(path, list(map(class_name, rows))) if is_plain else _parse(path, rows)
    for kind, entries in (("name", table.names), ("value", table.values), ("colour", table.colours)):
        counts = Counter(entries or ())
        twice = [row for row, entry in zip(rows, entries or (), strict=False) if counts[entry] > 1]
        if twice:
            raise UsageError(f"{path} has lines with the same {kind}: {some(twice)}. Give each class its own.")
    return table


def _whole_lines(path: Path, used: Collection[str]) -> list[str]:
    """The names in a plain list that shows its lines to be whole names: one is in quotes, or is in use as it stands."""
    if path.suffix.lower() in (".json", ".csv", ".tsv"):
        return []
    lines = [as_typed(line).strip() for line in read_text(path).split("\n")]
    lines = [line for line in lines if line in used or not re.match(_COMMENT, line)]
    quoted = {line: line[1:-1] for line in lines if re.fullmatch(r'"(?!.*"[\s,;]+").+"', line) and line not in used}
    is_shown = quoted or any(line in used and _is_special(line) for line in lines)
    return [quoted.get(line, line) for line in lines] if is_shown else []


def _best_form(rows: Sequence[str]) -> list[re.Match[str] | None]:
    """How each row fits the form that the most of them fit."""
    fits = [[form.fullmatch(row) for row in rows] for form in _FORMS]
    return max(fits, key=lambda matches: sum(map(bool, matches)))


def _parse(path: Path, rows: list[str]) -> ClassTable:
    best = _best_form(rows)
    fields = [match.groupdict() for match in best if match]
    if len(fields) == len(rows):
        return ClassTable(
            path,
            [class_name(field["name"].partition("\t")[0]) for field in fields],
            [int(field["value"]) for field in fields] if "value" in fields[0] else None,
            [_colour(path, field["colour"]) for field in fields] if "colour" in fields[0] else None,
        )
    if len(fields) > len(rows) / 2:
        odd = rows[best.index(None)]
        usual = next(filter(None, best)).string
        raise UsageError(
            f'{path} has the line "{odd}" among lines like "{usual}". Write them all one way. '
            "If each line is a whole name, put it in double quotes."
        )
    names = re.split("[,;]", rows[0]) if len(rows) == 1 else rows
    return ClassTable(path, [class_name(name) for name in names if name.strip()])


def _colour(path: Path, text: str) -> int:
    channels = list(bytes.fromhex(text[1:])) if text[0] == "#" else [int(n) for n in re.split(_GAP, text)]
    if max(channels) > 255:
        raise UsageError(f'{path} has the colour "{text}". Red, green and blue each go from 0 to 255.')
    return colour_code(*channels)


def _text_rows(path: Path) -> list[str]:
    """A line for each class. Below a header, it has just the known columns, in the order of `_HEADINGS`."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        table = read_table(path, _HEADINGS, {"name"}, delimiters=",;\t ", title_rows=0, comment=_COMMENT)
        fewest_columns = 2  # in a plain list, "label" alone may be a class
    else:
        table = read_table(path, _HEADINGS, {"name"}, comment=_COMMENT)
        fewest_columns = 1
        if table.header and not any(row.cell(table.columns["name"]) for row in table.rows):
            return []
        if not table.header and len(read_table(path, _HEADINGS, (), comment=_COMMENT).columns) > 1:
            raise UsageError(f"{path} has no column of names. Add one with the heading name.")
    channels = [table.columns[name] for name in _CHANNELS] if table.columns.keys() >= set(_CHANNELS) else []
    fields = ("value", "name") if channels else ("value", "name", "colour")
    columns = [table.columns[name] for name in fields if name in table.columns] + channels
    for row in table.rows:
        if not all(row.cell(at).removesuffix(".0").isdecimal() for at in channels):
            raise UsageError(f"{path}, line {row.line}: red, green and blue should each be a number from 0 to 255.")
        if len(columns) >= fewest_columns and not row.cell(table.columns["name"]):
            raise UsageError(f"{path}, line {row.line}: it has no name. Name its class, or remove the line.")
    if len(columns) >= fewest_columns:
        lines = [", ".join(row.cell(at).removesuffix(".0") for at in columns) for row in table.rows]
    else:
        lines = [line for line in read_text(path).split("\n") if not re.match(_COMMENT, line)]
    return list(map(_unwrapped, lines))


def _json_rows(path: Path) -> list[str]:
    content = read_json(path)
    if not isinstance(content, dict):
        return [class_name(name) for name in content]
    if any(isinstance(value, dict) for value in content.values()):
        raise TypeError("it should map each value to a name, or each name to a colour")
    return [f"{key}: {value}" for key, value in content.items()]
