"""Writing files so that neither a crash nor a second process leaves a part of one."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from foveal.base.errors import UsageError

PARTIAL_SUFFIX = ".partial"
_PARTIAL_PREFIX = ".foveal-"
# What network, FUSE and virtual machines' file systems answer to a call that they do not have.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_MOST_PARTS = 1 << 20
_held: set[Path] = set()  # the system's locks keep out other processes, but not this one


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_in(path.parent)
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def staged(content: bytes | Path, path: Path, owner: str = "") -> Path:
    """A partial file beside `path` that is on the disk with `content`, which may be a file to move there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_in(path.parent, owner)
    if isinstance(content, Path):
        shutil.move(content, partial)
    with partial.open("ab") as file:
        file.write(content if isinstance(content, bytes) else b"")
        file.flush()
        os.fsync(file.fileno())
    return partial


def partial_in(folder: Path, owner: str = "") -> Path:
    """A name that no two writers share, for a file that is not whole yet. It is short, so it always fits."""
    return folder / f"{_PARTIAL_PREFIX}{owner}{secrets.token_hex(6)}{PARTIAL_SUFFIX}"


def remove_partials(folder: Path, owner: str = "") -> None:
    """Remove the partial files that a killed process left in `folder`: all of them, or those of one `owner`."""
    for partial in folder.glob(f"{_PARTIAL_PREFIX}{owner}*{PARTIAL_SUFFIX}"):
        partial.unlink()


def sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is on the disk. Not every system can be asked for that."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some systems sync only what is open for writing, and some folders may be written but not read.
        if error.errno not in (*_UNSUPPORTED, errno.EBADF, errno.EACCES):
            raise


@contextlib.contextmanager
def locked(lock: Path, flag: str = "--out", part: int | None = None) -> Iterator[None]:
    """Keep other processes out of the folder of the file `lock`, which the user named with `flag`.

    The system holds the lock, so it ends with its process, however that ends. A file that is made here is
    removed again, and so is a new folder that stays empty. Processes that work together each lock a `part` of
    their own, which keeps out all others, and leave the file.
    """
    folder = lock.parent
    key = lock.resolve()
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{flag} {folder} is a file. Name a folder.")
    busy = UsageError(f"{folder} is in use by another foveal process. Wait for it, or pass another {flag}.")
    if key in _held:
        raise busy
    is_new = not folder.exists()
    had_lock = os.path.lexists(lock)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    except (PermissionError, NotADirectoryError) as error:
        raise UsageError(f"{flag} {folder} cannot be written: {error.strerror}.") from error
    with file:
        if not _try_lock(file, lock, part):
            raise busy
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)
            if not had_lock and part is None and os.name == "posix":  # Windows removes no file that is open
                lock.unlink(missing_ok=True)
                if is_new and folder.exists() and not any(folder.iterdir()):
                    folder.rmdir()


def _try_lock(file: BinaryIO, path: Path, part: int | None) -> bool:
    start, length = (0, _MOST_PARTS) if part is None else (part, 1)
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(start)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, length)
        else:
            import fcntl

            # Unlike flock's, this lock is not inherited by data workers, which outlive a killed parent.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        # The last holder may have removed the file since it was opened, and then its lock keeps nobody out.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT):
            return False
        error.filename = str(path)
        raise


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def encoded(text: str) -> bytes:
    """Text as UTF-8. A file name that is not valid UTF-8 reaches Python as lone surrogates, which are escaped."""
    return text.encode("utf-8", "backslashreplace")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encoded(text))


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, as_json(value, indent) + "\n")


def write_json_list(file: BinaryIO, items: Iterable[Any]) -> None:
    """Write a list that is never in memory whole, an item to a line."""
    file.write(b"[")
    for at, item in enumerate(items):
        file.write(encoded((",\n" if at else "\n") + as_json(item)))
    file.write(b"\n]")


def as_json(value: Any, indent: int | None = None, ascii_only: bool = False) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    try:
        return json.dumps(value, indent=indent, ensure_ascii=ascii_only, allow_nan=False)
    except ValueError:
        return as_json(json.loads(json.dumps(value), parse_constant=lambda _: None), indent, ascii_only)


def plain(value: Any) -> Any:
    """`value` with its tensors and NumPy values as Python's numbers and lists."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def require_version(path: Path, found: object, known: int) -> None:
    """Refuse a stored file that has no format version, or one from a later foveal."""
    if not isinstance(found, int):
        raise UsageError(f"{path} has no format version, so foveal did not write it.")
    if found > known:
        raise UsageError(
            f"{path} has format version {found}, and this foveal reads versions up to {known}. "
            "Upgrade foveal to open it."
        )


def read_json(path: Path, known_format: int) -> dict[str, Any]:
    """A JSON object that foveal stored, in a format that this version knows."""
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}. Restore it from a copy.") from error
    require_version(path, stored.get("format") if isinstance(stored, dict) else None, known_format)
    return stored


def require_outside(out: Path, data: Path, flag: str = "--out") -> None:
    if out.resolve().is_relative_to(data.resolve()):
        raise UsageError(f"{flag} {out} is inside the data folder, which is only ever read. Name a place outside it.")
