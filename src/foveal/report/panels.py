"""What a task can show of a validation or a check, as plain data."""

import dataclasses
import io
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

Point = tuple[float, float]
MOST_LISTED = 10_000
"""The most rows of a table, or entries of a list, that a page shows. That many make about a megabyte."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str | int | float | None]]

    @property
    def lists_samples(self) -> bool:
        """Whether each row is a file or a part of one, and not a figure that can be followed from step to step."""
        return self.header[0] in ("image", "object", "pair", "path")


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


class Node(NamedTuple):
    x: float
    y: float
    label: str
    hint: str
    """What pointing at it shows."""
    colour: str | None
    """Its CSS colour. Without one, it is hollow."""


class Link(NamedTuple):
    source: Node
    target: Node
    kind: str
    hint: str


@dataclass(frozen=True)
class Graph:
    """Nodes and links, laid out in the pixels of `size`. Only a page shows it."""

    title: str
    caption: str
    size: tuple[int, int]
    nodes: list[Node]
    links: list[Link]
    legend: Mapping[str, str]
    """What each kind of link means. The kinds are `tight`, `loose` and `rejected`."""
    background: bytes = b""
    """A PNG, if any."""


@dataclass(frozen=True)
class Scores:
    """What a run reports of its best weights."""

    metrics: dict[str, Any]
    intervals: dict[str, list[float]]
    best_validation: dict[str, Any]
    """The metrics as they were measured, with what picking the best added."""
    step: int
    metric: str = "loss"
    """The score that picked the best weights."""
    lower_is_better: Collection[str] = ("loss",)

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        """The scores of each class. A task of the user's own may have none, or something else by that name."""
        found = self.metrics.get("per_class")
        is_by_class = isinstance(found, dict) and all(own and isinstance(own, dict) for own in found.values())
        return self.metrics["per_class"] if is_by_class else {}


Panel = Table | Confusion | Gallery | Plot
_KINDS = {kind.__name__: kind for kind in (Table, Confusion, Gallery, Plot)}


def jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def class_score(scores: Mapping[str, Any]) -> tuple[str, float | None]:
    """The name and the value of what a class is judged by: F1, or else its first score. It is None if val has none."""
    column = "f1" if "f1" in scores else next(iter(scores))
    is_measured = isinstance(scores[column], int | float) and scores.get("support") != 0
    return column, scores[column] if is_measured and not math.isnan(scores[column]) else None


def worst_first(per_class: Mapping[str, Mapping[str, Any]], lower_is_better: Collection[str] = ()) -> list[str]:
    """The classes by their `class_score`. Those that val cannot measure come last."""

    def rank(name: str) -> tuple[bool, float]:
        column, score = class_score(per_class[name])
        return score is None, (score or 0) * (-1 if column in lower_is_better else 1)

    return sorted(per_class, key=rank)


def per_class_table(
    per_class: Mapping[str, Mapping[str, Any]], title: str = "Classes", lower_is_better: Collection[str] = ()
) -> Table:
    """A row for each class, worst first."""
    columns = list(next(iter(per_class.values()), {}))
    rows = [
        [name, *(per_class[name][column] for column in columns)] for name in worst_first(per_class, lower_is_better)
    ]
    return Table(title, ["class", *columns], rows)


def per_point_table(per_point: Mapping[str, Mapping[str, Any]]) -> Table:
    """A row for each keypoint, worst first."""
    table = per_class_table(per_point)
    return Table("Keypoints, worst first", ["keypoint", *table.header[1:]], table.rows)


def tally_text(names: Iterable[str]) -> str:
    """How often each name occurs, as in "3 fish, 1 shark"."""
    return ", ".join(f"{count:,} {name}" for name, count in Counter(names).most_common())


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
