"""Writing files so that a crash leaves the old one or the new one, never a part of either."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from foveal.errors import UsageError

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is on the disk. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def encoded(text: str) -> bytes:
    """A file name that is not valid UTF-8 reaches Python as lone surrogates, which are escaped."""
    return text.encode("utf-8", "backslashreplace")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encoded(text))


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, as_json(value, indent) + "\n")


@contextlib.contextmanager
def json_list(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    """Write a list that is never in memory whole, an item to a line. Call what it yields with each."""
    separators = itertools.chain(["\n"], itertools.repeat(",\n"))

    def add(item: Any) -> None:
        file.write(encoded(next(separators) + as_json(item)))

    file.write(b"[")
    yield add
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
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Restore it from a copy.") from error
    require_version(path, stored.get("format") if isinstance(stored, dict) else None, known_format)
    return stored
