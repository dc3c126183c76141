"""What `predict` has written into a folder: each file with its digest and input, and the rows of the tables."""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foveal.base.errors import RunFailed, UsageError
from foveal.base.files import as_json, require_version
from foveal.base.folders import PREDICTIONS_RECORD

FORMAT = 3
_SCHEMA = f"""
BEGIN;
CREATE TABLE files (name BLOB, digest TEXT, input TEXT, number INTEGER, PRIMARY KEY (name, digest));
CREATE TABLE rows (
    table_name TEXT, input TEXT, frame INTEGER, legend TEXT, position INTEGER, stamp TEXT, is_published INTEGER,
    content TEXT, UNIQUE (input, table_name, frame)
);
CREATE TABLE place (folder BLOB);
CREATE TABLE working (rank INTEGER PRIMARY KEY);
CREATE TABLE shares (processes INTEGER, input TEXT, rank INTEGER, PRIMARY KEY (processes, input));
CREATE INDEX rows_in_order ON rows (table_name, position, frame);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_LONGEST_WAIT = 3600.0
"""The seconds that a process waits for its turn, in which another may be writing tables of millions of rows."""


@dataclass
class Written:
    """A file that `predict` wrote."""

    input: str
    number: int
    """Which of the inputs with one stem it is for: 2 for `0-2.png`, and 1 for `0.png`."""
    digests: set[str] = field(default_factory=set)
    """There are two while the file is being replaced, so that a kill leaves it known either way."""


class Record:
    """It is used within a `turn`. Changes last from a commit on. Files are named by their path within the folder."""

    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self.files: dict[str, Written] = {}

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep the other processes of the command waiting, also across commits. It commits if the block succeeds."""
        self._database.execute("BEGIN EXCLUSIVE")
        self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
        try:
            with self._database:
                yield
        finally:
            self._database.execute("PRAGMA locking_mode = NORMAL")
            self._database.execute("PRAGMA user_version").fetchall()  # the lock is let go at the next read

    def load(self) -> None:
        if not _has_schema(self._folder / PREDICTIONS_RECORD, self._database):
            self._database.executescript(_SCHEMA)
        self._follow(self._folder.resolve())
        self._note(self._database.execute("SELECT * FROM files"))

    def reload(self, name: str) -> None:
        """Look up a file that another process of the command may have written."""
        self.files.pop(name, None)
        self._note(self._database.execute("SELECT * FROM files WHERE name = ?", (os.fsencode(name),)))

    def _note(self, entries: sqlite3.Cursor) -> None:
        for name, digest, input, number in entries:
            self.files.setdefault(os.fsdecode(name), Written(input, number)).digests.add(digest)

    def share(self, inputs: Sequence[str], rank: int, processes: int) -> set[str]:
        """The inputs that fall to a rank. They are dealt out in turn, and the first process to list one decides.

        Each process lists the inputs for itself, so in a folder that grows their positions may differ.
        """
        dealt = ((processes, input, at % processes) for at, input in enumerate(inputs))
        self._database.executemany("INSERT OR IGNORE INTO shares VALUES (?, ?, ?)", dealt)
        query = "SELECT input FROM shares WHERE processes = ? AND rank = ?"
        return {input for (input,) in self._database.execute(query, (processes, rank))}

    def join(self, rank: int) -> None:
        self._database.execute("REPLACE INTO working VALUES (?)", (rank,))

    def leave(self, rank: int, processes: int) -> bool:
        """Returns whether no other process is at work. A killed one counts until its rank has run again."""
        self._database.execute("DELETE FROM working WHERE rank = ? OR rank >= ?", (rank, processes))
        return not self._database.execute("SELECT 1 FROM working").fetchall()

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
        """Note that a file is about to be written. Commit before it is."""
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", (os.fsencode(name), digest, input, number))
        self.files.setdefault(name, Written(input, number)).digests.add(digest)
        self._unstamp(input)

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
            self._unstamp(written.input)

    def _unstamp(self, input: str) -> None:
        self._database.execute("UPDATE rows SET stamp = NULL WHERE input = ? AND stamp IS NOT NULL", (input,))

    def put_rows(
        self, table: str, input: str, legend: str, position: int, stamp: str | None, rows: Iterable[str]
    ) -> None:
        """Replace an input's rows, which are JSON: one for an image, and one for each frame of a video.

        The `stamp` says what they and the input's files were made from, if they are whole.
        """
        self._database.execute("DELETE FROM rows WHERE input = ? AND table_name = ?", (input, table))
        values = ((table, input, frame, legend, position, stamp, row) for frame, row in enumerate(rows))
        self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, FALSE, ?)", values)

    def stamp(self, table: str, input: str) -> str | None:
        query = "SELECT stamp FROM rows WHERE input = ? AND table_name = ? AND frame = 0"
        return (self._database.execute(query, (input, table)).fetchone() or [None])[0]

    def first_position(self, table: str) -> int:
        return (
            self._database.execute("SELECT min(position) FROM rows WHERE table_name = ?", (table,)).fetchone()[0] or 0
        )

    def move_rows(self, table: str, positions: Iterable[tuple[str, int]]) -> None:
        """Give each input's rows their position, whichever command or process made them."""
        query = "UPDATE rows SET position = :at WHERE input = :input AND table_name = :table AND position != :at"
        self._database.executemany(query, ({"table": table, "input": input, "at": at} for input, at in positions))

    def rows(self, table: str) -> Iterator[Any]:
        query = "SELECT content FROM rows WHERE table_name = ? ORDER BY position, frame"
        return (json.loads(content) for (content,) in self._database.execute(query, (table,)))

    def legends(self, table: str) -> dict[str, str]:
        """The legend of each input's row."""
        return dict(self._database.execute("SELECT input, legend FROM rows WHERE table_name = ?", (table,)))

    def mark_published(self, table: str) -> None:
        """Note that the table's files hold all its rows."""
        self._database.execute("UPDATE rows SET is_published = TRUE WHERE table_name = ? AND NOT is_published", [table])

    def drop_rows(self, table: str, published_only: bool = False) -> None:
        self._database.execute("DELETE FROM rows WHERE table_name = ? AND is_published >= ?", (table, published_only))


@contextlib.contextmanager
def recording(folder: Path, is_shared: bool) -> Iterator[Record]:
    """The record of a folder that the caller has locked. A new one that stays empty and unshared is removed again."""
    path = folder / PREDICTIONS_RECORD
    is_new = not path.exists() and not is_shared
    try:
        with _connected(path) as database:
            try:
                yield Record(database, folder)
            finally:
                if is_new and _version(path, database):
                    is_new = not database.execute("SELECT 1 FROM files UNION ALL SELECT 1 FROM rows").fetchone()
    finally:
        if is_new:
            path.unlink(missing_ok=True)


def is_recorded(folder: Path, name: str) -> bool:
    """Whether the folder has a record that lists the file `name`."""
    if not (path := folder / PREDICTIONS_RECORD).exists():
        return False
    with _connected(path) as database:
        query = "SELECT 1 FROM files WHERE name = ?"
        return bool(_version(path, database)) and bool(database.execute(query, (os.fsencode(name),)).fetchone())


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
        with contextlib.closing(sqlite3.connect(path, _LONGEST_WAIT)) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise RunFailed(f"{path} cannot be used: {error}. Make room on its disk, or pass another --out.") from error
    except sqlite3.DatabaseError as error:
        raise UsageError(f"{path} is damaged: {error}. Restore it from a copy, or pass another --out.") from error


def _version(path: Path, database: sqlite3.Connection) -> int:
    """It is 0 for a record that is still empty."""
    version = database.execute("PRAGMA user_version").fetchone()[0]
    require_version(path, version, FORMAT)
    return version


def _has_schema(path: Path, database: sqlite3.Connection) -> bool:
    version = _version(path, database)
    if 0 < version < FORMAT:
        raise UsageError(f"{path} has format version {version}, which cannot be added to. Pass another --out.")
    return version > 0
