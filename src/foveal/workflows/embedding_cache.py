"""The file that keeps the features of images by their content, so that no image is embedded twice."""

import sqlite3
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError
from foveal.base.files import encoded, require_version
from foveal.base.images import page_named
from foveal.predict.output_folder import state_of

FORMAT = 1
_APPLICATION = 0x666F7665  # "fove"
_SET_UP = f"""
    BEGIN IMMEDIATE;
    PRAGMA application_id = {_APPLICATION};
    CREATE TABLE IF NOT EXISTS entries (
        embedder TEXT, digest TEXT, thumbnail BLOB, features BLOB, PRIMARY KEY (embedder, digest)
    );
    CREATE TABLE IF NOT EXISTS files (state TEXT PRIMARY KEY, digest TEXT);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


@dataclass(frozen=True)
class Entry:
    digest: str
    thumbnail: bytes
    features: np.ndarray
    """[D] in half precision."""


class EmbeddingCache:
    """The entries of one `embedder`, which is any text that changes with the features. Threads may share it."""

    def __init__(self, path: Path, embedder: str) -> None:
        self._path = path
        self._embedder = short_digest(encoded(embedder))
        self._lock = threading.Lock()
        self._new_files: list[tuple[str, str]] = []

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        foreign = UsageError(f"{self._path} is not foveal's cache of embeddings, or it is damaged. Move it away.")
        try:
            self._db = sqlite3.connect(self._path, timeout=30, check_same_thread=False)
            application, version, tables = (
                self._db.execute(query).fetchone()[0]
                for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
            )
            if tables and application != _APPLICATION:
                raise foreign
            require_version(self._path, version, FORMAT)
            self._db.executescript(_SET_UP)
        except sqlite3.OperationalError as error:
            raise UsageError(f"{self._path} cannot be opened: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise foreign from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.put([])
        self._db.close()
        if isinstance(error, sqlite3.Error):
            raise UsageError(
                f"{self._path} cannot be used: {error}. It is only a cache, and may be deleted."
            ) from error

    def of_file(self, path: Path) -> Entry | None:
        """The entry of a file that has not changed since `put_file`, found without reading the file."""
        state = file_key(path)
        return self._entry("(SELECT digest FROM files WHERE state = ?)", state) if state else None

    def of_digest(self, digest: str) -> Entry | None:
        return self._entry("?", digest)

    def _entry(self, digest: str, value: Any) -> Entry | None:
        query = f"SELECT digest, thumbnail, features FROM entries WHERE embedder = ? AND digest = {digest}"
        with self._lock:
            row = self._db.execute(query, (self._embedder, value)).fetchone()
        return row and Entry(row[0], row[1], np.frombuffer(row[2], "<f2"))

    def put_file(self, path: Path, digest: str) -> None:
        """Note a file's digest. It is stored with the next entries."""
        if state := file_key(path):
            with self._lock:
                self._new_files.append((state, digest))

    def put(self, entries: Iterable[Entry]) -> None:
        rows = [
            (self._embedder, each.digest, each.thumbnail, each.features.astype("<f2").tobytes()) for each in entries
        ]
        with self._lock, self._db:
            self._db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)
            self._db.executemany("INSERT OR REPLACE INTO files VALUES (?, ?)", self._new_files)
            self._new_files = []


def file_key(path: Path) -> str | None:
    """Text that changes whenever the file does, or None if it is gone, which reading it will say."""
    if not (path.is_file() or page_named(path)):
        return None
    return short_digest(encoded(" ".join(map(str, [path.absolute(), *state_of(path)]))))
