"""A CSV file of image paths and labels."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from foveal.base import tables
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.folders import IMAGE_SUFFIXES, PREDICTIONS_MARK, FileFinder, find_images, path_parts, shared_folders
from foveal.base.tables import Row, Table, heading_key
from foveal.datasets.splits import split_named

TABLE_SUFFIXES = (".csv", ".tsv")
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "imageid", "name", "id"),
    "label": ("label", "labelname", "classname", "class", "category", "categoryname", "target", "labels", "classid"),
    "split": ("split", "subset", "partition", "isvalid", "isval"),
}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # as fastai's tables have it
_ROWS_TO_TELL_BY = 30
_MISSING = ("", "NaN", "nan", "NA", "N/A", "#N/A", "NULL", "null")


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    label: str
    split: str | None


def read_table(table: Path, findings: Findings, needs_labels: bool = True) -> list[Entry]:
    """The image, the label and the split of each row. Unless it `needs_labels`, a table may have none."""
    content = tables.read_table(table, _HEADINGS, {"label"}, is_data=_is_image_name)
    header = content.header
    if not (columns := _columns(content)):
        if not needs_labels:
            return []
        raise UsageError(
            f"{table}: it is not clear which column has the paths and which the labels. "
            "Give it a header with columns named path and label (and split, if you have splits)."
        )
    has_valid_flags = "split" in content.columns and heading_key(header[columns["split"]]).startswith("isval")
    finder = functools.cache(lambda: FileFinder(find_images(table.parent)))
    entries, incomplete = [], []
    for row in content.rows:
        path, label, split = (row.cell(columns.get(name)) for name in ("path", "label", "split"))
        if "\n" in path + label:
            raise UsageError(f"{table}, line {row.line}: a path or label runs over several lines. Close its quote.")
        if header and any(row.cells[len(header) :]):
            raise UsageError(
                f"{table}, line {row.line}: it has more cells than the header. Quote text that holds the delimiter."
            )
        split = _IS_VALID.get(split.lower(), split) if has_valid_flags else split
        if not path or label in _MISSING:
            incomplete.append(row.line)
        elif split and not split_named(split):
            raise UsageError(f"{table}, line {row.line}: the split {split!r} is not train, val or test.")
        else:
            found = _image_of(table, path.replace("\\", "/"), finder)
            name = found.relative_to(table.parent) if found.is_relative_to(table.parent) else found
            entries.append(Entry(found, name.as_posix(), re.sub(r"^(-?\d+)\.0$", r"\1", label), split_named(split)))
    places = [f"the {name}s are in column {repr(header[at]) if header else at + 1}" for name, at in columns.items()]
    findings.notes.append(f"In {table}, {', '.join(places)}.")
    if incomplete:
        findings.warnings.append(
            f"{table}: skipped {counted(len(incomplete), 'row')} without a path or a label, at line {some(incomplete)}."
        )
    if needs_labels and not entries:
        raise UsageError(f"{table} has no row with both a path and a label.")
    return entries


def _columns(table: Table) -> dict[str, int]:
    """Where the paths, the labels and any splits are: by the header, or else by what the columns hold."""
    with_images = next(filter(None, map(_image_columns, table.rows[:_ROWS_TO_TELL_BY])), [])
    path = table.columns.get("path")
    if with_images and path not in with_images:
        path = with_images[0]
    label = table.columns.get("label")
    split = table.columns["split"] if "split" in table.columns else _split_column(table.rows, {path, label})
    if label in (None, path):
        labels = {column for row in table.rows for column, cell in enumerate(row.cells) if cell} - {path, split}
    else:
        keys = list(map(heading_key, table.header))
        labels = {column for column, key in enumerate(keys) if key == keys[table.columns["label"]]}
    if path is None or len(labels) != 1:
        return {}
    return {"path": path, "label": labels.pop()} | ({} if split is None else {"split": split})


def _image_columns(row: Row) -> list[int]:
    return [column for column, cell in enumerate(row.cells) if _is_image_name(cell)]


def _split_column(rows: list[Row], taken: set[int | None]) -> int | None:
    """The column, whatever its heading, that holds nothing but the names of splits."""
    for column in range(max((len(row.cells) for row in rows), default=0)):
        values = {row.cell(column) for row in rows} - {""}
        if column not in taken and values and all(map(split_named, values)):
            return column
    return None


def _is_image_name(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES


def _image_of(table: Path, listed: str, finder: Callable[[], FileFinder]) -> Path:
    """A listed image: by its path from the table's folder, or else by the end of a path below that folder."""
    direct = table.parent / listed
    if direct.is_file():
        return direct
    parts = path_parts(listed)

    def fits(path: Path) -> bool:
        """One path must be the end of the other: a bare name in the table, or a path from another machine."""
        return shared_folders(path, parts) >= min(len(parts), len(path.relative_to(table.parent).parts)) - 1

    def is_in_split(path: Path) -> tuple[bool]:
        return (split_named(path.parent.name) == split_named(table.stem) is not None,)

    matches = _from_where_predict_ran(table, listed) or finder().find(listed, fits, is_in_split)
    if len(matches) > 1:
        raise UsageError(f"{table}: {listed} could be any of {some(matches)}. Give its whole path.")
    return matches[0] if matches else direct


def _from_where_predict_ran(table: Path, listed: str) -> list[Path]:
    """Predictions of format 1 have paths from a working folder: this one, or one above the table."""
    if not (table.parent / PREDICTIONS_MARK).exists():
        return []
    starts = [Path.cwd(), *table.resolve().parents]
    return sorted({(start / listed).resolve() for start in starts if (start / listed).is_file()})
