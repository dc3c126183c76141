"""The HTML pages of a run and of a check. The template escapes every value, so users' text stays text."""

import base64
import dataclasses
import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from foveal.base.errors import Findings
from foveal.report.panels import (
    MOST_LISTED,
    Confusion,
    Gallery,
    Graph,
    Panel,
    Plot,
    Point,
    Scores,
    Table,
    cell_text,
    interval_text,
    per_class_table,
    worst_first,
)
from foveal.report.verdict import Verdict

_MOST_CLASSES_IN_A_MATRIX = 40
_ENTRIES_IN_A_MESSAGE = 2
_LONGEST_START = 200
"""A message names the first entries of its list, in at most this many characters."""


class _Chart:
    """Lines over the steps from 0 to `last_step`, laid out in an SVG's pixels."""

    WIDTH, HEIGHT = 340, 200
    LEFT, TOP, RIGHT, BOTTOM = 52, 30, 326, 172
    MOST_DOTS = 25
    """A line of up to this many points has each one marked."""
    MOST_POINTS = 120
    """A longer line is averaged down to this many points."""

    def __init__(
        self, title: str, lines: Mapping[str, Sequence[Point]], last_step: int, shown: Sequence[float] = ()
    ) -> None:
        """The vertical axis reaches over the lines' values and those `shown`."""
        self.title = title
        self.last_step = last_step
        self.lines = {
            name: [group.mean(axis=0) for group in np.array_split(points, min(len(points), self.MOST_POINTS))]
            for name, points in lines.items()
        }
        values = [*shown, *(value for points in self.lines.values() for _, value in points)]
        low, high = min(values), max(values)
        margin = (abs(low) or 1) / 20 if high - low < 1e-12 else 0  # for a level line
        self.low, self.high = low - margin, high + margin
        self.value_ticks = _round_numbers(self.low, self.high)
        self.step_ticks = [step for step in _round_numbers(0, max(last_step, 4)) if step <= last_step]

    def x(self, step: float) -> float:
        return round(self.LEFT + step / max(self.last_step, 1) * (self.RIGHT - self.LEFT), 1)

    def y(self, value: float) -> float:
        return round(self.BOTTOM - (value - self.low) / (self.high - self.low) * (self.BOTTOM - self.TOP), 1)

    def polylines(self) -> dict[str, list[Point]]:
        return {name: [(self.x(x), self.y(y)) for x, y in points] for name, points in self.lines.items()}


def _round_numbers(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


class _Charts(NamedTuple):
    title: str
    charts: list[_Chart]


class _Message(NamedTuple):
    text: str
    lists: list[list[str]]
    """The whole of each list that the text has only the start of."""


class _Messages(NamedTuple):
    title: str
    messages: list[_Message]
    style: str = ""


_Section = Panel | Graph | Scores | Verdict | _Charts | _Messages


def run_page(
    title: str,
    verdict: Verdict,
    findings: Findings,
    scores: Scores,
    panels: Sequence[Panel],
    curves: Mapping[str, Sequence[Point]],
    settings: Mapping[str, Any],
) -> str:
    """A run's report, from what matters most to what matters least."""
    sections: list[_Section] = [verdict, *_messages("Warnings", findings.warnings, findings, "warning")]
    sections += [scores] if scores.metrics else []
    sections += [
        _as_reported(panel, scores) for panel in sorted(panels, key=lambda each: not _has_classes(each, scores))
    ]
    last_step = int(max((points[-1][0] for points in curves.values()), default=0))
    if charts := [_Chart(name, {"": points}, last_step) for name, points in curves.items() if len(points) > 1]:
        sections.append(_Charts("Curves, by step", charts))
    sections.append(Table("Settings", ["setting", "value"], [[name, str(value)] for name, value in settings.items()]))
    return _rendered(title, sections)


def data_page(title: str, verdict: Verdict, findings: Findings, panels: Sequence[Panel | Graph]) -> str:
    """The page of `foveal check` or of `foveal align`."""
    errors = _messages("Errors", findings.errors, findings, "error")
    warnings = _messages("Warnings", findings.warnings, findings, "warning")
    notes = _messages("What was read and assumed", findings.notes, findings)
    return _rendered(title, [verdict, *errors, *warnings, *notes, *panels])


def check_page(title: str, messages: Sequence[str], panels: Sequence[Panel], findings: Findings | None = None) -> str:
    """A page of messages and panels. `findings` has the whole of the lists that the messages cut short."""
    return _rendered(title, [*_messages("Findings", messages, findings or Findings()), *panels])


def _messages(title: str, texts: Sequence[str], findings: Findings, style: str = "") -> list[_Messages]:
    """A section of messages, if there are any. Below each are the whole lists that it cuts short on the console."""
    messages = []
    for text in texts:
        lists = []
        for short in sorted(findings.lists, key=len, reverse=True):  # one may be the end of a longer one
            if short in text:
                lists.append(whole := findings.lists[short])
                start = textwrap.shorten(", ".join(whole[:_ENTRIES_IN_A_MESSAGE]), _LONGEST_START, placeholder="")
                text = text.replace(f"{short}.", short).replace(short, f"{start} …")
        messages.append(_Message(text, lists))
    return [_Messages(title, messages, style)] if messages else []


def _rendered(title: str, sections: Sequence[_Section]) -> str:
    return _template().render(title=title, sections=map(_as_shown, sections))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("foveal.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        cell=cell_text, interval=interval_text, base64=lambda data: base64.b64encode(data).decode()
    )
    environment.tests["instance"] = isinstance
    kinds = (Verdict, Scores, _Charts, _Messages, Table, Confusion, Gallery, Graph)
    environment.globals.update({kind.__name__.lstrip("_"): kind for kind in kinds}, MOST_LISTED=MOST_LISTED)
    return environment.get_template("page.html.jinja")


def _as_shown(section: _Section) -> _Section:
    if isinstance(section, Plot):
        last_step = int(max(x for points in section.lines.values() for x, _ in points))
        if section.is_apart:
            charts = [_Chart(name, {"": points}, last_step, (0, 1)) for name, points in section.lines.items()]
            return _Charts(section.title, charts)
        return _Charts(section.title, [_Chart(section.measure, section.lines, last_step)])
    if isinstance(section, Confusion) and len(section.classes) > _MOST_CLASSES_IN_A_MATRIX:
        return _commonest_confusions(section)
    return section


def _has_classes(panel: Panel, scores: Scores) -> bool:
    """Whether a panel is the table of the classes' measured scores, in any order, and perhaps of more after them."""
    if not (scores.per_class and isinstance(panel, Table)):
        return False
    measured = per_class_table(scores.best_validation["per_class"])
    width = len(measured.header)
    rows, measured_rows = ({row[0]: row[:width] for row in each.rows} for each in (panel, measured))
    return panel.header[:width] == measured.header and rows == measured_rows


def _as_reported(panel: Panel, scores: Scores) -> Panel:
    """The table of classes with their reported scores, and a legend or a confusion matrix in the same order."""
    if isinstance(panel, Table) and _has_classes(panel, scores):
        reported = per_class_table(scores.per_class, lower_is_better=scores.lower_is_better)
        rests = {row[0]: row[len(reported.header) :] for row in panel.rows}
        return Table(f"{panel.title}, worst first", panel.header, [row + rests[row[0]] for row in reported.rows])
    ranks = {name: rank for rank, name in enumerate(worst_first(scores.per_class, scores.lower_is_better))}
    if isinstance(panel, Gallery):
        return dataclasses.replace(panel, legend=sorted(panel.legend, key=lambda each: ranks.get(each[0], len(ranks))))
    if not isinstance(panel, Confusion):
        return panel
    order = sorted(range(len(panel.classes)), key=lambda at: ranks.get(panel.classes[at], len(ranks)))
    counts = [[panel.counts[truth][predicted] for predicted in order] for truth in order]
    return Confusion(panel.title, [panel.classes[at] for at in order], counts)


def _commonest_confusions(confusion: Confusion) -> Table:
    """A matrix that is too large to read, as a list of all its mistakes."""
    mistakes: list[list[Any]] = [
        [truth, predicted, count]
        for truth, counts in zip(confusion.classes, confusion.counts, strict=True)
        for predicted, count in zip(confusion.classes, counts, strict=True)
        if count and truth != predicted
    ]
    title = f"{confusion.title}: the mistakes, commonest first"
    return Table(title, ["true", "predicted", "count"], sorted(mistakes, key=lambda row: -row[2]))
