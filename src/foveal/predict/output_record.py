"""What `predict` has written into a folder: each file with its digest and input, and the rows of the tables."""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foveal.base.errors import RunFailed, UsageError
from foveal.base.files import as_json, require_version
from foveal.base.folders import PREDICTIONS_RECORD

FORMAT = 2
_SCHEMA = f"""
BEGIN;
CREATE TABLE files (name BLOB, digest TEXT, input TEXT, number INTEGER, PRIMARY KEY (name, digest));
CREATE TABLE rows (
    table_name TEXT, input TEXT, legend TEXT, command INTEGER, is_published INTEGER, content TEXT,
    UNIQUE (input, table_name)
);
CREATE TABLE place (folder BLOB);
CREATE INDEX rows_in_order ON rows (table_name, command DESC);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass
class Written:
    """A file that `predict` wrote."""

    input: str
    number: int
    """Which of the inputs with one stem it is for: 2 for `0-2.png`, and 1 for `0.png`."""
    digests: set[str] = field(default_factory=set)
    """There are two while the file is being replaced, so that a kill leaves it known either way."""


class Record:
    """Changes last only from `commit` on. Files are named by their path within the folder."""

    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database = database
        self._follow(folder.resolve())
        self._command = database.execute("SELECT coalesce(max(command), 0) + 1 FROM rows").fetchone()[0]
        self.files: dict[str, Written] = {}
        for name, digest, input, number in database.execute("SELECT * FROM files"):
            self.files.setdefault(os.fsdecode(name), Written(input, number)).digests.add(digest)

    def _follow(self, folder: Path) -> None:
        """If the folder has moved, the inputs that moved with it are still the same inputs."""
        (stored,) = self._database.execute("SELECT folder FROM place").fetchone() or (b"",)
        if stored == os.fsencode(folder):
            return
        self._database.execute("REPLACE INTO place (rowid, folder) VALUES (1, ?)", (os.fsencode(folder),))

        def followed(key: str) -> str:
            *places, repeat = json.loads(key)
            return key_of([_moved(place, os.fsdecode(stored), folder) for place in places], repeat)

        self._database.create_function("followed", 1, followed)
        for table in ("files", "rows"):
            self._database.execute(f"UPDATE OR IGNORE {table} SET input = followed(input)")

    def commit(self) -> None:
        self._database.commit()

    def expect(self, name: str, digest: str, input: str, number: int = 1) -> None:
        """Note, and commit, that a file is about to be written."""
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", (os.fsencode(name), digest, input, number))
        self.files.setdefault(name, Written(input, number)).digests.add(digest)
        self.commit()

    def confirm(self, name: str, digest: str) -> None:
        """Note that an expected file is in its place."""
        self._database.execute("DELETE FROM files WHERE name = ? AND digest != ?", (os.fsencode(name), digest))
        self.files[name].digests = {digest}

    def forget(self, name: str) -> None:
        """Forget a file that is gone and the rows that name it, since its name may now go to another input."""
        if written := self.files.pop(name, None):
            self._database.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))
            values = written.input, as_json(name, ascii_only=True)
            self._database.execute("DELETE FROM rows WHERE input = ? AND instr(content, ?)", values)

    def put_row(self, table: str, input: str, legend: str, row: Any) -> None:
        values = table, input, legend, self._command, as_json(row, ascii_only=True)
        self._database.execute("REPLACE INTO rows VALUES (?, ?, ?, ?, FALSE, ?)", values)

    def rows(self, table: str) -> Iterator[Any]:
        """The newest command's rows come first, and each command's are in its own order."""
        query = "SELECT content FROM rows WHERE table_name = ? ORDER BY command DESC, rowid"
        return (json.loads(content) for (content,) in self._database.execute(query, (table,)))

    def legends(self, table: str) -> dict[str, str]:
        """The legend of each input's row."""
        return dict(self._database.execute("SELECT input, legend FROM rows WHERE table_name = ?", (table,)))

    def mark_published(self, table: str) -> None:
        """Note that the table's files hold all its rows."""
        self._database.execute("UPDATE rows SET is_published = TRUE WHERE table_name = ? AND NOT is_published", [table])

    def has_unpublished_rows(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM rows WHERE NOT is_published").fetchone())

    def drop_rows(self, table: str, published_only: bool = False) -> None:
        self._database.execute("DELETE FROM rows WHERE table_name = ? AND is_published >= ?", (table, published_only))


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[Record]:
    """The record of a folder that the caller has locked. A new one that stays empty is removed again."""
    path = folder / PREDICTIONS_RECORD
    is_new = not path.exists()
    try:
        with _connected(path) as database:
            if not _has_schema(path, database):
                database.executescript(_SCHEMA)
            try:
                yield Record(database, folder)
            finally:
                database.rollback()
                is_new = is_new and not database.execute("SELECT 1 FROM files UNION ALL SELECT 1 FROM rows").fetchone()
    finally:
        if is_new:
            path.unlink(missing_ok=True)


def is_recorded(folder: Path, name: str) -> bool:
    """Whether the folder has a record that lists the file `name`."""
    if not (path := folder / PREDICTIONS_RECORD).exists():
        return False
    with _connected(path) as database:
        query = "SELECT 1 FROM files WHERE name = ?"
        return _has_schema(path, database) and bool(database.execute(query, (os.fsencode(name),)).fetchone())


def key_of(places: Sequence[str], repeat: int) -> str:
    """What the record knows an input by: its files' absolute paths, and which mention of them in a command it is."""
    return json.dumps([*places, repeat])


def places_of(key: str) -> list[str]:
    return json.loads(key)[:-1]


def _moved(place: str, old_folder: str, folder: Path) -> str:
    """Where a file is now, if it is gone and one lies as far from `folder` as it lay from `old_folder`."""
    if os.path.lexists(place) or Path(place).anchor != Path(old_folder).anchor:
        return place
    beside = os.path.normpath(folder / os.path.relpath(place, old_folder))
    return beside if os.path.lexists(beside) else place


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextlib.contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise RunFailed(f"{path} cannot be used: {error}. Make room on its disk, or pass another --out.") from error
    except sqlite3.DatabaseError as error:
        raise UsageError(f"{path} is damaged: {error}. Restore it from a copy, or pass another --out.") from error


def _has_schema(path: Path, database: sqlite3.Connection) -> bool:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    require_version(path, version, FORMAT)
    return version > 0
