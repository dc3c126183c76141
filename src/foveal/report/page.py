"""The HTML pages of a run and of a check. The template escapes every value, so users' text stays text."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from foveal.report.panels import (
    Confusion,
    Gallery,
    Panel,
    Plot,
    Point,
    Scores,
    Table,
    cell_text,
    interval_text,
    per_class_table,
)

_MOST_CLASSES_IN_A_MATRIX = 40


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


class _Messages(NamedTuple):
    title: str
    messages: Sequence[str]


_Section = Panel | _Charts | _Messages


def run_page(
    title: str,
    curves: Mapping[str, Sequence[Point]],
    settings: Mapping[str, Any],
    scores: Scores,
    panels: Sequence[Panel],
    warnings: Sequence[str],
) -> str:
    last_step = int(max((points[-1][0] for points in curves.values()), default=0))
    charts = [_Chart(name, {"": points}, last_step) for name, points in curves.items() if len(points) > 1]
    sections: list[_Section] = [_Charts("Curves, by step", charts)] if charts else []
    sections += [_as_reported(panel, scores) for panel in panels]
    sections += [_Messages("Warnings", warnings)] if warnings else []
    sections += [Table("Settings", ["setting", "value"], [[name, str(value)] for name, value in settings.items()])]
    return _rendered(title, scores, sections)


def check_page(title: str, messages: Sequence[str], panels: Sequence[Panel]) -> str:
    return _rendered(title, None, [_Messages("Findings", messages), *panels] if messages else panels)


def _rendered(title: str, scores: Scores | None, sections: Sequence[_Section]) -> str:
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
    environment.globals.update(Charts=_Charts, Messages=_Messages, Table=Table, Confusion=Confusion, Gallery=Gallery)
    template = environment.get_template("page.html.jinja")
    return template.render(title=title, scores=scores, sections=map(_as_shown, sections))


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


def _as_reported(panel: Panel, scores: Scores) -> Panel:
    """Put the reported scores in a table of the classes' measured ones. Any other panel is left as it is."""
    measured = scores.best_validation.get("per_class")
    is_by_class = isinstance(measured, dict) and all(isinstance(each, dict) for each in measured.values())
    if is_by_class and isinstance(panel, Table) and panel == per_class_table(measured or {}, panel.title):
        return per_class_table(scores.metrics["per_class"], panel.title)
    return panel


def _commonest_confusions(confusion: Confusion) -> Table:
    mistakes = [
        (count, truth, predicted)
        for truth, counts in zip(confusion.classes, confusion.counts, strict=True)
        for predicted, count in zip(confusion.classes, counts, strict=True)
        if count and truth != predicted
    ]
    worst = sorted(mistakes, reverse=True)[:_MOST_CLASSES_IN_A_MATRIX]
    return Table("Commonest confusions", ["true", "predicted", "count"], [[t, p, n] for n, t, p in worst])
