"""`objects.csv`, with a row for each predicted object of any task, and the tables of corners and of keypoints."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

from foveal.base.text import write_table

OBJECTS = "objects.csv"
HEADER = ("path", "frame", "track", "label", "score", "x", "y", "width", "height", "area")
CORNERS = "corners.csv"
CORNER_COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
CORNER_HEADER = (*HEADER[:5], *CORNER_COLUMNS)
KEYPOINTS = "keypoints.csv"
KEYPOINT_HEADER = ("path", "frame", "track", "object", "label", "keypoint", "x", "y", "score", "visible")
"""`object` counts the objects of an image or a frame from 1, best first."""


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
