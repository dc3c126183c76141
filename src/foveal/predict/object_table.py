"""`objects.csv`: a row for each predicted object, alike for every task that has objects."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

from foveal.base.text import write_table

OBJECTS = "objects.csv"
HEADER = ("path", "frame", "track", "label", "score", "x", "y", "width", "height", "area")


class ObjectRow(NamedTuple):
    path: str
    label: str
    score: float | None
    box_xywh: Sequence[float]
    area: float
    """The number of pixels of its mask, or the area of its box if it has no mask."""
    frame: int | None = None
    track: int | None = None


def write_objects(file: BinaryIO, rows: Iterable[ObjectRow]) -> None:
    cells = ((row.path, row.frame, row.track, row.label, row.score, *row.box_xywh, row.area) for row in rows)
    write_table(file, HEADER, cells)
