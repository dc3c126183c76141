"""What a task can show of a validation or a check, as plain data."""

import dataclasses
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image

Point = tuple[float, float]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str | int | float | None]]


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix, whose cells are `counts[truth][prediction]`."""

    title: str
    classes: list[str]
    counts: list[list[int]]


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: list[tuple[bytes, str]]
    """Each picture is a JPEG and its caption."""
    legend: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """Each entry is a name and its CSS colour."""


@dataclass(frozen=True)
class Plot:
    title: str
    measure: str
    lines: dict[str, list[Point]]
    """The points of each line, by its name. The first line stands out."""
    is_apart: bool = False
    """Whether each line has a chart of its own, under its name. The lines are then shares, from 0 to 1."""


@dataclass(frozen=True)
class Scores:
    """What a run reports of its best weights."""

    metrics: dict[str, Any]
    intervals: dict[str, list[float]]
    best_validation: dict[str, Any]
    """The metrics as they were measured, with what picking the best added."""
    step: int


Panel = Table | Confusion | Gallery | Plot
_KINDS = {kind.__name__: kind for kind in (Table, Confusion, Gallery, Plot)}


def jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def per_class_table(per_class: dict[str, dict[str, Any]], title: str = "Classes") -> Table:
    columns = list(next(iter(per_class.values()), {}))
    rows = [[name, *(scores[column] for column in columns)] for name, scores in per_class.items()]
    return Table(title, ["class", *columns], rows)


def pack(panels: Iterable[Panel]) -> list[dict[str, Any]]:
    """Turn panels into the plain values that a checkpoint can hold."""
    return [{"kind": type(panel).__name__, "fields": dataclasses.asdict(panel)} for panel in panels]


def unpack(packed: Iterable[dict[str, Any]]) -> list[Panel]:
    return [_KINDS[panel["kind"]](**panel["fields"]) for panel in packed]


def interval_text(interval: list[float]) -> str:
    return " to ".join(map(cell_text, interval))


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) >= 1e-3 or value == 0 else f"{value:.2e}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else str(value)
