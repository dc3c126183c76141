"""The annotator's labels: one SQLite file, in which a change is on the disk before its call returns."""

import contextlib
import json
import os
import sqlite3
import threading
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shapely

from foveal.errors import UsageError
from foveal.files import require_version

FILE = "labels.sqlite"
FORMAT = 1
_APPLICATION = 0x666F766C  # "fovl"
_TABLES = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE classes (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, colour TEXT NOT NULL)",
    "CREATE TABLE sheets (image TEXT PRIMARY KEY, revision INTEGER NOT NULL, done INTEGER NOT NULL,"
    " width INTEGER NOT NULL, height INTEGER NOT NULL, accepted INTEGER NOT NULL, pending INTEGER NOT NULL,"
    " objects TEXT NOT NULL)",
    "CREATE TABLE lessons (number INTEGER PRIMARY KEY AUTOINCREMENT, image TEXT NOT NULL, object TEXT NOT NULL,"
    " source TEXT, first_iou REAL, edits INTEGER, UNIQUE (image, object))",
)


@dataclass(frozen=True)
class Sheet:
    """The labels of one image."""

    objects: list[dict[str, Any]] = field(default_factory=list)
    """Each has `id`, `class`, `parts` and `accepted`; docs/annotate.md lists the other keys."""
    done: bool = False
    size: tuple[int, int] = (0, 0)
    revision: int = 0
    """How often it has been saved."""


@dataclass(frozen=True)
class Lesson:
    """An accepted object. A change to its shape makes it a new lesson, with a higher number."""

    number: int
    image: str
    object: str
    source: str | None
    first_iou: float | None
    edits: int | None


class Outdated(Exception):
    """The sheet was saved by someone else since the revision that a change was made on."""

    def __init__(self, current: Sheet) -> None:
        self.current = current


def is_store(path: Path) -> bool:
    return path.name == FILE and path.is_file()


class Store:
    """Safe to share between threads, and between processes that each open it."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        """With `images`, a file that does not exist is made for that folder."""
        self.path, self._lock = path, threading.RLock()
        try:
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            # EXTRA also syncs the folder once the journal is gone, which is the moment of the commit.
            self._db.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
            if images and not self._rows("SELECT 1 FROM sqlite_master"):
                self._create(images)
            is_ours = self._rows("PRAGMA application_id") == [(_APPLICATION,)]
            require_version(path, self._rows("PRAGMA user_version")[0][0] if is_ours else None, FORMAT)
        except sqlite3.Error as error:
            raise UsageError(f"{path} cannot be opened: {error}. If it is damaged, restore it from a copy.") from error

    def _create(self, images: Path) -> None:
        with self.transaction():
            for statement in (*_TABLES, f"PRAGMA application_id = {_APPLICATION}", f"PRAGMA user_version = {FORMAT}"):
                self._db.execute(statement)
            self.set("id", uuid.uuid4().hex)
            self.point_at(images)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the block's changes are kept, or none. Blocks may nest."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield

    def _rows(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()

    def get(self, name: str, default: Any = None) -> Any:
        rows = self._rows("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def set(self, name: str, value: Any) -> None:
        self._rows("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def point_at(self, images: Path) -> None:
        ways = [str(images)]
        if images.drive == self.path.drive:  # so that both can be moved together
            ways.insert(0, Path(os.path.relpath(images.resolve(), self.path.parent.resolve())).as_posix())
        self.set("images", ways)

    @property
    def images(self) -> Path:
        """The folder that the names of images are below."""
        ways = [Path(os.path.normpath(self.path.parent.resolve() / way)) for way in self.get("images")]
        return next((way for way in ways if way.is_dir()), ways[-1])

    def classes(self) -> list[dict[str, Any]]:
        rows = self._rows("SELECT id, name, colour FROM classes ORDER BY id")
        return [{"id": number, "name": name, "colour": colour} for number, name, colour in rows]

    def put_class(self, number: int | None, name: str, colour: str) -> None:
        """Change the class `number`, or add one."""
        with self.transaction():
            if self._rows("SELECT 1 FROM classes WHERE name = ? AND id IS NOT ?", name, number):
                raise UsageError(f"There is already a class named {name}.")
            self._rows("INSERT OR REPLACE INTO classes VALUES (?, ?, ?)", number, name, colour)

    def remove_class(self, number: int) -> None:
        with self.transaction():
            in_use = "SELECT image FROM sheets, json_each(objects) WHERE json_extract(value, '$.class') = ? LIMIT 1"
            if rows := self._rows(in_use, number):
                raise UsageError(f"That class has objects, as in {rows[0][0]}. Relabel or delete them first.")
            if len(self.classes()) == 1:
                raise UsageError("The last class cannot be removed. Rename it.")
            self._rows("DELETE FROM classes WHERE id = ?", number)

    def sheet(self, image: str) -> Sheet:
        return self._sheets("image = ?", image).get(image, Sheet())

    def sheets(self, only_done: bool) -> dict[str, Sheet]:
        return self._sheets("done" if only_done else "done OR accepted")

    def _sheets(self, condition: str, *values: object) -> dict[str, Sheet]:
        columns = "image, objects, done, width, height, revision"
        rows = self._rows(f"SELECT {columns} FROM sheets WHERE {condition} ORDER BY image", *values)
        return {row[0]: Sheet(json.loads(row[1]), bool(row[2]), row[3:5], row[5]) for row in rows}

    def marks(self) -> dict[str, dict[str, int]]:
        """For each image that has a sheet, whether it is done, and how many objects are accepted and pending."""
        rows = self._rows("SELECT image, done, accepted, pending FROM sheets")
        return {image: {"done": bool(done), "accepted": yes, "pending": no} for image, done, yes, no in rows}

    def save(self, image: str, sheet: Sheet) -> int:
        """Replace the revision that `sheet` names, and return the new one."""
        with self.transaction():
            if (old := self.sheet(image)).revision != sheet.revision:
                raise Outdated(old)
            accepted = sum(each["accepted"] for each in sheet.objects)
            row = (image, old.revision + 1, sheet.done, *sheet.size, accepted, len(sheet.objects) - accepted)
            self._rows("INSERT OR REPLACE INTO sheets VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row, json.dumps(sheet.objects))
            self._update_lessons(image, old.objects, sheet.objects)
        return old.revision + 1

    def _update_lessons(self, image: str, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
        def teaching(objects: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
            return {each["id"]: each for each in objects if each["accepted"] and not each.get("crowd")}

        old, new = teaching(before), teaching(after)
        same = {name for name in old.keys() & new.keys() if old[name]["parts"] == new[name]["parts"]}
        for name in old.keys() - same:
            self._rows("DELETE FROM lessons WHERE image = ? AND object = ?", image, name)
        for name, each in new.items():
            if name not in same:
                facts = each.get("source"), _first_iou(each), each.get("edits")
                self._rows("INSERT INTO lessons VALUES (NULL, ?, ?, ?, ?, ?)", image, name, *facts)

    def lessons(self, most: int) -> list[Lesson]:
        """The newest, oldest first."""
        return [
            Lesson(*row) for row in reversed(self._rows("SELECT * FROM lessons ORDER BY number DESC LIMIT ?", most))
        ]


def _first_iou(item: dict[str, Any]) -> float | None:
    """Of the polygon that was first proposed with the object as it is now."""
    if "first" not in item:
        return None
    first, *parts = (shapely.make_valid(shapely.Polygon(ring)) for ring in (item["first"], *item["parts"]))
    final = shapely.union_all(parts)
    return first.intersection(final).area / (first.union(final).area or 1)
