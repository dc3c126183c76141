"""Labels, ids and numbers in the cells of a table, after what spreadsheets do to text that looks like a number."""

import functools
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path

from foveal.base.errors import Findings
from foveal.base.grouping import grouped
from foveal.base.text import as_typed

_MISSING = re.compile(r"NaN|nan|NA|<NA>|N/A|n/a|NULL|null|#(N/A|DIV/0!|NAME\?|NUM!|REF!|VALUE!)")
_NUMBER = re.compile(r"\d{1,300}([.,]\d+)?([eE]\+?\d\d?)?")
_NO_VALUE = frozenset({"nan", "na", "n/a", "#n/a", "null", "none", "[]"})
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_REWRITTEN = re.compile(
    rf"\d([.,]\d+)?E[+-]\d+|[1-9]\d?\d?([ .,]\d{{3}})+"
    rf"|\d\d?-{_MONTH}|{_MONTH}-\d\d|\d\d?[./]\d\d?[./]\d{{4}}|\d+:\d\d:00"
)
"""What a spreadsheet makes of 123456789012, 2500, 1-2 and 12:30."""


@functools.lru_cache(maxsize=4096)
def label_in(cell: str) -> str:
    """The label in a cell, which is empty where a value is marked as missing. `1.0` is `1`."""
    return "" if _MISSING.fullmatch(cell) else re.sub(r"^(-?\d+)[.,]0$", r"\1", as_typed(cell).strip())


def value_in(cell: str) -> str:
    """The text in a cell, which is empty where a data frame has written that a value is missing."""
    return "" if cell.casefold() in _NO_VALUE else cell


def number_reader(cells: Iterable[str]) -> Callable[[str], float]:
    """How to read the numbers of a table. Either mark may be the decimal one, and the other may group thousands."""
    with_comma = (cell for cell in cells if re.fullmatch(r"-?\d+,\d+", cell))
    grouping_mark = "," if all(map(_THOUSANDS.fullmatch, with_comma)) else "."

    def number(cell: str) -> float:
        if grouping_mark in cell and _THOUSANDS.fullmatch(cell):
            raise ValueError(f"{cell} may be a decimal or thousands: write thousands without a mark")
        try:
            return float(cell.replace(",", ".").replace("−", "-"))
        except ValueError:
            raise ValueError(f"{cell!r} is not a number" if cell else "a number is missing") from None

    return number


def report_doubts(labels: Iterable[str], findings: Findings) -> None:
    """Warn of the classes that a spreadsheet may have renamed, joined or split."""
    names = sorted(set(labels))
    alike = grouped(filter(_NUMBER.fullmatch, names), _number).values()
    doubts = {
        "These classes are one number, spelt in several ways": [" and ".join(own) for own in alike if len(own) > 1],
        "These classes look like a spreadsheet's rewriting of other names": list(filter(_REWRITTEN.fullmatch, names)),
    }
    fix = "A spreadsheet keeps names as they are only in a column that is imported as text."
    findings.warnings += [f"{doubt}: {findings.some(found)}. {fix}" for doubt, found in doubts.items() if found]


def id_restorer(images: Iterable[Path]) -> Callable[[str], str]:
    """A function that turns `12`, `12.0` or `1.2E+01` back into `0012`, if one stem of `images` has that number."""
    stems = {path.stem for path in images}
    by_number = grouped(filter(str.isdecimal, stems), Decimal)

    def restored(cell: str) -> str:
        fitting = by_number.get(_number(cell), []) if cell not in stems and _NUMBER.fullmatch(cell) else []
        return fitting[0] if len(fitting) == 1 else cell

    return restored


def _number(text: str) -> Decimal:
    return Decimal(text.replace(",", "."))
