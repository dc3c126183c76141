"""The list that `foveal audit` wrote, as a queue to review."""

import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.schemas import Json, Review, RouteRow, Schema
from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError, some
from foveal.base.files import read_json
from foveal.base.folders import FileFinder, folded, path_parts
from foveal.base.text import Row, read_table
from foveal.datasets.store import KINDS, Store
from foveal.labels.labels import JOINER
from foveal.report.reporter import Reporter

_FILE = "suspects.csv"
_AUDIT = "audit.json"
_AUDIT_FORMAT = 1
_BOX = ("x", "y", "width", "height")
_COLUMNS = ("path", "reason", "label", "suggestion", "score", *_BOX)
_NEAR_COPY = "near copy"
_NUMBER = re.compile(r"(?ai)-?\d{1,9}([.,]\d*)?(e[-+]?\d\d?)?")
_MOST_BYTES = 64 << 20
"""It holds several rows for each of 100,000 images."""


class Suspect(NamedTuple):
    name: str
    reason: str
    label: str
    suggestion: str
    """Class names, or for a near copy the other image's name."""
    score: float | None
    box: list[float] | None


class SuspectList:
    """The rows of an audit's file, under the names that their images have in `photos`."""

    def __init__(self, given: Path, photos: ImageFolder, reporter: Reporter) -> None:
        self.path = given / _FILE if given.is_dir() else given
        self._names = {photos.root.resolve() / name: name for name in photos.names}
        self._names |= {photos.root / name: name for name in photos.names}
        self._finder = FileFinder([photos.root / name for name in photos.names])
        rows = [self._suspect(cells, line) for line, cells in self._read()]
        self.rows = [row._replace(name=name) for row in rows if (name := self._name_of(row.name))]
        if others := [row.name for row in rows if not self._name_of(row.name)]:
            if not self.rows:
                raise UsageError(
                    f"{self.path} names other images than {photos.root} has: {some(others, 3)}. "
                    "Pass foveal annotate the data that was audited."
                )
            reporter.warn(f"Suspects that are not in {photos.root} are skipped: {some(dict.fromkeys(others))}.")
        self.digest = short_digest(json.dumps(self.rows).encode())
        """It stays the same when the file or the data is moved."""

    @property
    def task(self) -> str | None:
        """The task that was audited, if the audit's record is still beside its list."""
        record = self.path.with_name(_AUDIT)
        task = read_json(record, _AUDIT_FORMAT).get("task") if record.is_file() else None
        return task if isinstance(task, str) and task in KINDS else None

    def _read(self) -> list[tuple[int, dict[str, str]]]:
        if self.path.is_file() and self.path.stat().st_size > _MOST_BYTES:
            raise UsageError(f"{self.path} has over {_MOST_BYTES >> 20} MB, which is the limit. Keep its first rows.")
        table = read_table(self.path, {name: [name] for name in _COLUMNS}, _COLUMNS[:2])
        if not table.header:
            raise UsageError(f"{self.path} has no columns path and reason. Pass the {_FILE} that foveal audit wrote.")

        def cells_of(row: Row) -> dict[str, str]:
            if any(row.cells[len(table.header) :]) or any("\n" in cell for cell in row.cells):
                raise UsageError(f"{self.path}, line {row.line}: its cells do not fit the header. Mend its quotes.")
            return {name: row.cell(table.columns.get(name)) for name in _COLUMNS}

        return [(row.line, cells_of(row)) for row in table.rows]

    def _suspect(self, cells: dict[str, str], line: int) -> Suspect:
        def number(column: str) -> float:
            if not _NUMBER.fullmatch(cells[column]):
                raise UsageError(f"{self.path}, line {line}: its {column} is {cells[column]!r}. Make that a number.")
            return float(cells[column].replace(",", "."))

        reason = cells["reason"].lower()
        suggestion = cells["suggestion"]
        if reason == _NEAR_COPY:
            suggestion = self._name_of(suggestion) or ""
        box = list(map(number, _BOX)) if any(cells[column] for column in _BOX) else None
        return Suspect(
            cells["path"], reason, cells["label"], suggestion, number("score") if cells["score"] else None, box
        )

    def _name_of(self, written: str) -> str | None:
        """An image by its path. If the data was moved since, the path must still end in the image's whole name."""
        if name := self._names.get(Path(os.path.normpath(written))):
            return name
        ending = f"/{folded('/'.join(path_parts(written)))}"
        found = self._finder.find(written, lambda path: ending.endswith(f"/{folded(self._names[path])}"))
        return self._names[found[0]] if len(found) == 1 else None


@dataclass(frozen=True)
class Reviewing:
    """The routes of the queue. Without a list, it is empty."""

    store: Store
    suspects: SuspectList | None = None

    @property
    def rows(self) -> list[Suspect]:
        return self.suspects.rows if self.suspects else []

    def routes(self) -> list[RouteRow]:
        return [("GET", "/api/suspects", self.listing), ("PUT", "/api/suspects", self.mark)]

    def listing(self, _: Schema) -> Json:
        reviewed = self.store.reviewed(self.suspects.digest) if self.suspects else ()
        renamed = functools.cache(self._renamed)
        answers = []
        for at, row in enumerate(self.rows):
            suggestion = row.suggestion if row.reason == _NEAR_COPY else renamed(row.suggestion)
            fields = {"label": renamed(row.label), "suggestion": suggestion, "reviewed": at in reviewed}
            answers.append(row._asdict() | fields)
        return {"suspects": answers}

    def _renamed(self, joined: str) -> str:
        """Class names as they are now."""
        names = {each["id"]: each["name"] for each in self.store.classes()}
        known = {name: self.store.classes_once_named(name) for name in joined.split(JOINER)}
        return JOINER.join(names.get(ids[0], name) if ids else name for name, ids in known.items())

    def mark(self, request: Review) -> Json:
        """Mark one row of an image, or all of them."""
        rows = [at for at, row in enumerate(self.rows) if row.name == request.name and request.row in (None, at)]
        if not self.suspects or not rows:
            where = "" if request.row is None else f" at row {request.row}"
            raise UsageError(f"{request.name} is not among the suspects{where}.")
        self.store.put_reviewed(self.suspects.digest, rows, request.reviewed)
        return {}
