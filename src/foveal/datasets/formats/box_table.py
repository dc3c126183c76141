"""A CSV file with a row for each box. Its headings say how the four numbers are meant."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.folders import IMAGE_SUFFIXES
from foveal.base.grouping import grouped
from foveal.base.text import Row, Table, read_table
from foveal.datasets.conventions import Convention, Layout, Unit, are_fractions
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.parsing import cells, drawn, layout
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import mentions, stated_size
from foveal.datasets.parsing.drawn import Drawing, Shape, points, reading_box
from foveal.datasets.parsing.label_columns import column_named
from foveal.datasets.parsing.source import Source
from foveal.labels.masks import Size

SUFFIXES = {".csv", ".tsv"}


def _of_box(names: str) -> tuple[str, ...]:
    return tuple(prefix + name for prefix in ("bbox", "box", "") for name in names.split())


# The headings that a column may have, the surest first.
_HEADINGS = {
    "path": "path filepath imagepath imgpath filename file imagefile imagename imgname image img imageid imgid id",
    "label": "label labelname classname class categoryname category labels classes type name classid categoryid target",
    "split": "split subset partition set",
    "score": "score confidence conf",
    "crowd": "iscrowd crowd isgroupof difficult",
    "image width": "imagewidth imgwidth imagew imgw width",
    "image height": "imageheight imgheight imageh imgh height",
}
_BOX_HEADINGS = {
    "left": _of_box("xmin minx left xtl xleft startx xstart x"),
    "top": _of_box("ymin miny top ytl ytop starty ystart y"),
    "right": _of_box("xmax maxx right xbr xright endx xend"),
    "bottom": _of_box("ymax maxy bottom ybr ybottom endy yend"),
    "centre x": _of_box("xcenter xcentre centerx centrex cx xc"),
    "centre y": _of_box("ycenter ycentre centery centrey cy yc"),
    "width": _of_box("w width"),
    "height": _of_box("h height"),
    "list": ("bbox", "box", "boundingbox"),
} | {name: _of_box(name) for name in ("x0", "y0", "x1", "y1", "x2", "y2", "x3")}
_ALL_HEADINGS = {column: tuple(names.split()) for column, names in _HEADINGS.items()} | _BOX_HEADINGS
# The first of these whose columns a table has is its layout.
_LAYOUTS = {
    ("left", "top", "right", "bottom"): Layout.XYXY,
    ("x0", "y0", "x1", "y1"): Layout.XYXY,
    ("x1", "y1", "x2", "y2"): Layout.XYXY,
    ("left", "top", "x2", "y2"): Layout.XYXY,
    ("centre x", "centre y", "width", "height"): Layout.CENTRED,
    ("left", "top", "width", "height"): Layout.XYWH,
    ("x0", "y0", "width", "height"): Layout.XYWH,
    ("x1", "y1", "width", "height"): Layout.XYWH,
    ("list",): Layout.XYWH,
}
_RETINANET = {"path": 0, "left": 1, "top": 2, "right": 3, "bottom": 4, "label": 5}
"""The columns of the one common table that has no header."""
_MAY_HAVE_BOXES = (
    r'(?i)x\W?_?(min|[01]\b|c)|(min|cent[er]+|\bc)\W?_?x|box|xtl|left|\bx\b|\.\w{3,4}"?[,;\t] *"?[-\d,]|\x00'
)
"""A table without any of these near its start is about something else, and is not read."""
_ROBOFLOW = "_annotations.csv"
_NUMBER = re.compile(r"-?[\d.,]+([eE][-+]?\d+)?")
_MOSTLY = 0.9
"""A table is in fractions if this share of its boxes is. The others are faults, which the check names."""


@dataclass(frozen=True)
class _Table:
    content: Table
    columns: dict[str, int]
    box_columns: tuple[str, ...]

    def cell(self, row: Row, column: str) -> str:
        """The text in a column. It is empty where a data frame has written that a value is missing."""
        text = row.cell(self.columns.get(column))
        return cells.label_in(text) if column == "label" else cells.value_in(text)

    def box_cells(self, row: Row) -> list[str]:
        texts = [self.cell(row, column) for column in self.box_columns]
        return re.findall(r"[^\s,;()\[\]]+", texts[0]) if len(texts) == 1 else texts


def find(source: Source) -> list[Path]:
    return [path for path in source.label_files(SUFFIXES) if mentions(path, _MAY_HAVE_BOXES) and _read_table(path)]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    written = [each for path in paths if (table := _read_table(path)) for each in _drawings(source, path, table)]
    drawings = drawn.narrowed(source, written)
    cells.report_doubts(drawn.labels_in(drawings), source.findings)
    pairs = drawn.pair_with_images(source, drawings)
    # Roboflow exports only labelled images, and gives those that show nothing no row.
    complete = {path.parent: path for path in paths if path.name == _ROBOFLOW}
    listed = {each.path.parent / each.image_name for each in written} | {photo for photo, _ in pairs}
    unlisted = [photo for photo in source.images if photo.parent in complete and photo not in listed]
    source.warn(f"Images with no row in {_ROBOFLOW} are taken to have no object, as Roboflow means it", *unlisted)
    pairs += [(photo, Drawing(complete[photo.parent], [])) for photo in unlisted]
    return drawn.labelled_set(source, "csv", pairs, drawn.numbered(drawn.labels_in(drawings)))


def _is_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES


def _read_table(path: Path) -> _Table | None:
    """The table in a file, if it has columns of images and of boxes. A third corner makes a polygon of a box."""
    table = read_table(path, _ALL_HEADINGS, (), is_data=_is_image)
    columns = table.columns if table.header else _RETINANET if _is_retinanet(path, table.rows) else {}
    # Whatever the headings say, a column of image files names the images.
    files = [at for row in table.rows[:1] for at, cell in enumerate(row.cells) if _is_image(cell)]
    if files and columns.get("path") not in files:
        columns = {column: at for column, at in columns.items() if at != files[0]} | {"path": files[0]}
    box_columns = next((each for each in _LAYOUTS if columns.keys() >= {"path", *each}), None)
    return _Table(table, columns, box_columns) if box_columns and "x3" not in columns else None


def _is_retinanet(path: Path, rows: list[Row]) -> bool:
    """Whether rows have an image, four numbers and a class. Of five numbers, only Roboflow's say which is the class."""
    if path.name == _ROBOFLOW:
        return all(len(row.cells) == len(_RETINANET) for row in rows[:1])
    filled = [row for row in rows if _is_image(row.cell(0)) and any(row.cells[1:])]
    numeric = ([bool(_NUMBER.fullmatch(cell)) for cell in row.cells[1:6]] for row in filled if not row.cell(6))
    return sum(each == [True] * 4 + [False] for each in numeric) > len(filled) / 2


def _drawings(source: Source, path: Path, table: _Table) -> list[Drawing]:
    convention = Convention(_LAYOUTS[table.box_columns])
    if asked := source.options.label_column:
        if len(asked) > 1:
            raise UsageError(f"--label-column names one column of a table of boxes, and not {len(asked)}.")
        table = replace(table, columns=table.columns | {"label": column_named(path, table.content, asked[0])})
    elif "label" not in table.columns:
        source.note(
            f'{source.name(path)} has no column of labels, so its boxes are of one class, "object". '
            "If a column has their classes, head it `label` or name it with --label-column."
        )
    restored = cells.id_restorer(source.images)
    number = cells.number_reader(cell for row in table.content.rows for cell in table.box_cells(row))
    drawings = []
    for (name, split), rows in grouped(
        table.content.rows, lambda row: (restored(table.cell(row, "path")), table.cell(row, "split"))
    ).items():
        shapes, size = [], None
        for row in rows:
            if not name or any(table.box_cells(row)):  # a row with no box names an image that shows nothing
                shapes.append(shape := Shape(where=f"{source.name(path)}: line {row.line}"))
                with reading_box(source, shape.where):
                    size = _read_row(shape, table, row, convention, number) or size
        drawings.append(Drawing(path, shapes, size, name, layout.split_in(split) or source.split_of_labels(path)))

    boxes = np.array([shape.box.ravel() for each in drawings for shape in each.shapes if shape.box is not None])
    is_relative = len(boxes) > 0 and bool(are_fractions(boxes).mean() > _MOSTLY)
    convention = replace(convention, unit=Unit.FRACTIONS if is_relative else Unit.PIXELS)
    source.note(f"The boxes of a table are read as {convention}.")
    return [replace(each, relative=is_relative, convention=convention) for each in drawings]


def _read_row(
    shape: Shape, table: _Table, row: Row, convention: Convention, number: Callable[[str], float]
) -> Size | None:
    """Fill in `shape`, and return the size that the row gives for its image."""
    if not table.cell(row, "path"):
        raise ValueError("it names no image")
    if len(numbers := table.box_cells(row)) != 4:
        raise ValueError("its box is not four numbers")
    box = points(convention.corners(np.array(list(map(number, numbers)))))
    size = None
    if table.columns.get("image width") not in [table.columns[column] for column in table.box_columns]:
        stated = np.array([number(table.cell(row, column) or "0") for column in ("image width", "image height")])
        # Beside the corners of a box, `width` and `height` may be its own, perhaps with both ends counted.
        is_of_box = np.allclose(stated, box[1] - box[0], rtol=0, atol=1)
        size = None if is_of_box else stated_size(*stated)
    shape.label = class_name(table.cell(row, "label")) if "label" in table.columns else "object"
    shape.crowd = table.cell(row, "crowd").casefold() in ("1", "1.0", "true", "yes")
    shape.score = number(score) if (score := table.cell(row, "score")) else None
    shape.box = box
    return size
