"""A file that only grows, and that a resumed run cuts back to its checkpoint."""

import os
from pathlib import Path


class Journal:
    def __init__(self, path: Path, keep: int | None) -> None:
        """Keep the first `keep` bytes that the file has, or all of them if that is None."""
        self.path = path
        self._pending: list[bytes] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if keep is not None and keep < path.stat().st_size:
            os.truncate(path, keep)

    def append(self, entry: bytes) -> None:
        self._pending.append(entry)

    def flush(self, to_disk: bool = False) -> int:
        """Write what was appended, and return the file's length."""
        entries, self._pending = b"".join(self._pending), []
        try:
            with self.path.open("ab") as file:
                file.write(entries)
                file.flush()
                if to_disk:
                    os.fsync(file.fileno())
                return file.tell()
        except OSError as error:
            error.filename = str(self.path)
            raise
