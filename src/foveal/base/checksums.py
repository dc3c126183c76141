"""Digests of files, and a checksum inside a file's own metadata, so that it stays ordinary safetensors or ONNX.

That checksum is the SHA-256 of the whole file with zeros in place of its own digits.
"""

import hashlib
from pathlib import Path
from typing import BinaryIO

from foveal.base.errors import UsageError

KEY = "foveal_checksum"
_MARK = "foveal-sha256-"
BLANK = _MARK + "00" * hashlib.sha256().digest_size
"""What a writer stores under `KEY`, for `with_checksum` to fill in."""


def short_digest(content: bytes) -> str:
    """The first 16 digits of the SHA-256, by which runs and exported files know a file again."""
    return hashlib.sha256(content).hexdigest()[:16]


def digest_of_file(file: BinaryIO) -> str:
    """The SHA-256 of all of an open file."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def with_checksum(content: bytes) -> bytes:
    return content.replace(BLANK.encode(), _checksum(content, content.index(BLANK.encode())), 1)


def has_checksum(content: bytes) -> bool:
    """Whether the key or the value is there. Damage to one of them cannot pass a file off as having no checksum."""
    return KEY.encode() in content or _MARK.encode() in content


def require_unchanged(path: Path, content: bytes) -> None:
    """Refuse `content` if it carries a checksum that it does not match."""
    start = content.find(_MARK.encode())
    if (start >= 0 or has_checksum(content)) and content[start : start + len(BLANK)] != _checksum(content, start):
        raise UsageError(
            f"{path} is damaged: it does not match its checksum. Restore it from a copy, or make it again.\n"
            f"If you changed it on purpose, remove {KEY} from its metadata."
        )


def _checksum(content: bytes, start: int) -> bytes:
    digest = hashlib.sha256()
    view = memoryview(content)
    for part in (view[:start], BLANK.encode(), view[start + len(BLANK) :]):
        digest.update(part)
    return (_MARK + digest.hexdigest()).encode()
