"""Whether the cells of a table join several labels, and with what.

A bar always joins labels. Any other mark may be part of a name, as in "nuts, bolts" or "traffic light". It is taken for
a separator only if the parts behave as labels do: they turn up again, alone or in other combinations.
"""

import re
import shlex
from collections import Counter
from collections.abc import Set
from pathlib import Path

from foveal.base.errors import Findings, UsageError, some
from foveal.base.text import as_typed
from foveal.datasets import SPACE, LabelOptions
from foveal.datasets.parsing.cells import label_in
from foveal.labels.labels import JOINER

_CJK_COMMA = "\N{IDEOGRAPHIC COMMA}"
_COMBINATIONS_TO_BE_SURE = {";": 1, ",": 2, _CJK_COMMA: 2, "+": 3, "/": 3, SPACE: 3}
"""For each mark, how many different cells must be made of known labels. The commoner it is in names, the more."""
_LIST_MARKS = (";", ",", _CJK_COMMA)
"""Few names have these marks, so it is evidence enough that parts recur. Between the others, words recur in names."""
_NOTABLE_SHARE = 0.1
"""Among many classes, a few are named after others by chance, as `tiger shark` is. More than this share are not."""


def split_cell(cell: str, separator: str) -> list[str]:
    """The labels that a cell joins with `separator`, or with bars."""
    mark = r"\s" if separator == SPACE else re.escape(separator)
    return [
        label for part in re.split(f"{mark}|{re.escape(JOINER)}", as_typed(cell)) if (label := label_in(part.strip()))
    ]


def separator_of(data: Path, cells: Set[str], are_tags: bool, options: LabelOptions, findings: Findings) -> str | None:
    """The mark that joins labels in the different `cells` of a table, or None if each is one label.

    Where that is in doubt, the table is refused or gets a warning. `are_tags` says that the column is headed `tags`.
    """
    if options.multi_label is False:
        return None
    if options.label_separator or any(JOINER in cell for cell in cells):
        return options.label_separator or JOINER
    readings = [each for mark in _COMBINATIONS_TO_BE_SURE if (each := _Reading(cells, mark, are_tags)).joined]
    for reading in readings:
        if reading.is_sure or (options.multi_label and reading.is_possible):
            return reading.mark
    for reading in readings:
        if are_tags or _is_notable(reading.made_of_cells, cells):
            listed = some(map(repr, reading.made_of_cells or reading.joined))
            keep_whole = f"--label-separator '{JOINER}'" if options.multi_label else "--no-multi-label"
            raise UsageError(
                f"{data} may have several labels in one cell: {listed}. If so, pass {reading.flag}. "
                f"If each cell is the name of one class, pass {keep_whole}."
            )
    for reading in readings:
        if (is_suspect := _is_notable(reading.suspects, cells)) or reading.mark in _LIST_MARKS:
            listed = findings.some(map(repr, reading.suspects or reading.joined))
            (findings.warnings if is_suspect else findings.notes).append(
                f"Each cell of {data} is read as one class, even {listed}. "
                f"If those are several labels, pass {reading.flag}."
            )
    return None


def look_joined(names: Set[str]) -> bool:
    """Whether a table that has some of these class names in its cells could be taken to join labels."""
    readings = (_Reading(names, mark, are_tags=False) for mark in _COMBINATIONS_TO_BE_SURE)
    return any(JOINER in name for name in names) or any(reading.suspects for reading in readings)


def _is_notable(found: list[str], cells: Set[str]) -> bool:
    return len(found) > _NOTABLE_SHARE * len(cells)


class _Reading:
    """The different cells of a table, split at one mark."""

    def __init__(self, cells: Set[str], mark: str, are_tags: bool) -> None:
        self.mark = mark
        self.flag = f"--label-separator {shlex.quote(mark)}"
        parts = {cell: set(split_cell(cell, mark)) for cell in sorted(cells)}
        uses = Counter(part for own in parts.values() for part in own)
        recurring = {part for part, count in uses.items() if count > 1}
        self.joined = [cell for cell, own in parts.items() if len(own) > 1]
        self.made_of_cells = [cell for cell in self.joined if parts[cell] <= cells]
        """The joined cells whose parts are each the whole of another cell."""
        made_of_recurring = [cell for cell in self.joined if parts[cell] <= recurring]

        is_list = mark in _LIST_MARKS or are_tags or (mark == SPACE and all(map(str.isdecimal, uses)))
        if is_list:
            self.suspects = [cell for cell in self.joined if parts[cell] & recurring]
            explained = made_of_recurring
            are_enough = 2 * len(explained) >= len(self.joined)
        else:  # one `traffic light` among them would be cut in two
            self.suspects = [cell for cell in made_of_recurring if parts[cell] & cells]
            explained = self.made_of_cells
            are_enough = len(explained) == len(self.joined)
        # Names such as "apple, ripe" and "pear, rotten" recur in parts too, but all have as many.
        lengths_vary = len(set(map(len, parts.values()))) > 1
        may_be_decimals = all(re.fullmatch(r"\d+(,\d+)?", cell) for cell in cells)
        is_plain = are_enough and lengths_vary and not may_be_decimals
        self.is_sure = is_plain and len(explained) >= _COMBINATIONS_TO_BE_SURE[mark]
        self.is_possible = mark in _LIST_MARKS or self.suspects == self.joined
        """Whether the mark is the separator, given that the user has said that images have several labels."""
